//! Messages that came before their receives, and the memory that they take up.
//!
//! Each is charged to its sender. A sender must not wait for a receive just because its transport
//! chose rendezvous, so a short message that stays unmatched is fetched into a bounce buffer.

use weft_os as os;

use super::Core;
use crate::Buffer;
use crate::context::rx::{Body, Bounce, Envelope, MatchState, PostedReceive, UnexpectedMessage};
use crate::context::transfer::{Role, Transfer};
use crate::link::{Origin, PeerId, TransferId};

/// The polls after which a message is fetched. A receive posted sooner gets it in one copy, as it
/// should when the ranks of a collective are some tens of microseconds apart.
const FETCH_DELAY: u32 = 4096;
/// A poll that finds nothing to do counts as this many.
const IDLE_POLL_WEIGHT: u32 = 4;

impl Core<'_> {
    /// The memory that unexpected messages take up, and the most they should.
    pub fn unexpected_usage(&self) -> (usize, usize) {
        let rx = &self.endpoint.rx;
        (rx.unexpected_bytes, if os::require_memory().is_ok() { rx.unexpected_limit } else { 0 })
    }

    /// The part of [`Self::unexpected_usage`] that `peer` sent.
    pub fn unexpected_from(&self, peer: PeerId) -> usize {
        self.endpoint.peers[peer].unexpected_bytes
    }

    /// Has an unmatched rendezvous message get a bounce buffer unless its receive comes soon. The
    /// transport then sees the same [`resume`](crate::transport::Transport::resume) either way.
    pub fn fetch_if_unmatched(&mut self, id: TransferId) {
        if let Role::Message(incoming) = &mut self.endpoint.transfers[id.index()].role
            && matches!(incoming.bounce, Bounce::No)
            && incoming.origin.is_some()
            && incoming.eager.len() < incoming.envelope.len
        {
            incoming.bounce = Bounce::Planned;
            self.endpoint.rx.to_fetch.push_back(id);
        }
    }

    /// Counts a poll, and says whether it is time for [`Self::start_fetch`].
    pub(crate) fn is_fetch_due(&mut self, was_idle: bool) -> bool {
        let rx = &mut self.endpoint.rx;
        rx.fetch_delay += if was_idle { IDLE_POLL_WEIGHT } else { 1 };
        let is_due = rx.fetch_delay >= FETCH_DELAY;
        if is_due {
            rx.fetch_delay = 0;
        }
        is_due
    }

    /// The sender of the oldest message that is to be fetched, if the limit stands in the way.
    pub(crate) fn sender_without_room(&mut self) -> Option<PeerId> {
        self.forget_matched_fetches();
        let id = *self.endpoint.rx.to_fetch.front()?;
        let (used, limit) = self.unexpected_usage();
        let Role::Message(incoming) = &self.transfer(id).role else { return None };
        let Envelope { peer, len, .. } = incoming.envelope;
        // The last eighth belongs to the senders' credit windows.
        (used.saturating_add(len) > limit - limit / 8).then_some(peer)
    }

    /// Gives the oldest message that is to be fetched its bounce buffer, if there is room.
    pub(crate) fn start_fetch(&mut self) -> Option<Origin> {
        if self.sender_without_room().is_some() {
            return None;
        }
        let id = *self.endpoint.rx.to_fetch.front()?;
        let transfer = self.transfer(id);
        let Role::Message(incoming) = &mut transfer.role else { return None };
        let Envelope { peer, len, .. } = incoming.envelope;

        transfer.buffer = Buffer::owned(len);
        incoming.bounce = Bounce::Started(Buffer::default());
        let origin = incoming.origin.take();
        self.endpoint.rx.to_fetch.pop_front();
        self.endpoint.rx.fetch_held_since = None;
        self.charge(peer, len);
        origin
    }

    #[inline(always)]
    pub(crate) fn enqueue_unexpected(&mut self, message: UnexpectedMessage) {
        let envelope = message.envelope;
        self.endpoint.peers.hold(envelope.peer);
        self.charge(envelope.peer, self.cost(&message));
        let label = self.label(&envelope);
        self.endpoint.rx.queues(envelope.is_tagged()).unexpected.queue.push((label, message));
    }

    /// Hands a message that has waited to its receive, or with `None` drops it. Returns its
    /// origin if its transport must be told.
    #[inline(always)]
    pub(crate) fn consume(
        &mut self,
        message: UnexpectedMessage,
        receive: Option<PostedReceive>,
    ) -> Option<Origin> {
        let (peer, cost) = (message.envelope.peer, self.cost(&message));
        self.endpoint.peers[peer].unexpected_bytes -= cost;
        self.endpoint.rx.unexpected_bytes -= cost;
        let origin = match (&message.body, receive) {
            (Body::Eager(payload), Some(receive)) => {
                self.deliver_eager(&message.envelope, receive, payload.into());
                None
            }
            (Body::Eager(_), None) => None,
            (Body::Rendezvous(id), receive) => self.match_rendezvous(*id, receive),
        };
        self.endpoint.peers.release(peer);
        origin
    }

    /// The sender takes a rendezvous message back. False if it has been matched or claimed.
    /// Otherwise no receive will get it, and the transport must finish it.
    pub fn withdraw(&mut self, id: TransferId) -> bool {
        let Role::Message(incoming) = &self.transfer(id).role else { return false };
        let is_tagged = incoming.envelope.is_tagged();
        let queue = &mut self.endpoint.rx.queues(is_tagged).unexpected.queue;
        let position = queue.find_by_id(id.index(), |(_, message)| match message.body {
            Body::Rendezvous(id) => Some(id.index()),
            Body::Eager(_) => None,
        });
        let message = position.map(|position| queue.take(position).1);
        message.map(|message| self.consume(message, None)).is_some()
    }

    /// Drops the messages of `peer` that can never be whole, so that no wildcard receive gets one.
    pub(crate) fn drop_broken_messages(&mut self, peer: PeerId) {
        if self.unexpected_from(peer) == 0 {
            return;
        }
        for is_tagged in [false, true] {
            let transfers = &self.endpoint.transfers;
            let queue = &mut self.endpoint.rx.queues(is_tagged).unexpected.queue;
            let broken = queue.take_all(|(_, message)| match message.body {
                Body::Rendezvous(id) => transfers[id.index()].outcome.is_err(),
                Body::Eager(_) => false,
            });
            for (_, message) in broken {
                self.consume(message, None);
            }
        }
    }

    fn match_rendezvous(
        &mut self,
        id: TransferId,
        receive: Option<PostedReceive>,
    ) -> Option<Origin> {
        let transfer = self.transfer(id);
        let Role::Message(incoming) = &mut transfer.role else { return None };
        let buffer;
        (buffer, incoming.match_state) = match receive {
            Some(PostedReceive { buffer, request }) => (buffer, MatchState::Received(request)),
            None => (Buffer::default(), MatchState::Discarded),
        };
        match &mut incoming.bounce {
            Bounce::Started(destination) => *destination = buffer,
            bounce => (transfer.buffer, *bounce) = (buffer, Bounce::No),
        }
        let origin = incoming.origin.take().filter(|_| !transfer.finished);
        self.order_if_silent(id);
        self.complete_if_done(id);
        self.forget_matched_fetches();
        origin
    }

    /// A listed message may have been matched or have failed since, and its id may even be another
    /// transfer's by now.
    fn forget_matched_fetches(&mut self) {
        let (rx, transfers) = (&mut self.endpoint.rx, &self.endpoint.transfers);
        let is_stale = |id: &mut TransferId| !transfers.get(id.index()).is_some_and(awaits_fetch);
        while rx.to_fetch.pop_front_if(is_stale).is_some() {
            (rx.fetch_delay, rx.fetch_held_since) = (0, None);
        }
    }

    #[inline(always)]
    fn cost(&self, message: &UnexpectedMessage) -> usize {
        match &message.body {
            Body::Eager(payload) => Envelope::EAGER_OVERHEAD + payload.len(),
            Body::Rendezvous(id) => match &self.endpoint.transfers[id.index()].role {
                Role::Message(incoming) => incoming.cost(),
                _ => 0,
            },
        }
    }

    #[inline(always)]
    fn charge(&mut self, peer: PeerId, cost: usize) {
        self.endpoint.peers[peer].unexpected_bytes += cost;
        let rx = &mut self.endpoint.rx;
        rx.unexpected_bytes += cost;
        rx.unexpected_peak = rx.unexpected_peak.max(rx.unexpected_bytes);
    }
}

fn awaits_fetch(transfer: &Transfer) -> bool {
    let Role::Message(incoming) = &transfer.role else { return false };
    matches!(incoming.bounce, Bounce::Planned) && !transfer.finished
}
