//! Which transport and which kind of copy carry the bytes, as Weft's own counters tell.

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(follows_the_name).weft_only(),
    case!(shared_memory_forbidden).weft_only().network(),
    case!(copies_straight_from_the_size_set).weft_only().one_host().environment(threshold),
    case!(empty_read_is_not_copied_straight).weft_only().environment(no_threshold),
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

fn threshold(_: usize) -> Vec<(&'static str, &'static str)> {
    vec![("FI_WEFT_CROSS_COPY_FROM", "200k")]
}

fn copies_straight_from_the_size_set(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    for size in each([8 * KIB + 1, 80 * KIB + 1, 200 * KIB - 1, 200 * KIB]) {
        node.trade(size, 1);
        if statistic(&node, "shm_bytes_sent") == 0 || statistic(&node, "fallback_double_copy") > 0 {
            rank.skip("nothing is copied between the processes");
        }
        let copied = rank.exchange(statistic(&node, "shm_bytes_cross_copied"));
        assert_eq!(copied.iter().sum::<usize>(), if size < 200 * KIB { 0 } else { 2 * size });
    }
}

fn no_threshold(_: usize) -> Vec<(&'static str, &'static str)> {
    vec![("FI_WEFT_CROSS_COPY_FROM", "0")]
}

fn empty_read_is_not_copied_straight(rank: Rank) {
    let node = rank.join(FI_TAGGED | FI_RMA);
    let target = node.expose(node.filled(8, 1));
    for size in each([0, 8]) {
        let copy = node.buffer(size);
        node.run(read(&copy, target.remote));
        copy.check(1);
    }
    rank.barrier();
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
