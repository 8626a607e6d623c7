//! The application's side of receiving: post, probe, claim and cancel.

use super::{PostedReceive, ReceiveContext, UnexpectedMessage};
use crate::domain::Resources;
use crate::endpoint::{Core, Endpoint, EndpointState, PeerId};
use crate::matcher::Pattern;
use crate::transport::Transport;
use crate::{
    Addr, Cause, Completion, CompletionFlags, Error, Event, OpFlags, Probe, Receive, Result,
    Selector,
};
use weft_os as os;

impl From<Receive> for PostedReceive {
    #[inline]
    fn from(Receive { buffer, context, options }: Receive) -> Self {
        Self { buffer, receive_context: ReceiveContext { context, options, multi: 0 } }
    }
}

impl Endpoint {
    /// Posts a plain receive, if no message waits and its peer is watched. Otherwise hands it back.
    #[inline(always)]
    pub fn receive_at_once(&mut self, selector: &Selector, receive: Receive) -> Option<Receive> {
        let Self { state: EndpointState { peers, matching, .. }, .. } = self;
        let peer = peers.known(selector.from).filter(|&peer| peers[peer].route.is_some());
        let (side, pattern) = selector.pattern(peer);
        let is_usual = (peer.is_some() || selector.from == Addr::UNSPECIFIED)
            && matching.unexpected[side].queue.is_empty()
            && !receive.options.contains(OpFlags::MULTI)
            && matching.posted[side].queue.has_room();
        if !is_usual {
            return Some(receive);
        }
        matching.posted[side].queue.push((pattern, receive.into()));
        None
    }

    #[inline(never)]
    pub fn receive(
        &mut self,
        domain: &mut Resources,
        selector: Selector,
        receive: Receive,
    ) -> Result<()> {
        let (mut core, transport) = self.split(domain);
        let (side, pattern) = core.pattern(selector)?;
        let posted_receive = PostedReceive::from(receive);
        if posted_receive.receive_context.options.contains(OpFlags::MULTI) {
            os::require_memory()?;
            core.post_multi(transport, side, pattern, posted_receive);
            self.notify();
        } else if let Some(position) = core.endpoint.matching.unexpected[side].find(pattern) {
            let (_, message) = core.endpoint.matching.unexpected[side].queue.take(position);
            self.hand_over(domain, message, Some(posted_receive));
        } else {
            os::require_memory()?;
            core.await_message(transport, side, pattern, posted_receive);
        }
        Ok(())
    }

    pub fn probe(
        &mut self,
        domain: &mut Resources,
        selector: Selector,
        probe: Probe,
        context: usize,
    ) -> Result<()> {
        // A caller that peeks in a loop may never find its queue empty, and so never poll.
        self.progress(domain);
        let (mut core, transport) = self.split(domain);
        if probe == Probe::Claim && core.endpoint.matching.claimed.contains_key(&context) {
            return Err(Error::Invalid("this context already holds a claimed message"));
        }
        let (side, pattern) = core.pattern(selector)?;
        let unexpected = &mut core.endpoint.matching.unexpected[side];
        let Some(position) = unexpected.find(pattern) else {
            let loss = pattern.peer.and_then(|peer| core.watch_peer(transport, peer).err());
            let completion = unmatched(side, pattern, context);
            core.fail(completion, loss.unwrap_or(Cause::NoMessage), pattern.peer);
            return Ok(());
        };
        let envelope = unexpected.queue.get_mut(position).1.envelope;
        let taken = (probe != Probe::Peek).then(|| unexpected.queue.take(position).1);
        core.enqueue(core.describe(&envelope, context), Event::Receive);
        match taken {
            Some(message) if probe == Probe::Claim => {
                core.endpoint.matching.claimed.insert(context, message);
            }
            Some(message) => self.hand_over(domain, message, None),
            None => {}
        }
        Ok(())
    }

    pub fn receive_claimed(&mut self, domain: &mut Resources, receive: Receive) -> Result<()> {
        let message = self.take_claimed(receive.context)?;
        let options = receive.options - OpFlags::MULTI;
        self.hand_over(domain, message, Some(Receive { options, ..receive }.into()));
        Ok(())
    }

    pub fn discard_claimed(&mut self, domain: &mut Resources, context: usize) -> Result<()> {
        let message = self.take_claimed(context)?;
        let (mut core, _) = self.split(domain);
        core.enqueue(core.describe(&message.envelope, context), Event::Receive);
        self.hand_over(domain, message, None);
        Ok(())
    }

    /// Cancels the oldest receive with `context` that has no message yet.
    pub fn cancel(&mut self, domain: &mut Resources, context: usize) -> Result<()> {
        let (mut core, _) = self.split(domain);
        for side in 0..2 {
            let queue = &mut core.endpoint.matching.posted[side].queue;
            if let Some(position) = queue.position(|(_, p)| p.receive_context.context == context) {
                let (pattern, posted_receive) = queue.take(position);
                core.fail_posting(side, pattern, posted_receive.receive_context, Cause::Canceled);
                return Ok(());
            }
        }
        Err(Error::NotFound)
    }

    fn take_claimed(&mut self, context: usize) -> Result<UnexpectedMessage> {
        let claimed = self.state.matching.claimed.remove(&context);
        claimed.ok_or(Error::Invalid("no message was claimed with this context"))
    }

    #[inline(always)]
    fn hand_over(
        &mut self,
        domain: &mut Resources,
        message: UnexpectedMessage,
        posted_receive: Option<PostedReceive>,
    ) {
        let (mut core, transport) = self.split(domain);
        if let Some(origin) = core.consume(message, posted_receive) {
            transport.resume(&mut core, origin);
        }
        self.notify();
    }
}

impl Selector {
    /// The side of the matcher that it concerns, and what it accepts there.
    #[inline(always)]
    fn pattern(&self, peer: Option<PeerId>) -> (usize, Pattern) {
        let &Self { tag, ignore, .. } = self;
        (usize::from(tag.is_some()), Pattern { peer, tag: tag.unwrap_or(0), ignore })
    }
}

/// The completion of a receive that got no message.
fn unmatched(side: usize, pattern: Pattern, context: usize) -> Completion {
    let flags = CompletionFlags::RECV | CompletionFlags::of_message(side == 1);
    Completion { tag: pattern.tag, ..Completion::new(context, flags) }
}

impl Core<'_> {
    #[inline(always)]
    fn pattern(&mut self, selector: Selector) -> Result<(usize, Pattern)> {
        let from = Some(selector.from).filter(|&from| from != Addr::UNSPECIFIED);
        Ok(selector.pattern(from.map(|from| self.peer_at(from)).transpose()?))
    }

    #[inline(always)]
    pub(super) fn await_message(
        &mut self,
        transport: &mut dyn Transport,
        side: usize,
        pattern: Pattern,
        posted_receive: PostedReceive,
    ) {
        if let Some(peer) = pattern.peer
            && self.endpoint.peers[peer].route.is_none()
            && let Err(cause) = self.watch_peer(transport, peer)
        {
            return self.fail_posting(side, pattern, posted_receive.receive_context, cause);
        }
        self.endpoint.matching.posted[side].queue.push((pattern, posted_receive));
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

    pub(in crate::endpoint) fn fail_directed_receives(&mut self, peer: PeerId, cause: Cause) {
        for side in 0..2 {
            let queue = &mut self.endpoint.matching.posted[side].queue;
            for (pattern, posted_receive) in
                queue.take_all(|(pattern, _)| pattern.peer == Some(peer))
            {
                self.fail_posting(side, pattern, posted_receive.receive_context, cause);
            }
        }
    }

    #[cold]
    fn fail_posting(
        &mut self,
        side: usize,
        pattern: Pattern,
        receive_context: ReceiveContext,
        cause: Cause,
    ) {
        let mut completion = unmatched(side, pattern, receive_context.context);
        completion.source =
            pattern.peer.map_or(Addr::UNSPECIFIED, |p| self.endpoint.peers[p].source);
        if receive_context.options.contains(OpFlags::MULTI) && self.retire_multi(receive_context) {
            completion.flags |= CompletionFlags::MULTI_RECV;
        }
        self.fail(completion, cause, pattern.peer);
    }
}
