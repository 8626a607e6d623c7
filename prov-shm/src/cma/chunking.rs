//! How a copy is cut into chunks. Both sides work that out from its length.

use std::ops::Range;

/// Chunks this small are worth a system call, and this large still balance the two sides.
const CHUNK: Range<usize> = 16 << 10..256 << 10;

/// The source starts later than the sink, and has the gate to pass. So its chunk, the last, is
/// shorter by the bytes that the sink copies meanwhile.
const PUT_COST: usize = 16 << 10;

/// How a copy of `len` bytes is cut.
#[derive(Clone, Copy)]
pub struct Chunking {
    pub len: usize,
    chunk: usize,
}

impl Chunking {
    pub fn of(len: usize) -> Self {
        let pairs = len.div_ceil(2 * CHUNK.end).clamp(1, usize::from(u16::MAX / 2));
        let chunk = len.saturating_add(PUT_COST).div_ceil(2 * pairs);
        Self { len, chunk: chunk.next_multiple_of(4096).max(CHUNK.start) }
    }

    /// One chunk, for a copy that is not shared.
    pub fn whole(len: usize) -> Self {
        Self { len, chunk: len.max(1) }
    }

    pub fn chunks(self) -> u16 {
        self.len.div_ceil(self.chunk) as u16
    }

    pub fn range(self, chunk: u16) -> Range<usize> {
        let start = self.len.min(usize::from(chunk) * self.chunk);
        start..self.len.min(start + self.chunk)
    }
}
