//! An operation of a shared endpoint, for a task to await or a thread to wait for.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use super::state::{Locked, Owner};
use crate::wait::QUICK_POLLS;
use crate::{Buffer, Error, Failed, Pending};

/// An operation that has started. It is a future that works on any runtime, and a thread can also
/// [`wait`](Self::wait) for it. It owns its buffer `B`, and ends with a `T`.
///
/// Dropping it cancels it if that is still possible, and frees the buffer once Weft has let go. A
/// receive that has been matched by then takes its message with it. So where no message may be lost,
/// give `&mut operation` to a timeout or to `select!`, and then [`cancel`](Self::cancel) and await it.
#[must_use = "dropping it cancels it; await it, or detach it"]
pub struct Operation<B: Buffer, T = B> {
    owner: Arc<Owner>,
    /// An error if it was refused, and nothing once its outcome has been taken.
    started: Option<Result<Pending<B, T>, Failed<B>>>,
}

/// The buffer's memory stays where it is when the buffer moves.
impl<B: Buffer, T> Unpin for Operation<B, T> {}

impl<B: Buffer, T> Operation<B, T> {
    #[inline]
    pub(super) fn new(owner: Arc<Owner>, started: Result<Pending<B, T>, Failed<B>>) -> Self {
        Self { owner, started: Some(started) }
    }

    /// Reports now an error that kept it from starting, such as [`Error::Full`]. Otherwise that
    /// shows only as its outcome.
    #[inline]
    pub fn started(mut self) -> Result<Self, Failed<B>> {
        match self.started.take_if(|started| started.is_err()) {
            Some(Err(failed)) => Err(failed),
            _ => Ok(self),
        }
    }

    /// Lets it go on with nobody waiting for it. Only an error that kept it from starting is reported.
    pub fn detach(self) -> Result<(), Failed<B>> {
        self.started().map(|mut operation| operation.abandon(false))
    }

    /// Cancels it, on the terms of [`Endpoint::cancel_any`](crate::Endpoint::cancel_any). False if it
    /// is too late for that. Its outcome tells what has happened in either case.
    pub fn cancel(&self) -> bool {
        self.lock().is_some_and(|(mut endpoint, pending)| endpoint.cancel_any(pending))
    }

    /// Makes progress once, and says whether it has ended.
    #[inline]
    pub fn is_done(&self) -> bool {
        self.lock().is_none_or(|(mut endpoint, pending)| has_ended(&mut endpoint, pending))
    }

    /// Polls for its end as the future does, but leaves the outcome.
    pub fn poll_done(&self, context: &mut Context) -> Poll<()> {
        let Some((mut endpoint, pending)) = self.lock() else { return Poll::Ready(()) };
        if has_ended(&mut endpoint, pending) {
            return Poll::Ready(());
        }
        let number = endpoint.requests.context(&pending.request);
        endpoint.requests.wake_when_done(number, context.waker());
        self.owner.leave_to_driver(endpoint);
        Poll::Pending
    }

    /// Blocks until it has ended. It polls briefly, then sleeps, and never holds up other threads.
    #[inline]
    pub fn wait(mut self) -> Result<T, Failed<B>> {
        self.block(None, false);
        self.take_outcome()
    }

    /// Blocks for at most `timeout`. If it returns true, [`wait`](Self::wait) returns at once.
    #[must_use]
    #[inline]
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        self.block(Some(timeout), false)
    }

    /// The same, but a signal that this thread gets while it sleeps has it return early.
    #[must_use]
    #[inline]
    pub fn wait_interruptibly(&self, timeout: Duration) -> bool {
        self.block(Some(timeout), true)
    }

    #[inline]
    fn block(&self, timeout: Option<Duration>, is_interruptible: bool) -> bool {
        let Some((mut endpoint, pending)) = self.lock() else { return true };
        for _ in 0..if timeout == Some(Duration::ZERO) { 0 } else { QUICK_POLLS } {
            if endpoint.is_done(pending) {
                return true;
            }
            // The polls that follow deal with an error.
            let _ = endpoint.poll(1);
        }
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        while !has_ended(&mut endpoint, pending) {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left == Some(Duration::ZERO) {
                return false;
            }
            if endpoint.sleep(left) && is_interruptible {
                return false;
            }
            let Ok(again) = self.owner.state.lock() else { return true };
            endpoint = again;
        }
        true
    }

    /// `None` if there is nothing to wait for.
    #[inline]
    fn lock(&self) -> Option<(Locked<'_>, &Pending<B, T>)> {
        let pending = self.started.as_ref()?.as_ref().ok()?;
        Some((self.owner.state.lock().ok()?, pending))
    }

    /// It must have ended.
    #[inline]
    fn take_outcome(&mut self) -> Result<T, Failed<B>> {
        let pending = self.started.take().expect("an operation was polled after its end")?;
        match self.owner.state.lock() {
            Ok(mut endpoint) => endpoint.wait(pending).map_err(|failed| match failed.error {
                Error::Cancelled if endpoint.requests.is_closed() => {
                    Failed { error: Error::Closed, ..failed }
                }
                _ => failed,
            }),
            Err(error) => Err(Failed { error, buffer: pending.request.into_inherited_buffer() }),
        }
    }

    fn abandon(&mut self, cancels: bool) {
        let Some(Ok(pending)) = self.started.take() else { return };
        let Ok(mut endpoint) = self.owner.state.lock() else {
            return drop(pending.request.into_inherited_buffer());
        };
        if cancels && !has_ended(&mut endpoint, &pending) && endpoint.cancel_any(&pending) {
            // A cancelled receive then gives up its buffer before this returns.
            has_ended(&mut endpoint, &pending);
        }
        endpoint.requests.detach(pending.request);
        self.owner.leave_to_driver(endpoint);
    }
}

#[inline]
fn has_ended<B: Buffer, T>(endpoint: &mut Locked, pending: &Pending<B, T>) -> bool {
    // After an error the buffer is still in use, so all that a caller can do is to ask again.
    endpoint.is_done(pending) || (endpoint.progress().is_ok() && endpoint.is_done(pending))
}

impl<B: Buffer, T> Future for Operation<B, T> {
    type Output = Result<T, Failed<B>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Self::Output> {
        ready!(self.poll_done(context));
        Poll::Ready(self.take_outcome())
    }
}

impl<B: Buffer, T> Drop for Operation<B, T> {
    #[inline]
    fn drop(&mut self) {
        if self.started.is_some() {
            self.abandon(true);
        }
    }
}

impl<B: Buffer, T> fmt::Debug for Operation<B, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").finish_non_exhaustive()
    }
}
