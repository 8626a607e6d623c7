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

    /// Whether there is a frame behind the next one, supposing that that takes one line.
    #[inline(always)]
    pub fn has_second_line(&self) -> bool {
        let second = self.head + LINE;
        second < self.max_end
            && self.memory.load(second, Relaxed) as u32 == self.sequence.wrapping_add(1)
    }

    /// Hands the next frame to `reader`. Returns the room it took up, which is 0 if there was none.
    #[inline(always)]
    pub fn read(
        &mut self,
        reader: impl FnOnce(Frame, RawBytes) -> Result<(), Cause>,
    ) -> Result<usize, Cause> {
        let Some(frame) = self.peek() else { return Ok(0) };
        let Some(read) = self.with_payload(
            frame,
            #[inline(always)]
            |payload| reader(frame, payload),
        ) else {
            return self.follow_jump(frame.descriptor).map(|()| LINE);
        };
        self.advance(frame);
        read.map(|()| footprint(frame.payload_len()))
    }

    /// The next frame, which stays the next until [`Self::advance`].
    #[inline(always)]
    pub fn peek(&self) -> Option<Frame> {
        let (head, descriptor) = (self.head, self.next_descriptor()?);
        let word = |offset| self.memory.load(head + offset, Relaxed);
        Some(Frame { descriptor, words: [word(8), word(16)] })
    }

    /// Shows `reader` the payload of the next frame. `None` if it would not lie within the ring.
    #[inline(always)]
    pub fn with_payload<R>(&self, frame: Frame, reader: impl FnOnce(RawBytes) -> R) -> Option<R> {
        if self.head + footprint(frame.payload_len()) >= self.max_end {
            return None;
        }
        Some(self.memory.read(self.head + HEADER, frame.payload_len(), reader))
    }

    /// Moves past a frame whose payload has been read.
    #[inline(always)]
    pub fn advance(&mut self, frame: Frame) {
        self.head += footprint(frame.payload_len());
        self.sequence = self.sequence.wrapping_add(1);
    }

    /// Follows a frame that has no [payload](Self::with_payload). Fails unless it is a jump.
    #[cold]
    pub fn follow_jump(&mut self, descriptor: u32) -> Result<(), Cause> {
        let offset = self.memory.load(self.head + 8, Relaxed) as usize;
        let is_line = (M::START..M::MAX_END).contains(&offset) && offset.is_multiple_of(LINE);
        if descriptor != JUMP || !is_line {
            return Err(Cause::Protocol);
        }
        (self.head, self.sequence) = (self.memory.base() + offset, self.sequence.wrapping_add(1));
        Ok(())
    }

    /// Fetches the line after the next frame's first. Checking whether a small message has another
    /// behind it would otherwise be a cache miss, which adds to the message's latency.
    #[inline(always)]
    pub fn prefetch(&self) {
        self.memory.prefetch_for_read(self.head + LINE);
    }

    /// Gives what has been read back to the producer. That cannot trim the ring, and may not find
    /// room for a long frame, until all has been given back.
    #[inline(always)]
    pub fn release(&self) {
        // Release: pairs with the acquire in `Producer::head`.
        self.memory.set_consumed(self.head - self.memory.base(), Release);
    }
}
