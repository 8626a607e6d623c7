//! Where messages meet receives.
//!
//! An eager message comes whole ([`Core::receive_eager`]). A rendezvous message begins with a
//! request to send ([`Core::receive_rts`]), and its bytes follow.

use weft_os::RawBytes;

use super::Core;
use crate::context::connection::Phase;
use crate::context::rx::{
    Body, Envelope, Incoming, MatchState, MultiReceive, PostedReceive, ReceiveRequest,
    UnexpectedMessage,
};
use crate::context::transfer::Role;
use crate::link::{Origin, PeerId, TransferId};
use crate::matcher::{Label, Pattern};
use crate::{Addr, Buffer, Cause, Completion, CompletionFlags, ErrorEntry, Event, Header, OpFlags};

/// What became of a rendezvous message.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// Where its bytes go.
    pub transfer: TransferId,
    /// Whether it has its buffer. If not, [`resume`](crate::transport::Transport::resume) tells.
    pub matched: bool,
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
        let report = |completion, flags| (completion, flags);
        match self.deliver_to_oldest(peer, header, payload, OpFlags::empty(), report) {
            Some((completion, flags)) => self.succeed(completion, Event::Receive, flags),
            // A copy, so that the usual case need not keep the header in memory.
            None => self.match_eager(peer, Header { tag: header.tag, data: header.data }, payload),
        }
    }

    /// The usual case: the oldest receive wants the message, is a plain one, and has the `required`
    /// flags. Hands `report` the completion, which must not be seen before this returns.
    #[inline(always)]
    pub(crate) fn deliver_to_oldest<R>(
        &mut self,
        peer: PeerId,
        header: Header,
        payload: RawBytes,
        required: OpFlags,
        report: impl FnOnce(Completion, OpFlags) -> R,
    ) -> Option<R> {
        let envelope = Envelope { peer, header, len: payload.len() };
        let (pattern, receive) = self.endpoint.rx.posted(envelope.is_tagged()).queue.oldest()?;
        // A peer is its own sender, unless it is a context of a scalable endpoint. The shortest read,
        // which alone requires flags, has no register to spare for asking, and leaves that to the next.
        let is_accepted = pattern.accepts(envelope.label()) || {
            std::hint::cold_path();
            required.is_empty() && pattern.accepts(self.label(&envelope))
        };
        if !is_accepted
            || !receive.can_copy_in(payload.len())
            || !receive.request.flags.contains(required)
        {
            return None;
        }
        // Reporting first leaves the compiler fewer values to keep.
        let buffer = receive.buffer.part(0, payload.len());
        let reported = report(self.describe_in(&envelope, receive), receive.request.flags);
        buffer.copy_in(payload);
        self.endpoint.rx.queues(envelope.is_tagged()).posted.queue.forget_oldest();
        Some(reported)
    }

    #[inline(never)]
    fn match_eager(&mut self, peer: PeerId, header: Header, payload: RawBytes) {
        if self.phase().is_some_and(Phase::expects_control) {
            return self.receive_control(peer, header, &payload.to_smallvec::<64>());
        }
        let envelope = Envelope { peer, header, len: payload.len() };
        match self.take_receive(&envelope) {
            Some(receive) => self.deliver_eager(&envelope, receive, payload),
            None => {
                let body = Body::Eager(payload.to_smallvec());
                self.enqueue_unexpected(UnexpectedMessage { envelope, body });
            }
        }
    }

    /// The next message from a peer has begun. Its first `eager_len` bytes may be stored at once,
    /// and the others only once it has its buffer.
    pub fn receive_rts(&mut self, envelope: Envelope, eager_len: usize, origin: Origin) -> Arrival {
        if let Some(PostedReceive { buffer, request }) = self.take_receive(&envelope) {
            let role = Role::Message(Incoming::new(envelope, MatchState::Received(request)));
            let transfer = self.open_transfer(envelope.peer, buffer, role);
            self.order_if_silent(transfer);
            return Arrival { transfer, matched: true };
        }
        let incoming = Incoming {
            origin: Some(origin),
            eager: vec![0; eager_len],
            ..Incoming::new(envelope, MatchState::Unmatched)
        };
        let transfer =
            self.open_transfer(envelope.peer, Buffer::default(), Role::Message(incoming));
        self.enqueue_unexpected(UnexpectedMessage { envelope, body: Body::Rendezvous(transfer) });
        Arrival { transfer, matched: false }
    }

    #[inline(always)]
    pub(crate) fn find_receive(&mut self, envelope: &Envelope) -> Option<usize> {
        let label = Label { peer: self.posted_sender(envelope.peer), ..envelope.label() };
        self.posted(envelope.is_tagged()).find(label)
    }

    #[inline(always)]
    pub(crate) fn take_receive(&mut self, envelope: &Envelope) -> Option<PostedReceive> {
        let position = self.find_receive(envelope)?;
        let posted = self.posted(envelope.is_tagged());
        let mut receive =
            if posted.queue.get_mut(position).1.request.flags.intersects(OpFlags::SELECTIVE) {
                self.take_selective(envelope, position)?
            } else {
                posted.queue.take(position).1
            };
        receive.request.flags |= self.endpoint.rx.shared_flags;
        Some(receive)
    }

    #[inline(always)]
    pub(crate) fn deliver_eager(
        &mut self,
        envelope: &Envelope,
        receive: PostedReceive,
        payload: RawBytes,
    ) {
        if receive.can_copy_in(payload.len())
            && self.first_ordered(envelope.peer).is_none()
            && !self.is_reported_stranger(envelope.peer)
        {
            receive.buffer.copy_in(payload);
            self.succeed(
                self.describe_in(envelope, &receive),
                Event::Receive,
                receive.request.flags,
            );
        } else {
            self.deliver_by_transfer(*envelope, receive, payload);
        }
    }

    #[inline(always)]
    fn describe_in(&self, envelope: &Envelope, receive: &PostedReceive) -> Completion {
        let PostedReceive { buffer, request } = receive;
        Completion { buffer: buffer.address(), ..self.describe(envelope, request.context) }
    }

    /// For a buffer that is scattered, on a GPU, too short, or part of a multi-receive, and for a
    /// message that must wait its turn.
    #[inline(never)]
    fn deliver_by_transfer(
        &mut self,
        envelope: Envelope,
        receive: PostedReceive,
        payload: RawBytes,
    ) {
        let incoming = Incoming::new(envelope, MatchState::Received(receive.request));
        let id = self.open_transfer(envelope.peer, receive.buffer, Role::Message(incoming));
        self.store(id, 0, payload);
        if self.landed(id).is_none() {
            self.order_if_silent(id);
        }
        self.finish(id, Ok(()));
    }

    /// The completion of a message, but for its buffer.
    #[inline(always)]
    pub(crate) fn describe(&self, envelope: &Envelope, context: usize) -> Completion {
        let Header { tag, data } = envelope.header;
        let kind = CompletionFlags::of_message(tag.is_some()) | CompletionFlags::of_data(data);
        Completion {
            context,
            flags: CompletionFlags::RECV | kind,
            len: envelope.len,
            buffer: 0,
            data: data.unwrap_or(0),
            tag: tag.unwrap_or(0),
            source: self.endpoint.peers.source(envelope.peer),
        }
    }

    pub(crate) fn complete_message(
        &mut self,
        Incoming { envelope, match_state, .. }: Incoming,
        buffer: &Buffer,
        outcome: Result<(), Cause>,
    ) {
        let MatchState::Received(mut request) = match_state else { return };
        let mut completion = self.describe(&envelope, request.context);
        completion.buffer = buffer.address();
        completion.len = envelope.len.min(buffer.len());
        let released = request.flags.contains(OpFlags::MULTI).then(|| self.return_part(request));
        if let Some(Some(MultiReceive { failure: None, .. })) = released {
            completion.flags |= CompletionFlags::MULTI_RECV;
            // fi_msg(3): the release is reported even where completions are suppressed.
            request.flags |= OpFlags::REPORT;
        }
        let excess = if outcome.is_ok() { envelope.len - completion.len } else { 0 };
        let outcome = match outcome {
            Ok(()) if excess > 0 => Err(Cause::Truncated),
            Ok(()) if self.is_reported_stranger(envelope.peer) => Err(Cause::UnknownSource),
            Ok(()) => Ok(()),
            Err(cause) => {
                completion.len = 0;
                Err(cause)
            }
        };
        match outcome {
            Ok(()) => self.report_success(completion, request.flags),
            Err(cause) => {
                let entry = self.error_entry(completion, cause, Some(envelope.peer));
                self.report_failure(ErrorEntry { excess, ..entry }, request.flags)
            }
        }
        if let Some(Some(MultiReceive { failure: Some(entry), .. })) = released {
            self.report_error(*entry);
        }
    }

    pub(crate) fn fail_directed_receives(&mut self, peer: PeerId, cause: Cause) {
        // What is posted to a shared context may yet be sent to another of its endpoints.
        if self.endpoint.rx.shared.is_none() {
            self.fail_posted(cause, |pattern| pattern.peer == Some(peer));
        }
    }

    /// Ends a receive or a probe that got no message.
    #[cold]
    pub(crate) fn fail_unmatched(
        &mut self,
        is_tagged: bool,
        pattern: Pattern,
        request: ReceiveRequest,
        cause: Cause,
    ) {
        let flags = CompletionFlags::RECV | CompletionFlags::of_message(is_tagged);
        let source = pattern.peer.map_or(Addr::UNSPECIFIED, |id| self.endpoint.peers.source(id));
        let completion =
            Completion { tag: pattern.tag, source, ..Completion::new(request.context, flags) };
        let entry = self.error_entry(completion, cause, pattern.peer);
        match request.flags.contains(OpFlags::MULTI) {
            true => self.fail_multi(request, entry),
            false => self.report_failure(entry, request.flags),
        }
    }
}
