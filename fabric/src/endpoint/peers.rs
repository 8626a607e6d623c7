//! Who an endpoint talks to: an entry for each peer in use, and what its loss entails.

use std::net::SocketAddr;
use std::ops::{Index, IndexMut};

use foldhash::HashMap;
use slab::Slab;

use super::initiate::Backlog;
use super::{Core, Endpoint};
use crate::address::{Address, InstanceId};
use crate::domain::Resources;
use crate::transport::Link;
use crate::{Addr, Cause, Result};

crate::id! {
    /// A peer of one endpoint. It stays valid while the transport has a link to it.
    PeerId
}

pub(super) struct Peer {
    /// As it was inserted, or else as the peer introduced itself.
    pub address: Address,
    /// Who last answered at the address.
    instance_id: Option<InstanceId>,
    /// Its number in the address vector.
    pub source: Addr,
    /// The link that carries all that is initiated here, which keeps messages in order.
    pub route: Option<Link>,
    /// Open links. A peer that connected at the same moment as we did may have two.
    links: u32,
    /// Why this instance is beyond reach.
    pub failure: Option<Cause>,
    /// Whether an inject was told to try again, and nobody has answered since.
    pub is_awaited: bool,
    /// Why the link that an inject waited for failed, until the next inject has been told.
    pub connect_error: Option<Cause>,
    /// Address vector entries, transfers and waiting messages that name it.
    holds: u32,
    /// The memory that its unexpected messages take up.
    pub unexpected_bytes: usize,
    pub backlog: Backlog,
}

impl Peer {
    /// Why nothing more can come from it.
    pub fn silenced(&self) -> Option<Cause> {
        self.failure.filter(|_| self.links == 0)
    }

    /// Whether a link is needed to learn of its death. Behind a plain address there may be
    /// nobody yet.
    pub fn is_unwatched(&self) -> bool {
        self.links == 0 && self.address.instance_id().is_some()
    }
}

#[derive(Default)]
pub(super) struct Peers {
    entries: Slab<Peer>,
    by_addr: Vec<Option<PeerId>>,
    by_instance_id: HashMap<InstanceId, PeerId>,
    by_socket_addr: HashMap<SocketAddr, PeerId>,
    links: usize,
}

impl Index<PeerId> for Peers {
    type Output = Peer;

    #[inline]
    fn index(&self, id: PeerId) -> &Peer {
        &self.entries[id.index()]
    }
}

impl IndexMut<PeerId> for Peers {
    #[inline]
    fn index_mut(&mut self, id: PeerId) -> &mut Peer {
        &mut self.entries[id.index()]
    }
}

impl Peers {
    #[inline]
    pub fn known(&self, addr: Addr) -> Option<PeerId> {
        *self.by_addr.get(addr.0 as usize)?
    }

    #[inline]
    pub fn hold(&mut self, id: PeerId) {
        self[id].holds += 1;
    }

    #[inline]
    pub fn release(&mut self, id: PeerId) {
        self[id].holds -= 1;
        if self[id].holds == 0 && self[id].links == 0 {
            self.remove(id);
        }
    }

    pub fn add_link(&mut self, id: PeerId, link: Link) {
        self.links += 1;
        self[id].links += 1;
        (self[id].failure, self[id].connect_error) = (None, None);
        self[id].route.get_or_insert(link);
    }

    fn add(&mut self, address: Address) -> PeerId {
        let id = PeerId::new(self.entries.insert(Peer {
            address,
            instance_id: None,
            source: Addr::UNSPECIFIED,
            route: None,
            links: 0,
            failure: None,
            is_awaited: false,
            connect_error: None,
            holds: 0,
            unexpected_bytes: 0,
            backlog: Backlog::default(),
        }));
        self.set_instance_id(id, address.instance_id());
        // A plain address keeps its place, so that whoever listens there next is the same entry.
        if self.plain_at(address.socket_addr()).is_none() {
            self.by_socket_addr.insert(address.socket_addr(), id);
        }
        id
    }

    #[cold]
    fn remove(&mut self, id: PeerId) {
        self.set_instance_id(id, None);
        let socket_addr = self.entries.remove(id.index()).address.socket_addr();
        if self.by_socket_addr.get(&socket_addr) == Some(&id) {
            self.by_socket_addr.remove(&socket_addr);
        }
    }

    fn set_instance_id(&mut self, id: PeerId, instance_id: Option<InstanceId>) {
        if let Some(old) = std::mem::replace(&mut self[id].instance_id, instance_id)
            && self.by_instance_id.get(&old) == Some(&id)
        {
            self.by_instance_id.remove(&old);
        }
        if let Some(new) = instance_id {
            self.by_instance_id.entry(new).or_insert(id);
        }
    }

    fn plain_at(&self, socket_addr: SocketAddr) -> Option<PeerId> {
        self.by_socket_addr
            .get(&socket_addr)
            .copied()
            .filter(|&id| self[id].address.instance_id().is_none())
    }

    /// The entry that an inserted address stands for.
    fn behind(&self, address: &Address) -> Option<PeerId> {
        match address.instance_id() {
            Some(instance_id) => self.by_instance_id.get(&instance_id).copied(),
            None => self.by_socket_addr.get(&address.socket_addr()).copied(),
        }
    }

    fn bind(&mut self, addr: Addr, address: Address) -> PeerId {
        let usable = |id: &PeerId| self[*id].source == Addr::UNSPECIFIED || self[*id].links > 0;
        let id = self.behind(&address).filter(usable).unwrap_or_else(|| self.add(address));
        let peer = &mut self[id];
        if peer.source == Addr::UNSPECIFIED {
            peer.source = addr;
            peer.failure = peer.failure.filter(|_| address.instance_id().is_some());
            if peer.address.socket_addr() == address.socket_addr() {
                peer.address = address;
            }
        }
        let index = addr.0 as usize;
        self.by_addr.resize(self.by_addr.len().max(index + 1), None);
        self.by_addr[index] = Some(id);
        self.hold(id);
        id
    }
}

impl Core<'_> {
    #[inline]
    pub(super) fn peer_at(&mut self, addr: Addr) -> Result<PeerId> {
        self.endpoint.peers.known(addr).map_or_else(|| self.meet(addr), Ok)
    }

    #[cold]
    fn meet(&mut self, addr: Addr) -> Result<PeerId> {
        let address = *self.domain.avs[self.endpoint.av.index()].get(addr)?;
        Ok(self.endpoint.peers.bind(addr, address))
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

    /// Which life of `peer` was last heard from.
    pub fn instance_id(&self, peer: PeerId) -> Option<InstanceId> {
        self.endpoint.peers[peer].instance_id
    }

    /// Has the link that is being connected replace a route that nothing has taken yet.
    pub fn forget_route(&mut self, peer: PeerId) {
        self.endpoint.peers[peer].route = None;
    }

    /// Records who answered when `peer` was called.
    pub fn identify(&mut self, peer: PeerId, instance_id: InstanceId) {
        self.endpoint.peers[peer].is_awaited = false;
        self.endpoint.peers.set_instance_id(peer, Some(instance_id));
    }

    /// A peer that introduces itself as `name` has opened `link`.
    pub fn link_opened(&mut self, name: Address, link: Link) -> PeerId {
        let av = &self.domain.avs[self.endpoint.av.index()];
        let inserted = av.find(&name).or_else(|| av.find(&Address::plain(name.socket_addr())));
        let peer = inserted.and_then(|addr| self.peer_at(addr).ok());
        let peer = peer.or_else(|| self.peer_named(&name));
        let peers = &mut self.endpoint.peers;
        let peer = peer.unwrap_or_else(|| peers.add(name.without_token()));
        if peers[peer].instance_id.is_some_and(|known| Some(known) != name.instance_id()) {
            // A restart behind a plain address, seen before the old link was found dead.
            peers[peer].route = None;
        }
        peers.set_instance_id(peer, name.instance_id());
        peers.add_link(peer, link);
        peer
    }

    /// `link` is gone. All that arrived on it has been handed over, and its transfers are finished.
    pub fn link_closed(&mut self, peer: PeerId, link: Link, cause: Cause) {
        let level = if cause == Cause::Disconnected { log::Level::Info } else { log::Level::Warn };
        log::log!(level, "{}: {cause}", self.address(peer));
        self.endpoint.peers.hold(peer);
        self.endpoint.peers.links -= 1;
        let entry = &mut self.endpoint.peers[peer];
        entry.links -= 1;
        let (was_last, was_route) = (entry.links == 0, entry.route == Some(link));
        if was_route {
            entry.route = None;
            // Reconnecting in silence could leave a hole in the stream of messages.
            let is_final = entry.address.instance_id().is_some() && cause != Cause::Resources;
            entry.failure = is_final.then_some(cause);
            entry.connect_error = std::mem::take(&mut entry.is_awaited).then_some(cause);
            self.fail_backlog(peer, cause);
        }
        self.drop_broken_messages(peer);
        if was_last || cause != Cause::Disconnected {
            self.fail_directed_receives(peer, cause);
        }
        self.endpoint.peers.release(peer);
    }
}

impl Endpoint {
    /// Gives its number to a peer that spoke before its address was inserted.
    pub fn address_inserted(&mut self, addr: Addr, address: Address) {
        let peers = &mut self.state.peers;
        if peers.known(addr).is_none() && peers.behind(&address).is_some() {
            peers.bind(addr, address);
        }
    }

    /// Work in flight carries on, but whoever gets the number next inherits nothing.
    pub fn address_removed(&mut self, domain: &mut Resources, addr: Addr) {
        let (mut core, _) = self.split(domain);
        let slot = core.endpoint.peers.by_addr.get_mut(addr.0 as usize);
        let Some(peer) = slot.and_then(Option::take) else { return };
        // A peer that had two numbers may have lost the one that it is known by already.
        if [addr, Addr::UNSPECIFIED].contains(&core.endpoint.peers[peer].source) {
            core.fail_directed_receives(peer, Cause::Canceled);
            core.endpoint.peers[peer].source = Addr::UNSPECIFIED;
            core.endpoint.peers[peer].failure = None;
            core.endpoint.peers[peer].connect_error = None;
        }
        core.endpoint.peers.release(peer);
    }
}
