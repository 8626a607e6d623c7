//! How the payload of a packet gets into GPU memory.
//!
//! This chooses when a copy is made, and whether the device makes it. Between gdrcopy and the GPU
//! library it is the core's one dispatch that chooses.

use weft_fabric::Access;

use super::context::Context;
use super::flow::Copying;
use crate::device::Destination;

/// The most receives that copy by the CPU at a time, where the device could do it instead.
const SLOTS: usize = 4;

/// The payload of one packet.
pub struct Payload<'a> {
    pub bytes: &'a [u8],
    pub into: Destination,
    /// Whether it completes its message.
    pub is_last: bool,
}

impl Context<'_, '_> {
    /// True if the device has begun a read, whose end it will report.
    pub(super) fn copy_to_gpu(
        &mut self,
        link: u32,
        copying: &mut Copying,
        payload: Payload,
    ) -> bool {
        let Payload { bytes, into, is_last } = payload;
        let memory = self.core.buffer(into.transfer).iov_at(into.offset).and_then(|iov| iov.device);
        let has_gdrcopy = memory.is_some_and(|memory| !memory.hmem_data().is_null());
        if has_gdrcopy && is_last && *copying != Copying::LocalRead {
            self.common.counters.copies_at_once += 1;
            self.core.store(into.transfer, into.offset, bytes);
            return false;
        }
        if *copying == Copying::Undecided {
            *copying = if !(self.common.profile.reads
                && self.device.reaches(self.core, into.transfer, Access::WRITE))
            {
                Copying::Batched
            } else if has_gdrcopy && self.common.copies.slots_taken < SLOTS {
                self.common.copies.slots_taken += 1;
                Copying::InSlot
            } else {
                Copying::LocalRead
            };
        }
        if *copying == Copying::LocalRead && self.device.read_local(self.core, link, bytes, into) {
            self.common.counters.copies_local_read += 1;
            return true;
        }
        self.common.counters.copies_batched += 1;
        self.common.copies.batch.push((into, self.common.pool.copy_of(bytes)));
        if self.common.copies.batch.is_full() {
            self.flush_copies();
        }
        false
    }

    /// Makes the batched copies, back to back.
    #[inline]
    pub(super) fn flush_copies(&mut self) {
        if !self.common.copies.batch.is_empty() {
            for (into, bytes) in self.common.copies.batch.drain(..) {
                self.core.store(into.transfer, into.offset, &bytes);
                self.common.pool.give(bytes);
            }
        }
    }

    /// A receive will get no more payloads.
    pub(super) fn end_copies(&mut self, copying: Copying) {
        if copying != Copying::Undecided {
            self.common.copies.slots_taken -= usize::from(copying == Copying::InSlot);
            self.flush_copies();
        }
    }
}
