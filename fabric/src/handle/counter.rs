//! Reading and changing a counter.

use std::time::Duration;

use super::member::{Handle, closed};
use super::wait::{self, Wakers};
use super::wait_object::WaitObject;
use crate::counter::{Count, Counter};
use crate::link::Progress;
use crate::transport::Transport;
use crate::worker::{Worker, WorkerLock};
use crate::{Error, Result};

/// A counter of completed operations.
pub type CounterHandle<T> = Handle<T, Counter>;

impl<T: Transport> CounterHandle<T> {
    /// A counter at zero.
    pub fn open() -> Self {
        let mut worker = Worker::default();
        let key = worker.reports.counters.insert(Counter::default());
        Self { worker: WorkerLock::new(worker), key }
    }

    /// Frees a counter to which no endpoint or region is bound.
    pub fn close(&self) -> Result<()> {
        self.close_after(|| {})
    }

    /// The same, with a `last_use` once it is clear that it can be closed.
    pub fn close_after(&self, last_use: impl FnOnce()) -> Result<()> {
        if self.worker.lock()?.triggers.needs(&self.key) {
            return Err(Error::InUse(
                "a triggered operation waits for the counter, or will change it",
            ));
        }
        last_use();
        self.worker.lock()?.reports.counters.remove(&self.key);
        Ok(())
    }

    /// Makes progress, and reads the counter.
    pub fn read(&self) -> Result<Count> {
        if let Some(mut worker) = self.worker.try_lock_inline()
            && worker.progress_inline(false).is_ok()
        {
            return self.count_in(&mut worker);
        }
        let mut worker = self.worker.lock()?;
        let progress = worker.progress();
        worker.grant_inline_polls(progress);
        let count = self.count_in(&mut worker);
        self.worker.end_poll(worker, !progress.contains(Progress::WORKED));
        count
    }

    #[inline(always)]
    fn count_in(&self, worker: &mut Worker<T>) -> Result<Count> {
        Ok(worker.reports.counters.get_mut(&self.key).ok_or_else(closed)?.count())
    }

    /// Sets or adds to the counter, and wakes whoever waits on it.
    pub fn change(&self, change: impl FnOnce(&mut Count)) -> Result<()> {
        let mut worker = self.worker.lock()?;
        worker.reports.counters.get_mut(&self.key).ok_or_else(closed)?.change(change);
        worker.fire_triggers();
        Ok(())
    }

    /// Sleeps until the counter is `enough`. `None` if the time ran out.
    pub fn wait(
        &self,
        timeout: Option<Duration>,
        wakers: &Wakers,
        enough: impl Fn(Count) -> bool,
    ) -> Result<Option<Count>> {
        wait::until(&self.worker, timeout, wakers, |reports, waker| {
            let counter = reports.counters.get_mut(&self.key).ok_or_else(closed)?;
            waker.into_iter().for_each(|waker| counter.sleepers.add(waker));
            Ok(Some(counter.count()).filter(|&count| enough(count)))
        })
    }

    /// Whether the caller may sleep on `object` without missing a change from now on.
    pub fn try_wait(&self, object: &WaitObject) -> Result<bool> {
        wait::try_wait(&self.worker, object, |reports, waker| {
            reports.counters.get_mut(&self.key).ok_or_else(closed)?.sleepers.add(waker);
            Ok(true)
        })
    }
}
