//! Where an endpoint's receives wait: in its own receive context, or in a shared one.

use slab::Slab;

use super::Core;
use crate::context::rx::{Envelope, MultiReceive, PostedReceive, SharedRx};
use crate::link::PeerId;
use crate::matcher::{Label, Pattern, Posted};
use crate::{Addr, Cause};

impl Core<'_> {
    #[inline(always)]
    pub(crate) fn posted(&mut self, is_tagged: bool) -> &mut Posted<PostedReceive> {
        let rx = &mut self.endpoint.rx;
        match rx.shared.as_ref().and_then(|key| self.reports.shared_rx.get_mut(key)) {
            Some(shared) => shared.posted(is_tagged),
            None => &mut rx.queues(is_tagged).posted,
        }
    }

    /// The multi-receive buffers, and the least room with which one stays posted.
    pub(crate) fn multi_receives(&mut self) -> (&mut Slab<MultiReceive>, usize) {
        let rx = &mut self.endpoint.rx;
        match rx.shared.as_ref().and_then(|key| self.reports.shared_rx.get_mut(key)) {
            Some(shared) => (&mut shared.multi_receives, shared.min_multi_receive),
            None => (&mut rx.multi_receives, rx.min_multi_receive),
        }
    }

    /// What the [posted](Self::posted) receives call the sender of what comes from `peer`.
    #[inline(always)]
    pub(crate) fn posted_sender(&self, peer: PeerId) -> PeerId {
        let sender = self.endpoint.peers.sender(peer);
        match self.endpoint.rx.shared {
            Some(_) => SharedRx::sender(self.endpoint.peers[sender].source),
            None => sender,
        }
    }

    /// What a message is matched by within this endpoint.
    #[inline(always)]
    pub(crate) fn label(&self, envelope: &Envelope) -> Label {
        Label { peer: self.endpoint.peers.sender(envelope.peer), ..envelope.label() }
    }

    /// Ends the [posted](Self::posted) receives that `is_hit` picks.
    pub(crate) fn fail_posted(&mut self, cause: Cause, is_hit: impl Fn(&Pattern) -> bool) {
        for is_tagged in [false, true] {
            let queue = &mut self.posted(is_tagged).queue;
            for (pattern, receive) in queue.take_all(|(pattern, _)| is_hit(pattern)) {
                self.fail_taken(is_tagged, pattern, receive, cause);
            }
        }
    }

    /// Ends a receive that has been taken from those that are [posted](Self::posted).
    pub(crate) fn fail_taken(
        &mut self,
        is_tagged: bool,
        pattern: Pattern,
        receive: PostedReceive,
        cause: Cause,
    ) {
        let peer = match (pattern.peer, &self.endpoint.rx.shared) {
            (Some(sender), Some(_)) => self.endpoint.peers.known(Addr(sender.index() as u64)),
            (peer, _) => peer,
        };
        self.fail_unmatched(is_tagged, Pattern { peer, ..pattern }, receive.request, cause);
    }

    /// Ends the receives of its own context, and has later ones take the general path.
    pub(crate) fn cancel_own_receives(&mut self) {
        if self.endpoint.rx.shared.is_none() {
            self.fail_posted(Cause::Canceled, |_| true);
            for is_tagged in [false, true] {
                // A queue without room takes no inline receive.
                *self.posted(is_tagged) = Posted::default();
            }
            self.update_blocking();
        }
    }
}
