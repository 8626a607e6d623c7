//! An endpoint's table of the peers that it talks to.

use std::net::{IpAddr, SocketAddr};
use std::ops::{Index, IndexMut};
use std::time::Instant;

use foldhash::HashMap;
use slab::Slab;

use super::tx::Backlog;
use crate::address::{Address, InstanceId};
use crate::inline::InlineLink;
use crate::link::{Link, PeerId};
use crate::{Addr, Cause};

pub struct Peer {
    /// As it was inserted, or else as the peer introduced itself.
    pub address: Address,
    /// Who last answered at the address.
    pub instance_id: Option<InstanceId>,
    /// Where its connection came from, if that is not the host in its address.
    pub seen_at: Option<IpAddr>,
    /// Its number in the address vector.
    pub source: Addr,
    /// The link that carries all that is initiated here, which keeps messages in order. Only
    /// [`Peers::clear_route`] takes it away.
    pub route: Option<Link>,
    /// Open links. A peer that connected at the same moment as we did may have two.
    pub links: u32,
    /// The route, while the two sides decide whether to close it.
    pub suspended: Option<Link>,
    /// When its address was removed, if it had a link then and has not been inserted since.
    pub removed_at: Option<Instant>,
    /// Whether it is in [`Peers::deferred`].
    pub is_deferred: bool,
    /// Why this instance is beyond reach.
    pub failure: Option<Cause>,
    /// Whether it has said that its endpoint is closing.
    pub has_closed: bool,
    /// Whether an inject was told to try again, and nobody has answered since.
    pub is_awaited: bool,
    /// Why the link that an inject waited for failed, until the next inject has been told.
    pub connect_error: Option<Cause>,
    /// How often a link to it has gone on over a new connection.
    pub reconnections: u32,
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
pub struct Peers {
    entries: Slab<Peer>,
    by_addr: Vec<Option<PeerId>>,
    /// For each peer's [`source`](Peer::source): its route, while a send need not wait for anything.
    inline_links: Vec<InlineLink>,
    by_instance_id: HashMap<InstanceId, PeerId>,
    by_socket_addr: HashMap<SocketAddr, PeerId>,
    /// Open links, to all peers together.
    pub links: usize,
    /// The reconnections to all peers, including those that have been forgotten.
    pub reconnections: u64,
    /// The peers to connect to after the next full poll.
    pub deferred: Vec<PeerId>,
    /// Whether two peers, one of them behind NAT, have ever claimed one host and port.
    pub has_namesakes: bool,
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

    #[inline(always)]
    pub fn inline_link(&self, addr: Addr) -> Option<InlineLink> {
        self.inline_links.get(addr.0 as usize).copied()
    }

    /// Lets sends to the peer take the inline path. The caller has seen that none would wait.
    #[inline(always)]
    pub fn set_inline_link(&mut self, id: PeerId, link: InlineLink) {
        let source = self[id].source;
        if let Some(slot) = self.inline_links.get_mut(source.0 as usize) {
            *slot = link;
        }
    }

    pub fn forbid_inline(&mut self, id: PeerId) {
        self.set_inline_link(id, InlineLink::NONE);
    }

    pub fn forbid_all_inline(&mut self) {
        self.inline_links.fill(InlineLink::NONE);
    }

    /// The peer's number in the address vector.
    #[inline(always)]
    pub fn source(&self, id: PeerId) -> Addr {
        self.entries.get(id.index()).map_or(Addr::UNSPECIFIED, |peer| peer.source)
    }

    #[inline(always)]
    pub fn has_route(&self, id: PeerId) -> bool {
        self.entries.get(id.index()).is_some_and(|peer| peer.route.is_some())
    }

    pub fn clear_route(&mut self, id: PeerId) {
        self[id].route = None;
        self.forbid_inline(id);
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

    pub fn iter(&self) -> impl Iterator<Item = &Peer> {
        self.entries.iter().map(|(_, peer)| peer)
    }

    pub fn add_link(&mut self, id: PeerId, link: Link) {
        self.links += 1;
        self[id].links += 1;
        self[id].has_closed = false;
        (self[id].failure, self[id].connect_error) = (None, None);
        self[id].route.get_or_insert(link);
    }

    pub fn add(&mut self, address: Address) -> PeerId {
        let id = PeerId::new(self.entries.insert(Peer {
            address,
            instance_id: None,
            seen_at: None,
            source: Addr::UNSPECIFIED,
            route: None,
            links: 0,
            suspended: None,
            removed_at: None,
            is_deferred: false,
            failure: None,
            has_closed: false,
            is_awaited: false,
            connect_error: None,
            reconnections: 0,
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
    pub fn remove(&mut self, id: PeerId) {
        self.set_instance_id(id, None);
        let socket_addr = self.entries.remove(id.index()).address.socket_addr();
        if self.by_socket_addr.get(&socket_addr) == Some(&id) {
            self.by_socket_addr.remove(&socket_addr);
        }
    }

    pub fn set_instance_id(&mut self, id: PeerId, instance_id: Option<InstanceId>) {
        if let Some(old) = std::mem::replace(&mut self[id].instance_id, instance_id)
            && self.by_instance_id.get(&old) == Some(&id)
        {
            self.by_instance_id.remove(&old);
        }
        if let Some(new) = instance_id {
            self.by_instance_id.entry(new).or_insert(id);
        }
    }

    pub fn plain_at(&self, socket_addr: SocketAddr) -> Option<PeerId> {
        self.by_socket_addr
            .get(&socket_addr)
            .copied()
            .filter(|&id| self[id].address.instance_id().is_none())
    }

    /// The entry that an inserted address stands for.
    pub fn behind(&self, address: &Address) -> Option<PeerId> {
        match address.instance_id() {
            Some(instance_id) => self.by_instance_id.get(&instance_id).copied(),
            None => self.by_socket_addr.get(&address.socket_addr()).copied(),
        }
    }

    /// Takes its number from the peer that has it. The caller must release that peer.
    pub fn unbind(&mut self, addr: Addr) -> Option<PeerId> {
        *self.inline_links.get_mut(addr.0 as usize)? = InlineLink::NONE;
        self.by_addr[addr.0 as usize].take()
    }

    pub fn bind(&mut self, addr: Addr, address: Address) -> PeerId {
        let usable = |id: &PeerId| self[*id].source == Addr::UNSPECIFIED || self[*id].links > 0;
        let id = self.behind(&address).filter(usable).unwrap_or_else(|| self.add(address));
        let peer = &mut self[id];
        if peer.source == Addr::UNSPECIFIED {
            (peer.source, peer.removed_at) = (addr, None);
            peer.failure = peer.failure.filter(|_| address.instance_id().is_some());
            if peer.address.socket_addr() == address.socket_addr() {
                peer.address = address;
            }
        }
        let index = addr.0 as usize;
        self.by_addr.resize(self.by_addr.len().max(index + 1), None);
        self.inline_links.resize(self.by_addr.len(), InlineLink::NONE);
        self.by_addr[index] = Some(id);
        self.hold(id);
        id
    }
}
