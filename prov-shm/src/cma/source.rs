//! The side of a copy that has the bytes. It describes its buffer, and puts chunks from the back.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use weft_fabric::{Buffer, Cause};
use weft_prov_util::channel::{Fields, Frame, RemoteDescriptor};

use super::chunking::Chunking;
use super::estimator::ThresholdEstimator;
use super::policy::Policy;
use super::remote::{Remote, describe};
use super::syscalls;
use crate::segment::{SLOTS, Segment};

pub struct Source {
    pid: i32,
    may_write: bool,
    policy: Policy,
    pub estimator: ThresholdEstimator,
    puts: VecDeque<CooperativePut>,
    /// The number of the last system call that wrote to the sink.
    last_put: u64,
    pub bytes_written: u64,
}

struct CooperativePut {
    key: u64,
    sink: Remote,
    chunking: Chunking,
    slot: usize,
    generation: u32,
}

impl Source {
    pub fn new(pid: i32, may_write: bool, policy: Policy) -> Self {
        let (estimator, puts) = Default::default();
        Self { pid, may_write, policy, estimator, puts, last_put: 0, bytes_written: 0 }
    }

    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.puts.is_empty()
    }

    /// Describes `buffer`, if the sink should get it by CMA.
    pub fn remote_descriptor(
        &mut self,
        segment: &Segment,
        buffer: &Buffer,
    ) -> Option<RemoteDescriptor> {
        let is_worthwhile = match self.policy {
            Policy::Never => false,
            Policy::From(least) => buffer.len() >= least.max(1),
            Policy::Estimated => !self.estimator.prefers_ring(buffer.len()),
        };
        if !is_worthwhile || segment.theirs.flags().cannot_read.load(Relaxed) != 0 {
            return None;
        }
        describe(segment.ours.flags().invalidations.count() as usize, buffer, buffer.len())
    }

    pub fn receive_put_request(&mut self, frame: Frame, payload: &[u8]) -> Result<(), Cause> {
        let (len, sink) = Remote::parse(payload).ok_or(Cause::Protocol)?;
        let Some(Fields::Transport { value, .. }) = frame.fields() else {
            return Err(Cause::Protocol);
        };
        let (slot, generation) = (value as u32 as usize, (value >> 32) as u32);
        if slot >= SLOTS || len > isize::MAX as usize {
            return Err(Cause::Protocol);
        }
        // The sink reuses a slot only when its copy is over.
        self.puts.retain(|put| put.slot != slot);
        if self.may_write {
            let (key, chunking) = (frame.key(), Chunking::of(len));
            self.puts.push_back(CooperativePut { key, sink, chunking, slot, generation });
        }
        Ok(())
    }

    /// The key of the flow that [`Self::put_step`] would work on.
    pub fn next_put(&self) -> Option<u64> {
        self.puts.front().map(|put| put.key)
    }

    /// Writes a chunk of `source`, or forgets the copy if nothing is left to do.
    pub fn put_step(&mut self, segment: &Segment, source: Option<&Buffer>) {
        let Some(put) = self.puts.front() else { return };
        let slot = &segment.theirs.slots()[put.slot];
        let claim = source
            .filter(|_| self.may_write)
            .and_then(|source| Some((source, slot.claim_back(put.generation)?)));
        let Some((source, chunk)) = claim else { return drop(self.puts.pop_front()) };

        let range = put.chunking.range(chunk);
        let copied = put.sink.copy(range.clone(), |offset, to, len| {
            let bytes = source.bytes_at(offset, len).unwrap_or_default();
            self.last_put += 1;
            syscalls::put(self.pid, segment.theirs.cma(), self.last_put, bytes, to)?;
            Ok(bytes.len())
        });
        slot.report(copied.is_ok());
        self.may_write = copied.is_ok();
        self.bytes_written += copied.map_or(0, |()| range.len() as u64);
    }
}
