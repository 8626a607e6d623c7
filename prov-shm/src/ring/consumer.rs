//! The end of a ring that reads. It trusts nothing that it finds there.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use weft_fabric::Cause;
use weft_os::RawBytes;
use weft_prov_util::channel::Frame;

use super::layout::{HEADER, JUMP, LINE, LINE_PAYLOAD, Memory, footprint};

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
    fn descriptor_at(&self, line: usize, sequence: u32) -> Option<u32> {
        // Acquire: pairs with the release in `Producer::publish`.
        let word = self.memory.load(line, Acquire);
        (word as u32 == sequence).then_some((word >> 32) as u32)
    }

    #[inline(always)]
    fn frame_at(&self, line: usize, sequence: u32) -> Option<Frame> {
        let descriptor = self.descriptor_at(line, sequence)?;
        let word = |offset| self.memory.load(line + offset, Relaxed);
        Some(Frame { descriptor, words: [word(8), word(16)] })
    }

    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.descriptor_at(self.head, self.sequence).is_some()
    }

    /// Offers `reader` the next frame, if it takes one line, and unless it `must_be_last` and is
    /// not. Moves past it if `reader` takes it.
    #[inline(always)]
    pub fn offer_line(
        &mut self,
        must_be_last: bool,
        reader: impl FnOnce(Frame, RawBytes) -> bool,
    ) -> bool {
        let (head, sequence, max_end) = (self.head, self.sequence, self.max_end);
        if head + LINE >= max_end
            || must_be_last && self.descriptor_at(head + LINE, sequence.wrapping_add(1)).is_some()
        {
            return false;
        }
        let is_taken = self.frame_at(head, sequence).is_some_and(
            #[inline(always)]
            |frame| {
                let len = frame.payload_len();
                len <= LINE_PAYLOAD
                    && self.memory.read(
                        head + HEADER,
                        len,
                        #[inline(always)]
                        |payload| reader(frame, payload),
                    )
            },
        );
        if is_taken {
            (self.head, self.sequence) = (self.head + LINE, self.sequence.wrapping_add(1));
        }
        is_taken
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
        self.frame_at(self.head, self.sequence)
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
    fn follow_jump(&mut self, descriptor: u32) -> Result<(), Cause> {
        let offset = self.memory.load(self.head + 8, Relaxed) as usize;
        let is_line = (M::START..M::MAX_END).contains(&offset) && offset.is_multiple_of(LINE);
        if descriptor != JUMP || !is_line {
            return Err(Cause::Protocol);
        }
        (self.head, self.sequence) = (self.memory.base() + offset, self.sequence.wrapping_add(1));
        Ok(())
    }

    /// Fetches the line behind the next small frame. Checking it for a further frame would otherwise
    /// be a cache miss, which delays whatever the application sends next.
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
