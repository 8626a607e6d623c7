//! A single-producer, single-consumer ring of frames, with no read-modify-write.
//!
//! A frame starts on a cache line with its *mark*: a sequence number and the frame's descriptor,
//! published by one store. So a message of up to 40 bytes costs the consumer one cache miss.
//!
//! A ring begins in a small area. Once that is too congested, the producer moves on to a
//! large one for good, so that memory follows traffic. A *jump* mark tells where to continue.

#[cfg(test)]
mod tests;

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

use weft_fabric::Cause;
use weft_prov_util::channel::Frame;

pub const LINE: usize = 64;
/// The mark and the frame's two words.
const HEADER: usize = 24;

/// In a burst, lines this far ahead are claimed early, so that their misses overlap.
const BURST_AHEAD: usize = 8 * LINE;

/// Each lap costs the producer a look at the consumer's line, so a steady stream gets long laps.
const CROWDED_LAPS: u32 = 256;

/// Descriptors that no frame has.
const JUMP_TO_SMALL: u32 = 0x0f;
const JUMP_TO_LARGE: u32 = 0x1f;

/// The memory of one ring: the small area, then the large one.
pub trait Memory {
    const SMALL: usize;
    const LARGE: usize;

    fn load(&self, offset: usize, ordering: Ordering) -> u64;
    fn store(&self, offset: usize, word: u64, ordering: Ordering);
    fn write(&self, offset: usize, bytes: &[u8]);
    fn read<R>(&self, offset: usize, len: usize, reader: impl FnOnce(&[u8]) -> R) -> R;
    /// How far the consumer has come.
    fn consumed(&self, ordering: Ordering) -> usize;
    fn set_consumed(&self, offset: usize, ordering: Ordering);
    /// Hints that the line at `offset` is about to be written.
    fn prepare(&self, _offset: usize) {}
    /// Hints that the line at `offset`, which may lie beyond the ring, is about to be read.
    fn fetch(&self, _offset: usize) {}
    /// Backs the large area with pages.
    fn reserve_large(&self) -> bool;
}

/// Why a frame was not written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Full,
    /// The frame needs the large area, for which there are no pages.
    NoMemory,
}

#[inline(always)]
fn footprint(payload_len: usize) -> usize {
    (HEADER + payload_len + LINE - 1) & !(LINE - 1)
}

pub struct Producer<M> {
    memory: M,
    /// The line here is always free, so there is always room for a jump.
    tail: usize,
    /// Where the free space ended when last looked at.
    free_until: usize,
    sequence: u32,
    /// Whether a frame has been written since the last [`Self::prepare`].
    in_burst: bool,
    /// Bursts that ran to the end of the small area's free space.
    crowded: u32,
}

impl<M: Memory> Producer<M> {
    pub fn new(memory: M) -> Self {
        Self { memory, tail: 0, free_until: M::SMALL, sequence: 1, in_burst: false, crowded: 0 }
    }

    /// Writes a frame, provided that `spare` bytes stay free behind it.
    #[inline(always)]
    pub fn write(&mut self, frame: Frame, parts: [&[u8]; 2], spare: usize) -> Result<(), Refusal> {
        let size = footprint(parts[0].len() + parts[1].len());
        let needed = size + LINE + spare;
        if self.tail + needed > self.free_until {
            self.make_room(needed)?;
        }
        let (at, next) = (self.tail, self.tail + size);
        self.clear_stale_header(next);
        self.memory.write(at + HEADER, parts[0]);
        self.memory.write(at + HEADER + parts[0].len(), parts[1]);
        self.memory.store(at + 8, frame.words[0], Relaxed);
        self.memory.store(at + 16, frame.words[1], Relaxed);
        self.publish(frame.descriptor, next);
        if !std::mem::replace(&mut self.in_burst, true) {
            // The consumer may have taken the line that the next frame will check for a stale header.
            [LINE, 2 * LINE, size].into_iter().for_each(|size| self.memory.fetch(next + size));
        } else if next + BURST_AHEAD < self.free_until {
            self.memory.prepare(next + BURST_AHEAD);
        }
        Ok(())
    }

    /// Starts taking the next frame's line from the consumer, which polls it. That is half of
    /// what a frame costs, and can go on while the frame is being thought of. Call it as late as
    /// possible: a line that is not written soon after it comes is taken back.
    #[inline(always)]
    pub fn prepare(&mut self) {
        self.in_burst = false;
        self.memory.prepare(self.tail);
    }

    /// The line where the next frame will go may hold old payload that looks like its mark.
    #[inline(always)]
    fn clear_stale_header(&self, next: usize) {
        let expected = self.sequence.wrapping_add(1);
        if (self.memory.load(next, Relaxed) >> 32) as u32 == expected {
            self.memory.store(next, u64::from(!expected) << 32, Relaxed);
        }
    }

    #[inline(always)]
    fn publish(&mut self, descriptor: u32, next: usize) {
        // Release: pairs with the acquire in `Consumer::mark`.
        self.memory.store(
            self.tail,
            u64::from(self.sequence) << 32 | u64::from(descriptor),
            Release,
        );
        (self.tail, self.sequence) = (next, self.sequence.wrapping_add(1));
    }

    #[inline(never)]
    fn make_room(&mut self, needed: usize) -> Result<(), Refusal> {
        let is_small = self.tail < M::SMALL;
        let (start, end) = if is_small { (0, M::SMALL) } else { (M::SMALL, M::SMALL + M::LARGE) };
        // Acquire: pairs with the release in `Consumer::release`. Whatever the peer wrote there,
        // clamping keeps us inside the area.
        let head = self.memory.consumed(Acquire).clamp(start, end);
        self.free_until = if head > self.tail { head } else { end };
        if self.tail + needed <= self.free_until {
            return Ok(());
        }
        self.crowded = self.crowded.saturating_add(self.in_burst.into());
        if is_small && self.crowded == CROWDED_LAPS && self.memory.reserve_large() {
            self.jump(M::SMALL, M::SMALL + M::LARGE);
        } else if head <= self.tail && start + needed <= head {
            self.jump(start, head);
        } else if is_small && self.memory.reserve_large() {
            self.jump(M::SMALL, M::SMALL + M::LARGE);
        } else {
            return Err(if 2 * needed > end - start { Refusal::NoMemory } else { Refusal::Full });
        }
        Ok(())
    }

    fn jump(&mut self, to: usize, free_until: usize) {
        self.clear_stale_header(to);
        self.publish(if to == 0 { JUMP_TO_SMALL } else { JUMP_TO_LARGE }, to);
        self.free_until = free_until;
    }
}

pub struct Consumer<M> {
    memory: M,
    head: usize,
    sequence: u32,
}

impl<M: Memory> Consumer<M> {
    pub fn new(memory: M) -> Self {
        Self { memory, head: 0, sequence: 1 }
    }

    #[inline(always)]
    fn mark(&self) -> Option<u32> {
        // Acquire: pairs with the release in `Producer::publish`.
        let mark = self.memory.load(self.head, Acquire);
        ((mark >> 32) as u32 == self.sequence).then_some(mark as u32)
    }

    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.mark().is_some()
    }

    /// Hands the next frame to `reader`. Returns the room it took up, which is 0 if there was none.
    #[inline(always)]
    pub fn read(
        &mut self,
        reader: impl FnOnce(Frame, &[u8]) -> Result<(), Cause>,
    ) -> Result<usize, Cause> {
        let Some(descriptor) = self.mark() else { return Ok(0) };
        self.sequence = self.sequence.wrapping_add(1);
        if matches!(descriptor, JUMP_TO_SMALL | JUMP_TO_LARGE) {
            self.head = if descriptor == JUMP_TO_SMALL { 0 } else { M::SMALL };
            return Ok(LINE);
        }
        let at = self.head;
        let word = |offset| self.memory.load(at + offset, Relaxed);
        let frame = Frame { descriptor, words: [word(8), word(16)] };
        let size = footprint(frame.payload_len());
        if at + size + LINE > M::SMALL + M::LARGE {
            return Err(Cause::Protocol);
        }
        self.head += size;
        self.memory.read(
            at + HEADER,
            frame.payload_len(),
            #[inline(always)]
            |payload| reader(frame, payload),
        )?;
        Ok(size)
    }

    /// Gives what has been read back to the producer.
    #[inline(always)]
    pub fn release(&self) {
        // Release: pairs with the acquire in `Producer::make_room`.
        self.memory.set_consumed(self.head, Release);
    }
}
