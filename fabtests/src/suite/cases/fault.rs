//! What the cases about faults share.

use std::fmt::Display;
use std::time::{Duration, Instant};

pub use weft_fabric::address::Address;

pub use super::prelude::*;
pub use crate::job::{Action, usage};
pub(super) use crate::os;

/// The capabilities of every operation that can wait for a peer.
pub const EVERYTHING: u64 = FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV | FI_SOURCE;

/// How soon a death must be known.
pub const PROMPTLY: Duration = Duration::from_secs(1);

/// A node that listens on loopback at `port`, where a plain address reaches it.
pub fn listening(caps: u64, port: u16) -> Setup {
    listening_at(caps, c"127.0.0.1", Some(port))
}

pub fn address_of(node: &Node) -> Address {
    Address::from_bytes(&node.ep.name()).unwrap()
}

/// The address of every rank's `node`.
pub fn addresses(node: &Node) -> Vec<Address> {
    let names = node.rank.exchange(node.ep.name());
    names.iter().map(|name| Address::from_bytes(name).unwrap()).collect()
}

pub fn insert(node: &Node, address: Address) -> fi_addr_t {
    node.av.insert(&address.to_bytes()).unwrap()
}

/// The value of a step that needs privileges. Without them the case is skipped.
pub fn permitted<T>(rank: Rank, step: std::result::Result<T, impl Display>) -> T {
    step.unwrap_or_else(|why| rank.skip(format_args!("needs root: {why}")))
}

/// Moves each rank to a host of its own. The network lasts as long as the result.
pub fn spread_over_hosts(rank: Rank) -> Option<os::Network> {
    let ranks = rank.job().ranks;
    let network = rank.is(0).then(|| permitted(rank, os::Network::new(ranks)));
    let hosts =
        network.as_ref().map(|network| Vec::from_iter((0..ranks).map(|at| network.host(at))));
    rank.exchange(hosts)[0].as_ref().unwrap()[rank.index()].enter();
    network
}

/// Skips a case unless the provider reaches other hosts by TCP.
pub fn require_tcp(rank: Rank) {
    let is_set_to_efa =
        std::env::var("FI_WEFT_NET").is_ok_and(|net| net.eq_ignore_ascii_case("efa"));
    match rank.job().provider.as_str() {
        "weft_tcp" => {}
        "weft" if !is_set_to_efa => {}
        _ => rank.skip("it is about TCP"),
    }
}

/// Sends 8 bytes for [`Node::take`], and returns the completion that says whether they were delivered.
#[track_caller]
pub fn send_delivered(node: &Node, peer: fi_addr_t, tag: u64) -> Completion {
    let message = send(&node.filled(8, tag)).tag(tag).flags(FI_DELIVERY_COMPLETE);
    node.outcome(&node.post(message.peer(peer)))
}

/// Fails unless the completion is an error that names `peer`, and has `why` in its text.
#[track_caller]
pub fn assert_peer_error(completion: &Completion, peer: Address, why: &str) {
    let Completion { err, reason, .. } = completion;
    let names_both = reason.contains(&peer.to_string()) && reason.contains(why);
    assert!(*err != FI_SUCCESS && names_both, "expected {peer} and {why:?}; got {completion:?}");
}

/// Polls until the first bytes of a transfer have landed in `buffer`.
pub fn await_first_bytes(node: &Node, buffer: &Buffer) {
    let head = buffer.slice(0, 8);
    node.rank.until("the transfer to begin", || {
        node.cq.progress();
        (head.load() != [POISON; 8]).then_some(())
    });
}

/// Runs `work`, and fails if that took `limit` or longer.
#[track_caller]
pub fn within<T>(limit: Duration, work: impl FnOnce() -> T) -> T {
    let (start, value) = (Instant::now(), work());
    assert!(start.elapsed() < limit, "took {:?}, and {limit:?} is allowed", start.elapsed());
    value
}

/// Resident memory that is in use.
pub fn footprint() -> usize {
    os::trim_heap();
    usage::resident_bytes()
}

/// Shows what a slow case measured.
pub fn figure(text: impl Display) {
    eprintln!("        {text}");
}
