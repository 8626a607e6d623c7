//! A worker: the endpoints that share a completion queue or a counter, behind one lock.
//!
//! Every queue and counter starts with a worker of its own, and binding an endpoint joins the
//! workers of all that it reports to. Threads on different workers write no memory in common.

mod yield_backoff;

use std::sync::Arc;

use weft_os::{CoarseClock, Fd, Guard, Key, Lock, Pool, Waker};
use yield_backoff::YieldBackoff;

use crate::Result;
use crate::context::Reports;
use crate::endpoint::Endpoint;
use crate::link::Progress;
use crate::transport::Transport;

pub struct Worker<T> {
    pub endpoints: Pool<Endpoint<T>>,
    pub reports: Reports,
    /// Reads in a row that found enough completions waiting, and so made no progress.
    pub skipped_polls: u32,
    clock: CoarseClock,
    yield_backoff: YieldBackoff,
}

impl<T> Default for Worker<T> {
    fn default() -> Self {
        Self {
            endpoints: Pool::default(),
            reports: Reports::default(),
            skipped_polls: 0,
            clock: CoarseClock::default(),
            yield_backoff: YieldBackoff::default(),
        }
    }
}

impl<T: Transport> Worker<T> {
    /// Makes one worker of two, if they are not one already.
    pub fn join(first: &Lock<Self>, second: &Lock<Self>) -> Result<()> {
        Ok(first.join(second, |kept, mut absorbed| {
            // Each sleeper has more descriptors to watch now.
            kept.reports.sleepers.wake();
            absorbed.reports.sleepers.wake();
            kept.reports.is_flush_due |= absorbed.reports.is_flush_due;
            kept.endpoints.merge(absorbed.endpoints);
            kept.reports.queues.merge(absorbed.reports.queues);
            kept.reports.counters.merge(absorbed.reports.counters);
        })?)
    }

    pub fn add_endpoint(&mut self, endpoint: Endpoint<T>) -> Key<Endpoint<T>> {
        // Each sleeper has more descriptors to watch now.
        self.reports.sleepers.wake();
        self.endpoints.insert(endpoint)
    }

    pub fn close_endpoint(&mut self, key: &Key<Endpoint<T>>) {
        if let Some(endpoint) = self.endpoints.get_mut(key) {
            endpoint.close(&mut self.reports);
        }
        self.endpoints.remove(key);
        // Each sleeper holds descriptors of the endpoint open.
        self.reports.sleepers.wake();
    }

    /// Polls every endpoint.
    #[inline(never)]
    pub fn progress(&mut self) -> Progress {
        // Transports look at idle peers only once in many polls, which for a caller that polls
        // seldom would be a long time.
        let is_full = self.clock.take_tick();
        let mut progress = Progress::empty();
        for endpoint in self.endpoints.iter_mut() {
            if is_full {
                progress |= endpoint.full_poll(&mut self.reports);
            }
            progress |= endpoint.progress(&mut self.reports);
        }
        (self.skipped_polls, self.reports.is_flush_due) = (0, false);
        progress
    }

    /// Has any traffic raise one of the descriptors returned, and any other change raise `waker`,
    /// which is armed. `None` if there may be work already.
    pub fn arm(&mut self, waker: &Arc<Waker>) -> Option<Vec<Arc<Fd>>> {
        let mut descriptors = Vec::new();
        for endpoint in self.endpoints.iter_mut() {
            if !endpoint.arm(&mut self.reports) {
                return None;
            }
            descriptors.extend_from_slice(&endpoint.state.progress_state.descriptors.wake);
        }
        self.reports.sleepers.add(waker);
        waker.is_armed().then_some(descriptors)
    }

    /// Unlocks after a poll, and yields the core if polls have been idle for a while.
    #[inline(always)]
    pub fn end_poll(mut worker: Guard<Self>, lock: &Lock<Self>, was_idle: bool) {
        if worker.yield_backoff.count_poll(was_idle) {
            drop(worker);
            Self::yield_core(lock);
        }
    }

    #[cold]
    fn yield_core(lock: &Lock<Self>) {
        let outcome = yield_backoff::yield_core();
        if let Ok(mut worker) = lock.lock() {
            worker.yield_backoff.adapt(outcome);
        }
    }
}
