//! The lock of a worker, which keeps the general path and the inline path apart.

use std::time::Instant;

use weft_os::{BiasGuard, Guard, Lock, LockError};

use super::state::Worker;
use super::yield_backoff;
use crate::Result;
use crate::transport::Transport;

/// A handle to a worker. Clones share the worker, as do locks that were joined.
pub struct WorkerLock<T>(Lock<Worker<T>>);

type Locked<'a, T> = std::result::Result<Guard<'a, Worker<T>>, LockError>;

impl<T: Transport> WorkerLock<T> {
    pub fn new(worker: Worker<T>) -> Self {
        Self(Lock::new(worker))
    }

    /// Locks for the inline path, if this is the thread that uses the worker.
    #[inline(always)]
    pub fn try_lock_inline(&self) -> Option<BiasGuard<'_, Worker<T>>> {
        self.0.try_lock_biased()
    }

    /// Locks for a call of the application's on the general path.
    #[inline(always)]
    pub fn lock(&self) -> Locked<'_, T> {
        self.0.lock().map(suspend_inline_polls)
    }

    /// Locks for a thread that only visits.
    pub fn lock_unbiased(&self, deadline: Option<Instant>) -> Locked<'_, T> {
        self.0.lock_unbiased(deadline).map(suspend_inline_polls)
    }

    /// Makes one worker of two, if they are not one already.
    pub fn join(&self, other: &Self) -> Result<()> {
        Ok(self.0.join(&other.0, |kept, absorbed| {
            kept.inline_polls.suspend();
            kept.absorb(absorbed);
        })?)
    }

    /// Unlocks after a general poll, and yields the core if polls have been idle for a while.
    #[inline(always)]
    pub fn end_poll(&self, mut worker: Guard<Worker<T>>, was_idle: bool) {
        worker.yield_backoff.count_polls(1, was_idle.into());
        if worker.yield_backoff.is_due() {
            drop(worker);
            self.yield_core();
        }
    }

    #[cold]
    fn yield_core(&self) {
        let outcome = yield_backoff::yield_core();
        if let Ok(mut worker) = self.lock() {
            worker.yield_backoff.adapt(outcome);
        }
    }
}

impl<T> Clone for WorkerLock<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

#[inline(always)]
fn suspend_inline_polls<T>(mut worker: Guard<Worker<T>>) -> Guard<Worker<T>> {
    worker.inline_polls.suspend();
    worker
}
