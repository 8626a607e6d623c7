//! Peers that claim one host and port, as clients behind NAT can.
//!
//! A plain address stands for whoever listens there, and passes to a process that restarts there.
//! It must not pass to another client that merely has the same private address. The two are told
//! apart by `seen_at`: the address that a connection came from, if that is not the one claimed.

use std::net::IpAddr;

use super::Core;
use crate::address::Address;
use crate::link::PeerId;
use crate::{Addr, Error, Result};

impl Core<'_> {
    /// Whether the caller `name` is `peer`, or may be its next life.
    pub fn may_be(&self, peer: PeerId, name: &Address, seen_at: Option<IpAddr>) -> bool {
        let entry = &self.endpoint.peers[peer];
        entry.instance_id.is_none_or(|known| Some(known) == name.instance_id())
            || entry.seen_at.is_none_or(|before| Some(before) == seen_at)
    }

    /// Whether the caller `name` is to take the place of `peer`.
    pub(crate) fn succeeds(&self, peer: PeerId, name: &Address, seen_at: Option<IpAddr>) -> bool {
        let entry = &self.endpoint.peers[peer];
        // Behind one gateway there can be two at once. At the address itself there cannot.
        let is_another = entry.instance_id.is_some_and(|known| Some(known) != name.instance_id());
        self.may_be(peer, name, seen_at) && !(is_another && seen_at.is_some() && entry.links > 0)
    }

    /// What an address stands for that is about to be inserted. Of several callers that claim it,
    /// that is the one without a number. It fails rather than choose between two.
    pub(crate) fn resolve(&self, address: Address) -> Result<Address> {
        let peers = &self.endpoint.peers;
        if !peers.has_namesakes || address.instance_id().is_some() {
            return Ok(address);
        }
        let claims = |claimed: &Address| claimed.socket_addr() == address.socket_addr();
        let callers = peers.iter().filter(|peer| peer.links > 0 && claims(&peer.address));
        let (new, numbered): (Vec<_>, Vec<_>) =
            callers.partition(|peer| peer.source == Addr::UNSPECIFIED);
        if new.iter().chain(&numbered).all(|peer| peer.seen_at.is_none()) {
            return Ok(address);
        }
        match if new.is_empty() { numbered } else { new }[..] {
            [only] => Ok(only.address),
            _ => Err(Error::Invalid(
                "several clients behind NAT have this host and port; use Weft's own address format",
            )),
        }
    }
}
