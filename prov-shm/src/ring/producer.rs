//! The end of a ring that writes, and decides how large the ring is.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use weft_prov_util::channel::Frame;

use super::budget::Budget;
use super::layout::{HEADER, JUMP, LINE, LINE_PAYLOAD, Memory, footprint, sequence_word};

/// Lines this far ahead are prefetched, so that the misses of a burst overlap. The near distance is
/// for the start of a burst: the consumer's processor has read ahead, and taken those lines back.
const PREFETCH_NEAR: usize = 2 * LINE;
const PREFETCH_FAR: usize = 7 * LINE;

/// The largest frame that is prefetched whole. The processor sees to longer copies itself.
const PREFETCHED_FRAME: usize = 9 * LINE;

/// Each lap costs the producer a miss on the consumer's line. So the ring doubles once this many
/// laps have ended with the consumer behind, as they do in a stream.
const LAPS_BEFORE_GROWTH: u32 = 16;

/// Up to this size every lap counts towards growth. Beyond it a lap costs a ping-pong next to nothing.
const BUSY_SIZE: usize = 32 << 10;

/// Why a frame was not written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// There will be room once the consumer has read on.
    Full,
    /// The ring is empty and too small, and there are no pages to grow it with.
    NoMemory,
}

/// All of its positions are addresses.
pub struct Producer<M: Memory> {
    /// Where the next frame goes. The line here is always free, so a jump always fits.
    tail: usize,
    /// Below here a frame of one line needs no check: the line after it is free and clean.
    limit: usize,
    /// The number of the next frame.
    sequence: u32,
    /// Where the free space ended when the consumer's position was last read.
    free_until: usize,
    /// Where the ring ends at present.
    end: usize,
    /// Where the last jump led.
    jumped_to: usize,
    /// The lines below here are *clean*: they start with a sequence word of the previous lap. Any
    /// other line may hold old payload that the consumer would take for the next sequence word.
    clean_until: usize,
    /// The first line that this lap has not left clean.
    first_unclean: usize,
    streaming_laps: u32,
    /// Whether the ring has wrapped or grown since the last [`Self::trim`].
    is_busy: bool,
    budget: Arc<Budget>,
    memory: M,
}

impl<M: Memory> Producer<M> {
    pub fn new(memory: M, budget: Arc<Budget>) -> Self {
        let (start, end) = (memory.base() + M::START, memory.base() + M::MIN_END);
        Self {
            tail: start,
            limit: 0,
            sequence: 1,
            free_until: end,
            end,
            jumped_to: start,
            clean_until: start,
            first_unclean: usize::MAX,
            streaming_laps: 0,
            is_busy: false,
            budget,
            memory,
        }
    }

    /// Writes a frame. One of several lines must leave `spare` bytes free behind it, or a
    /// sixteenth of the ring if that is less.
    ///
    /// Even a refusal may have published a jump, which the consumer must read to make room.
    #[inline(always)]
    pub fn write(&mut self, frame: Frame, parts: [&[u8]; 2], spare: usize) -> Result<(), Refusal> {
        let len = parts[0].len() + parts[1].len();
        if !self.write_line(frame, parts) {
            self.reserve(footprint(len), spare)?;
            self.append(frame, parts, footprint(len));
            self.prefetch_frames(footprint(len));
        }
        Ok(())
    }

    /// Writes a frame, if it takes one line and that is known to be free.
    #[inline(always)]
    pub fn write_line(&mut self, frame: Frame, parts: [&[u8]; 2]) -> bool {
        let fits = parts[0].len() + parts[1].len() <= LINE_PAYLOAD && self.tail < self.limit;
        if fits {
            self.append(frame, parts, LINE);
            self.memory.prefetch_for_write::<PREFETCH_NEAR>(self.tail);
            self.memory.prefetch_for_write::<PREFETCH_FAR>(self.tail);
        }
        fits
    }

    #[inline(always)]
    fn append(&mut self, frame: Frame, parts: [&[u8]; 2], size: usize) {
        let at = self.tail;
        self.memory.write(at + HEADER, parts[0]);
        self.memory.write(at + HEADER + parts[0].len(), parts[1]);
        self.memory.store(at + 8, frame.words[0], Relaxed);
        self.memory.store(at + 16, frame.words[1], Relaxed);
        self.publish(at, frame.descriptor, at + size);
    }

    /// Prefetches for the frames that follow one of `size`, supposing that they are of that size too.
    #[inline]
    fn prefetch_frames(&self, size: usize) {
        if size <= PREFETCHED_FRAME {
            let third = self.tail + 2 * size;
            (third..third + size)
                .step_by(LINE)
                .for_each(|line| self.memory.prefetch_for_write::<0>(line));
        } else {
            // The line that the next frame will check for a stale header.
            self.memory.prefetch_for_read(self.tail + size);
            self.memory.prefetch_for_write::<PREFETCH_FAR>(self.tail);
        }
    }

    /// Starts taking the next frame's line from the consumer, which polls it. That is half of
    /// what a frame costs, and can overlap with building the frame. Call it as late as possible:
    /// the consumer takes back a line that is not written soon.
    #[inline(always)]
    pub fn prefetch(&self) {
        self.memory.prefetch_for_write::<0>(self.tail);
    }

    #[inline(always)]
    fn publish(&mut self, at: usize, descriptor: u32, next: usize) {
        let sequence = self.sequence;
        (self.tail, self.sequence) = (next, sequence.wrapping_add(1));
        // Release: pairs with the acquire in `Consumer::descriptor_at`.
        self.memory.store(at, sequence_word(sequence, descriptor), Release);
    }

    /// Sees to it that `size` bytes can be written at the tail.
    #[inline(never)]
    fn reserve(&mut self, size: usize, spare: usize) -> Result<(), Refusal> {
        let needed = size + LINE + spare.min((self.end - self.memory.base()) / 16);
        if self.tail + needed > self.free_until {
            self.make_room(needed)?;
        }
        self.clear_stale_header(self.tail + size);

        if size > LINE {
            self.first_unclean = self.first_unclean.min(self.tail + LINE);
        }
        self.limit = self.free_until.min(self.clean_until) - LINE;
        Ok(())
    }

    /// Makes sure that the line at `next` does not look like the frame after this one.
    fn clear_stale_header(&self, next: usize) {
        let expected = self.sequence.wrapping_add(1);
        if self.memory.load(next, Relaxed) as u32 == expected {
            self.memory.store(next, sequence_word(!expected, 0), Relaxed);
        }
    }

    /// Where the consumer says that it is. No lie can take the producer out of the ring.
    fn head(&self) -> usize {
        // Acquire: pairs with the release in `Consumer::release`.
        self.memory.base() + self.memory.consumed(Acquire).clamp(M::START, M::MAX_END)
    }

    #[cold]
    fn make_room(&mut self, needed: usize) -> Result<(), Refusal> {
        let (start, head) = (self.memory.base() + M::START, self.head());
        self.limit = 0;
        loop {
            // After a trim the consumer can be beyond the end, on its way to the start.
            let is_head_in_way = self.tail < head && head < self.end;
            self.free_until = if is_head_in_way { head } else { self.end };
            if self.tail + needed <= self.free_until {
                return Ok(());
            }
            self.is_busy = true;
            let is_empty = head == self.tail;
            // Before it has followed the last jump, the consumer may still need the start.
            let can_wrap = (self.jumped_to..=self.tail).contains(&head) && start + needed <= head;
            if can_wrap {
                let counts = !is_empty || self.end - self.memory.base() < BUSY_SIZE;
                self.streaming_laps = self.streaming_laps.saturating_add(counts.into());
                if self.streaming_laps < LAPS_BEFORE_GROWTH || !self.grow(false) {
                    self.jump(start);
                }
                continue;
            }
            // An empty ring grows whatever the budget, so that every link can make progress.
            let old_end = self.end;
            if !self.grow(is_empty) {
                return Err(if is_empty { Refusal::NoMemory } else { Refusal::Full });
            }
            if is_head_in_way {
                self.jump(old_end);
            }
        }
    }

    /// Doubles the ring, if it can.
    fn grow(&mut self, may_overdraw: bool) -> bool {
        let base = self.memory.base();
        let end = base + M::MAX_END.min(2 * (self.end - base));
        let is_allowed = end > self.end && (may_overdraw || self.budget.covers(end - self.end));
        if !is_allowed || !self.memory.populate(self.end..end) {
            return false;
        }
        self.budget.spend(end - self.end);
        (self.end, self.streaming_laps) = (end, 0);
        true
    }

    fn jump(&mut self, to: usize) {
        let offset = to - self.memory.base();
        self.first_unclean = self.first_unclean.min(self.tail + LINE);
        if offset == M::START {
            self.clean_until = std::mem::replace(&mut self.first_unclean, usize::MAX);
        }
        self.clear_stale_header(to);
        self.memory.store(self.tail + 8, offset as u64, Relaxed);
        self.publish(self.tail, JUMP, to);
        self.jumped_to = to;
    }

    /// Shrinks the ring to its first size, if it is empty and has not done a lap since the last call.
    pub fn trim(&mut self) {
        let base = self.memory.base();
        let (min_end, polled) = (base + M::MIN_END, self.tail);
        if std::mem::take(&mut self.is_busy) || self.end == min_end || self.head() != polled {
            return;
        }
        if polled >= min_end {
            self.jump(base + M::START);
            self.memory.discard(min_end..polled);
        }
        // The page that the consumer polls stays until the next trim.
        self.memory.discard(min_end.max(polled + LINE)..base + M::MAX_END);
        self.budget.refund(self.end - min_end);
        (self.end, self.free_until, self.limit) = (min_end, min_end, 0);
        self.clean_until = self.clean_until.min(min_end);
        self.streaming_laps = 0;
    }
}

impl<M: Memory> Drop for Producer<M> {
    fn drop(&mut self) {
        self.budget.refund(self.end - self.memory.base() - M::MIN_END);
    }
}
