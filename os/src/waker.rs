//! Waking a thread that sleeps on descriptors.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::Fd;

/// A descriptor that becomes readable when woken, at no cost unless someone has armed it.
#[derive(Debug)]
pub struct Waker {
    event: Fd,
    armed: AtomicBool,
}

impl Waker {
    /// A waker that is neither armed nor readable.
    pub fn new() -> io::Result<Self> {
        let event = Fd::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        Ok(Self { event, armed: AtomicBool::new(false) })
    }

    /// Forgets earlier wake-ups and asks for the next. Look for work after this, then sleep.
    pub fn arm(&self) {
        let _ = rustix::io::read(&self.event, &mut [0; 8]);
        self.armed.store(true, SeqCst);
    }

    /// Withdraws the request.
    pub fn disarm(&self) {
        self.armed.store(false, SeqCst);
    }

    /// Whether someone waits for it.
    pub fn is_armed(&self) -> bool {
        self.armed.load(SeqCst)
    }

    /// Makes the descriptor readable, if it is armed.
    pub fn wake(&self) {
        if self.is_armed() && self.armed.swap(false, SeqCst) {
            let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
        }
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

/// Sleeps until a descriptor is readable or the time is up, and says which are readable. `None` if
/// a signal handler has run.
pub fn wait_readable<'a>(
    fds: impl Iterator<Item = BorrowedFd<'a>>,
    timeout: Option<Duration>,
) -> Option<impl Iterator<Item = bool>> {
    let mut fds: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    let was_interrupted = poll(&mut fds, timeout.as_ref()) == Err(rustix::io::Errno::INTR);
    (!was_interrupted).then(|| fds.into_iter().map(|fd| !fd.revents().is_empty()))
}
