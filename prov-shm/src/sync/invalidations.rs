//! A seqlock by which a source takes its buffers back without waiting for the sink.
//!
//! A remote descriptor carries the count at which it was made. The sink reads the buffer, and keeps
//! the bytes only if the count is still the same afterwards.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::atomic::{AtomicU32, fence};

#[derive(Default)]
#[repr(transparent)]
pub struct Invalidations(AtomicU32);

impl Invalidations {
    pub fn count(&self) -> u32 {
        self.0.load(Relaxed)
    }

    /// For the source: voids every descriptor made so far. Its buffers may then be reused.
    pub fn invalidate(&self) {
        self.0.fetch_add(1, Relaxed);
        // Pairs with the fence in `is_still`. No ordering on the increment itself would keep the
        // application's later stores to the buffer behind it on aarch64.
        fence(SeqCst);
    }

    /// For the sink: whether what it has read so far, by a descriptor made at `count`, is good.
    pub fn is_still(&self, count: u32) -> bool {
        fence(SeqCst);
        self.count() == count
    }
}
