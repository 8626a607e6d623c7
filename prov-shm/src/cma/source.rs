//! The side of a copy that offers, and helps by writing from the back.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use weft_fabric::{Buffer, Cause};
use weft_prov_util::channel::{Fields, Frame, RemoteDescriptor};

use super::claims::Chunking;
use super::remote::{Remote, describe};
use super::{Cma, Policy, syscalls};
use crate::segment::{SLOTS, Segment};

pub struct CooperativePut {
    key: u64,
    sink: Remote,
    chunking: Chunking,
    slot: usize,
    generation: u32,
}

impl Cma {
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
        (is_worthwhile && segment.theirs.flags().cannot_read.load(Relaxed) == 0).then_some(())?;
        describe(segment.ours.flags().invalidations.load(Relaxed) as usize, buffer, buffer.len())
    }

    /// The sink asks for help.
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
            self.puts.push_back(CooperativePut {
                key: frame.key(),
                sink,
                chunking: Chunking::of(len),
                slot,
                generation,
            });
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
            .and_then(|s| Some((s, slot.claim_back(put.generation)?)));
        let Some((source, chunk)) = claim else { return drop(self.puts.pop_front()) };

        let target = &segment.theirs.control().target.0;
        let range = put.chunking.range(chunk);
        let copied = put.sink.copy(range.clone(), |offset, remote, len| {
            let bytes = source.bytes_at(offset, len).unwrap_or_default();
            target[0].store(remote, Relaxed);
            target[1].store(bytes.len(), SeqCst);
            // Pairs with `abandon`: either we see the bar, or the kernel sees the length it cleared.
            match segment.theirs.flags().writes_disabled.load(SeqCst) {
                0 => syscalls::write(self.pid, bytes, target),
                _ => Ok(0),
            }
        });
        slot.report(copied.is_ok());
        self.may_write = copied.is_ok();
        self.bytes_copied += copied.map_or(0, |()| range.len() as u64);
    }
}

/// Spoils every offer made so far. Those that were still good get pulled through the ring.
pub fn invalidate_descriptors(segment: &Segment) {
    segment.ours.flags().invalidations.fetch_add(1, SeqCst);
}
