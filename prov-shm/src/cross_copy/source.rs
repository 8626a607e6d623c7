//! The side of a copy that offers, and helps by writing from the back.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use weft_fabric::channel::{Frame, Offer};
use weft_fabric::{Buffer, Cause};

use super::claims::Cut;
use super::remote::{Remote, describe};
use super::{CrossCopy, Policy, syscalls};
use crate::segment::{SLOTS, Segment};

pub struct Help {
    key: u64,
    sink: Remote,
    cut: Cut,
    slot: usize,
    generation: u32,
}

impl CrossCopy {
    pub fn offer(&mut self, segment: &Segment, buffer: &Buffer) -> Option<Offer> {
        let is_worthwhile = match self.policy {
            Policy::Never => false,
            Policy::From(least) => buffer.len() >= least.max(1),
            Policy::Gauged => !self.gauge.prefers_ring(buffer.len()),
        };
        (is_worthwhile && segment.theirs.notices().cannot_read.load(Relaxed) == 0).then_some(())?;
        describe(segment.ours.notices().withdrawals.load(Relaxed) as usize, buffer, buffer.len())
    }

    /// The sink asks for help.
    pub fn request_help(&mut self, frame: Frame, payload: &[u8]) -> Result<(), Cause> {
        let (len, sink) = Remote::parse(payload).ok_or(Cause::Protocol)?;
        let (slot, generation) = (frame.words[1] as u32 as usize, (frame.words[1] >> 32) as u32);
        if slot >= SLOTS || len > isize::MAX as usize {
            return Err(Cause::Protocol);
        }
        // The sink reuses a slot only when its copy is over.
        self.helps.retain(|help| help.slot != slot);
        if self.may_write {
            self.helps.push_back(Help {
                key: frame.key(),
                sink,
                cut: Cut::of(len),
                slot,
                generation,
            });
        }
        Ok(())
    }

    /// The key of the flow that [`Self::write_step`] would work on.
    pub fn next_to_help(&self) -> Option<u64> {
        self.helps.front().map(|help| help.key)
    }

    /// Writes a chunk of `source`, or forgets the copy if nothing is left to do.
    pub fn write_step(&mut self, segment: &Segment, source: Option<&Buffer>) {
        let Some(help) = self.helps.front() else { return };
        let slot = &segment.theirs.slots()[help.slot];
        let claim = source
            .filter(|_| self.may_write)
            .and_then(|s| Some((s, slot.claim_back(help.generation)?)));
        let Some((source, chunk)) = claim else { return drop(self.helps.pop_front()) };

        let target = &segment.theirs.control().target.0;
        let range = help.cut.range(chunk);
        let copied = help.sink.copy(range.clone(), |offset, remote, len| {
            let bytes = source.bytes_at(offset, len).unwrap_or_default();
            target[0].store(remote, Relaxed);
            target[1].store(bytes.len(), SeqCst);
            // Pairs with `abandon`: either we see the bar, or the kernel sees the length it cleared.
            match segment.theirs.notices().barred.load(SeqCst) {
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
pub fn withdraw_offers(segment: &Segment) {
    segment.ours.notices().withdrawals.fetch_add(1, SeqCst);
}
