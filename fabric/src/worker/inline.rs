//! A worker's part of the [inline path](crate::inline).

use std::time::Instant;

use weft_os::{Key, KeyId};

use super::inline_polls::{Duties, InlinePolls};
use super::state::Worker;
use crate::cq::CompletionQueue;
use crate::endpoint::Endpoint;
use crate::inline::{NeedsProgress, Served};
use crate::link::Progress;
use crate::transport::Transport;
use crate::{Addr, Completion, Header, OpFlags, SendForm};

/// What the start of a poll has found.
pub enum FirstLook {
    /// Nothing has arrived, and there is nothing else to do.
    Empty,
    /// Something has arrived on the link at this position, and there is nothing else to do.
    Arrival(usize),
    Other,
}

impl<T: Transport> Worker<T> {
    /// Sends a message and completes it. False if anything stands in the way.
    #[inline(always)]
    pub fn send_inline(
        &mut self,
        endpoint: &Key<Endpoint<T>>,
        (form, to): (SendForm, Addr),
        header: Header,
        payload: &[u8],
        context: usize,
        flags: OpFlags,
    ) -> bool {
        let Some(endpoint) = self.endpoints.get_mut(endpoint) else { return false };
        let report_as = flags.contains(OpFlags::REPORT).then_some(context);
        if report_as.is_some() {
            self.inline_polls.duties |= Duties::COMPLETIONS;
        }
        !flags.contains(OpFlags::FENCE)
            && endpoint.send_inline(&mut self.reports, form, to, header, payload, report_as)
    }

    /// After a general poll with this `progress`: lets the next polls be inline ones, if they can be.
    #[inline(always)]
    pub fn grant_inline_polls(&mut self, progress: Progress) {
        if !progress.contains(Progress::TX_PENDING)
            && !self.is_polled_seldom()
            && let Some((polls, duties, queue)) = self.inline_terms()
        {
            self.inline_polls =
                InlinePolls::granted(polls, self.yield_backoff.polls_left(), duties, queue);
        }
    }

    /// Takes up a grant again after a general call, if that has left no work.
    #[inline(never)]
    fn renew_grant(&mut self) -> bool {
        let terms = self.inline_polls.is_granted().then(|| self.inline_terms()).flatten();
        let Some((_, duties, queue)) = terms else { return false };
        (self.inline_polls.duties, self.inline_polls.receive_queue) = (duties, queue);
        true
    }

    /// How many polls may be inline, with which duties, and the queue that messages may bypass.
    #[inline(always)]
    fn inline_terms(&mut self) -> Option<(u32, Duties, KeyId)> {
        if !self.is_idle() || !self.triggers.is_empty() {
            return None;
        }
        let (mut polls, mut duties, mut queue) = (u32::MAX, Duties::COMPLETIONS, None);
        for endpoint in self.endpoints.iter_mut() {
            let grant = endpoint.inline_grant(&mut self.reports).filter(|grant| grant.polls > 0)?;
            polls = polls.min(grant.polls);
            if grant.has_idle_links {
                duties |= Duties::IDLE_LINKS;
            }
            if endpoint.state.progress_state.is_automatic {
                duties |= Duties::AUTOMATIC_PROGRESS;
            }
            if queue.replace(endpoint.sole_receive_queue()).is_some() {
                (duties, queue) = (duties | Duties::SEVERAL_ENDPOINTS, Some(KeyId::NONE));
            }
        }
        Some((polls, duties, queue?))
    }

    /// The conditions of a grant, but for the transport's: idle cores, no sleeper, and no error
    /// entry.
    #[inline(always)]
    fn is_idle(&mut self) -> bool {
        let reports = &mut self.reports;
        reports.sleepers.is_empty()
            && !reports.is_flush_due
            && self.endpoints.iter_mut().all(|endpoint| endpoint.is_core_idle())
            && !reports.queues.iter_mut().any(|queue| queue.has_errors())
    }

    /// Begins an inline poll. This is all of an empty one.
    #[inline(always)]
    pub fn first_look(&mut self) -> FirstLook {
        if !self.inline_polls.duties.is_empty() {
            return FirstLook::Other;
        }
        let Some(endpoint) = self.endpoints.first_mut() else { return FirstLook::Other };
        match endpoint.transport.find_arrival() {
            Some(position) => FirstLook::Arrival(position),
            None if self.inline_polls.count_idle() => FirstLook::Empty,
            None => FirstLook::Other,
        }
    }

    /// Ends a read of up to `most` entries of `queue`, if the [arrival](FirstLook::Arrival) is a
    /// small message whose completion is all that there is to hand out.
    #[inline(always)]
    pub fn read_small(
        &mut self,
        queue: &Key<CompletionQueue>,
        position: usize,
        most: usize,
        report: impl FnMut(Completion),
    ) -> bool {
        if most == 0 || self.inline_polls.receive_queue != queue.id() {
            return false;
        }
        self.inline_polls.count_work();
        let Some(endpoint) = self.endpoints.first_mut() else { return false };
        endpoint.receive_small(&mut self.reports, position, most == 1, report)
    }

    /// Hands `each` up to `most` completions of `queue`: first those that wait, and then those of
    /// the messages that have arrived. Returns their number, and whether a general poll must follow.
    #[inline(always)]
    pub fn read_inline(
        &mut self,
        queue: &Key<CompletionQueue>,
        most: usize,
        mut each: impl FnMut(Completion),
    ) -> (usize, Result<(), NeedsProgress>) {
        if most == 0 || self.handle_duties(true).is_err() {
            return (0, Err(NeedsProgress));
        }
        let waiting = self.take_completions(queue, most, &mut each);
        if waiting == most {
            self.inline_polls.count_work();
            return (waiting, self.skip_poll().then_some(()).ok_or(NeedsProgress));
        }
        self.skipped_polls = 0;
        let receives = self.inline_polls.receive_queue == queue.id();
        let room = if receives { most - waiting } else { 0 };
        let (arrived, outcome) = self.poll_links(room, &mut each);
        let mut count = waiting + arrived;
        match outcome {
            Ok(Served::Frames) => count += self.take_completions(queue, most - count, each),
            Ok(Served::Nothing) if count > 0 => self.inline_polls.count_work(),
            Ok(Served::Nothing) if self.inline_polls.count_idle() => {}
            _ => {
                // The entries that this poll has queued may be the last that the caller reads.
                self.require_poll();
                return (count, Err(NeedsProgress));
            }
        }
        (count, Ok(()))
    }

    /// Makes progress for a caller that reads no queue. It fails if a general poll must follow.
    ///
    /// A poll that `is_repeat` follows another within the same call, and so is no news to the
    /// progress thread.
    #[inline(always)]
    pub fn progress_inline(&mut self, is_repeat: bool) -> Result<Served, NeedsProgress> {
        let further = self.handle_duties(!is_repeat)?;
        match self.poll_links(0, |_| {}).1? {
            Served::Frames => Ok(Served::Frames),
            Served::Nothing if self.inline_polls.count_idle() => Ok(further),
            Served::Nothing => Err(NeedsProgress),
        }
    }

    #[inline(always)]
    fn poll_links(
        &mut self,
        room: usize,
        each: impl FnMut(Completion),
    ) -> (usize, Result<Served, NeedsProgress>) {
        let Some(endpoint) = self.endpoints.first_mut() else { return (0, Err(NeedsProgress)) };
        let (arrived, outcome) = endpoint.poll_inline(&mut self.reports, room, each);
        (arrived, outcome.and_then(|served| self.count_served(served)))
    }

    /// It fails if frames have left work for a general poll.
    #[inline(always)]
    fn count_served(&mut self, served: Served) -> Result<Served, NeedsProgress> {
        if served == Served::Frames {
            self.inline_polls.count_work();
            self.inline_polls.duties |= Duties::COMPLETIONS;
            if !self.is_idle() {
                return Err(NeedsProgress);
            }
        }
        Ok(served)
    }

    /// Does for all endpoints but the first what an inline poll does for that one.
    #[inline(never)]
    fn poll_further_endpoints(&mut self, now: Option<Instant>) -> Result<Served, NeedsProgress> {
        let mut served = Served::Nothing;
        for endpoint in self.endpoints.iter_mut().skip(1) {
            if let Some(now) = now {
                endpoint.state.progress_state.note_poll_at(now);
            }
            if self.inline_polls.duties.contains(Duties::IDLE_LINKS) {
                endpoint.transport.check_idle_links();
            }
            if endpoint.poll_inline(&mut self.reports, 0, |_| {}).1? == Served::Frames {
                served = Served::Frames;
            }
        }
        self.count_served(served)
    }

    #[inline(always)]
    fn take_completions(
        &mut self,
        queue: &Key<CompletionQueue>,
        most: usize,
        each: impl FnMut(Completion),
    ) -> usize {
        if !self.inline_polls.duties.contains(Duties::COMPLETIONS) {
            return 0;
        }
        let queues = &mut self.reports.queues;
        let Some(queue) = queues.get_mut(queue) else { return 0 };
        let count = queue.pop(most, each);
        if queues.iter_mut().all(|queue| queue.len() == 0) {
            self.inline_polls.duties -= Duties::COMPLETIONS;
        }
        count
    }

    /// It fails if the poll must be a general one. Only further endpoints serve anything here.
    #[inline(always)]
    fn handle_duties(&mut self, notes_poll: bool) -> Result<Served, NeedsProgress> {
        if self.inline_polls.is_used_up()
            || (self.inline_polls.duties.contains(Duties::RECHECK) && !self.renew_grant())
        {
            return Err(NeedsProgress);
        }
        let duties = self.inline_polls.duties;
        if Duties::COMPLETIONS.contains(duties) {
            return Ok(Served::Nothing);
        }
        let endpoint = self.endpoints.first_mut().ok_or(NeedsProgress)?;
        let now = (notes_poll && duties.contains(Duties::AUTOMATIC_PROGRESS)).then(Instant::now);
        if let Some(now) = now {
            endpoint.state.progress_state.note_poll_at(now);
        }
        if duties.contains(Duties::IDLE_LINKS) {
            endpoint.transport.check_idle_links();
            self.inline_polls.count_pass();
            if self.clock.has_ticked() {
                return Err(NeedsProgress);
            }
        }
        if duties.contains(Duties::SEVERAL_ENDPOINTS) {
            return self.poll_further_endpoints(now);
        }
        Ok(Served::Nothing)
    }
}
