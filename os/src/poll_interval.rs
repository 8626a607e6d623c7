//! Deciding when a polling loop should do something that costs too much for every poll.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// Due after so many polls.
#[derive(Default)]
pub struct PollInterval {
    left: u32,
}

impl PollInterval {
    /// Counts a poll. Once due it stays so until [`Self::skip`].
    #[inline(always)]
    pub fn is_due(&mut self) -> bool {
        let is_due = self.left == 0;
        self.count(1);
        is_due
    }

    /// Counts polls that did not ask.
    #[inline(always)]
    pub fn count(&mut self, polls: u32) {
        self.left = self.left.saturating_sub(polls);
    }

    /// Lets this many polls go by.
    #[inline]
    pub fn skip(&mut self, polls: u32) {
        self.left = polls;
    }

    /// The polls that will go by before it is due.
    #[inline]
    pub fn left(&self) -> u32 {
        self.left
    }
}

/// The clock that the kernel advances every few milliseconds, and that is a plain read of memory.
#[derive(Default)]
pub struct CoarseClock {
    seen: i64,
}

impl CoarseClock {
    /// Whether it has ticked since the last [`Self::take_tick`].
    #[inline]
    pub fn has_ticked(&self) -> bool {
        Self::now() != self.seen
    }

    /// How far it has moved since the last call, which is zero unless it has ticked.
    #[inline]
    pub fn take_tick(&mut self) -> Duration {
        let now = Self::now();
        Duration::from_nanos(now.abs_diff(std::mem::replace(&mut self.seen, now)))
    }

    #[inline(never)]
    fn now() -> i64 {
        let now = clock_gettime(ClockId::MonotonicCoarse);
        now.tv_sec * 1_000_000_000 + now.tv_nsec
    }
}
