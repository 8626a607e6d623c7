//! Meeting peers, and what the loss of one entails.

use std::net::IpAddr;
use std::time::Instant;

use super::Core;
use crate::address::{Address, InstanceId};
use crate::context::rx::SharedRx;
use crate::link::{Link, PeerId, Reach};
use crate::traffic::Traffic;
use crate::{Addr, Cause, Error, Result};

impl Core<'_> {
    #[inline]
    pub(crate) fn peer_at(&mut self, addr: Addr) -> Result<PeerId> {
        self.endpoint.peers.known(addr).map_or_else(|| self.meet(addr), Ok)
    }

    #[cold]
    fn meet(&mut self, addr: Addr) -> Result<PeerId> {
        if self.endpoint.connection.is_some() {
            return Err(Error::NotConnected);
        }
        self.bind_peer(addr, self.endpoint.av.get(addr)?)
    }

    /// The address at which to reach `peer`.
    pub fn address(&self, peer: PeerId) -> Address {
        self.endpoint.peers[peer].address
    }

    /// The link that carries what is initiated towards `peer`, once there is one.
    pub fn route(&self, peer: PeerId) -> Option<Link> {
        self.endpoint.peers[peer].route
    }

    /// How many links are open, to all peers together.
    pub fn link_count(&self) -> usize {
        self.endpoint.peers.links
    }

    /// The peer that introduces itself as `name`, if it is known.
    pub fn peer_named(&self, name: &Address) -> Option<PeerId> {
        let peers = &self.endpoint.peers;
        peers.behind(name).or_else(|| peers.plain_at(name.socket_addr()))
    }

    /// Records who answered when `peer` was called.
    pub fn identify(&mut self, peer: PeerId, instance_id: InstanceId) {
        self.identify_at(peer, instance_id, None);
    }

    /// The same, if it has called us meanwhile. See [`Self::link_opened_from`].
    pub fn identify_at(&mut self, peer: PeerId, instance_id: InstanceId, seen_at: Option<IpAddr>) {
        let entry = &mut self.endpoint.peers[peer];
        (entry.is_awaited, entry.seen_at) = (false, seen_at);
        self.endpoint.peers.set_instance_id(peer, Some(instance_id));
    }

    /// A peer that introduces itself as `name` has opened `link`.
    pub fn link_opened(&mut self, name: Address, link: Link) -> PeerId {
        self.link_opened_from(name, None, link)
    }

    /// The same, for a connection that was `seen_at` another host than the one in `name`.
    pub fn link_opened_from(
        &mut self,
        name: Address,
        seen_at: Option<IpAddr>,
        link: Link,
    ) -> PeerId {
        let plain = Address::plain(name.socket_addr());
        let mut known = self.inserted_as(&name).into_iter().chain(self.peer_named(&name));
        let peer = known.find(|&peer| self.succeeds(peer, &name, seen_at));
        let peers = &mut self.endpoint.peers;
        if let (None, Some(namesake)) = (peer, peers.behind(&plain)) {
            peers.has_namesakes |= seen_at.or(peers[namesake].seen_at).is_some();
        }
        let peer = peer.unwrap_or_else(|| peers.add(name.without_token()));
        peers[peer].seen_at = seen_at;
        if peers[peer].instance_id.is_some_and(|known| Some(known) != name.instance_id()) {
            // A restart behind a plain address, seen before the old link was found dead.
            peers.clear_route(peer);
            peers[peer].suspended = None;
        }
        peers.set_instance_id(peer, name.instance_id());
        peers.add_link(peer, link);
        self.note_caller(peer, &name);
        peer
    }

    /// A link to `peer` goes on over a new connection, and has lost nothing.
    pub fn link_reconnected(&mut self, peer: PeerId) {
        log::info!("{}: reconnected", self.address(peer));
        let history = &mut self.endpoint.peers.history;
        history.count(Some(peer), |totals| totals.of(Reach::Network).reconnections += 1);
        let count = &mut self.endpoint.peers[peer].reconnections;
        *count = count.saturating_add(1);
    }

    /// How often that has happened with `peer`.
    pub fn reconnections(&self, peer: PeerId) -> u32 {
        self.endpoint.peers[peer].reconnections
    }

    /// `peer` has said that its endpoint is closing, so the end of its links is not its death.
    pub fn peer_is_closing(&mut self, peer: PeerId) {
        self.endpoint.peers[peer].has_closed = true;
    }

    /// `link` is about to close, and `traffic` is all that has passed on it.
    pub fn keep_traffic(&mut self, peer: PeerId, link: Link, traffic: Traffic) {
        let history = &mut self.endpoint.peers.history;
        history.count(Some(peer), |totals| totals.of(link.reach).traffic += traffic);
    }

    /// `link` is gone. All that arrived on it has been handed over, and its transfers are finished.
    pub fn link_closed(&mut self, peer: PeerId, link: Link, cause: Cause) {
        let is_gone = cause.general() == Cause::Disconnected;
        let level = if is_gone { log::Level::Info } else { log::Level::Warn };
        log::log!(level, "{}: {cause}", self.address(peer));
        self.resume_route(peer, link);
        self.endpoint.peers.history.last_reach.insert(peer, link.reach);
        self.endpoint.peers.hold(peer);
        self.endpoint.peers.links -= 1;
        let entry = &mut self.endpoint.peers[peer];
        entry.links -= 1;
        let (sender, was_route) = (entry.sender, entry.route == Some(link));
        if was_route {
            self.endpoint.peers.clear_route(peer);
            let entry = &mut self.endpoint.peers[peer];
            // Reconnecting in silence could leave a hole in the stream of messages.
            let is_final = entry.address.instance_id().is_some() && cause != Cause::Resources;
            entry.failure = is_final.then_some(cause);
            entry.connect_error = std::mem::take(&mut entry.is_awaited).then_some(cause);
            self.fail_backlog(peer, cause);
        }
        self.drop_broken_messages(peer);
        if !self.endpoint.peers.is_linked(sender) || cause != Cause::Disconnected {
            self.fail_directed_receives(sender, cause);
            self.note_loss(peer, cause);
        }
        self.endpoint.peers.release(peer);
    }

    /// Gives its number to a peer that spoke before its address was inserted.
    pub(crate) fn address_inserted(&mut self, addr: Addr, address: Address) {
        let peers = &mut self.endpoint.peers;
        if peers.known(addr).is_none() && peers.behind(&address).is_some() {
            peers.bind(addr, address);
        }
        if let Some(peer) = peers.known(addr) {
            self.refresh_source(peer);
        }
    }

    /// Work in flight carries on, but whoever gets the number next inherits nothing. True if that
    /// leaves a link to release.
    pub(crate) fn address_removed(&mut self, addr: Addr) -> bool {
        if self.endpoint.rx.shared.is_some() {
            let sender = Some(SharedRx::sender(addr));
            self.fail_posted(Cause::Canceled, |pattern| pattern.peer == sender);
        }
        let addrs = self.context_addrs(addr).chain([addr]);
        addrs.fold(false, |has_link, addr| self.unbind_peer(addr) | has_link)
    }

    fn unbind_peer(&mut self, addr: Addr) -> bool {
        let Some(peer) = self.endpoint.peers.unbind(addr) else { return false };
        // A peer that had two numbers may have lost the one that it is known by already.
        if [addr, Addr::UNSPECIFIED].contains(&self.endpoint.peers[peer].source) {
            self.fail_directed_receives(peer, Cause::Canceled);
            let entry = &mut self.endpoint.peers[peer];
            (entry.source, entry.failure, entry.connect_error) = (Addr::UNSPECIFIED, None, None);
            entry.removed_at = (entry.links > 0 || entry.is_deferred).then(Instant::now);
            self.refresh_source(peer);
        }
        let is_removed = self.is_removed(peer);
        self.endpoint.peers.release(peer);
        is_removed
    }
}
