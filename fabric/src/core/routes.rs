//! Peers whose route is not open yet, or is about to be closed by agreement.
//!
//! Operations to such a peer wait in its backlog. While it has no link, each full poll asks the
//! transport again.

use std::time::Duration;

use super::Core;
use crate::Cause;
use crate::link::{Link, PeerId};

/// A server that inserts and removes an address for each request keeps its link to a busy client.
const REMOVED_FOR: Duration = Duration::from_millis(90);

impl Core<'_> {
    /// Keeps `peer` valid while a transport connects to it, until [`Self::release_peer`].
    pub fn hold_peer(&mut self, peer: PeerId) {
        self.endpoint.peers.hold(peer);
    }

    /// Undoes one [`Self::hold_peer`].
    pub fn release_peer(&mut self, peer: PeerId) {
        self.endpoint.peers.release(peer);
    }

    /// A connection that was [deferred](Link::DEFERRED) has become `link`.
    pub fn link_connected(&mut self, peer: PeerId, link: Link) {
        self.endpoint.peers[peer].is_awaited = false;
        self.endpoint.peers.add_link(peer, link);
    }

    /// A connection that was [deferred](Link::DEFERRED) has failed.
    pub fn connect_failed(&mut self, peer: PeerId, cause: Cause) {
        if self.route(peer).is_none() && self.endpoint.peers[peer].suspended.is_none() {
            self.endpoint.peers[peer].is_deferred = false;
            self.endpoint.peers.add_link(peer, Link::DEFERRED);
            self.link_closed(peer, Link::DEFERRED, cause);
        }
    }

    /// Whether the address of `peer` has been removed, so that its links are to be closed.
    pub fn is_removed(&self, peer: PeerId) -> bool {
        let entry = &self.endpoint.peers[peer];
        entry.removed_at.is_some() && entry.seen_at.is_none()
    }

    /// Whether that has been so for long enough to close its links.
    pub fn has_stayed_removed(&self, peer: PeerId) -> bool {
        self.endpoint.peers[peer].removed_at.is_some_and(|at| at.elapsed() >= REMOVED_FOR)
    }

    /// Has nothing more start on `link`, so that it can be closed. False if it is still needed.
    pub fn suspend_route(&mut self, peer: PeerId, link: Link) -> bool {
        // A peer behind NAT could not be called back.
        if self.needs_link(peer) || self.endpoint.peers[peer].seen_at.is_some() {
            return false;
        }
        if self.route(peer) == Some(link) {
            self.endpoint.peers.clear_route(peer);
            self.endpoint.peers[peer].suspended = Some(link);
        }
        true
    }

    /// Undoes [`Self::suspend_route`].
    pub fn resume_route(&mut self, peer: PeerId, link: Link) {
        let entry = &mut self.endpoint.peers[peer];
        let suspended = entry.suspended.take_if(|suspended| *suspended == link);
        entry.route = entry.route.or(suspended);
    }

    /// Both sides have [suspended](Self::suspend_route) `link`, and it has closed. Nothing is lost.
    pub fn link_released(&mut self, peer: PeerId, link: Link) {
        let peers = &mut self.endpoint.peers;
        peers.hold(peer);
        peers.links -= 1;
        let entry = &mut peers[peer];
        entry.links -= 1;
        entry.suspended.take_if(|suspended| *suspended == link);
        entry.removed_at.take_if(|_| entry.links == 0);
        if self.needs_link(peer) {
            self.defer_connect(peer);
            self.schedule_progress();
        }
        self.endpoint.peers.release(peer);
    }

    /// Whether an operation waits for a link, or a receive relies on one to learn of a death.
    fn needs_link(&mut self, peer: PeerId) -> bool {
        let sender = self.endpoint.peers.sender(peer);
        self.endpoint.peers[peer].backlog.len() > 0
            || [false, true].into_iter().any(|is_tagged| {
                let queue = &self.endpoint.rx.queues(is_tagged).posted.queue;
                queue.position(|(pattern, _)| pattern.peer == Some(sender)).is_some()
            })
    }

    /// Has the next full poll connect to `peer`.
    pub(crate) fn defer_connect(&mut self, peer: PeerId) {
        if !std::mem::replace(&mut self.endpoint.peers[peer].is_deferred, true) {
            self.endpoint.peers.hold(peer);
            self.endpoint.peers.deferred.push(peer);
        }
    }
}
