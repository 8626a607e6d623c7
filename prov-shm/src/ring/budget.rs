//! The memory that one endpoint's rings may grow by, and the timer that has it given back.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use weft_os::Fd;

const TRIM_INTERVAL: Duration = Duration::from_millis(500);

/// Its descriptor becomes readable at intervals for as long as any ring has grown.
pub struct Budget {
    limit: usize,
    /// Atomic only so that rings can share it. The endpoint's lock orders every access.
    used: AtomicUsize,
    timer: Fd,
}

impl Budget {
    pub fn new(limit: usize) -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = Fd::new(time::timerfd_create(TimerfdClockId::Monotonic, flags)?);
        Ok(Self { limit, used: AtomicUsize::new(0), timer })
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub fn covers(&self, bytes: usize) -> bool {
        self.used() + bytes <= self.limit
    }

    pub fn spend(&self, bytes: usize) {
        if self.used.fetch_add(bytes, Relaxed) == 0 {
            self.set_timer(TRIM_INTERVAL);
        }
    }

    pub fn refund(&self, bytes: usize) {
        self.used.fetch_sub(bytes, Relaxed);
    }

    /// Call after the rings have been trimmed, to make the descriptor unreadable again.
    pub fn restart_timer(&self) {
        self.set_timer(if self.used() > 0 { TRIM_INTERVAL } else { Duration::ZERO });
    }

    /// A delay of zero stops the timer.
    fn set_timer(&self, delay: Duration) {
        let it_value = delay.try_into().unwrap_or_default();
        let time = Itimerspec { it_interval: Default::default(), it_value };
        let _ = time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &time);
    }
}

impl AsFd for Budget {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }
}
