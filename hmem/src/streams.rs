//! An endpoint's copy streams, one for each GPU context that it has used.

use std::sync::Arc;

use crate::config::Config;
use crate::context::Context;
use crate::counters::KernelCounters;
use crate::driver::{Place, Transfer};
use crate::error::{Error, Result};
use crate::range::AddrRange;
use crate::stream::CopyStream;

pub(crate) struct Streams {
    streams: Vec<CopyStream>,
    config: Config,
    pub gpu_calls_permitted: bool,
}

impl Streams {
    pub fn new(config: &Config) -> Streams {
        Streams { streams: Vec::new(), config: config.clone(), gpu_calls_permitted: true }
    }

    pub fn check_permitted(&self) -> Result<()> {
        if self.gpu_calls_permitted { Ok(()) } else { Err(Error::Forbidden) }
    }

    /// The stream for memory at `place`, made on first use. Every GPU call starts here.
    #[inline]
    pub fn get(&mut self, place: Place) -> Result<&mut CopyStream> {
        self.check_permitted()?;
        match self.streams.iter().position(|stream| stream.context().serves(place)) {
            Some(index) => Ok(&mut self.streams[index]),
            None => self.open(place),
        }
    }

    #[cold]
    fn open(&mut self, place: Place) -> Result<&mut CopyStream> {
        let context = Context::open(place)?;
        context.prepare();
        Ok(self.streams.push_mut(CopyStream::new(context, self.config.event_pool)?))
    }

    /// The context of that stream.
    pub fn context(&mut self, place: Place) -> Result<Arc<Context>> {
        Ok(self.get(place)?.context().clone())
    }

    pub fn count(&self) -> usize {
        self.streams.len()
    }

    pub fn kernel_counters(&self) -> [(&'static str, u64); 5] {
        KernelCounters::total(self.streams.iter().map(|stream| stream.counters))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut CopyStream> {
        self.streams.iter_mut()
    }

    /// Whether a copy into `range` may not have completed.
    pub fn will_write(&self, range: AddrRange) -> bool {
        self.streams.iter().any(|stream| stream.will_write(range))
    }

    /// Waits for the copies into `range`.
    pub fn wait_for_writes(&mut self, range: AddrRange) {
        self.iter_mut().filter(|stream| stream.will_write(range)).for_each(CopyStream::wait);
    }

    /// Whether `transfer` must follow a copy that may not have completed.
    pub fn conflict_with(&self, transfer: &Transfer) -> bool {
        let mut unfinished = self.streams.iter().flat_map(CopyStream::unfinished);
        unfinished.any(|queued| queued.conflicts_with(transfer))
    }
}
