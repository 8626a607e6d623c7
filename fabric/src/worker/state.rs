//! What a worker owns, and its general poll.

use std::sync::Arc;
use std::time::Duration;

use weft_os::{CoarseClock, Fd, Key, Pool, Waker};

use super::inline_polls::InlinePolls;
use super::triggers::{Job, Triggers};
use super::yield_backoff::YieldBackoff;
use crate::context::{EndpointState, Reports, Side};
use crate::endpoint::{Endpoint, Unfinished};
use crate::link::Progress;
use crate::transport::Transport;
use crate::trigger::Task;

/// A reader that finds enough completions makes no progress, but at most this often in a row.
const MOST_SKIPPED_POLLS: u32 = 64;

/// An application that polls no more often than this in a tick of the coarse clock polls *seldom*.
const SELDOM: u32 = 16;
/// After a pause this long, which is more than a tick, the polls before it no longer count.
const PAUSE: Duration = Duration::from_millis(11);
/// The most rounds in which one such poll takes all that has arrived.
const MOST_ROUNDS: u32 = 64;

pub struct Worker<T> {
    pub endpoints: Pool<Endpoint<T>>,
    pub reports: Reports,
    pub triggers: Triggers<T>,
    /// Reads in a row that found enough completions waiting, and so made no progress.
    pub(super) skipped_polls: u32,
    pub(super) inline_polls: InlinePolls,
    pub(super) clock: CoarseClock,
    /// The polls since the clock last ticked, and those in the tick before.
    polls: [u32; 2],
    pub(super) yield_backoff: YieldBackoff,
}

impl<T> Default for Worker<T> {
    fn default() -> Self {
        Self {
            endpoints: Pool::default(),
            reports: Reports::default(),
            triggers: Triggers::default(),
            skipped_polls: 0,
            inline_polls: InlinePolls::default(),
            clock: CoarseClock::default(),
            polls: [u32::MAX; 2],
            yield_backoff: YieldBackoff::default(),
        }
    }
}

impl<T: Transport> Worker<T> {
    pub(super) fn absorb(&mut self, mut other: Self) {
        // Each sleeper has more descriptors to watch now.
        self.reports.sleepers.wake();
        other.reports.sleepers.wake();
        self.reports.is_flush_due |= other.reports.is_flush_due;
        self.reports.is_cancel_due |= other.reports.is_cancel_due;
        self.endpoints.merge(other.endpoints);
        self.reports.queues.merge(other.reports.queues);
        self.reports.counters.merge(other.reports.counters);
        self.reports.shared_rx.merge(other.reports.shared_rx);
        self.triggers.absorb(other.triggers);
    }

    /// Out of line, so that these large values are on the stack only meanwhile.
    #[inline(never)]
    pub fn add_endpoint(&mut self, state: Box<EndpointState>, transport: T) -> Key<Endpoint<T>> {
        // Each sleeper has more descriptors to watch now.
        self.reports.sleepers.wake();
        self.endpoints.insert(Endpoint { state: *state, transport })
    }

    /// Takes out the tasks that wait to start on these `sides` of an endpoint.
    pub fn take_tasks(&mut self, key: &Key<Endpoint<T>>, sides: &[Side]) -> Vec<Job<T>> {
        self.triggers.take(usize::MAX, |_, waiting| match &waiting.job {
            Job::Start(endpoint, Task::Receive(..), _) => {
                endpoint == key && sides.contains(&Side::Receive)
            }
            Job::Start(endpoint, ..) => endpoint == key && sides.contains(&Side::Transmit),
            Job::Count(..) => false,
        })
    }

    /// Starts the triggered operations that are due. True if there were any.
    #[inline(always)]
    pub fn fire_triggers(&mut self) -> bool {
        !self.triggers.is_empty() && self.triggers.fire(&mut self.endpoints, &mut self.reports)
    }

    pub fn close_endpoint(&mut self, key: &Key<Endpoint<T>>, unfinished: Unfinished) {
        let jobs = self.take_tasks(key, &[Side::Transmit, Side::Receive]);
        if let Some(endpoint) = self.endpoints.get_mut(key) {
            for job in jobs.into_iter().filter(|_| unfinished == Unfinished::Cancel) {
                if let Job::Start(_, task, None) = job {
                    endpoint.cancel_task(&mut self.reports, task);
                }
            }
            endpoint.close(&mut self.reports, unfinished);
        }
        self.endpoints.remove(key);
        // Each sleeper holds descriptors of the endpoint open.
        self.reports.sleepers.wake();
    }

    /// For a read that has found enough completions: whether it may do without progress.
    #[inline(always)]
    pub fn skip_poll(&mut self) -> bool {
        let may_skip = self.skipped_polls < MOST_SKIPPED_POLLS && !self.reports.is_flush_due;
        self.skipped_polls += u32::from(may_skip);
        may_skip
    }

    /// Has the next read make progress, however many completions it finds.
    #[inline(always)]
    pub(super) fn require_poll(&mut self) {
        self.skipped_polls = MOST_SKIPPED_POLLS;
    }

    /// Polls every endpoint.
    #[inline(never)]
    pub fn progress(&mut self) -> Progress {
        self.count_inline_polls();
        // Transports look at idle peers only once in many polls, which for a caller that polls
        // seldom would be a long time.
        let elapsed = self.clock.take_tick();
        let has_ticked = !elapsed.is_zero();
        let [now, before] = if elapsed > PAUSE { [0, 0] } else { self.polls };
        self.polls = if has_ticked { [1, now] } else { [now.saturating_add(1), before] };
        let is_seldom = self.is_polled_seldom();
        let is_full = has_ticked || is_seldom;
        let mut progress = Progress::empty();
        for endpoint in self.endpoints.iter_mut() {
            if is_full {
                progress |= endpoint.full_poll(&mut self.reports);
            }
            let mut last = endpoint.progress(&mut self.reports);
            progress |= last;
            for _ in 1..if is_seldom { MOST_ROUNDS } else { 0 } {
                if !last.contains(Progress::WORKED) {
                    break;
                }
                last = endpoint.progress(&mut self.reports);
                progress |= last;
            }
        }
        if self.reports.is_cancel_due {
            progress |= self.cancel_for_ended_connections();
        }
        (self.skipped_polls, self.reports.is_flush_due) = (0, false);
        if self.fire_triggers() {
            progress |= Progress::WORKED;
        }
        progress
    }

    #[cold]
    fn cancel_for_ended_connections(&mut self) -> Progress {
        let mut progress = Progress::WORKED;
        while std::mem::take(&mut self.reports.is_cancel_due) {
            for endpoint in self.endpoints.iter_mut() {
                progress |= endpoint.full_poll(&mut self.reports);
            }
        }
        for endpoint in self.endpoints.iter_mut() {
            endpoint.split(&mut self.reports).0.cancel_receives_if_ended();
        }
        progress
    }

    #[inline(always)]
    pub(super) fn is_polled_seldom(&self) -> bool {
        self.polls[0].max(self.polls[1]) <= SELDOM
    }

    /// Tells whatever counts polls of those that were made under the last grant.
    #[inline(always)]
    fn count_inline_polls(&mut self) {
        if let Some(made) = self.inline_polls.settle() {
            self.polls[0] = self.polls[0].saturating_add(made.polls);
            self.yield_backoff.count_polls(made.polls, made.idle_at_end);
            for endpoint in self.endpoints.iter_mut() {
                endpoint.transport.count_inline_polls(made.polls);
            }
        }
    }

    /// Has any traffic raise one of the descriptors returned, and any other change raise `waker`,
    /// which is armed. `None` if there may be work already.
    pub fn arm(&mut self, waker: &Arc<Waker>) -> Option<Vec<Arc<Fd>>> {
        if self.reports.is_cancel_due {
            self.progress();
            return None;
        }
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
}
