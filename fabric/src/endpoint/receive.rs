//! The application's side of receiving: post, probe and claim.

use weft_os as os;

use super::Endpoint;
use crate::context::connection::Phase;
use crate::context::rx::{PostedReceive, ReceiveRequest, UnexpectedMessage};
use crate::core::Core;
use crate::link::PeerId;
use crate::matcher::Pattern;
use crate::transport::Transport;
use crate::{Addr, Cause, Error, Event, OpFlags, Probe, Receive, Result, Selector};

impl<T: Transport> Endpoint<T> {
    /// Posts a plain receive, if no message waits and its peer is watched. Otherwise hands it back.
    #[inline(always)]
    pub fn try_receive(&mut self, selector: &Selector, receive: Receive) -> Option<Receive> {
        let peers = &self.state.peers;
        let peer = match selector.from {
            Addr::UNSPECIFIED => None,
            from => match peers.watched_sender(from) {
                None => return Some(receive),
                sender => sender,
            },
        };
        let queues = self.state.rx.queues(selector.is_tagged());
        if !queues.unexpected.queue.is_empty()
            || receive.flags.contains(OpFlags::MULTI)
            || !queues.posted.queue.has_room()
        {
            return Some(receive);
        }
        queues.posted.queue.push((Pattern::of(selector, peer), receive.into()));
        None
    }
}

impl Core<'_> {
    #[inline(never)]
    pub(crate) fn receive(
        &mut self,
        transport: &mut dyn Transport,
        selector: Selector,
        receive: Receive,
    ) -> Result<()> {
        if self.endpoint.rx.shared.is_some() {
            return Err(Error::Unsupported(
                "a receive on an endpoint with a shared receive context",
            ));
        }
        let (is_tagged, pattern) = (selector.is_tagged(), self.pattern(&selector)?);
        let is_multi = receive.flags.contains(OpFlags::MULTI);
        if is_multi {
            os::require_memory()?;
        }
        let receive = PostedReceive::new(receive, &mut self.endpoint.rx.multi_receives);
        if let Some(receive) = self.match_unexpected(transport, is_tagged, pattern, receive) {
            if !is_multi {
                os::require_memory()?;
            }
            self.await_message(transport, is_tagged, pattern, receive);
        }
        Ok(())
    }

    /// Gives `receive` the messages that wait for it. Hands it back if it wants more.
    #[inline(always)]
    pub(crate) fn match_unexpected(
        &mut self,
        transport: &mut dyn Transport,
        is_tagged: bool,
        pattern: Pattern,
        receive: PostedReceive,
    ) -> Option<PostedReceive> {
        if receive.request.flags.contains(OpFlags::MULTI) {
            let is_full = self.fill_multi(transport, is_tagged, pattern, receive.request);
            return (!is_full).then_some(receive);
        }
        let unexpected = &mut self.endpoint.rx.queues(is_tagged).unexpected;
        let Some(position) = unexpected.find(pattern) else { return Some(receive) };
        let (_, message) = unexpected.queue.take(position);
        self.hand_over(transport, message, Some(receive));
        None
    }

    /// Whether a probe would find a message.
    pub(crate) fn has_message(&mut self, selector: &Selector) -> bool {
        let Ok(pattern) = self.pattern(selector) else { return false };
        self.endpoint.rx.queues(selector.is_tagged()).unexpected.find(pattern).is_some()
    }

    /// [`Self::receive`] for one that may [decline](Self::declines) its message.
    pub(crate) fn receive_or_decline(
        &mut self,
        transport: &mut dyn Transport,
        selector: Selector,
        receive: Receive,
    ) -> Result<()> {
        let pattern = self.pattern(&selector)?;
        let unexpected = &mut self.endpoint.rx.queues(selector.is_tagged()).unexpected;
        let Some(position) = unexpected.find(pattern) else {
            return self.receive(transport, selector, receive);
        };
        let envelope = unexpected.queue.get_mut(position).1.envelope;
        let posted = PostedReceive::from(receive);
        if !self.declines(&envelope, &posted) {
            let unexpected = &mut self.endpoint.rx.queues(selector.is_tagged()).unexpected;
            let (_, message) = unexpected.queue.take(position);
            self.hand_over(transport, message, Some(posted));
        }
        Ok(())
    }

    pub(crate) fn probe(
        &mut self,
        transport: &mut dyn Transport,
        selector: Selector,
        probe: Probe,
        context: usize,
    ) -> Result<()> {
        if probe == Probe::Claim && self.endpoint.rx.claimed.contains_key(&context) {
            return Err(Error::Invalid("this context already holds a claimed message"));
        }
        let (is_tagged, pattern) = (selector.is_tagged(), self.pattern(&selector)?);
        let unexpected = &mut self.endpoint.rx.queues(is_tagged).unexpected;
        let Some(position) = unexpected.find(pattern) else {
            self.endpoint.rx.has_missed_probe = true;
            // fi_tagged(3) has only one answer. But a loop that waits for a dead peer must end.
            let awaited = pattern.peer.filter(|&peer| !self.endpoint.peers[peer].has_closed);
            let loss = awaited.and_then(|peer| self.watch_peer(transport, peer).err());
            let request = ReceiveRequest { context, flags: OpFlags::REPORT, multi: 0 };
            self.fail_unmatched(is_tagged, pattern, request, loss.unwrap_or(Cause::NoMessage));
            return Ok(());
        };
        let envelope = unexpected.queue.get_mut(position).1.envelope;
        let taken = (probe != Probe::Peek).then(|| unexpected.queue.take(position).1);
        self.enqueue(self.describe(&envelope, context), Event::Receive);
        match taken {
            Some(message) if probe == Probe::Claim => {
                self.endpoint.rx.claimed.insert(context, message);
            }
            Some(message) => self.hand_over(transport, message, None),
            None => {}
        }
        Ok(())
    }

    pub(crate) fn receive_claimed(
        &mut self,
        transport: &mut dyn Transport,
        receive: Receive,
    ) -> Result<()> {
        let message = self.take_claimed(receive.context)?;
        let flags = receive.flags - OpFlags::MULTI;
        self.hand_over(transport, message, Some(Receive { flags, ..receive }.into()));
        Ok(())
    }

    pub(crate) fn discard_claimed(
        &mut self,
        transport: &mut dyn Transport,
        context: usize,
    ) -> Result<()> {
        let message = self.take_claimed(context)?;
        self.enqueue(self.describe(&message.envelope, context), Event::Receive);
        self.hand_over(transport, message, None);
        Ok(())
    }

    /// True if the buffer takes no more.
    #[inline(never)]
    fn fill_multi(
        &mut self,
        transport: &mut dyn Transport,
        is_tagged: bool,
        pattern: Pattern,
        request: ReceiveRequest,
    ) -> bool {
        while let unexpected = &mut self.endpoint.rx.queues(is_tagged).unexpected
            && let Some(position) = unexpected.find(pattern)
        {
            let len = unexpected.queue.get_mut(position).1.envelope.len;
            let (part, retired) = self.carve(request, len);
            if part.is_some() {
                let (_, message) =
                    self.endpoint.rx.queues(is_tagged).unexpected.queue.take(position);
                self.hand_over(transport, message, part);
            }
            if retired {
                return true;
            }
        }
        false
    }

    fn take_claimed(&mut self, context: usize) -> Result<UnexpectedMessage> {
        let claimed = self.endpoint.rx.claimed.remove(&context);
        claimed.ok_or(Error::Invalid("no message was claimed with this context"))
    }

    #[inline(always)]
    fn hand_over(
        &mut self,
        transport: &mut dyn Transport,
        message: UnexpectedMessage,
        mut receive: Option<PostedReceive>,
    ) {
        if let Some(receive) = &mut receive {
            receive.request.flags |= self.endpoint.rx.shared_flags;
        }
        if let Some(origin) = self.consume(message, receive) {
            transport.resume(self, origin);
        }
        self.notify();
    }

    #[inline(always)]
    pub(crate) fn pattern(&mut self, selector: &Selector) -> Result<Pattern> {
        let from = Some(selector.from).filter(|&from| from != Addr::UNSPECIFIED);
        let peer = from.map(|from| self.peer_at(from)).transpose()?;
        Ok(Pattern::of(selector, peer.map(|peer| self.endpoint.peers.sender(peer))))
    }

    #[inline(always)]
    fn await_message(
        &mut self,
        transport: &mut dyn Transport,
        is_tagged: bool,
        pattern: Pattern,
        receive: PostedReceive,
    ) {
        if let Some(peer) = pattern.peer
            && self.endpoint.peers[peer].route.is_none()
            && let Err(cause) = self.watch_peer(transport, peer)
        {
            return self.fail_unmatched(is_tagged, pattern, receive.request, cause);
        }
        if let Some(Phase::Ended) = self.phase() {
            self.cancel_receives_later();
        }
        self.endpoint.rx.queues(is_tagged).posted.queue.push((pattern, receive));
    }

    /// Makes sure that the death of `peer` will be noticed. Fails if it has been.
    #[cold]
    fn watch_peer(&mut self, transport: &mut dyn Transport, peer: PeerId) -> Result<(), Cause> {
        let peers = &self.endpoint.peers;
        match peers.silenced(peer) {
            Some(cause) => Err(cause),
            None if peers.is_unwatched(peer) => {
                let named = peers.named_context(peer);
                self.route_to(transport, named).map(drop)
            }
            None => Ok(()),
        }
    }
}
