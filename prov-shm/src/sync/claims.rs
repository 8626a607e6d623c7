//! How two sides divide one copy: the sink claims chunks from the front, the source from the back.
//!
//! Each side keeps to its own end, so a buffer that is used again stays in the same caches.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::atomic::AtomicU64;

const FAILED: u64 = 1 << 32;

/// The state of one copy that both sides work on.
#[derive(Default)]
#[repr(C, align(64))]
pub struct Slot {
    /// See [`pack`].
    claims: AtomicU64,
    /// How many of its chunks the source has reported, plus [`FAILED`] for each failure.
    reports: AtomicU64,
}

/// The chunks `front..back` are unclaimed. The generation tells one use of a slot from the next.
fn pack(generation: u32, front: u16, back: u16) -> u64 {
    u64::from(generation) << 32 | u64::from(front) << 16 | u64::from(back)
}

impl Slot {
    /// For the sink, once the slot's previous copy has an [outcome](Self::outcome).
    pub fn open(&self, generation: u32, chunks: u16) {
        self.reports.store(0, Relaxed);
        // The ring's release publishes both, with the put request.
        self.claims.store(pack(generation, 0, chunks), Relaxed);
    }

    /// For the sink: claims the first `count` of the chunks that it believes `unclaimed`, as far as
    /// they are. Returns `unclaimed` less the chunks that the source has claimed meanwhile.
    pub fn claim_front(&self, generation: u32, unclaimed: Range<u16>, count: u16) -> Range<u16> {
        let front = unclaimed.start.saturating_add(count);
        let claim = |claims: u64| Some(pack(generation, front.min(claims as u16), claims as u16));
        let (Ok(claims) | Err(claims)) = self.claims.fetch_update(AcqRel, Acquire, claim);
        unclaimed.start..(claims as u16).clamp(unclaimed.start, unclaimed.end)
    }

    /// For the source: claims the last free chunk, which it must then [report](Self::report).
    pub fn claim_back(&self, generation: u32) -> Option<u16> {
        let claim = |claims: u64| {
            let is_open =
                (claims >> 32) as u32 == generation && ((claims >> 16) as u16) < claims as u16;
            is_open.then(|| claims - 1)
        };
        self.claims.fetch_update(AcqRel, Acquire, claim).ok().map(|claims| claims as u16 - 1)
    }

    /// For the source: it has written a claimed chunk, or has given up on it.
    pub fn report(&self, success: bool) {
        // Release: pairs with the acquire in `outcome`.
        self.reports.fetch_add(if success { 1 } else { 1 + FAILED }, Release);
    }

    /// For the sink: whether the source's `chunks` all arrived, once it has reported them.
    pub fn outcome(&self, chunks: u16) -> Option<bool> {
        let reports = self.reports.load(Acquire);
        (reports as u32 >= chunks.into()).then_some(reports < FAILED)
    }
}
