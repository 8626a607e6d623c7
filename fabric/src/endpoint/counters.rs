//! An endpoint's counters, in all and by peer.
//!
//! They are added up when they are asked for, from the history, the open links and the queues.

use std::collections::BTreeMap;

use super::Endpoint;
use crate::Addr;
use crate::address::Address;
use crate::context::history::Totals;
use crate::context::peers::Peer;
use crate::link::{PeerId, Reach};
use crate::transport::Transport;

/// Values by name. docs/settings.md describes them.
pub type Counters = Vec<(&'static str, u64)>;

/// The counters of one peer.
pub struct PeerCounters {
    /// Its number, if it is in the address vector.
    pub addr: Option<Addr>,
    /// As it was inserted, or else as the peer introduced itself.
    pub address: Address,
    /// Those of the endpoint's counters that are kept for each peer.
    pub counters: Counters,
}

/// What can fall as well as rise, for one transport.
#[derive(Default)]
struct Depths {
    links: usize,
    tx_pending: usize,
    tx_queued: usize,
}

/// The state of an endpoint, or of one of its peers, at one moment.
#[derive(Default)]
struct Snapshot {
    totals: Totals,
    local: Depths,
    network: Depths,
    /// These two include the operations to peers that have no route yet.
    tx_pending: usize,
    tx_queued: usize,
    rx_posted: usize,
    rx_unexpected: usize,
    unexpected_bytes: usize,
}

impl Snapshot {
    fn depths(&mut self, reach: Reach) -> &mut Depths {
        match reach {
            Reach::Local => &mut self.local,
            Reach::Network => &mut self.network,
        }
    }

    fn add_backlog(&mut self, peer: &Peer) {
        let (pending, queued) = (peer.backlog.unfinished(), peer.backlog.len());
        self.tx_pending += pending;
        self.tx_queued += queued;
        if let Some(reach) = peer.reach() {
            self.depths(reach).tx_pending += pending;
            self.depths(reach).tx_queued += queued;
        }
    }

    /// What only rises. `others` adds to it, after the counters of each transport's links.
    fn totals(&mut self, transport: &impl Transport, others: Counters) -> Counters {
        let (mut counters, mut reconnections) = (Counters::new(), 0);
        for reach in Reach::ALL {
            let totals = self.totals.of(reach);
            reconnections += totals.reconnections;
            counters.extend(transport.counter_names(reach).into_iter().flat_map(|names| {
                [
                    (names.operations, totals.traffic.operations),
                    (names.bytes_sent, totals.traffic.bytes_sent),
                    (names.bytes_received, totals.traffic.bytes_received),
                    (names.errors, totals.errors),
                    (names.reconnections, totals.reconnections),
                ]
            }));
        }
        counters.extend(others);
        counters.extend([("errors", self.totals.errors), ("reconnections", reconnections)]);
        counters
    }

    fn all_depths(&mut self, transport: &impl Transport) -> Counters {
        let mut depths = Vec::new();
        for reach in Reach::ALL {
            let Some(names) = transport.counter_names(reach) else { continue };
            let &mut Depths { links, tx_pending, tx_queued } = self.depths(reach);
            depths.extend([
                (names.links, links),
                (names.tx_pending, tx_pending),
                (names.tx_queued, tx_queued),
            ]);
        }
        depths.extend([
            ("tx_pending", self.tx_pending),
            ("tx_queued", self.tx_queued),
            ("rx_posted", self.rx_posted),
            ("rx_unexpected", self.rx_unexpected),
            ("unexpected_bytes", self.unexpected_bytes),
        ]);
        depths.into_iter().map(|(name, depth)| (name, depth as u64)).collect()
    }
}

impl<T: Transport> Endpoint<T> {
    pub fn counters(&self) -> Counters {
        let mut snapshot = self.snapshot();
        [self.totals(&mut snapshot), snapshot.all_depths(&self.transport)].concat()
    }

    pub fn peer_counters(&self) -> Vec<PeerCounters> {
        let peers = &self.state.peers;
        let mut snapshots = BTreeMap::new();
        for (id, peer) in peers.with_ids() {
            let (totals, unexpected_bytes) = (peers.history.of_peer(id), peer.unexpected_bytes);
            let mut snapshot = Snapshot { totals, unexpected_bytes, ..Snapshot::default() };
            snapshot.add_backlog(peer);
            snapshots.insert(id.index(), snapshot);
        }
        let mut change = |id: PeerId, change: &dyn Fn(&mut Snapshot)| {
            snapshots.entry(id.index()).and_modify(change);
        };
        self.transport.link_traffic(&mut |id, reach, traffic| {
            change(id, &|snapshot| {
                snapshot.totals.of(reach).traffic += traffic;
                snapshot.depths(reach).links += 1;
            });
        });
        for queues in self.state.rx.all_queues() {
            for id in queues.posted.queue.iter().filter_map(|(pattern, _)| pattern.peer) {
                change(id, &|snapshot| snapshot.rx_posted += 1);
            }
            for (_, message) in queues.unexpected.queue.iter() {
                change(message.envelope.peer, &|snapshot| snapshot.rx_unexpected += 1);
            }
        }
        let describe = |((_, peer), mut snapshot): ((PeerId, &Peer), Snapshot)| {
            let totals = snapshot.totals(&self.transport, Counters::new());
            PeerCounters {
                addr: Some(peer.source).filter(|&addr| addr != Addr::UNSPECIFIED),
                address: peer.address,
                counters: [totals, snapshot.all_depths(&self.transport)].concat(),
            }
        };
        peers.with_ids().zip(snapshots.into_values()).map(describe).collect()
    }

    /// Prints its totals if they are wanted, and only once.
    pub fn print_closing_line(&mut self) {
        if let Some(stats) = self.state.stats.take() {
            stats.closed(&self.totals(&mut self.snapshot()));
        }
    }

    fn snapshot(&self) -> Snapshot {
        let (peers, rx) = (&self.state.peers, &self.state.rx);
        let (totals, unexpected_bytes) = (peers.history.all, rx.unexpected_bytes);
        let mut snapshot = Snapshot { totals, unexpected_bytes, ..Snapshot::default() };
        peers.iter().for_each(|peer| snapshot.add_backlog(peer));
        self.transport.link_traffic(&mut |_, reach, traffic| {
            snapshot.totals.of(reach).traffic += traffic;
            snapshot.depths(reach).links += 1;
        });
        for queues in rx.all_queues() {
            snapshot.rx_posted += queues.posted.queue.len();
            snapshot.rx_unexpected += queues.unexpected.queue.len();
        }
        snapshot
    }

    fn totals(&self, snapshot: &mut Snapshot) -> Counters {
        let mut others = Counters::new();
        self.transport.counters(&mut |name, value| others.push((name, value)));
        others.extend(self.state.staging.counters());
        others.extend(self.state.fallbacks.clone());
        others.push(("unexpected_peak", self.state.rx.unexpected_peak as u64));
        snapshot.totals(&self.transport, others)
    }
}
