//! Where messages meet receives.
//!
//! A message comes whole ([`Core::deliver`]), or is announced and its bytes follow
//! ([`Core::announce`]). If no receive wants it, it waits, and is charged to its sender.

mod multi;
mod post;

use foldhash::HashMap;
use slab::Slab;
use smallvec::SmallVec;

use super::transfer::Role;
use super::{Core, PeerId, TransferId};
use crate::matcher::{Label, Pattern, Posted, Unexpected};
use crate::transport::Origin;
use crate::{Buffer, Cause, Completion, CompletionFlags, Event, Header, Options, os};

/// All of a message but its bytes.
#[derive(Clone, Copy, Debug)]
pub struct Envelope {
    /// The sender.
    pub peer: PeerId,
    /// The tag and data.
    pub header: Header,
    /// The length in bytes.
    pub len: usize,
}

impl Envelope {
    /// What a whole message takes up while it waits, besides its bytes.
    pub const WHOLE_OVERHEAD: usize = 192;
    /// What an announced message takes up, here and in its transport, besides its early bytes.
    pub const ANNOUNCED_OVERHEAD: usize = 640;

    #[inline]
    fn label(&self) -> Label {
        Label { peer: self.peer, tag: self.header.tag.unwrap_or(0) }
    }

    #[inline]
    fn side(&self) -> usize {
        usize::from(self.header.tag.is_some())
    }
}

/// What became of an announced message.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// Where its bytes go.
    pub transfer: TransferId,
    /// Whether it has its buffer. If not, [`resume`](crate::transport::Transport::resume) tells.
    pub matched: bool,
}

/// The queues are indexed by whether they are for tagged messages.
pub(super) struct Matching {
    posted: [Posted<Posting>; 2],
    unexpected: [Unexpected<Waiting>; 2],
    claimed: HashMap<usize, Waiting>,
    multis: Slab<multi::Multi>,
    stashed: usize,
    limit: usize,
    pub peak: usize,
}

/// A receive that waits for a message.
struct Posting {
    buffer: Buffer,
    ticket: Ticket,
}

impl Posting {
    #[inline(always)]
    fn takes_at_once(&self, payload: &[u8]) -> bool {
        self.buffer.takes_at_once(payload.len()) && !self.ticket.options.contains(Options::MULTI)
    }
}

/// What a receive is owed when it completes.
#[derive(Clone, Copy)]
struct Ticket {
    context: usize,
    options: Options,
    /// Its multi-receive buffer, if it has [`Options::MULTI`].
    multi: u32,
}

/// A message that waits for a receive.
struct Waiting {
    envelope: Envelope,
    body: Body,
}

enum Body {
    Whole(SmallVec<[u8; 40]>),
    Announced(TransferId),
}

/// A message whose bytes are not all in the receive's buffer yet.
pub(super) struct Incoming {
    envelope: Envelope,
    origin: Option<Origin>,
    /// Room for the bytes that were sent without asking, if it had to wait. They stay here until
    /// the transport is done, so that a receive posted halfway need not know which have come.
    pub early: Vec<u8>,
    fate: Fate,
}

enum Fate {
    Unmatched,
    Received(Ticket),
    Discarded,
}

impl Incoming {
    pub fn is_matched(&self) -> bool {
        !matches!(self.fate, Fate::Unmatched)
    }
}

impl Matching {
    pub fn new(limit: usize) -> Self {
        Self {
            posted: Default::default(),
            unexpected: Default::default(),
            claimed: HashMap::default(),
            multis: Slab::new(),
            stashed: 0,
            limit,
            peak: 0,
        }
    }
}

impl Core<'_> {
    /// The next message from `peer` is here, whole.
    #[inline(always)]
    pub fn deliver(&mut self, peer: PeerId, header: Header, payload: &[u8]) {
        let envelope = Envelope { peer, header, len: payload.len() };
        // The usual case: the oldest receive wants it, and is a plain one.
        let is_usual = |(pattern, posting): &(Pattern, Posting)| {
            pattern.accepts(envelope.label()) && posting.takes_at_once(payload)
        };
        match self.endpoint.matching.posted[envelope.side()].queue.take_oldest_if(is_usual) {
            Some((_, posting)) => self.receive_at_once(&envelope, &posting, payload),
            // A copy, so that the usual case need not keep the header in memory.
            None => {
                self.deliver_by_search(peer, Header { tag: header.tag, data: header.data }, payload)
            }
        }
    }

    #[inline(never)]
    fn deliver_by_search(&mut self, peer: PeerId, header: Header, payload: &[u8]) {
        let envelope = Envelope { peer, header, len: payload.len() };
        match self.take_receive(&envelope) {
            Some(posting) => self.receive_whole(&envelope, posting, payload),
            None => {
                self.stash(Waiting { envelope, body: Body::Whole(SmallVec::from_slice(payload)) });
            }
        }
    }

    /// The next message from a peer has begun. Its first `early` bytes may be stored at once;
    /// the others only once it is matched.
    pub fn announce(&mut self, envelope: Envelope, early: usize, origin: Origin) -> Arrival {
        let (buffer, early, fate) = match self.take_receive(&envelope) {
            Some(Posting { buffer, ticket }) => (buffer, Vec::new(), Fate::Received(ticket)),
            None => (Buffer::default(), vec![0; early], Fate::Unmatched),
        };
        let incoming = Incoming { envelope, origin: Some(origin), early, fate };
        let matched = incoming.is_matched();
        let transfer = self.open_transfer(envelope.peer, buffer, Role::Message(incoming));
        if !matched {
            self.stash(Waiting { envelope, body: Body::Announced(transfer) });
        }
        Arrival { transfer, matched }
    }

    /// The memory that waiting messages take up, and the most they should.
    pub fn unexpected_usage(&self) -> (usize, usize) {
        let Matching { stashed, limit, .. } = self.endpoint.matching;
        (stashed, if os::require_memory().is_ok() { limit } else { 0 })
    }

    /// The part of [`Self::unexpected_usage`] that `peer` sent.
    pub fn unexpected_from(&self, peer: PeerId) -> usize {
        self.endpoint.peers[peer].stashed
    }

    #[inline(always)]
    fn take_receive(&mut self, envelope: &Envelope) -> Option<Posting> {
        let posted = &mut self.endpoint.matching.posted[envelope.side()];
        let position = posted.find(envelope.label())?;
        if posted.queue.get_mut(position).1.ticket.options.contains(Options::MULTI) {
            return self.take_from_multi(envelope, position);
        }
        Some(posted.queue.take(position).1)
    }

    #[inline(always)]
    fn receive_whole(&mut self, envelope: &Envelope, posting: Posting, payload: &[u8]) {
        if posting.takes_at_once(payload) {
            self.receive_at_once(envelope, &posting, payload);
        } else {
            self.receive_piecemeal(*envelope, posting, payload);
        }
    }

    #[inline(always)]
    fn receive_at_once(&mut self, envelope: &Envelope, posting: &Posting, payload: &[u8]) {
        let Posting { buffer, ticket } = posting;
        buffer.fill_at_once(payload);
        let described = self.describe(envelope, ticket.context);
        let completion = Completion { buffer: buffer.address(), ..described };
        self.succeed(completion, Event::Receive, ticket.options);
    }

    #[inline(never)]
    fn receive_piecemeal(&mut self, envelope: Envelope, posting: Posting, payload: &[u8]) {
        let fate = Fate::Received(posting.ticket);
        let incoming = Incoming { envelope, origin: None, early: Vec::new(), fate };
        let id = self.open_transfer(envelope.peer, posting.buffer, Role::Message(incoming));
        self.store(id, 0, payload);
        self.finish(id, Ok(()));
    }

    /// Hands a message that has waited to its receive, or with `None` drops it. Returns its
    /// origin if its transport must be told.
    #[inline(always)]
    fn consume(&mut self, message: Waiting, posting: Option<Posting>) -> Option<Origin> {
        let peer = message.envelope.peer;
        self.discharge(&message);
        let origin = match (&message.body, posting) {
            (Body::Whole(payload), Some(posting)) => {
                self.receive_whole(&message.envelope, posting, payload);
                None
            }
            (Body::Whole(_), None) => None,
            (Body::Announced(id), posting) => self.match_announced(*id, posting),
        };
        self.endpoint.peers.release(peer);
        origin
    }

    fn match_announced(&mut self, id: TransferId, posting: Option<Posting>) -> Option<Origin> {
        let transfer = self.transfer(id);
        let Role::Message(incoming) = &mut transfer.role else { return None };
        (transfer.buffer, incoming.fate) = match posting {
            Some(Posting { buffer, ticket }) => (buffer, Fate::Received(ticket)),
            None => (Buffer::default(), Fate::Discarded),
        };
        let origin = incoming.origin.filter(|_| !transfer.finished);
        self.complete_if_done(id);
        origin
    }

    #[inline(always)]
    fn cost(&self, message: &Waiting) -> usize {
        match &message.body {
            Body::Whole(payload) => Envelope::WHOLE_OVERHEAD + payload.len(),
            Body::Announced(id) => match &self.endpoint.transfers[id.index()].role {
                Role::Message(incoming) => Envelope::ANNOUNCED_OVERHEAD + incoming.early.len(),
                _ => 0,
            },
        }
    }

    #[inline(always)]
    fn stash(&mut self, message: Waiting) {
        let (cost, envelope) = (self.cost(&message), message.envelope);
        self.endpoint.peers.hold(envelope.peer);
        self.endpoint.peers[envelope.peer].stashed += cost;
        let matching = &mut self.endpoint.matching;
        matching.stashed += cost;
        matching.peak = matching.peak.max(matching.stashed);
        matching.unexpected[envelope.side()].queue.push((envelope.label(), message));
    }

    #[inline]
    fn discharge(&mut self, message: &Waiting) {
        let cost = self.cost(message);
        self.endpoint.peers[message.envelope.peer].stashed -= cost;
        self.endpoint.matching.stashed -= cost;
    }

    #[inline(always)]
    fn describe(&self, envelope: &Envelope, context: usize) -> Completion {
        let Header { tag, data } = envelope.header;
        let kind = CompletionFlags::of_message(tag.is_some()) | CompletionFlags::of_data(data);
        Completion {
            context,
            flags: CompletionFlags::RECV | kind,
            len: envelope.len,
            buffer: 0,
            data: data.unwrap_or(0),
            tag: tag.unwrap_or(0),
            source: self.endpoint.peers[envelope.peer].source,
        }
    }

    pub(super) fn complete_message(
        &mut self,
        Incoming { envelope, fate, .. }: Incoming,
        buffer: &Buffer,
        outcome: Result<(), Cause>,
    ) {
        let Fate::Received(mut ticket) = fate else { return };
        let mut completion = self.describe(&envelope, ticket.context);
        completion.buffer = buffer.address();
        completion.len = envelope.len.min(buffer.len());
        if ticket.options.contains(Options::MULTI) && self.return_part(ticket) {
            completion.flags |= CompletionFlags::MULTI_RECV;
            // fi_msg(3): the release is reported even where completions are suppressed.
            ticket.options |= Options::REPORT;
        }
        let peer = Some(envelope.peer);
        match (outcome, envelope.len - completion.len) {
            (Ok(()), 0) => self.succeed(completion, Event::Receive, ticket.options),
            (Ok(()), excess) => self.fail_with_excess(completion, Cause::Truncated, peer, excess),
            (Err(cause), _) => self.fail(Completion { len: 0, ..completion }, cause, peer),
        }
    }

    /// Drops the messages of `peer` that can never be whole, so that no wildcard receive gets one.
    pub(super) fn drop_broken_messages(&mut self, peer: PeerId) {
        if self.unexpected_from(peer) == 0 {
            return;
        }
        for side in 0..2 {
            let transfers = &self.endpoint.transfers;
            let is_broken = |(_, message): &(Label, Waiting)| matches!(message.body, Body::Announced(id) if transfers[id.index()].outcome.is_err());
            for (_, message) in self.endpoint.matching.unexpected[side].queue.take_all(is_broken) {
                self.consume(message, None);
            }
        }
    }
}
