//! Keeps pollers from starving each other when there are more of them than cores.

use std::ops::{Range, RangeInclusive};
use std::time::{Duration, Instant};

/// Idle polls between yields: while other threads take the core, and while none does.
const INTERVAL: RangeInclusive<u32> = 4..=2048;

/// A yield that took this long may have let another poller run. One that took longer gave a whole
/// time slice to a thread that computes, which costs too much to do at the first idle moment.
const SWITCH: Range<Duration> = Duration::from_micros(1)..Duration::from_micros(300);

#[derive(Default)]
pub struct YieldBackoff {
    idle_polls: u32,
    interval: u32,
    preemptions: i64,
}

/// The thread's count of preemptions, if the yield may have let another poller run.
pub struct Outcome(Option<i64>);

pub fn yield_core() -> Outcome {
    let start = Instant::now();
    std::thread::yield_now();
    Outcome(SWITCH.contains(&start.elapsed()).then(weft_os::preemptions))
}

impl YieldBackoff {
    /// Counts `polls`, of which the last `idle_at_end` did nothing.
    #[inline(always)]
    pub fn count_polls(&mut self, polls: u32, idle_at_end: u32) {
        self.idle_polls = idle_at_end + if idle_at_end == polls { self.idle_polls } else { 0 };
    }

    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.idle_polls > self.interval
    }

    /// The idle polls that may go by before a yield is due.
    #[inline(always)]
    pub fn polls_left(&self) -> u32 {
        self.interval.saturating_sub(self.idle_polls)
    }

    /// Yields sooner next time if another poller took the core, and later if not.
    pub fn adapt(&mut self, Outcome(preemptions): Outcome) {
        // A busy kernel can take as long without running anyone else.
        let was_taken =
            preemptions.is_some_and(|now| std::mem::replace(&mut self.preemptions, now) != now);
        let next = if was_taken { self.interval / 8 } else { self.interval * 4 };
        (self.idle_polls, self.interval) = (0, next.clamp(*INTERVAL.start(), *INTERVAL.end()));
    }
}
