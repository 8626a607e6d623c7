//! Weft's own options for `fi_getopt`, which give the counters as text.

use std::ffi::c_int;

use weft_fabric::{Counters, PeerCounters};

/// The endpoint's counters, as a C string of `name=value` pairs with spaces between.
pub const OPT_COUNTERS: c_int = 0x5745_4654;

/// A C string with one such line for each peer. A line starts with the peer's `address`, and with its
/// `fi_addr` if it has one.
pub const OPT_PEER_COUNTERS: c_int = OPT_COUNTERS + 1;

fn pairs(counters: &Counters) -> String {
    let pairs: Vec<_> = counters.iter().map(|(name, value)| format!("{name}={value}")).collect();
    pairs.join(" ")
}

pub fn of_endpoint(counters: &Counters) -> Vec<u8> {
    (pairs(counters) + "\0").into_bytes()
}

pub fn of_peers(peers: &[PeerCounters]) -> Vec<u8> {
    let line = |PeerCounters { addr, address, counters }: &PeerCounters| {
        let fi_addr = addr.map(|addr| format!(" fi_addr={}", addr.0)).unwrap_or_default();
        format!("address={address}{fi_addr} {}\n", pairs(counters))
    };
    (peers.iter().map(line).collect::<String>() + "\0").into_bytes()
}
