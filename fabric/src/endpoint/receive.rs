//! The application's side of receiving: post, probe and claim.

use weft_os as os;

use super::Endpoint;
use crate::context::rx::{MultiReceive, PostedReceive, ReceiveRequest, UnexpectedMessage};
use crate::core::Core;
use crate::link::PeerId;
use crate::matcher::Pattern;
use crate::transport::Transport;
use crate::{Addr, Buffer, Cause, Error, Event, OpFlags, Probe, Receive, Result, Selector};

impl<T: Transport> Endpoint<T> {
    /// Posts a plain receive, if no message waits and its peer is watched. Otherwise hands it back.
    #[inline(always)]
    pub fn try_receive(&mut self, selector: &Selector, receive: Receive) -> Option<Receive> {
        let peers = &self.state.peers;
        let peer = match selector.from {
            Addr::UNSPECIFIED => None,
            from => match peers.known(from) {
                Some(peer) if peers.has_route(peer) => Some(peer),
                _ => return Some(receive),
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
        let (is_tagged, pattern) = (selector.is_tagged(), self.pattern(&selector)?);
        let receive = PostedReceive::from(receive);
        let unexpected = &mut self.endpoint.rx.queues(is_tagged).unexpected;
        if receive.request.flags.contains(OpFlags::MULTI) {
            os::require_memory()?;
            self.post_multi(transport, is_tagged, pattern, receive);
        } else if let Some(position) = unexpected.find(pattern) {
            let (_, message) = unexpected.queue.take(position);
            self.hand_over(transport, message, Some(receive));
        } else {
            os::require_memory()?;
            self.await_message(transport, is_tagged, pattern, receive);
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

    #[inline(never)]
    fn post_multi(
        &mut self,
        transport: &mut dyn Transport,
        is_tagged: bool,
        pattern: Pattern,
        PostedReceive { buffer, mut request }: PostedReceive,
    ) {
        let multi = MultiReceive { buffer, used: 0, parts: 0, retired: false, failure: None };
        request.multi = self.endpoint.rx.multi_receives.insert(multi) as u32;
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
                return;
            }
        }
        let receive = PostedReceive { buffer: Buffer::default(), request };
        self.await_message(transport, is_tagged, pattern, receive);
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
        receive: Option<PostedReceive>,
    ) {
        if let Some(origin) = self.consume(message, receive) {
            transport.resume(self, origin);
        }
        self.notify();
    }

    #[inline(always)]
    fn pattern(&mut self, selector: &Selector) -> Result<Pattern> {
        let from = Some(selector.from).filter(|&from| from != Addr::UNSPECIFIED);
        Ok(Pattern::of(selector, from.map(|from| self.peer_at(from)).transpose()?))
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
        self.endpoint.rx.queues(is_tagged).posted.queue.push((pattern, receive));
    }

    /// Makes sure that the death of `peer` will be noticed. Fails if it has been.
    #[cold]
    fn watch_peer(&mut self, transport: &mut dyn Transport, peer: PeerId) -> Result<(), Cause> {
        let entry = &self.endpoint.peers[peer];
        match entry.silenced() {
            Some(cause) => Err(cause),
            None if entry.is_unwatched() => self.route_to(transport, peer).map(drop),
            None => Ok(()),
        }
    }
}
