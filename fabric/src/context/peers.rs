//! An endpoint's table of the peers that it talks to.

use std::net::{IpAddr, SocketAddr};
use std::ops::{Index, IndexMut};
use std::time::Instant;

use foldhash::HashMap;
use slab::Slab;

use super::addr_map::{AddrMap, Addressing};
use super::history::History;
use super::tx::Backlog;
use crate::address::{Address, InstanceId};
use crate::inline::{InlineLink, SendForm};
use crate::link::{Link, PeerId, Reach};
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
    /// What completions call it.
    reported: Addr,
    /// The peer that receives name for its messages: itself, or for a context of a scalable
    /// endpoint, context 0.
    pub sender: PeerId,
    /// The other peers whose sender it is. Each holds it.
    contexts: Box<[PeerId]>,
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
    /// The transport of its route.
    pub fn reach(&self) -> Option<Reach> {
        self.route.or(self.suspended).map(|link| link.reach)
    }
}

pub struct Peers {
    entries: Slab<Peer>,
    by_addr: AddrMap<Option<PeerId>>,
    /// For each peer's [`source`](Peer::source): its route, while a send need not wait for anything.
    inline_links: AddrMap<InlineLink>,
    by_instance_id: HashMap<InstanceId, PeerId>,
    by_socket_addr: HashMap<SocketAddr, PeerId>,
    /// Open links, to all peers together.
    pub links: usize,
    pub history: Box<History>,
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
    pub fn new(addressing: Addressing) -> Self {
        Self {
            entries: Slab::new(),
            by_addr: AddrMap::new(addressing, None),
            inline_links: AddrMap::new(addressing, InlineLink::NONE),
            by_instance_id: HashMap::default(),
            by_socket_addr: HashMap::default(),
            links: 0,
            deferred: Vec::new(),
            has_namesakes: false,
            history: Box::default(),
        }
    }

    #[inline(always)]
    pub fn known(&self, addr: Addr) -> Option<PeerId> {
        self.by_addr.get(addr)
    }

    /// The peer at `addr`, if it is its own [sender](Peer::sender) and there is a route by which
    /// its death would be noticed.
    #[inline(always)]
    pub fn watched_sender(&self, addr: Addr) -> Option<PeerId> {
        self.by_addr.at_index(addr)?.filter(|&id| self.has_route(id))
    }

    #[inline(always)]
    pub fn sender(&self, id: PeerId) -> PeerId {
        self.entries.get(id.index()).map_or(id, |peer| peer.sender)
    }

    /// Makes `id` a context of the scalable endpoint `sender`, unless it is one already.
    pub fn add_context(&mut self, sender: PeerId, id: PeerId) {
        if self[id].sender == id && self[sender].sender == sender && id != sender {
            (self[id].sender, self[id].reported) = (sender, self[sender].reported);
            self[sender].contexts = [&self[sender].contexts[..], &[id]].concat().into();
            self.hold(sender);
        }
    }

    /// The context of `sender` that the application has named last, and that is thus known to be in use.
    pub fn named_context(&self, sender: PeerId) -> PeerId {
        let mut contexts = self[sender].contexts.iter().copied();
        contexts.rfind(|&id| self[id].source != Addr::UNSPECIFIED).unwrap_or(sender)
    }

    /// Whether any context of `sender` has a link.
    pub fn is_linked(&self, sender: PeerId) -> bool {
        self[sender].links > 0 || self[sender].contexts.iter().any(|&id| self[id].links > 0)
    }

    /// Why nothing more can come from `sender`.
    pub fn silenced(&self, sender: PeerId) -> Option<Cause> {
        self[sender].failure.filter(|_| !self.is_linked(sender))
    }

    /// Whether a link is needed to learn of the death of `sender`. Behind a plain address there may
    /// be nobody yet.
    pub fn is_unwatched(&self, sender: PeerId) -> bool {
        !self.is_linked(sender) && self[sender].address.instance_id().is_some()
    }

    /// Whether the endpoint that `peer` belongs to is missing from the address vector.
    pub fn is_stranger(&self, peer: &Peer) -> bool {
        self[peer.sender].source == Addr::UNSPECIFIED
    }

    /// Sets what completions call `sender` and its contexts.
    pub fn set_reported(&mut self, sender: PeerId, reported: Addr) {
        for id in self[sender].contexts.clone().into_iter().chain([sender]) {
            self[id].reported = reported;
        }
    }

    /// The small form takes only an index: even a search that never ran would cost it registers.
    #[inline(always)]
    pub fn inline_link(&self, form: SendForm, addr: Addr) -> Option<InlineLink> {
        match form {
            SendForm::Small => self.inline_links.at_index(addr),
            SendForm::Eager => Some(self.inline_links.get(addr)),
        }
    }

    /// Lets sends to the peer take the inline path. The caller has seen that none would wait.
    #[inline(always)]
    pub fn set_inline_link(&mut self, id: PeerId, link: InlineLink) {
        let source = self[id].source;
        if let Some(slot) = self.inline_links.get_mut(source) {
            *slot = link;
        }
    }

    pub fn forbid_inline(&mut self, id: PeerId) {
        self.set_inline_link(id, InlineLink::NONE);
    }

    pub fn forbid_all_inline(&mut self) {
        self.inline_links.clear();
    }

    /// What completions call the peer.
    #[inline(always)]
    pub fn source(&self, id: PeerId) -> Addr {
        self.entries.get(id.index()).map_or(Addr::UNSPECIFIED, |peer| peer.reported)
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

    /// In the order of the ids.
    pub fn with_ids(&self) -> impl Iterator<Item = (PeerId, &Peer)> {
        self.entries.iter().map(|(index, peer)| (PeerId::new(index), peer))
    }

    pub fn add_link(&mut self, id: PeerId, link: Link) {
        self.links += 1;
        self[id].links += 1;
        self[id].has_closed = false;
        (self[id].failure, self[id].connect_error) = (None, None);
        self[id].route.get_or_insert(link);
    }

    pub fn add(&mut self, address: Address) -> PeerId {
        let id = PeerId::new(self.entries.vacant_key());
        self.entries.insert(Peer {
            address,
            instance_id: None,
            seen_at: None,
            source: Addr::UNSPECIFIED,
            reported: Addr::UNSPECIFIED,
            sender: id,
            contexts: Box::default(),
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
        });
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
        self.history.forget(id);
        let Peer { address, sender, .. } = self.entries.remove(id.index());
        if sender != id {
            let others = self[sender].contexts.iter().copied().filter(|&context| context != id);
            self[sender].contexts = others.collect();
            self.release(sender);
        }
        let socket_addr = address.socket_addr();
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
        *self.inline_links.get_mut(addr)? = InlineLink::NONE;
        self.by_addr.get_mut(addr)?.take()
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
        self.by_addr.set(addr, Some(id));
        self.inline_links.set(addr, InlineLink::NONE);
        self.hold(id);
        id
    }
}
