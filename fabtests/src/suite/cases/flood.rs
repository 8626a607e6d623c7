//! Senders that outrun their receiver.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::fault::*;

pub const CASES: &[Case] = &[
    case!(is_capped).weft_only().environment(small_limit),
    case!(ends_in_eagain_while_rma_flows).weft_only().environment(small_limit),
    case!(is_forgotten_once_received).weft_only().environment(small_limit),
    case!(waits_while_memory_is_out).weft_only().environment(os::MemoryHog::environment),
    case!(retrying_makes_progress).weft_only(),
    case!(hundred_thousand_in_any_order).weft_only(),
    case!(six_hundred_megabytes).weft_only().slow(600),
];

const LIMIT: usize = 2 * MIB;

fn small_limit(_: usize) -> Vec<(&'static str, &'static str)> {
    vec![("FI_WEFT_UNEXPECTED_LIMIT", "2M")]
}

/// Rank 0 sends `total` bytes in messages of `size`. Rank 1 posts nothing until they stop coming,
/// and then receives them in order. Returns how much it grew.
fn flood(node: &Node, size: usize, total: usize) -> Option<usize> {
    flood_and_then(node, size, total, || ())
}

/// [`flood`], in which rank 1 calls `when_stalled` before it receives.
fn flood_and_then(
    node: &Node,
    size: usize,
    total: usize,
    when_stalled: impl FnOnce(),
) -> Option<usize> {
    const SEEDS: u64 = 7;
    let (rank, count) = (node.rank, total.div_ceil(size) as u64);
    let before = footprint();
    rank.barrier();
    if rank.is(1) {
        rank.hear::<()>(0);
        let growth = usage::resident_bytes().saturating_sub(before);
        when_stalled();
        rank.tell(0, ());
        let mut posted = VecDeque::new();
        for tag in 0..count {
            while posted.len() < 64.min((count - tag) as usize) {
                posted.push_back(node.expect(size, |recv| recv.tag(0).ignore(u64::MAX)));
            }
            assert_eq!(node.arrives(&posted.pop_front().unwrap(), tag % SEEDS).tag, tag);
        }
        return Some(growth);
    }

    let sources: Vec<_> = (0..SEEDS).map(|seed| node.filled(size, seed)).collect();
    let message = |tag| send(&sources[(tag % SEEDS) as usize]).tag(tag).peer(node.peer(1));
    let (mut ops, mut next, mut moved) = (VecDeque::new(), 0, Instant::now());
    node.until("the flood to stall", || {
        while next < count
            && let Ok(op) = node.ep.post(&message(next))
        {
            ops.push_back(op);
            (next, moved) = (next + 1, Instant::now());
        }
        while let Some(op) = ops.pop_front_if(|op| op.is_done()) {
            node.wait(&op);
            moved = Instant::now();
        }
        (moved.elapsed() > Duration::from_millis(100)).then_some(())
    });
    rank.tell(1, ());
    rank.hear::<()>(1);
    for tag in next..count {
        ops.push_back(node.post(message(tag)));
        while let Some(op) = ops.pop_front_if(|op| op.is_done()) {
            node.wait(&op);
        }
    }
    node.wait_all(&ops);
    None
}

fn is_capped(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    // A card's fixed receive buffers become resident as they are first used, which is no growth.
    (0..1200).for_each(|_| node.trade(100, 1));
    for (size, total) in each([(100, 3 * MIB), (4000, 20 * MIB), (100_000, 20 * MIB)]) {
        if let Some(growth) = flood(&node, size, total) {
            let peak = statistic(&node, "unexpected_peak");
            assert!(peak <= LIMIT && growth < 3 * LIMIT, "held {peak} bytes, and grew by {growth}");
        }
    }
}

/// The flood is far below the limit, but `malloc` fails from the start.
fn waits_while_memory_is_out(rank: Rank) {
    let node = rank.join(FI_TAGGED | FI_FENCE);
    node.trade(8, 1);
    let buffer = node.buffer(8);
    let hog = rank.is(1).then(os::MemoryHog::take);
    flood_and_then(&node, 4000, 48 * MIB, || {
        // The fence keeps it off the inline path, which takes no memory and so may succeed.
        let message = send(&buffer).tag(1).flags(FI_FENCE).peer(node.peer(0));
        assert_eq!(code(node.ep.post(&message)), FI_ENOMEM);
        // libfabric takes a provider whose `getinfo` fails for one with nothing to offer.
        assert!(matches!(code(Node::open(rank, &Setup::new(FI_TAGGED))), FI_ENOMEM | FI_ENODATA));
        drop(hog);
    });
    rank.barrier();
    node.trade(8, 1);
}

fn six_hundred_megabytes(rank: Rank) {
    for size in each([256, 4000, 16 * KIB, MIB]) {
        if let Some(growth) = flood(&rank.join(FI_TAGGED), size, 600_000_000) {
            figure(format_args!(
                "in messages of {size} B, the receiver grew by {} MiB",
                growth / MIB
            ));
            assert!(growth < 100 * MIB);
        }
    }
}

/// Sends until the answer has been `FI_EAGAIN` for a while.
fn send_until_refused(node: &Node, size: usize) -> Vec<Op> {
    let message = send(&node.filled(size, 1)).tag(1).peer(node.peer(node.rank.next()));
    let (mut ops, mut accepted) = (Vec::new(), Instant::now());
    while accepted.elapsed() < Duration::from_millis(100) {
        match node.ep.post(&message) {
            Ok(op) => {
                ops.push(op);
                accepted = Instant::now();
            }
            refused => assert_eq!(code(refused), FI_EAGAIN),
        }
        assert!(ops.len() < 100_000, "nothing holds the sender back");
    }
    ops
}

fn ends_in_eagain_while_rma_flows(rank: Rank) {
    let node = rank.join(EVERYTHING);
    let exposed = node.expose(node.holding(&vec![0; MIB]));
    let sent = send_until_refused(&node, 300);
    let count = rank.exchange(sent.len())[rank.next()];
    for size in each([8, MIB]) {
        let (window, back) = (exposed.remote.slice(0, size), node.buffer(size));
        node.run(write(&node.filled(size, 2), window));
        node.run(read(&back, window));
        back.check(2);
    }
    let (one, old) = (node.holding(&1u64.to_ne_bytes()), node.buffer(8));
    node.run(atomic(FI_SUM, FI_UINT64, &one, exposed.remote.slice(0, 8)).fetch(&old));
    old.check(2);
    rank.barrier();
    (0..count).for_each(|_| drop(node.take(300, 1)));
    node.wait_all(&sent);
}

/// Programs that send before they receive rely on a short send completing by itself.
fn is_forgotten_once_received(rank: Rank) {
    const COUNT: u64 = 400;
    let node = rank.join(FI_TAGGED);
    if rank.is(0) {
        let sent: Vec<_> = (0..COUNT).map(|tag| node.give(4000, tag)).collect();
        assert_eq!(send_delivered(&node, node.peer(1), COUNT).err, FI_SUCCESS);
        rank.barrier();
        node.wait_all(&sent);
    } else {
        rank.barrier();
        (0..COUNT).for_each(|tag| drop(node.take(4000, tag)));
    }
    for _ in 0..2 {
        node.poll_briefly();
        flush(&node);
    }
    node.wait(&node.give(4000, 1));
    rank.barrier();
    node.take(4000, 1);
}

fn retrying_makes_progress(rank: Rank) {
    const COUNT: usize = 5000;
    let node = rank.join(FI_TAGGED);
    if rank.is(0) {
        let raw = node.ep.raw_transfer(&node.filled(2000, 1), node.peer(1), 0);
        for _ in 0..COUNT {
            within(PROMPTLY * 3, || rank.until("room", || (raw.inject(1) == 0).then_some(())));
        }
    } else {
        (0..COUNT).for_each(|_| drop(node.take(2000, 1)));
    }
    rank.barrier_without_polling();
}

fn hundred_thousand_in_any_order(rank: Rank) {
    const COUNT: u64 = 100_000;
    let node = rank.join(FI_TAGGED);
    if rank.is(0) {
        (0..COUNT).for_each(|tag| drop(node.wait(&node.give(8, tag))));
    }
    flush(&node);
    if rank.is(1) {
        // The stride has no factor in common with the count, so it visits every tag.
        (1..=COUNT).for_each(|step| drop(node.take(8, (COUNT - step) * 7919 % COUNT)));
    }
}
