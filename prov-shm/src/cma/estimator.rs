//! Whether a buffer of mid size is quicker through the ring or by CMA.
//!
//! The ring moves each cache line between two cores. That costs ten times as much between some cores
//! as between others, and processes migrate, so each sender keeps timing its own writes.

use std::ops::Range;
use std::time::Duration;

/// Shorter buffers always take the ring, and longer ones never.
pub const MID_SIZE: Range<usize> = 6 << 10..(64 << 10) + 1;

/// What a copy by CMA takes, in nanoseconds. It varies far less than the ring.
const CMA_PER_COPY: usize = 1000;
const CMA_PER_KIB: usize = 60;

const WRITES_PER_TIMING: u32 = 8;

/// Every so often a buffer takes the ring anyway, to see whether that has become quicker.
const COPIES_PER_TRIAL: u32 = 128;

pub struct ThresholdEstimator {
    /// Nanoseconds, as a running mean.
    ring_per_kib: usize,
    writes: u32,
    copies: u32,
}

impl Default for ThresholdEstimator {
    fn default() -> Self {
        Self { ring_per_kib: 4 * CMA_PER_KIB, writes: 0, copies: 0 }
    }
}

impl ThresholdEstimator {
    pub fn prefers_ring(&mut self, len: usize) -> bool {
        if !MID_SIZE.contains(&len) {
            return len < MID_SIZE.start;
        }
        let kib = len >> 10;
        if kib * self.ring_per_kib < CMA_PER_COPY + kib * CMA_PER_KIB {
            return true;
        }
        self.copies = (self.copies + 1) % COPIES_PER_TRIAL;
        if self.copies == 0 {
            self.writes = WRITES_PER_TIMING - 1;
        }
        self.copies == 0
    }

    /// Whether the long write that comes next should be timed.
    pub fn wants_timing(&mut self) -> bool {
        self.writes = (self.writes + 1) % WRITES_PER_TIMING;
        self.writes == 0
    }

    pub fn record(&mut self, len: usize, took: Duration) {
        // A write that was interrupted says little.
        let most = 2 * self.ring_per_kib.clamp(CMA_PER_KIB, CMA_PER_COPY);
        let per_kib = (1024 * took.as_nanos() / len as u128).min(most as u128) as usize;
        self.ring_per_kib = (3 * self.ring_per_kib + per_kib) / 4;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1,000 buffers take a ring of this speed, once the estimator has had time to settle.
    fn through_ring(estimator: &mut ThresholdEstimator, kib: usize, nanos_per_kib: usize) -> usize {
        let send = |_: &usize| {
            let is_ring = estimator.prefers_ring(kib << 10);
            if is_ring && estimator.wants_timing() {
                estimator.record(kib << 10, Duration::from_nanos((kib * nanos_per_kib) as u64));
            }
            is_ring
        };
        (0..5000).filter(send).filter(|&sent| sent >= 4000).count()
    }

    #[test]
    fn follows_the_speed_of_the_ring() {
        let estimator = &mut ThresholdEstimator::default();
        for _ in 0..2 {
            assert_eq!(through_ring(estimator, 64, 30), 1000);
            assert_eq!(through_ring(estimator, 65, 30), 0);
            assert!(through_ring(estimator, 64, 100) < 10);
            assert_eq!(through_ring(estimator, 16, 100), 1000);
            assert!(through_ring(estimator, 16, 300) < 10);
        }
    }

    #[test]
    fn is_not_swayed_by_one_interruption() {
        let estimator = &mut ThresholdEstimator::default();
        through_ring(estimator, 64, 30);
        estimator.record(8 << 10, Duration::from_secs(1));
        assert!(estimator.prefers_ring(64 << 10));
    }
}
