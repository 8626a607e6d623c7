//! Completing a message only after the earlier ones that report nothing.
//!
//! fi_cq(3): where messages are ordered, the completion of one tells that the data of an earlier one
//! is in place, if that has no completion of its own. Messages that are reported each speak for
//! themselves, and nothing waits for them.

use super::Core;
use crate::OpFlags;
use crate::context::connection::Phase;
use crate::context::rx::{Incoming, MatchState};
use crate::context::transfer::Role;
use crate::link::{PeerId, TransferId};

impl Core<'_> {
    /// A message has its receive. If that reports nothing, the sender's later ones wait for it.
    #[inline]
    pub(crate) fn order_if_silent(&mut self, id: TransferId) {
        if let Role::Message(Incoming { match_state: MatchState::Received(request), .. }) =
            &self.transfer(id).role
            && !request.flags.contains(OpFlags::REPORT)
        {
            self.add_ordered(id);
        }
    }

    /// The message that those of `peer` which arrived after it wait for.
    #[inline]
    pub(crate) fn first_ordered(&self, peer: PeerId) -> Option<TransferId> {
        let ordered = &self.endpoint.rx.ordered;
        if ordered.is_empty() {
            return None;
        }
        ordered.range((peer.index(), 0)..=(peer.index(), u64::MAX)).next().map(|(_, &id)| id)
    }

    /// Completes a message that is all there, if it is its turn, and then those that waited for it.
    #[cold]
    pub(crate) fn complete_in_order(&mut self, id: TransferId) {
        let peer = self.transfer(id).peer;
        self.add_ordered(id);
        while let Some(first) = self.first_ordered(peer)
            && let transfer = self.transfer(first)
            && (transfer.finished && transfer.copies == 0)
        {
            let sequence = transfer.sequence;
            self.endpoint.rx.ordered.remove(&(peer.index(), sequence));
            self.complete(first);
        }
        self.update_blocking();
    }

    #[cold]
    fn add_ordered(&mut self, id: TransferId) {
        let transfer = self.transfer(id);
        let place = (transfer.peer.index(), transfer.sequence);
        self.endpoint.rx.ordered.insert(place, id);
        self.update_blocking();
    }

    /// The usual case of an eager message completes it without looking at the order, at its sender
    /// or at the state of a connection.
    pub(crate) fn update_blocking(&mut self) {
        let expects_control = self.phase().is_some_and(Phase::expects_control);
        let rx = &mut self.endpoint.rx;
        rx.set_blocked(!rx.ordered.is_empty() || rx.has_strangers || expects_control);
    }
}
