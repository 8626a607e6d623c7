//! Where the end of an operation is made known: its queue and its counter.

use super::Core;
use crate::counter::Counter;
use crate::cq::CompletionQueue;
use crate::link::PeerId;
use crate::{Cause, Completion, ErrorEntry, Event, OpFlags};

impl Core<'_> {
    #[inline(always)]
    pub(crate) fn succeed(&mut self, completion: Completion, event: Event, flags: OpFlags) {
        if flags.contains(OpFlags::REPORT) {
            self.enqueue(completion, event);
        }
        if let Some(counter) = self.counter(event) {
            counter.add_success();
        }
    }

    /// Adds a completion that no counter sees.
    #[inline(always)]
    pub(crate) fn enqueue(&mut self, completion: Completion, event: Event) {
        if let Some(queue) = self.queue(event) {
            queue.push(completion);
        }
    }

    pub(crate) fn fail(&mut self, completion: Completion, cause: Cause, peer: Option<PeerId>) {
        self.fail_with_excess(completion, cause, peer, 0);
    }

    #[cold]
    pub(crate) fn fail_with_excess(
        &mut self,
        completion: Completion,
        cause: Cause,
        peer: Option<PeerId>,
        excess: usize,
    ) {
        self.report_error(ErrorEntry { excess, ..self.error_entry(completion, cause, peer) });
    }

    pub(crate) fn error_entry(
        &self,
        completion: Completion,
        cause: Cause,
        peer: Option<PeerId>,
    ) -> ErrorEntry {
        let peer = peer.map(|peer| self.address(peer).without_token());
        ErrorEntry { completion, cause, excess: 0, peer }
    }

    #[cold]
    pub(crate) fn report_error(&mut self, entry: ErrorEntry) {
        let (event, is_counted) =
            (Event::of(entry.completion.flags), entry.cause != Cause::NoMessage);
        match self.queue(event) {
            Some(queue) => queue.push_error(entry),
            None => log::warn!("{entry}"),
        }
        if let Some(counter) = self.counter(event).filter(|_| is_counted) {
            counter.add_error();
        }
    }

    #[inline(always)]
    fn queue(&mut self, event: Event) -> Option<&mut CompletionQueue> {
        self.reports.queues.get_mut(self.endpoint.queue(event)?)
    }

    #[inline(always)]
    fn counter(&mut self, event: Event) -> Option<&mut Counter> {
        self.reports.counters.get_mut(self.endpoint.counter(event).as_ref()?)
    }
}
