//! Learning that a thread has stopped polling, without waking another thread while it has not.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use crate::Fd;

/// A descriptor that becomes readable at most one period after it was last [reset](Self::reset).
pub struct Watchdog {
    timer: Fd,
    period: Duration,
    created: Instant,
    /// Nanoseconds from `created` at which the timer is next worth setting.
    next_reset: AtomicU64,
}

impl Watchdog {
    /// One that is not running yet.
    pub fn new(period: Duration) -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = Fd::new(time::timerfd_create(TimerfdClockId::Monotonic, flags)?);
        Ok(Self { timer, period, created: Instant::now(), next_reset: AtomicU64::new(0) })
    }

    /// Puts the expiry off, to at least a quarter of the period from `now`. Most calls make no
    /// system call.
    #[inline(never)]
    pub fn reset(&self, now: Instant) {
        let now = now - self.created;
        if now.as_nanos() as u64 >= self.next_reset.load(Relaxed) {
            self.next_reset.store((now + self.period * 3 / 4).as_nanos() as u64, Relaxed);
            let it_value = self.period.try_into().unwrap_or_default();
            let time = Itimerspec { it_interval: Default::default(), it_value };
            let _ = time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &time);
        }
    }

    /// Whether it has expired since the last call, and not been reset since.
    pub fn take_expiry(&self) -> bool {
        rustix::io::read(&self.timer, &mut [0; 8]).is_ok()
    }
}

impl AsFd for Watchdog {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }
}
