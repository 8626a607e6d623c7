//! What an endpoint has done so far, and how deep its queues are.

use crate::{Address, Endpoint, Error, Peer};

/// The [counters](Endpoint::counters) of one peer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeerCounters {
    /// `None` for one that has made contact, but has not been [added](Endpoint::add_peer).
    pub peer: Option<Peer>,
    /// Its address. That of a peer which has not been added lacks the token, and admits nobody.
    pub address: Address,
    /// Its share of the operations, bytes, errors, reconnections and queue depths, by name.
    pub counters: Vec<(&'static str, u64)>,
}

impl Endpoint {
    /// What it has done so far and how deep its queues are, by name: `shm_bytes_sent`, `errors`,
    /// `tx_pending` and the others that `docs/settings.md` lists. Asking makes no progress.
    pub fn counters(&mut self) -> Result<Vec<(&'static str, u64)>, Error> {
        self.core.counters().map_err(Error::refused)
    }

    /// The counters of each peer that it has dealt with. A peer is listed while it is added, has a
    /// link, or has a message waiting here.
    pub fn peer_counters(&mut self) -> Result<Vec<PeerCounters>, Error> {
        let convert = |weft_fabric::PeerCounters { addr, address, counters }| {
            let peer = addr.map(Peer);
            let added = peer.and_then(|peer| self.address_of(peer));
            let address = added.unwrap_or(Address(address.without_token()));
            PeerCounters { peer, address, counters }
        };
        Ok(self.core.peer_counters().map_err(Error::refused)?.into_iter().map(convert).collect())
    }
}
