//! Peers whose route is not open yet.
//!
//! Operations to such a peer wait in its backlog, and each full poll asks the transport again.

use super::Core;
use crate::Cause;
use crate::link::{Link, PeerId};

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
        if self.route(peer).is_none() {
            self.endpoint.peers[peer].is_deferred = false;
            self.endpoint.peers.add_link(peer, Link::DEFERRED);
            self.link_closed(peer, Link::DEFERRED, cause);
        }
    }

    /// Has the next full poll connect to `peer`.
    pub(crate) fn defer_connect(&mut self, peer: PeerId) {
        if !std::mem::replace(&mut self.endpoint.peers[peer].is_deferred, true) {
            self.endpoint.peers.hold(peer);
            self.endpoint.peers.deferred.push(peer);
        }
    }
}
