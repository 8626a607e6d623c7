//! Where the end of an operation is made known: its queue and its counter.

use super::{Core, PeerId};
use crate::completion::CompletionQueue;
use crate::counter::Counter;
use crate::{Cause, Completion, ErrorEntry, Event, OpFlags};

impl Core<'_> {
    #[inline(always)]
    pub(super) fn succeed(&mut self, completion: Completion, event: Event, options: OpFlags) {
        if options.contains(OpFlags::REPORT) {
            self.enqueue(completion, event);
        }
        if let Some(counter) = self.counter(event) {
            counter.add_success();
        }
    }

    /// Adds a completion that no counter sees.
    #[inline(always)]
    pub(super) fn enqueue(&mut self, completion: Completion, event: Event) {
        if let Some(queue) = self.queue(event) {
            queue.push(completion);
        }
    }

    pub(super) fn fail(&mut self, completion: Completion, cause: Cause, peer: Option<PeerId>) {
        self.fail_with_excess(completion, cause, peer, 0);
    }

    #[cold]
    pub(super) fn fail_with_excess(
        &mut self,
        completion: Completion,
        cause: Cause,
        peer: Option<PeerId>,
        excess: usize,
    ) {
        let event = Event::of(completion.flags);
        let peer = peer.map(|peer| self.address(peer).without_token());
        let entry = ErrorEntry { completion, cause, excess, peer };
        match self.queue(event) {
            Some(queue) => queue.push_error(entry),
            None => log::warn!("{entry}"),
        }
        if let Some(counter) = self.counter(event).filter(|_| cause != Cause::NoMessage) {
            counter.add_error();
        }
    }

    #[inline(always)]
    fn queue(&mut self, event: Event) -> Option<&mut CompletionQueue> {
        let spec = &self.endpoint.spec;
        let id = if event.is_initiated_here() { spec.transmit_queue } else { spec.receive_queue };
        self.domain.queues.get_mut(id?.index())
    }

    #[inline(always)]
    fn counter(&mut self, event: Event) -> Option<&mut Counter> {
        self.domain.counters.get_mut(self.endpoint.spec.counters[event as usize]?.index())
    }
}
