//! Having operations wait for a counter.

use super::counter::CounterHandle;
use super::endpoint::EndpointHandle;
use super::member::closed;
use crate::context::DeferredWork;
use crate::transport::Transport;
use crate::trigger::{CountChange, Task};
use crate::worker::Worker;
use crate::worker::triggers::{Condition, Job, Waiting};
use crate::{Error, Result};

/// When an operation is to start.
pub struct Trigger<T> {
    /// The counter to wait for.
    pub counter: CounterHandle<T>,
    /// The count at which it is due. Operations start in the order of these.
    pub threshold: u64,
    /// What makes it deferred work, and not just a triggered operation.
    pub work: Option<Work<T>>,
}

/// Deferred work. Errors count towards its threshold too, and its endpoint reports it only on
/// request.
pub struct Work<T> {
    /// What it is cancelled by.
    pub id: usize,
    /// The counter that counts its completion.
    pub counter: Option<CounterHandle<T>>,
}

impl<T: Transport> Trigger<T> {
    /// Has `endpoint` start `task` when this is due.
    pub fn start(self, endpoint: &EndpointHandle<T>, mut task: Task) -> Result<()> {
        let counter = self.work.as_ref().and_then(|work| work.counter.as_ref());
        endpoint.worker.join(&self.counter.worker)?;
        counter.iter().try_for_each(|counter| endpoint.worker.join(&counter.worker))?;
        let (context, counter) = (*task.context_and_flags().0, counter.map(|it| it.key.clone()));
        let work = self.work.as_ref().map(|_| DeferredWork { context, counter });
        self.add(|Worker { endpoints, reports, .. }| {
            let task =
                endpoints.get_mut(&endpoint.key).ok_or_else(closed)?.accept_task(reports, task)?;
            Ok(Job::Start(endpoint.key.clone(), task, work))
        })
    }

    /// Changes `counter` when this is due.
    pub fn change(self, counter: &CounterHandle<T>, change: CountChange) -> Result<()> {
        self.counter.worker.join(&counter.worker)?;
        self.add(|_| Ok(Job::Count(counter.key.clone(), change)))
    }

    fn add(self, job: impl FnOnce(&mut Worker<T>) -> Result<Job<T>>) -> Result<()> {
        weft_os::require_memory()?;
        let mut worker = self.counter.worker.lock()?;
        let waiting = Waiting { job: job(&mut worker)?, work_id: self.work.map(|work| work.id) };
        let condition = Condition {
            counter: self.counter.key.clone(),
            counts_errors: waiting.work_id.is_some(),
        };
        worker.triggers.add(condition, self.threshold, waiting);
        worker.fire_triggers();
        Ok(())
    }
}

impl<T: Transport> CounterHandle<T> {
    /// Drops the deferred work with this `id`, unless it has stopped waiting for this counter.
    pub fn cancel_work(&self, id: usize) -> Result<()> {
        let taken = self.take_work(1, |work_id| work_id == id)?;
        if taken > 0 { Ok(()) } else { Err(Error::NotFound) }
    }

    /// Drops all deferred work that waits for this counter.
    pub fn flush_work(&self) -> Result<()> {
        self.take_work(usize::MAX, |_| true).map(drop)
    }

    fn take_work(&self, most: usize, wanted: impl Fn(usize) -> bool) -> Result<usize> {
        let taken = self.worker.lock()?.triggers.take(most, |condition, waiting| {
            condition.counter == self.key && waiting.work_id.is_some_and(&wanted)
        });
        Ok(taken.len())
    }
}
