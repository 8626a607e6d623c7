//! What the cases share.

use std::ffi::{CStr, CString};
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

pub use libfabric_sys::*;

pub use crate::api::*;
pub use crate::job::{Rank, each};
pub use crate::node::{Node, Setup, Shape};
pub use crate::suite::Case;
pub use crate::text::{KIB, MIB};

/// Both kinds of message.
pub const MESSAGES: u64 = FI_MSG | FI_TAGGED;

/// No tag, then a tag: for scripts that hold for both kinds of message.
pub const TAGS: [Option<u64>; 2] = [None, Some(0x8000_0001_0000_0007)];

/// Completion data that needs all of its 8 bytes.
pub const DATA: u64 = 0xfedc_ba98_7654_3210;

/// Every ordering between two atomics.
pub const ATOMIC_ORDER: u64 =
    FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;

/// One size for each likely protocol.
pub const FEW_SIZES: [usize; 6] = [0, 8, 1001, 12 * KIB + 1, 100 * KIB + 3, MIB + 5];

/// Sizes on both sides of every likely switch of protocol, and odd ones in between.
pub fn sizes() -> Vec<usize> {
    let switches = [40, 4 * KIB, 8 * KIB, 16 * KIB, 32 * KIB, 64 * KIB, 256 * KIB, MIB];
    let mut sizes = vec![0, 1, 8, 64, 105, 257, 1001, 100_003, 3 * MIB + 17];
    sizes.extend(switches.into_iter().flat_map(|size| [size - 1, size, size + 1]));
    sizes.sort();
    sizes
}

/// The sizes that `node` can inject.
pub fn inject_sizes(node: &Node) -> Vec<usize> {
    let limit = node.info.tx().inject_size.min(MIB);
    sizes().into_iter().filter(|&size| size < limit).chain([limit]).collect()
}

/// A node that listens at `host`, on `port` or any, where a plain address reaches it.
pub fn listening_at(caps: u64, host: &CStr, port: Option<u16>) -> Setup {
    Setup::new(caps).hint(|hints| {
        (hints.node, hints.service, hints.flags) = (Some(host.into()), port.map(service), FI_SOURCE)
    })
}

/// A port as `fi_getinfo` takes it.
pub fn service(port: u16) -> CString {
    CString::new(port.to_string()).unwrap()
}

/// A port on loopback that nobody listens at.
pub fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}

/// Whether peers on this host are reached through shared memory.
pub fn shares_memory(rank: Rank) -> bool {
    matches!(rank.job().provider.as_str(), "weft" | "weft_shm")
}

/// Like [`Rank::join`], but even peers on this host reach the node by the network.
#[track_caller]
pub fn join_without_shared_memory(rank: Rank, setup: impl Into<Setup>) -> Arc<Node> {
    let forbid = |ep: &Endpoint| ep.set_option(FI_OPT_SHARED_MEMORY_PERMITTED, &[0]).unwrap();
    let node = rank.adopt(rank.open(setup).sibling(forbid));
    node.exchange_addresses();
    node
}

/// One of Weft's own counters. One that it does not list is zero.
pub fn statistic(node: &Node, name: &str) -> usize {
    node.ep.statistics().unwrap().get(name).map_or(0, |&count| count as usize)
}

/// Whether the node's endpoint has opened on an EFA card.
pub fn is_on_card(node: &Node) -> bool {
    node.ep.statistics().is_ok_and(|statistics| statistics.contains_key("efa_card_requests"))
}

/// Polls often enough to earn the lock's bias and a grant of inline polls.
pub fn spin(node: &Node) {
    (0..600).for_each(|_| _ = node.cq.poll_up_to(1).unwrap());
}

/// Trades a message of each of [`FEW_SIZES`].
#[track_caller]
pub fn trade_few_sizes(node: &Node) {
    for size in each(FEW_SIZES) {
        node.trade(size, 1);
    }
}

/// Returns once the earlier sends of the rank before this one have arrived, matched or not.
/// Every rank calls it.
#[track_caller]
pub fn flush(node: &Node) {
    node.trade(0, 0x7fff_ffff_ffff_ffff);
    node.rank.barrier();
}

/// Fails unless the completion has all of the flags `set` and none of `clear`.
#[track_caller]
pub fn assert_flags(completion: &Completion, set: u64, clear: u64) {
    let flags = completion.flags;
    assert!(flags & (set | clear) == set, "flags {flags:#x} need {set:#x} and none of {clear:#x}");
}
