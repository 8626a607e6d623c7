//! Who a message is from, as receives and completions name it.

use super::Core;
use crate::address::Address;
use crate::link::PeerId;
use crate::scalable::CONTEXT_LIMIT;
use crate::{Addr, Result};

impl Core<'_> {
    /// Gives `addr` to the peer at `address`.
    pub(crate) fn bind_peer(&mut self, addr: Addr, address: Address) -> Result<PeerId> {
        let (endpoint, context) = self.endpoint.av.context_bits().split(addr);
        let sender = (context > 0).then(|| self.peer_at(endpoint)).transpose()?;
        let peer = self.endpoint.peers.bind(addr, address);
        match sender {
            Some(sender) => self.endpoint.peers.add_context(sender, peer),
            None => self.refresh_source(peer),
        }
        Ok(peer)
    }

    /// `peer` has opened a link as `name`.
    pub(crate) fn note_caller(&mut self, peer: PeerId, name: &Address) {
        // A context that was inserted by its own address is a sender of its own.
        if self.endpoint.peers[peer].source == Addr::UNSPECIFIED
            && let Some((endpoint, _)) = name.split_context()
        {
            let known = self.inserted_as(&endpoint).or_else(|| self.peer_named(&endpoint));
            let peers = &mut self.endpoint.peers;
            let sender = known.unwrap_or_else(|| peers.add(endpoint.without_token()));
            peers.hold(sender);
            peers.add_context(sender, peer);
            peers.release(sender);
        }
        self.look_for_strangers();
    }

    /// The peer that the address vector has under `name`, or under its host and port.
    pub(crate) fn inserted_as(&mut self, name: &Address) -> Option<PeerId> {
        let av = &self.endpoint.av;
        let addr = av.find(name).or_else(|| av.find(&Address::plain(name.socket_addr())))?;
        self.peer_at(addr).ok()
    }

    /// The numbers that name the other contexts of the endpoint at `addr`.
    pub(crate) fn context_addrs(&self, addr: Addr) -> impl Iterator<Item = Addr> + use<> {
        let bits = self.endpoint.av.context_bits();
        (1..CONTEXT_LIMIT).map_while(move |context| bits.join(addr, context))
    }

    /// Call it when the number or the user id of `peer` has changed.
    pub(crate) fn refresh_source(&mut self, peer: PeerId) {
        let sender = self.endpoint.peers.sender(peer);
        let reported = self.endpoint.av.source(self.endpoint.peers[sender].source);
        self.endpoint.peers.set_reported(sender, reported);
        self.look_for_strangers();
    }

    /// Whether what `peer` has sent is to end in an error entry that names it.
    #[inline(always)]
    pub(crate) fn is_reported_stranger(&self, peer: PeerId) -> bool {
        let peers = &self.endpoint.peers;
        self.endpoint.rx.reports_strangers && peers.is_stranger(&peers[peer])
    }

    fn look_for_strangers(&mut self) {
        if self.endpoint.rx.reports_strangers {
            let peers = &self.endpoint.peers;
            let has_strangers = peers.iter().any(|peer| peer.links > 0 && peers.is_stranger(peer));
            self.endpoint.rx.has_strangers = has_strangers;
            self.update_blocking();
        }
    }

    /// Follows what other processes have done to a shared address vector. True if that leaves a
    /// link to release.
    #[cold]
    pub(crate) fn follow_shared_av(&mut self) -> bool {
        let changes = self.endpoint.av.changes(self.endpoint.av_changes);
        self.endpoint.av_changes += changes.len();
        let mut has_removed = false;
        for (addr, address) in changes {
            match address {
                Some(address) => self.address_inserted(addr, address),
                None if addr != Addr::UNSPECIFIED => has_removed |= self.address_removed(addr),
                None => {}
            }
        }
        has_removed
    }
}
