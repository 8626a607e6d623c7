//! The operations that wait for a worker's counters.
//!
//! They are started after a poll or a call, and never from inside a transport. While any waits, the
//! worker grants no inline polls.

use std::collections::BTreeMap;

use weft_os::{Key, Pool};

use crate::context::{DeferredWork, Reports};
use crate::counter::{Count, Counter};
use crate::endpoint::Endpoint;
use crate::transport::Transport;
use crate::trigger::{CountChange, Task};

/// When a job is due.
#[derive(Clone, PartialEq)]
pub struct Condition {
    pub counter: Key<Counter>,
    /// fi_trigger(3): errors count towards the threshold of deferred work.
    pub counts_errors: bool,
}

pub enum Job<T> {
    Start(Key<Endpoint<T>>, Task, Option<DeferredWork>),
    Count(Key<Counter>, CountChange),
}

pub struct Waiting<T> {
    pub job: Job<T>,
    /// What deferred work is cancelled by.
    pub work_id: Option<usize>,
}

/// By threshold, and then in the order in which they came.
type Queue<T> = BTreeMap<(u64, u64), Waiting<T>>;

pub struct Triggers<T> {
    /// None is empty.
    queues: Vec<(Condition, Queue<T>)>,
    added: u64,
}

impl<T> Default for Triggers<T> {
    fn default() -> Self {
        Self { queues: Vec::new(), added: 0 }
    }
}

impl<T: Transport> Triggers<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    pub fn absorb(&mut self, other: Self) {
        self.queues.extend(other.queues);
        self.added = self.added.max(other.added);
    }

    pub fn add(&mut self, condition: Condition, threshold: u64, waiting: Waiting<T>) {
        let known = self.queues.iter().position(|(known, _)| *known == condition);
        let (_, queue) = match known {
            Some(position) => &mut self.queues[position],
            None => self.queues.push_mut((condition, Queue::new())),
        };
        queue.insert((threshold, self.added), waiting);
        self.added += 1;
    }

    /// Takes out up to `most` of those that are `wanted`.
    pub fn take(
        &mut self,
        most: usize,
        mut wanted: impl FnMut(&Condition, &mut Waiting<T>) -> bool,
    ) -> Vec<Job<T>> {
        let mut taken = Vec::new();
        for (condition, queue) in &mut self.queues {
            let found = queue.extract_if(.., |_, waiting| wanted(condition, waiting));
            let room = most - taken.len();
            taken.extend(found.take(room).map(|(_, waiting)| waiting.job));
        }
        self.queues.retain(|(_, queue)| !queue.is_empty());
        taken
    }

    /// Whether any job waits for `counter`, or will change it.
    pub fn needs(&self, counter: &Key<Counter>) -> bool {
        let changes = |waiting: &Waiting<T>| match &waiting.job {
            Job::Start(_, _, work) => {
                work.as_ref().and_then(|it| it.counter.as_ref()) == Some(counter)
            }
            Job::Count(changed, _) => changed == counter,
        };
        let mut queues = self.queues.iter();
        queues
            .any(|(condition, queue)| condition.counter == *counter || queue.values().any(changes))
    }

    /// Does the jobs that are due, and those that this makes due. True if there were any.
    #[cold]
    pub fn fire(&mut self, endpoints: &mut Pool<Endpoint<T>>, reports: &mut Reports) -> bool {
        let mut has_fired = false;
        while let Some(job) = self.take_due(endpoints, reports) {
            has_fired = true;
            match job {
                Job::Start(endpoint, task, work) => {
                    if let Some(endpoint) = endpoints.get_mut(&endpoint) {
                        endpoint.start_task(reports, task, work);
                    }
                }
                Job::Count(counter, change) => {
                    if let Some(counter) = reports.counters.get_mut(&counter) {
                        counter.change(|Count { successes, .. }| match change {
                            CountChange::Set(value) => *successes = value,
                            CountChange::Add(value) => *successes = successes.wrapping_add(value),
                        });
                    }
                }
            }
        }
        self.queues.retain(|(_, queue)| !queue.is_empty());
        has_fired
    }

    /// A job that finds its peer's backlog full stays first, so that none overtakes it.
    fn take_due(
        &mut self,
        endpoints: &mut Pool<Endpoint<T>>,
        reports: &mut Reports,
    ) -> Option<Job<T>> {
        self.queues.iter_mut().find_map(|(condition, queue)| {
            let Count { successes, errors } = reports.counters.get_mut(&condition.counter)?.count();
            let reached =
                successes.saturating_add(if condition.counts_errors { errors } else { 0 });
            let first = queue.first_entry().filter(|first| first.key().0 <= reached)?;
            if let Job::Start(endpoint, task, _) = &first.get().job
                && endpoints.get_mut(endpoint).is_some_and(|endpoint| endpoint.is_full_for(task))
            {
                return None;
            }
            Some(first.remove().job)
        })
    }
}
