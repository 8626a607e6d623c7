//! Operations under way, and the ways to wait for them.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use weft_fabric::Polled;

use crate::requests::{Entry, Request};
use crate::{Buffer, Endpoint, Error, Failed, Message};

/// A wait looks this often before it reads a clock, which would delay a prompt answer.
pub(crate) const QUICK_POLLS: u32 = 128;

/// How long a wait pauses when it cannot get the descriptor that it would sleep on.
pub(crate) const RETRY_DELAY: Duration = Duration::from_millis(1);

/// An operation under way. It owns its buffer `B`, and [`Endpoint::wait`] turns it into a `T`.
///
/// If it is dropped, a receive is cancelled at the endpoint's next call, unless it has its message
/// by then. Any other operation goes on. The endpoint frees the buffer afterwards.
#[must_use = "wait for it to get the buffer back, and to learn whether it worked"]
pub struct Pending<B: Buffer, T = B> {
    pub(crate) request: Request<B>,
    output: fn(B, Message) -> T,
}

impl<B: Buffer> Pending<B> {
    #[inline]
    pub(crate) fn of_buffer(request: Request<B>) -> Self {
        Self { request, output: |buffer, _| buffer }
    }
}

impl<B: Buffer> Pending<B, (B, Message)> {
    #[inline]
    pub(crate) fn of_message(request: Request<B>) -> Self {
        Self { request, output: |buffer, message| (buffer, message) }
    }
}

impl Pending<(), Message> {
    pub(crate) fn of_envelope(request: Request<()>) -> Self {
        Self { request, output: |(), message| message }
    }
}

impl<B: Buffer, T> fmt::Debug for Pending<B, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}

impl Endpoint {
    /// Waits for an operation to end, and gives its buffer back. It polls briefly, then sleeps.
    #[inline(always)]
    pub fn wait<B: Buffer, T>(&mut self, pending: Pending<B, T>) -> Result<T, Failed<B>> {
        let driven = self.drive(self.requests.context(&pending.request), None);
        // This fails only in a forked child, whose copy of the buffer nothing else can touch.
        let (entry, buffer) = self.requests.close(pending.request);
        match (entry, driven) {
            (Entry::Done(Ok(message)), _) => Ok((pending.output)(buffer, message)),
            (Entry::Done(Err(entry)), _) => Err(Failed { error: Error::of_entry(&entry), buffer }),
            (_, Err(error)) => Err(Failed { error, buffer }),
            _ => unreachable!("a wait with no deadline ends with its operation"),
        }
    }

    /// Waits at most `timeout` for an operation to end. If it returns true,
    /// [`wait`](Self::wait) returns at once.
    #[must_use]
    pub fn wait_timeout<B: Buffer, T>(
        &mut self,
        pending: &Pending<B, T>,
        timeout: Duration,
    ) -> bool {
        let deadline = Instant::now().checked_add(timeout);
        self.drive(self.requests.context(&pending.request), deadline).unwrap_or(true)
    }

    /// Whether an operation is known to have ended. This makes no [`progress`](Self::progress).
    #[inline]
    pub fn is_done<B: Buffer, T>(&self, pending: &Pending<B, T>) -> bool {
        self.requests.is_done(self.requests.context(&pending.request))
    }

    /// Advances every transfer and serves peers' accesses to regions, without waiting.
    pub fn progress(&mut self) -> Result<(), Error> {
        while self.poll(usize::MAX)? == Polled::Error {}
        Ok(())
    }

    /// Makes progress until an operation ends or the time is up, asleep while there is nothing to
    /// do. Returns at once if one has ended since the last sleep.
    pub fn sleep(&mut self, timeout: Option<Duration>) -> Result<(), Error> {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        self.progress()?;
        while !std::mem::take(&mut self.requests.has_news) && self.block(deadline)? {}
        Ok(())
    }

    /// Whether the caller may now sleep until the endpoint's [descriptor](AsFd) is readable.
    ///
    /// If not, an operation may have ended: check with [`is_done`](Self::is_done), then ask again.
    /// Ask again after waking, too, and after any other call. A message is sure to wake the
    /// sleeper only if a receive is posted for it.
    pub fn prepare_to_sleep(&mut self) -> Result<bool, Error> {
        self.progress()?;
        if std::mem::take(&mut self.requests.has_news) {
            return Ok(false);
        }
        self.queue.try_wait(&self.descriptor).map_err(Error::refused)
    }

    /// Makes progress until the operation with `context` has ended. False if time ran out first.
    #[inline]
    pub(crate) fn drive(
        &mut self,
        context: usize,
        deadline: Option<Instant>,
    ) -> Result<bool, Error> {
        let mut polls = if deadline.is_some() { 0 } else { QUICK_POLLS };
        while !self.requests.is_done(context) {
            if polls > 0 {
                polls -= 1;
                self.poll(1)?;
            } else if !self.block(deadline)? {
                break;
            }
        }
        Ok(self.requests.is_done(context))
    }

    #[inline]
    pub(crate) fn poll(&mut self, most: usize) -> Result<Polled, Error> {
        self.see_to_dropped_handles()?;
        let polled = self.queue.read(most, |done| self.requests.succeed(done));
        self.take_error(polled.map_err(Error::refused)?)
    }

    /// Sleeps until something has ended. False once the deadline has passed.
    #[inline(never)]
    fn block(&mut self, deadline: Option<Instant>) -> Result<bool, Error> {
        self.see_to_dropped_handles()?;
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let each = |done| self.requests.succeed(done);
        match self.queue.read_blocking(usize::MAX, timeout, self.domain.wakers(), || false, each) {
            Ok(polled) => _ = self.take_error(polled)?,
            Err(weft_fabric::Error::Interrupted) => {}
            Err(error) if self.domain.is_inherited() => return Err(Error::refused(error)),
            // Giving up would hand back a buffer that is still in use.
            Err(_) => thread::sleep(RETRY_DELAY),
        }
        Ok(deadline.is_none_or(|deadline| Instant::now() < deadline))
    }

    #[inline]
    fn see_to_dropped_handles(&mut self) -> Result<(), Error> {
        if self.requests.has_dropped() { self.call(|_| Ok(())) } else { Ok(()) }
    }

    #[inline]
    fn take_error(&mut self, polled: Polled) -> Result<Polled, Error> {
        if polled == Polled::Error {
            let entry = self.queue.take_error().map_err(Error::refused)?;
            entry.into_iter().for_each(|entry| self.requests.fail(entry));
        }
        Ok(polled)
    }
}

/// A descriptor for `poll`, `epoll` or an async runtime. See [`Endpoint::prepare_to_sleep`].
impl AsFd for Endpoint {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}
