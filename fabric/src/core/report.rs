//! Where the end of an operation is made known: its queue and its counter.

use super::Core;
use crate::counter::Counter;
use crate::cq::CompletionQueue;
use crate::link::PeerId;
use crate::{Cause, Completion, CompletionLevel, ErrorEntry, Event, OpFlags};

fn count(counter: &mut Counter, failure: Option<Cause>) {
    match failure {
        None | Some(Cause::UnknownSource) => counter.add_success(),
        Some(Cause::NoMessage) => {}
        Some(_) => counter.add_error(),
    }
}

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

    /// [`Self::succeed`] for an operation that may be deferred work.
    #[inline(always)]
    pub(crate) fn report_success(&mut self, completion: Completion, flags: OpFlags) {
        if flags.contains(OpFlags::DEFERRED) {
            self.report_deferred(Ok(completion), flags);
        } else {
            self.succeed(completion, Event::of(completion.flags), flags);
        }
    }

    /// [`Self::report_error`] for an operation that may be deferred work.
    #[cold]
    pub(crate) fn report_failure(&mut self, entry: ErrorEntry, flags: OpFlags) {
        if flags.contains(OpFlags::DEFERRED) {
            self.report_deferred(Err(entry), flags);
        } else {
            self.report_error(entry);
        }
    }

    /// Ends an operation of this endpoint's that has failed. `level` is that of a send.
    #[cold]
    pub(crate) fn fail_operation(
        &mut self,
        completion: Completion,
        (flags, level): (OpFlags, Option<CompletionLevel>),
        cause: Cause,
        peer: Option<PeerId>,
    ) {
        if self.drops_silently(level, cause) {
            self.report_success(completion, flags);
        } else {
            let entry = self.error_entry(completion, cause, peer);
            self.report_failure(entry, flags);
        }
    }

    /// Whether a send at `level` is a datagram that nobody is there to take.
    pub(crate) fn drops_silently(&self, level: Option<CompletionLevel>, cause: Cause) -> bool {
        self.endpoint.tx.is_datagram
            && level.is_some_and(|level| level <= CompletionLevel::Transmit)
            && matches!(cause.general(), Cause::Disconnected | Cause::Unreachable | Cause::TimedOut)
    }

    /// fi_trigger(3): deferred work counts on a counter of its own. The endpoint's queue and counter
    /// see it only if it asks for that, or fails.
    #[cold]
    fn report_deferred(&mut self, outcome: Result<Completion, ErrorEntry>, flags: OpFlags) {
        let completion = outcome.as_ref().map_or_else(|entry| entry.completion, |&ok| ok);
        let Some(work) = self.endpoint.deferred_work.remove(&completion.context) else { return };
        let (completion, event) =
            (Completion { context: work.context, ..completion }, Event::of(completion.flags));
        let own = self.endpoint.counter(event).clone();
        let own =
            own.filter(|own| flags.contains(OpFlags::REPORT) && work.counter.as_ref() != Some(own));
        for key in own.into_iter().chain(work.counter) {
            if let Some(counter) = self.reports.counters.get_mut(&key) {
                count(counter, outcome.as_ref().err().map(|entry| entry.cause));
            }
        }
        match outcome {
            Ok(_) if flags.contains(OpFlags::REPORT) => self.enqueue(completion, event),
            Ok(_) => {}
            Err(entry) => self.enqueue_error(ErrorEntry { completion, ..entry }),
        }
    }

    #[cold]
    pub(crate) fn fail(&mut self, completion: Completion, cause: Cause, peer: Option<PeerId>) {
        let entry = self.error_entry(completion, cause, peer);
        self.report_error(entry);
    }

    /// Makes the entry for an operation that has failed, and counts the failure.
    #[cold]
    pub(crate) fn error_entry(
        &mut self,
        completion: Completion,
        cause: Cause,
        peer: Option<PeerId>,
    ) -> ErrorEntry {
        // The application has asked for these three.
        if !matches!(cause, Cause::Canceled | Cause::NoMessage | Cause::UnknownSource) {
            self.count_error(peer);
        }
        let peer = peer.map(|peer| self.address(self.endpoint.peers.sender(peer)).without_token());
        ErrorEntry { completion, cause, excess: 0, peer }
    }

    fn count_error(&mut self, peer: Option<PeerId>) {
        let peers = &mut self.endpoint.peers;
        let reach =
            peer.and_then(|id| peers[id].reach().or(peers.history.last_reach.get(&id).copied()));
        peers.history.count(peer, |totals| {
            totals.errors += 1;
            if let Some(reach) = reach {
                totals.of(reach).errors += 1;
            }
        });
    }

    #[cold]
    pub(crate) fn report_error(&mut self, entry: ErrorEntry) {
        if let Some(counter) = self.counter(Event::of(entry.completion.flags)) {
            count(counter, Some(entry.cause));
        }
        self.enqueue_error(entry);
    }

    fn enqueue_error(&mut self, entry: ErrorEntry) {
        match self.queue(Event::of(entry.completion.flags)) {
            Some(queue) => queue.push_error(entry),
            None if entry.cause == Cause::Canceled => {}
            None => log::warn!("{entry}"),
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
