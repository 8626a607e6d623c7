//! Deciding when a polling loop should do something that is too dear for every pass.

use rustix::time::{ClockId, clock_gettime};

/// The clock is looked at once in this many passes.
const POLLS_PER_EPOLL: u32 = 8;

/// Due after so many passes, or after a few milliseconds for a caller that polls seldom.
#[derive(Default)]
pub struct PollInterval {
    left: u32,
    tick: i64,
}

impl PollInterval {
    /// Counts a pass. Once due it stays so until [`Self::skip`].
    #[inline(always)]
    pub fn is_due(&mut self) -> bool {
        if self.left == 0 {
            return true;
        }
        self.left -= 1;
        self.left.is_multiple_of(POLLS_PER_EPOLL) && self.clock_has_ticked()
    }

    /// Lets this many passes go by.
    #[inline]
    pub fn skip(&mut self, passes: u32) {
        self.left = passes;
    }

    /// The coarse clock is a plain read of memory.
    #[inline(never)]
    fn clock_has_ticked(&mut self) -> bool {
        let now = clock_gettime(ClockId::MonotonicCoarse).tv_nsec;
        std::mem::replace(&mut self.tick, now) != now
    }
}
