//! An endpoint's copies between registered memory and the host.

use std::sync::Arc;

use crate::context::Context;
use crate::copy_stream::CopyStream;
use crate::counters::{Counters, Path};
use crate::driver::{self, Place, Transfer};
use crate::error::log_failure;
use crate::ipc::IpcState;
use crate::range::AddrRange;
use crate::{Config, Error, Iface, Registration, Result};

/// Which way a copy goes, seen from the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From host memory into the registered memory.
    ToDevice,
    /// From the registered memory into host memory.
    FromDevice,
}

/// How far [`Copier::copy`] got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Copied {
    /// The bytes have completed, and the id will not be reported.
    Done,
    /// [`Copier::poll`] will report the id, once.
    Queued,
}

/// Makes one endpoint's copies, on streams of its own, from whichever thread holds it.
///
/// Copies on one device take effect, and are reported, in the order in which they were asked for.
/// Dropping the copier waits for those still queued and then closes its imports; it never waits
/// for a peer.
pub struct Copier {
    // Copy streams come first so that they drop first.
    pub(crate) streams: Vec<CopyStream>,
    pub(crate) ipc: IpcState,
    pub(crate) counters: Counters,
    pub(crate) unreported: usize,
    config: Config,
    gpu_calls_permitted: bool,
}

impl Copier {
    /// Touches no GPU, unless [`Config::early_setup`] is set and the thread has chosen one.
    pub fn new(config: &Config) -> Copier {
        let mut copier = Copier {
            streams: Vec::new(),
            ipc: IpcState::new(config.ipc_cache_limit),
            counters: Counters::default(),
            unreported: 0,
            config: config.clone(),
            gpu_calls_permitted: true,
        };
        if config.early_setup {
            for place in driver::all().filter_map(|driver| driver.current_place()) {
                if let Err(error) = copier.stream(place) {
                    log::warn!("GPU set-up is put off until first use: {error}");
                }
            }
        }
        copier
    }

    /// From now on gdrcopy makes copies of any size, and all else that needs a GPU is an error.
    pub fn forbid_gpu_calls(&mut self) {
        self.gpu_calls_permitted = false;
    }

    /// The copy stream for memory at `place`, made on first use. Every GPU call starts here.
    pub(crate) fn stream(&mut self, place: Place) -> Result<&mut CopyStream> {
        self.check_permitted()?;
        let index = match self.streams.iter().position(|stream| stream.context().serves(place)) {
            Some(index) => index,
            None => {
                self.streams.push(CopyStream::new(Context::open(place)?, self.config.event_pool)?);
                self.streams.len() - 1
            }
        };
        Ok(&mut self.streams[index])
    }

    /// Whether copies may call the GPU library.
    pub fn may_call_gpu(&self) -> bool {
        self.gpu_calls_permitted
    }

    pub(crate) fn check_permitted(&self) -> Result<()> {
        if self.gpu_calls_permitted { Ok(()) } else { Err(Error::Forbidden) }
    }

    /// Copies `len` bytes between `device`, which lies in `memory`, and `host`.
    ///
    /// After an error nothing is queued. A queued copy reports its own failure with its id.
    ///
    /// # Safety
    /// Both ranges stay valid, and `host` stays pinned if it is, until the copy is done or its
    /// id is reported.
    pub unsafe fn copy(
        &mut self,
        memory: &Registration,
        direction: Direction,
        device: usize,
        host: *mut u8,
        len: usize,
        id: u64,
    ) -> Result<Copied> {
        // SAFETY: the caller's promise.
        unsafe { self.dispatch(memory, direction, device, host, len, Some(id)) }
    }

    /// The same copy, waited for. `host` may be pageable. Other ids are left for `poll`.
    ///
    /// # Safety
    /// Both ranges are valid.
    pub unsafe fn copy_now(
        &mut self,
        memory: &Registration,
        direction: Direction,
        device: usize,
        host: *mut u8,
        len: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.dispatch(memory, direction, device, host, len, None) }.map(|_| ())
    }

    /// The one place that chooses between the CPU, gdrcopy and the GPU library.
    ///
    /// # Safety
    /// As for [`Self::copy`] with an `id`, and as for [`Self::copy_now`] without.
    unsafe fn dispatch(
        &mut self,
        memory: &Registration,
        direction: Direction,
        device: usize,
        host: *mut u8,
        len: usize,
        id: Option<u64>,
    ) -> Result<Copied> {
        if len == 0 {
            return Ok(Copied::Done);
        }
        memory.check(device, len)?;
        let (to, from, gdrcopy_limit) = match direction {
            Direction::ToDevice => (device, host as usize, self.config.gdrcopy_to_device_limit),
            Direction::FromDevice => (host as usize, device, self.config.gdrcopy_from_device_limit),
        };
        let is_upload = direction == Direction::ToDevice
            && memory.is_resident()
            && !self.streams.iter().any(|stream| stream.will_write(AddrRange::new(from, len)));
        let transfer = Transfer { to, from, len, is_upload };

        if memory.is_host() {
            // SAFETY: the caller's promise, and the CPU may touch both ranges.
            unsafe { std::ptr::copy(from as *const u8, to as *mut u8, len) };
            return Ok(Copied::Done);
        }
        if let Some(gdrcopy) = memory.gdrcopy()
            && (len <= gdrcopy_limit || !self.gpu_calls_permitted)
            && !self.would_overtake(&transfer)
        {
            // SAFETY: the caller's promise.
            unsafe { gdrcopy.copy(direction, device, host, len) }?;
            self.counters.count(Path::Gdrcopy, len);
            return Ok(Copied::Done);
        }
        let stream = self.stream(memory.place())?;
        let copied = if let Some(id) = id {
            // SAFETY: the caller's promise.
            unsafe { stream.push(transfer, id, None) };
            self.unreported += 1;
            Copied::Queued
        } else {
            // SAFETY: the caller's promise.
            unsafe { stream.copy_now(&transfer) }?;
            Copied::Done
        };
        self.counters
            .count(if memory.iface() == Iface::Cuda { Path::Cuda } else { Path::Rocm }, len);
        Ok(copied)
    }

    fn would_overtake(&self, transfer: &Transfer) -> bool {
        self.streams
            .iter()
            .flat_map(CopyStream::unfinished)
            .any(|queued| queued.conflicts_with(transfer))
    }

    /// Whether nothing is queued or waiting to be reported.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.unreported == 0
    }

    /// Starts the copies gathered since the last call, and reports those that have completed.
    pub fn poll(&mut self, done: impl FnMut(u64, Result<()>)) {
        self.report_after(CopyStream::advance, done);
    }

    /// Starts the copies gathered since the last call.
    pub fn flush(&mut self) {
        self.streams.iter_mut().for_each(CopyStream::flush);
    }

    /// Waits for every queued copy, and reports them all.
    pub fn drain(&mut self, done: impl FnMut(u64, Result<()>)) {
        self.report_after(CopyStream::wait, done);
    }

    fn report_after(&mut self, step: fn(&mut CopyStream), mut done: impl FnMut(u64, Result<()>)) {
        for stream in &mut self.streams {
            step(stream);
            while let Some((id, result)) = stream.take_completed() {
                self.unreported -= 1;
                done(id, result);
            }
        }
    }

    /// Page-locks host memory, private or shared, for the GPU behind `near`.
    ///
    /// # Safety
    /// The range stays mapped until the result is dropped.
    pub unsafe fn pin(&mut self, near: &Registration, host: *mut u8, len: usize) -> Result<Pinned> {
        let context = self.stream(near.place())?.context().clone();
        let range = AddrRange::new(host as usize, len);
        // SAFETY: the caller's promise.
        context.with(|driver| unsafe { driver.pin(range) })?;
        Ok(Pinned { context, range })
    }

    /// Each counter's name and value: `copies_` and `bytes_` for each of `gdrcopy`, `cuda`, `rocm`
    /// and `ipc`; `ipc_opens`; `ipc_fallbacks`; and, as they are now, `ipc_mappings` and `gpu_streams`.
    pub fn counters(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let now = [("ipc_mappings", self.ipc.mappings()), ("gpu_streams", self.streams.len())];
        self.counters.iter().chain(now.map(|(name, count)| (name, count as u64)))
    }
}

/// Page-locked host memory. Drop it, which unlocks it, only when no queued copy uses it.
#[derive(Debug)]
pub struct Pinned {
    context: Arc<Context>,
    range: AddrRange,
}

impl Pinned {
    /// Whether dropping it now would wait for a running kernel.
    pub fn would_block(&self) -> bool {
        self.context.is_busy()
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        log_failure(self.context.with(|driver| driver.unpin(self.range)));
    }
}
