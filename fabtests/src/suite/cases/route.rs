//! Which transport and which kind of copy carry the bytes, as Weft's own counters tell.

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(follows_the_name).weft_only(),
    case!(shared_memory_forbidden).weft_only().network(),
    case!(unexpected_is_counted).weft_only(),
    case!(only_device_memory_is_copied_by_the_gpu).weft_only().any_memory(),
];

/// Fails unless a long message goes by `transport`, and nothing by any other.
#[track_caller]
fn assert_carried_by(node: &Node, transport: &str) {
    node.trade(MIB, 1);
    for other in ["shm", "tcp", "efa"] {
        let sent = statistic(node, &format!("{other}_bytes_sent"));
        assert!(
            if other == transport { sent >= MIB } else { sent == 0 },
            "{other} sent {sent} bytes"
        );
    }
}

/// The transport that this name uses beyond one host.
fn network(rank: Rank) -> String {
    let own = rank.job().provider.strip_prefix("weft_").map(String::from);
    own.or(std::env::var("FI_WEFT_NET").ok()).unwrap_or("tcp".into())
}

fn follows_the_name(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    match rank.job().provider.as_str() {
        "weft" if rank.job().two_hosts => rank.skip("the two hosts may be one"),
        "weft" => assert_carried_by(&node, "shm"),
        _ => assert_carried_by(&node, &network(rank)),
    }
}

fn shared_memory_forbidden(rank: Rank) {
    assert_carried_by(&join_without_shared_memory(rank, FI_TAGGED), &network(rank));
}

fn unexpected_is_counted(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    assert_eq!(statistic(&node, "unexpected_peak"), 0);
    rank.barrier();
    let sent = node.give(1000, 1);
    flush(&node);
    node.take(1000, 1);
    node.wait(&sent);
    assert!(statistic(&node, "unexpected_peak") > 0);
}

fn only_device_memory_is_copied_by_the_gpu(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    node.trade(100, 1);
    let paths = ["gdrcopy", "cuda", "rocm", "ipc"];
    let copies: usize = paths.iter().map(|path| statistic(&node, &format!("copies_{path}"))).sum();
    // The CPU can reach some of the other kinds, so either path may serve them.
    match rank.memory().to_string().as_str() {
        "cuda" | "rocm" => assert!(copies > 0),
        _ => assert!(copies == 0 || rank.job().placement.uses_devices()),
    }
}
