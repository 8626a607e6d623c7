//! Where messages meet receives.
//!
//! A message comes whole ([`Core::receive_eager`]), or is announced and its bytes follow
//! ([`Core::receive_rts`]). If no receive wants it, it waits, and is charged to its sender.

mod multi;
mod post;

use foldhash::HashMap;
use slab::Slab;
use smallvec::SmallVec;
use weft_os::RawBytes;

use super::transfer::Role;
use super::{Core, PeerId, TransferId};
use crate::matcher::{Label, Pattern, Posted, Unexpected};
use crate::transport::Origin;
use crate::{Buffer, Cause, Completion, CompletionFlags, Event, Header, OpFlags};
use weft_os as os;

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
    pub const EAGER_OVERHEAD: usize = 192;
    /// What an announced message takes up, here and in its transport, besides its early bytes.
    pub const RTS_OVERHEAD: usize = 640;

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
    posted: [Posted<PostedReceive>; 2],
    unexpected: [Unexpected<UnexpectedMessage>; 2],
    claimed: HashMap<usize, UnexpectedMessage>,
    multis: Slab<multi::Multi>,
    unexpected_bytes: usize,
    limit: usize,
    pub peak: usize,
}

/// A receive that waits for a message.
struct PostedReceive {
    buffer: Buffer,
    receive_context: ReceiveContext,
}

impl PostedReceive {
    #[inline(always)]
    fn can_copy_in(&self, payload: RawBytes) -> bool {
        self.buffer.can_copy_in(payload.len())
            && !self.receive_context.options.contains(OpFlags::MULTI)
    }
}

/// What a receive is owed when it completes.
#[derive(Clone, Copy)]
struct ReceiveContext {
    context: usize,
    options: OpFlags,
    /// Its multi-receive buffer, if it has [`OpFlags::MULTI`].
    multi: u32,
}

/// A message that waits for a receive.
struct UnexpectedMessage {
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
    match_state: MatchState,
}

enum MatchState {
    Unmatched,
    Received(ReceiveContext),
    Discarded,
}

impl Incoming {
    pub fn is_matched(&self) -> bool {
        !matches!(self.match_state, MatchState::Unmatched)
    }
}

impl Matching {
    pub fn new(limit: usize) -> Self {
        Self {
            posted: Default::default(),
            unexpected: Default::default(),
            claimed: HashMap::default(),
            multis: Slab::new(),
            unexpected_bytes: 0,
            limit,
            peak: 0,
        }
    }
}

impl Core<'_> {
    /// The next message from `peer` is here, whole.
    #[inline(always)]
    pub fn receive_eager<'a>(
        &mut self,
        peer: PeerId,
        header: Header,
        payload: impl Into<RawBytes<'a>>,
    ) {
        let payload = payload.into();
        let envelope = Envelope { peer, header, len: payload.len() };
        // The usual case: the oldest receive wants it, and is a plain one.
        let is_usual = |(pattern, posted_receive): &(Pattern, PostedReceive)| {
            pattern.accepts(envelope.label()) && posted_receive.can_copy_in(payload)
        };
        match self.endpoint.matching.posted[envelope.side()].queue.take_oldest_if(is_usual) {
            Some((_, posted_receive)) => self.receive_at_once(&envelope, &posted_receive, payload),
            // A copy, so that the usual case need not keep the header in memory.
            None => {
                self.deliver_by_search(peer, Header { tag: header.tag, data: header.data }, payload)
            }
        }
    }

    #[inline(never)]
    fn deliver_by_search(&mut self, peer: PeerId, header: Header, payload: RawBytes) {
        let envelope = Envelope { peer, header, len: payload.len() };
        match self.take_receive(&envelope) {
            Some(posted_receive) => self.receive_whole(&envelope, posted_receive, payload),
            None => {
                self.enqueue_unexpected(UnexpectedMessage {
                    envelope,
                    body: Body::Whole(payload.to_smallvec()),
                });
            }
        }
    }

    /// The next message from a peer has begun. Its first `early` bytes may be stored at once;
    /// the others only once it is matched.
    pub fn receive_rts(&mut self, envelope: Envelope, early: usize, origin: Origin) -> Arrival {
        let (buffer, early, match_state) = match self.take_receive(&envelope) {
            Some(PostedReceive { buffer, receive_context }) => {
                (buffer, Vec::new(), MatchState::Received(receive_context))
            }
            None => (Buffer::default(), vec![0; early], MatchState::Unmatched),
        };
        let incoming = Incoming { envelope, origin: Some(origin), early, match_state };
        let matched = incoming.is_matched();
        let transfer = self.open_transfer(envelope.peer, buffer, Role::Message(incoming));
        if !matched {
            self.enqueue_unexpected(UnexpectedMessage {
                envelope,
                body: Body::Announced(transfer),
            });
        }
        Arrival { transfer, matched }
    }

    /// The memory that waiting messages take up, and the most they should.
    pub fn unexpected_usage(&self) -> (usize, usize) {
        let Matching { unexpected_bytes, limit, .. } = self.endpoint.matching;
        (unexpected_bytes, if os::require_memory().is_ok() { limit } else { 0 })
    }

    /// The part of [`Self::unexpected_usage`] that `peer` sent.
    pub fn unexpected_from(&self, peer: PeerId) -> usize {
        self.endpoint.peers[peer].unexpected_bytes
    }

    #[inline(always)]
    fn take_receive(&mut self, envelope: &Envelope) -> Option<PostedReceive> {
        let posted = &mut self.endpoint.matching.posted[envelope.side()];
        let position = posted.find(envelope.label())?;
        if posted.queue.get_mut(position).1.receive_context.options.contains(OpFlags::MULTI) {
            return self.take_from_multi(envelope, position);
        }
        Some(posted.queue.take(position).1)
    }

    #[inline(always)]
    fn receive_whole(
        &mut self,
        envelope: &Envelope,
        posted_receive: PostedReceive,
        payload: RawBytes,
    ) {
        if posted_receive.can_copy_in(payload) {
            self.receive_at_once(envelope, &posted_receive, payload);
        } else {
            self.receive_piecemeal(*envelope, posted_receive, payload);
        }
    }

    #[inline(always)]
    fn receive_at_once(
        &mut self,
        envelope: &Envelope,
        posted_receive: &PostedReceive,
        payload: RawBytes,
    ) {
        let PostedReceive { buffer, receive_context } = posted_receive;
        buffer.copy_in(payload);
        let described = self.describe(envelope, receive_context.context);
        let completion = Completion { buffer: buffer.address(), ..described };
        self.succeed(completion, Event::Receive, receive_context.options);
    }

    #[inline(never)]
    fn receive_piecemeal(
        &mut self,
        envelope: Envelope,
        posted_receive: PostedReceive,
        payload: RawBytes,
    ) {
        let match_state = MatchState::Received(posted_receive.receive_context);
        let incoming = Incoming { envelope, origin: None, early: Vec::new(), match_state };
        let id = self.open_transfer(envelope.peer, posted_receive.buffer, Role::Message(incoming));
        self.store(id, 0, payload);
        self.finish(id, Ok(()));
    }

    /// Hands a message that has waited to its receive, or with `None` drops it. Returns its
    /// origin if its transport must be told.
    #[inline(always)]
    fn consume(
        &mut self,
        message: UnexpectedMessage,
        posted_receive: Option<PostedReceive>,
    ) -> Option<Origin> {
        let peer = message.envelope.peer;
        self.discharge(&message);
        let origin = match (&message.body, posted_receive) {
            (Body::Whole(payload), Some(posted_receive)) => {
                self.receive_whole(&message.envelope, posted_receive, payload.into());
                None
            }
            (Body::Whole(_), None) => None,
            (Body::Announced(id), posted_receive) => self.match_announced(*id, posted_receive),
        };
        self.endpoint.peers.release(peer);
        origin
    }

    fn match_announced(
        &mut self,
        id: TransferId,
        posted_receive: Option<PostedReceive>,
    ) -> Option<Origin> {
        let transfer = self.transfer(id);
        let Role::Message(incoming) = &mut transfer.role else { return None };
        (transfer.buffer, incoming.match_state) = match posted_receive {
            Some(PostedReceive { buffer, receive_context }) => {
                (buffer, MatchState::Received(receive_context))
            }
            None => (Buffer::default(), MatchState::Discarded),
        };
        let origin = incoming.origin.filter(|_| !transfer.finished);
        self.complete_if_done(id);
        origin
    }

    #[inline(always)]
    fn cost(&self, message: &UnexpectedMessage) -> usize {
        match &message.body {
            Body::Whole(payload) => Envelope::EAGER_OVERHEAD + payload.len(),
            Body::Announced(id) => match &self.endpoint.transfers[id.index()].role {
                Role::Message(incoming) => Envelope::RTS_OVERHEAD + incoming.early.len(),
                _ => 0,
            },
        }
    }

    #[inline(always)]
    fn enqueue_unexpected(&mut self, message: UnexpectedMessage) {
        let (cost, envelope) = (self.cost(&message), message.envelope);
        self.endpoint.peers.hold(envelope.peer);
        self.endpoint.peers[envelope.peer].unexpected_bytes += cost;
        let matching = &mut self.endpoint.matching;
        matching.unexpected_bytes += cost;
        matching.peak = matching.peak.max(matching.unexpected_bytes);
        matching.unexpected[envelope.side()].queue.push((envelope.label(), message));
    }

    #[inline]
    fn discharge(&mut self, message: &UnexpectedMessage) {
        let cost = self.cost(message);
        self.endpoint.peers[message.envelope.peer].unexpected_bytes -= cost;
        self.endpoint.matching.unexpected_bytes -= cost;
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
        Incoming { envelope, match_state, .. }: Incoming,
        buffer: &Buffer,
        outcome: Result<(), Cause>,
    ) {
        let MatchState::Received(mut receive_context) = match_state else { return };
        let mut completion = self.describe(&envelope, receive_context.context);
        completion.buffer = buffer.address();
        completion.len = envelope.len.min(buffer.len());
        if receive_context.options.contains(OpFlags::MULTI) && self.return_part(receive_context) {
            completion.flags |= CompletionFlags::MULTI_RECV;
            // fi_msg(3): the release is reported even where completions are suppressed.
            receive_context.options |= OpFlags::REPORT;
        }
        let peer = Some(envelope.peer);
        match (outcome, envelope.len - completion.len) {
            (Ok(()), 0) => self.succeed(completion, Event::Receive, receive_context.options),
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
            let is_broken = |(_, message): &(Label, UnexpectedMessage)| matches!(message.body, Body::Announced(id) if transfers[id.index()].outcome.is_err());
            for (_, message) in self.endpoint.matching.unexpected[side].queue.take_all(is_broken) {
                self.consume(message, None);
            }
        }
    }
}
