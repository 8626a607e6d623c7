//! The end of a ring that reads. It trusts nothing that it finds there.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use weft_fabric::Cause;
use weft_os::RawBytes;
use weft_prov_util::channel::Frame;

use super::layout::{HEADER, JUMP, LINE, Memory, footprint};

pub struct Consumer<M> {
    /// The address of the next frame.
    head: usize,
    /// The number of the next frame.
    sequence: u32,
    max_end: usize,
    memory: M,
}

impl<M: Memory> Consumer<M> {
    pub fn new(memory: M) -> Self {
        let base = memory.base();
        Self { head: base + M::START, sequence: 1, max_end: base + M::MAX_END, memory }
    }

    #[inline(always)]
    fn next_descriptor(&self) -> Option<u32> {
        // Acquire: pairs with the release in `Producer::publish`.
        let word = self.memory.load(self.head, Acquire);
        (word as u32 == self.sequence).then_some((word >> 32) as u32)
    }

    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.next_descriptor().is_some()
    }

    /// Hands the next frame to `reader`. Returns the room it took up, which is 0 if there was none.
    #[inline(always)]
    pub fn read(
        &mut self,
        reader: impl FnOnce(Frame, RawBytes) -> Result<(), Cause>,
    ) -> Result<usize, Cause> {
        let Some(descriptor) = self.next_descriptor() else { return Ok(0) };
        let at = self.head;
        let word = |offset| self.memory.load(at + offset, Relaxed);
        let frame = Frame { descriptor, words: [word(8), word(16)] };
        let size = footprint(frame.payload_len());
        self.sequence = self.sequence.wrapping_add(1);
        if at + size >= self.max_end {
            return self.follow_jump(descriptor).map(|()| LINE);
        }
        self.head = at + size;
        self.memory.read(
            at + HEADER,
            frame.payload_len(),
            #[inline(always)]
            |payload| reader(frame, payload),
        )?;
        Ok(size)
    }

    #[cold]
    fn follow_jump(&mut self, descriptor: u32) -> Result<(), Cause> {
        let offset = self.memory.load(self.head + 8, Relaxed) as usize;
        let is_line = (M::START..M::MAX_END).contains(&offset) && offset.is_multiple_of(LINE);
        if descriptor != JUMP || !is_line {
            return Err(Cause::Protocol);
        }
        self.head = self.memory.base() + offset;
        Ok(())
    }

    /// Gives what has been read back to the producer. That cannot trim the ring, and may not find
    /// room for a long frame, until all has been given back.
    #[inline(always)]
    pub fn release(&self) {
        // Release: pairs with the acquire in `Producer::head`.
        self.memory.set_consumed(self.head - self.memory.base(), Release);
    }
}
