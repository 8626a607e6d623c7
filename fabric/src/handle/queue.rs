//! Reading a completion queue.

use std::time::Duration;

use weft_os::Lock;

use super::member::{Handle, closed};
use super::wait::{self, Wakers};
use super::wait_object::WaitObject;
use crate::cq::{CompletionQueue, Polled};
use crate::link::Progress;
use crate::transport::Transport;
use crate::worker::Worker;
use crate::{Completion, ErrorEntry, Result};

/// A reader that finds completions waiting makes no progress, but not more often than this in a row.
const MOST_SKIPPED_POLLS: u32 = 64;

/// A completion queue. It has no size: it grows rather than lose an entry.
pub type QueueHandle<T> = Handle<T, CompletionQueue>;

impl<T: Transport> QueueHandle<T> {
    /// An empty queue.
    pub fn open() -> Self {
        let mut worker = Worker::default();
        let key = worker.reports.queues.insert(CompletionQueue::default());
        Self { worker: Lock::new(worker), key }
    }

    /// Frees a queue to which no endpoint is bound.
    pub fn close(&self) -> Result<()> {
        self.worker.lock()?.reports.queues.remove(&self.key);
        Ok(())
    }

    /// Makes progress, and hands `each` up to `most` completions.
    #[inline(always)]
    pub fn read(&self, most: usize, each: impl FnMut(Completion)) -> Result<Polled> {
        let mut guard = self.worker.lock()?;
        let worker = &mut *guard;
        let queue = worker.reports.queues.get_mut(&self.key).ok_or_else(closed)?;
        let has_enough = (1..=queue.len()).contains(&most) && !queue.error_is_next();
        let mut worked = false;
        if has_enough && worker.skipped_polls < MOST_SKIPPED_POLLS && !worker.reports.is_flush_due {
            worker.skipped_polls += 1;
        } else {
            worked = worker.progress().contains(Progress::WORKED);
        }
        let polled = worker.reports.queues.get_mut(&self.key).ok_or_else(closed)?.read(most, each);
        // An error entry counts as idle, since that is all that a caller who peeks in a loop sees.
        Worker::end_poll(guard, &self.worker, !worked && !matches!(polled, Polled::Read(1..)));
        Ok(polled)
    }

    /// Like [`Self::read`], but sleeps until there is an entry, the time is up, or `stop` says so
    /// after a [`Self::wake`].
    pub fn read_blocking(
        &self,
        most: usize,
        timeout: Option<Duration>,
        wakers: &Wakers,
        stop: impl Fn() -> bool,
        mut each: impl FnMut(Completion),
    ) -> Result<Polled> {
        let polled = wait::until(&self.worker, timeout, wakers, |reports, waker| {
            let queue = reports.queues.get_mut(&self.key).ok_or_else(closed)?;
            let has_news = queue.len() > 0;
            let polled = queue.read(most, &mut each);
            waker.into_iter().for_each(|waker| queue.sleepers.add(waker));
            Ok((has_news || stop()).then_some(polled))
        });
        Ok(polled?.unwrap_or(Polled::Read(0)))
    }

    /// Whether the caller may sleep on `object` without missing an entry. If not, it must read the
    /// queue and ask again.
    pub fn try_wait(&self, object: &WaitObject) -> Result<bool> {
        wait::try_wait(&self.worker, object, |reports, waker| {
            let queue = reports.queues.get_mut(&self.key).ok_or_else(closed)?;
            queue.sleepers.add(waker);
            Ok(queue.len() == 0)
        })
    }

    /// Wakes whoever sleeps on the queue, so that they look at their reason to stop.
    pub fn wake(&self) -> Result<()> {
        self.with(|queue| queue.sleepers.wake())
    }

    /// Takes the next entry if it is an error entry.
    pub fn take_error(&self) -> Result<Option<ErrorEntry>> {
        self.with(CompletionQueue::pop_error)
    }

    /// Whether an entry is waiting. This makes no progress.
    pub fn has_entries(&self) -> Result<bool> {
        self.with(|queue| queue.len() > 0)
    }

    fn with<R>(&self, call: impl FnOnce(&mut CompletionQueue) -> R) -> Result<R> {
        self.worker.lock()?.reports.queues.get_mut(&self.key).map(call).ok_or_else(closed)
    }
}
