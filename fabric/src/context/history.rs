//! The counts that nothing else keeps: errors, reconnections, and the traffic of closed links.
//!
//! Only slow paths write them. They stand apart from the peers, whose layout the inline path relies on.

use foldhash::HashMap;

use crate::link::{PeerId, Reach};
use crate::traffic::Traffic;

/// The counts of one transport.
#[derive(Clone, Copy, Default)]
pub struct TransportTotals {
    pub traffic: Traffic,
    pub errors: u64,
    pub reconnections: u64,
}

/// The counts of an endpoint, or of one of its peers.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    local: TransportTotals,
    network: TransportTotals,
    /// Those of both transports, and those that had to do with neither.
    pub errors: u64,
}

impl Totals {
    pub fn of(&mut self, reach: Reach) -> &mut TransportTotals {
        match reach {
            Reach::Local => &mut self.local,
            Reach::Network => &mut self.network,
        }
    }
}

#[derive(Default)]
pub struct History {
    /// It includes the peers that have been forgotten.
    pub all: Totals,
    by_peer: HashMap<PeerId, Totals>,
    /// The transport of each peer's last closed link, to which errors count until it has another.
    pub last_reach: HashMap<PeerId, Reach>,
}

impl History {
    pub fn of_peer(&self, peer: PeerId) -> Totals {
        self.by_peer.get(&peer).copied().unwrap_or_default()
    }

    /// Makes one `change` to the endpoint's counts, and to those of `peer`.
    pub fn count(&mut self, peer: Option<PeerId>, change: impl Fn(&mut Totals)) {
        change(&mut self.all);
        if let Some(peer) = peer {
            change(self.by_peer.entry(peer).or_default());
        }
    }

    /// Whoever gets the id next inherits nothing.
    pub fn forget(&mut self, peer: PeerId) {
        self.by_peer.remove(&peer);
        self.last_reach.remove(&peer);
    }
}
