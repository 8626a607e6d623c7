//! Reading a completion queue.

use std::time::Duration;

use weft_os::BiasGuard;

use super::member::{Handle, closed};
use super::wait::{self, Wakers};
use super::wait_object::WaitObject;
use crate::cq::{CompletionQueue, Polled};
use crate::link::Progress;
use crate::transport::Transport;
use crate::worker::{FirstLook, Worker, WorkerLock};
use crate::{Completion, ErrorEntry, Result};

/// A completion queue. It has no size: it grows rather than lose an entry.
pub type QueueHandle<T> = Handle<T, CompletionQueue>;

/// What [`QueueHandle::start_read`] has found.
pub enum ReadStart<'a, T> {
    /// The read is over, and there is nothing.
    Empty,
    /// It goes on with [`QueueHandle::read_small`], which takes both values.
    Arrival(InlineRead<'a, T>, usize),
    /// It goes on with [`QueueHandle::read_any`].
    Other,
}

/// A read that has begun on the inline path. It holds the worker's lock.
pub struct InlineRead<'a, T>(BiasGuard<'a, Worker<T>>);

impl<T: Transport> QueueHandle<T> {
    /// An empty queue.
    pub fn open() -> Self {
        let mut worker = Worker::default();
        let key = worker.reports.queues.insert(CompletionQueue::default());
        Self { worker: WorkerLock::new(worker), key }
    }

    /// Frees a queue to which no endpoint is bound.
    pub fn close(&self) -> Result<()> {
        self.worker.lock()?.reports.queues.remove(&self.key);
        Ok(())
    }

    /// Makes progress, and hands `each` up to `most` completions.
    #[inline(always)]
    pub fn read(&self, most: usize, mut each: impl FnMut(Completion)) -> Result<Polled> {
        // A panic in `each` would leave an inline message in its ring, to be received again. So
        // `each` is called afterwards, and only a read of one entry takes all of the inline path.
        let mut found = None;
        let mut keep = |completion| found = Some(completion);
        let is_done = match self.start_read() {
            ReadStart::Empty => return Ok(Polled::Read(0)),
            ReadStart::Arrival(read, position) => self.read_small(read, position, most, &mut keep),
            ReadStart::Other => false,
        };
        let polled = match is_done {
            true => Polled::Read(1),
            false if most == 1 => self.read_any(1, keep)?,
            false => self.read_general(most, &mut each)?,
        };
        found.into_iter().for_each(each);
        Ok(polled)
    }

    /// The first of the three steps of [`Self::read`]. A caller that makes a function of each keeps
    /// the early ones from saving registers for the later ones.
    #[inline(always)]
    pub fn start_read(&self) -> ReadStart<'_, T> {
        let Some(mut worker) = self.worker.try_lock_inline() else { return ReadStart::Other };
        match worker.first_look() {
            FirstLook::Empty => ReadStart::Empty,
            FirstLook::Arrival(position) => ReadStart::Arrival(InlineRead(worker), position),
            FirstLook::Other => ReadStart::Other,
        }
    }

    /// The second step, for a single small message. False if it has done nothing, and the third
    /// must follow. `report` must not panic.
    #[inline(always)]
    pub fn read_small(
        &self,
        InlineRead(mut worker): InlineRead<T>,
        position: usize,
        most: usize,
        report: impl FnMut(Completion),
    ) -> bool {
        worker.read_small(&self.key, position, most, report)
    }

    /// The third step, which deals with everything. `each` must not panic.
    #[inline(always)]
    pub fn read_any(&self, most: usize, mut each: impl FnMut(Completion)) -> Result<Polled> {
        let mut count = 0;
        if let Some(mut worker) = self.worker.try_lock_inline() {
            let outcome;
            (count, outcome) = worker.read_inline(&self.key, most, &mut each);
            if outcome.is_ok() {
                return Ok(Polled::Read(count));
            }
        }
        match self.read_general(most - count, each) {
            Ok(Polled::Read(more)) => Ok(Polled::Read(count + more)),
            _ if count > 0 => Ok(Polled::Read(count)),
            other => other,
        }
    }

    #[inline(never)]
    fn read_general(&self, most: usize, each: impl FnMut(Completion)) -> Result<Polled> {
        let mut worker = self.worker.lock()?;
        let queue = worker.reports.queues.get_mut(&self.key).ok_or_else(closed)?;
        let has_enough = (1..=queue.len()).contains(&most) && !queue.error_is_next();
        let progress = (!(has_enough && worker.skip_poll())).then(|| worker.progress());
        let polled = worker.reports.queues.get_mut(&self.key).ok_or_else(closed)?.read(most, each);
        if let Some(progress) = progress {
            worker.grant_inline_polls(progress);
        }
        // An error entry counts as idle, since that is all that a caller who peeks in a loop sees.
        let worked = progress.is_some_and(|progress| progress.contains(Progress::WORKED));
        self.worker.end_poll(worker, !worked && !matches!(polled, Polled::Read(1..)));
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
