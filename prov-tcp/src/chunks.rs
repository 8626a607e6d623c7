//! Chunks are numbered in each direction of a session, and may arrive in any order and more than once.

use std::collections::VecDeque;
use std::time::Instant;

use weft_fabric::Cause;

use crate::memory::Payload;
use crate::record::ChunkHead;

/// A chunk is sent only once all are acknowledged that came this many before it.
const WINDOW: usize = u128::BITS as usize;

/// The numbers of the chunks that have arrived.
#[derive(Clone, Copy, Default)]
pub struct Arrived {
    /// All before this one have.
    pub next: u64,
    /// A bit for that one, and for each after it.
    pub later: u128,
}

impl Arrived {
    pub fn contains(&self, number: u64) -> bool {
        number
            .checked_sub(self.next)
            .is_none_or(|at| at < WINDOW as u64 && self.later >> at & 1 == 1)
    }

    /// Fails for a chunk that its sender may not have sent yet.
    pub fn check(&self, number: u64) -> Result<(), Cause> {
        if number.saturating_sub(self.next) < WINDOW as u64 { Ok(()) } else { Err(Cause::Protocol) }
    }

    /// Adds a number that has been [checked](Self::check).
    pub fn insert(&mut self, number: u64) {
        if let Some(at) = number.checked_sub(self.next) {
            self.later |= 1 << at;
            let run = self.later.trailing_ones();
            (self.next, self.later) = (self.next + u64::from(run), self.later.unbounded_shr(run));
        }
    }
}

/// A chunk that the peer has not acknowledged.
pub struct Chunk {
    pub key: u64,
    pub offset: usize,
    pub len: usize,
    /// See [`ChunkHead::after`].
    pub after: u64,
    pub payload: Payload,
    /// The connection that carries it, unless it waits for one.
    pub slot: Option<usize>,
    /// The offset in that connection at which it ends.
    pub end: u64,
    /// When it was lent, if a send waits for nothing but its return.
    pub awaited_since: Option<Instant>,
}

impl Chunk {
    pub fn head(&self, number: u64) -> ChunkHead {
        ChunkHead::new(number, self.after, (self.key, self.offset, self.payload.bytes().len()))
    }
}

/// The sender's chunks, from the oldest that is unacknowledged.
#[derive(Default)]
pub struct Unacknowledged {
    first: u64,
    chunks: VecDeque<Option<Chunk>>,
}

impl Unacknowledged {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.chunks.len() == WINDOW
    }

    /// Adds a chunk, and returns its number.
    pub fn push(&mut self, chunk: Chunk) -> u64 {
        self.chunks.push_back(Some(chunk));
        self.numbers().end - 1
    }

    /// The numbers that may be in use.
    pub fn numbers(&self) -> std::ops::Range<u64> {
        self.first..self.first + self.chunks.len() as u64
    }

    pub fn get(&mut self, number: u64) -> Option<&mut Chunk> {
        self.chunks.get_mut(number.checked_sub(self.first)? as usize)?.as_mut()
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, &Chunk)> {
        self.numbers()
            .zip(&self.chunks)
            .filter_map(|(number, chunk)| Some((number, chunk.as_ref()?)))
    }

    pub fn remove(&mut self, number: u64) -> Option<Chunk> {
        let chunk = self.chunks.get_mut(number.checked_sub(self.first)? as usize)?.take();
        while self.chunks.pop_front_if(|chunk| chunk.is_none()).is_some() {
            self.first += 1;
        }
        chunk
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_whole_window_may_arrive_backwards() {
        let mut arrived = Arrived::default();
        assert_eq!((arrived.check(127), arrived.check(128)), (Ok(()), Err(Cause::Protocol)));
        for number in (0..128).rev() {
            assert!(!arrived.contains(number) && arrived.next == 0);
            arrived.insert(number);
            assert!(arrived.contains(number));
        }
        arrived.insert(5);
        assert_eq!((arrived.next, arrived.later, arrived.contains(u64::MAX)), (128, 0, false));
    }
}
