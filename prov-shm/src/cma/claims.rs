//! How two sides divide one copy: the sink claims chunks from the front, the source from the back.
//!
//! Each side keeps to its own end, so a buffer that is used again stays in the same caches.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::segment::Slot;

/// Chunks this small are worth a system call, and this large still balance the two sides.
const CHUNK: Range<usize> = 16 << 10..256 << 10;

const FAILED: u64 = 1 << 32;

/// How a copy of `len` bytes is cut.
#[derive(Clone, Copy)]
pub struct Chunking {
    pub len: usize,
    chunk: usize,
}

impl Chunking {
    pub fn of(len: usize) -> Self {
        let pairs = len.div_ceil(2 * CHUNK.end).clamp(1, usize::from(u16::MAX / 2));
        Self { len, chunk: len.div_ceil(2 * pairs).next_multiple_of(4096).max(CHUNK.start) }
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

/// The chunks `front..back` are unclaimed. The generation tells one use of a slot from the next.
fn pack(generation: u32, front: u16, back: u16) -> u64 {
    u64::from(generation) << 32 | u64::from(front) << 16 | u64::from(back)
}

impl Slot {
    pub fn open(&self, generation: u32, chunks: u16) {
        self.put_chunks.store(0, Relaxed);
        // The ring's release publishes both, with the request for help.
        self.claims.store(pack(generation, 0, chunks), Relaxed);
    }

    /// For the sink: claims the chunks `front..end` as far as they are free. Returns where the
    /// source's chunks begin, as far as is known.
    pub fn claim_front(&self, generation: u32, end: u16) -> u16 {
        let claim = |claims: u64| Some(pack(generation, end.min(claims as u16), claims as u16));
        self.claims.fetch_update(AcqRel, Acquire, claim).unwrap_or_else(|claims| claims) as u16
    }

    /// For the source: claims the last free chunk.
    pub fn claim_back(&self, generation: u32) -> Option<u16> {
        let claim = |claims: u64| {
            let is_open =
                (claims >> 32) as u32 == generation && ((claims >> 16) as u16) < claims as u16;
            is_open.then(|| claims - 1)
        };
        self.claims.fetch_update(AcqRel, Acquire, claim).ok().map(|claims| claims as u16 - 1)
    }

    /// For the source: a claimed chunk is settled. After a failure it claims no more.
    pub fn report(&self, success: bool) {
        // Release: pairs with the acquire in `outcome`.
        self.put_chunks.fetch_add(if success { 1 } else { 1 + FAILED }, Release);
    }

    /// For the sink: whether the source's `chunks` all arrived, once it has settled them.
    pub fn outcome(&self, chunks: u16) -> Option<bool> {
        let put_chunks = self.put_chunks.load(Acquire);
        (put_chunks as u32 >= chunks.into()).then_some(put_chunks < FAILED)
    }
}
