//! The orderings that a provider advertises, and `FI_FENCE` (`fi_endpoint(3)`).
//!
//! Each case puts a long operation before a short one, which is how one would overtake the other.

use std::sync::Arc;

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(sends_of_mixed_sizes).any_memory(),
    case!(random_traffic).any_memory().ranks(3),
    case!(write_after_write).any_memory(),
    case!(read_after_write).any_memory(),
    case!(write_after_read).any_memory(),
    case!(read_after_read).any_memory(),
    case!(send_after_write).any_memory(),
    case!(send_after_read).any_memory(),
    case!(short_operations_wait_for_nothing).weft_only().ranks(1),
    case!(a_long_run_keeps_its_order).weft_only().any_memory(),
    case!(atomics).any_memory(),
    case!(fence).any_memory(),
];

/// Opens an endpoint with `order`, and lists the sizes up to `limit` that it holds for.
fn join(rank: Rank, order: u64, limit: fn(fi_ep_attr) -> usize) -> (Arc<Node>, Vec<usize>) {
    let node = rank.join(Setup::new(FI_RMA | FI_TAGGED).ordered(order));
    assert_eq!(node.info.tx().msg_order & order, order);
    let sizes: Vec<_> = [8, 4097, 100_003, 2 * MIB + 1]
        .into_iter()
        .filter(|&size| size <= limit(node.info.ep()))
        .collect();
    rank.require(!sizes.is_empty(), "ordering of data");
    (node, sizes)
}

fn sends_of_mixed_sizes(rank: Rank) {
    let node = rank.join(MESSAGES);
    let sizes = [MIB + 5, 0, 100_003, 8, 4097, 41, 300_001, 1, 20_001, 40];
    for tag in each(TAGS) {
        for receives_first in each([true, false]) {
            let post = || sizes.map(|size| node.expect(size, |recv| recv.tag(tag)));
            let early = receives_first.then(post);
            rank.barrier();
            let sends = sizes.map(|size| node.post(send(&node.filled(size, size as u64)).tag(tag)));
            rank.barrier();
            for receive in &early.unwrap_or_else(post) {
                node.arrives(receive, receive.1.len() as u64);
            }
            node.wait_all(&sends);
        }
    }
}

/// Every rank streams to every other under one tag, with receives posted as messages arrive.
fn random_traffic(rank: Rank) {
    let node = rank.join(FI_TAGGED | FI_DIRECTED_RECV);
    let seed = |round: u64, from: usize, to: usize| {
        rank.job().seed ^ round << 16 ^ (from << 8 | to) as u64
    };
    let burst = |seed: u64| {
        let size =
            |&[scale, a, b]: &[u8; 3]| (usize::from(a) << 10 | usize::from(b)) >> (scale % 18);
        (seed << 4..).zip(pattern(seed, 3 * 8).as_chunks().0.iter().map(size).collect::<Vec<_>>())
    };
    for round in each(0..12) {
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        for other in rank.others() {
            let peer = node.peer(other);
            for (seed, size) in burst(seed(round, rank.index(), other)) {
                sends.push(node.post(send(&node.filled(size, seed)).tag(1).peer(peer)));
            }
            for (seed, size) in burst(seed(round, other, rank.index())) {
                node.poll();
                receives.push((node.expect(size, |recv| recv.tag(1).peer(peer)), seed));
            }
        }
        for (receive, seed) in &receives {
            node.arrives(receive, *seed);
        }
        node.wait_all(&sends);
    }
}

fn write_after_write(rank: Rank) {
    for order in each([FI_ORDER_RMA_WAW, FI_ORDER_WAW]) {
        let (node, sizes) = join(rank, order, |ep| ep.max_order_waw_size);
        for size in each(sizes) {
            let (target, long, short) =
                (node.expose(node.buffer(size)), node.filled(size, 1), node.filled(8, 2));
            let both =
                [write(&long, target.remote), write(&short, target.remote.slice(size - 8, 8))];
            node.wait_all(&both.map(|write| node.post(write.flags(FI_DELIVERY_COMPLETE))));
            rank.barrier();
            target.buffer.check_bytes(&[pattern(1, size - 8), pattern(2, 8)].concat());
        }
    }
}

fn read_after_write(rank: Rank) {
    for order in each([FI_ORDER_RMA_RAW, FI_ORDER_RAW]) {
        let (node, sizes) = join(rank, order, |ep| ep.max_order_raw_size);
        for size in each(sizes) {
            let (target, long, end) =
                (node.expose(node.buffer(size)), node.filled(size, 1), node.buffer(8));
            node.wait_all(
                &[write(&long, target.remote), read(&end, target.remote.slice(size - 8, 8))]
                    .map(|op| node.post(op)),
            );
            end.check_bytes(&pattern(1, size)[size - 8..]);
            rank.barrier();
        }
    }
}

fn write_after_read(rank: Rank) {
    for order in each([FI_ORDER_RMA_WAR, FI_ORDER_WAR]) {
        let (node, sizes) = join(rank, order, |ep| ep.max_order_war_size);
        for size in each(sizes) {
            let (source, long, short) =
                (node.expose(node.filled(size, 1)), node.buffer(size), node.filled(8, 2));
            let overwrite =
                write(&short, source.remote.slice(size - 8, 8)).flags(FI_DELIVERY_COMPLETE);
            node.wait_all(&[read(&long, source.remote), overwrite].map(|op| node.post(op)));
            long.check(1);
            rank.barrier();
        }
    }
}

/// While the target counts upwards, a later read never sees a smaller number.
fn read_after_read(rank: Rank) {
    let (node, _) = join(rank, FI_ORDER_RAR | FI_ORDER_RMA_RAR, |_| usize::MAX);
    let (source, size) = (node.expose(node.holding(&[0; 100_000])), 100_000);
    let number = |buffer: &Buffer| buffer.slice(buffer.len() - 1, 1).load()[0];
    if rank.is(0) {
        let buffers = [size, 1, size, 1, size, 1].map(|len| node.buffer(len));
        node.wait_all(&buffers.each_ref().map(|buffer| {
            node.post(read(buffer, source.remote.slice(size - buffer.len(), buffer.len())))
        }));
        assert!(buffers.iter().map(number).is_sorted());
    } else {
        for count in 0..=255 {
            source.buffer.slice(size - 1, 1).store(&[count]);
            node.poll();
            std::thread::yield_now();
        }
    }
    rank.barrier();
}

fn send_after_write(rank: Rank) {
    let (node, sizes) = join(rank, FI_ORDER_SAW, |_| usize::MAX);
    for size in each(sizes) {
        let target = node.expose(node.buffer(size));
        let written = node.post(write(&node.filled(size, 1), target.remote));
        let sent = node.give(8, 1);
        node.take(8, 1);
        target.buffer.check(1);
        node.wait_all([&written, &sent]);
    }
}

/// The message tells the target that it may change what was read.
fn send_after_read(rank: Rank) {
    let (node, sizes) = join(rank, FI_ORDER_SAR, |_| usize::MAX);
    for size in each(sizes) {
        let (source, buffer) = (node.expose(node.filled(size, 1)), node.buffer(size));
        let fetched = node.post(read(&buffer, source.remote));
        let sent = node.give(8, 1);
        node.take(8, 1);
        source.buffer.poison();
        node.wait_all([&fetched, &sent]);
        buffer.check(1);
        rank.barrier();
    }
}

/// The target gets them all without the initiator seeing a single answer. EFA's packets can overtake
/// each other, so there each operation does wait.
fn short_operations_wait_for_nothing(rank: Rank) {
    if rank.job().provider == "weft_efa" {
        return;
    }
    let setup = Setup::new(FI_RMA | FI_TAGGED).ordered(FI_ORDER_WAW | FI_ORDER_SAW);
    let [initiator, target] = [(); 2].map(|()| rank.open(setup.clone()));
    let (peer, buffer) = (initiator.av.insert(&target.ep.name()).unwrap(), target.buffer(5000));
    let region = target.domain.register(&buffer, FI_REMOTE_WRITE).unwrap();
    let put = |len, seed| {
        initiator.post(write(&initiator.filled(len, seed), region.window.slice(0, len)).peer(peer))
    };
    let first = put(8, 0);
    target.until("the connection", || (initiator.poll(), first.take()).1);

    let ops = [
        put(8, 1),
        put(5000, 2),
        put(8, 3),
        initiator.post(send(&initiator.filled(8, 4)).tag(4).peer(peer)),
    ];
    // Nothing is answered yet, so this sends only what has not waited.
    initiator.poll_briefly();
    target.take(8, 4);
    buffer.check_bytes(&[&pattern(3, 8), &pattern(2, 5000)[8..]].concat());
    initiator.wait_all(&ops);
}

/// More than the transport has room for, of every size, so that some wait in each possible place.
fn a_long_run_keeps_its_order(rank: Rank) {
    let (node, _) = join(rank, FI_ORDER_RAW | FI_ORDER_WAR | FI_ORDER_WAW, |_| usize::MAX);
    let sizes = [8, 4096, 8, 7000, 8, 8, 16_000, 8, 70_001];
    let rounds = if rank.job().placement.uses_devices() { 30 } else { 700 };
    let (target, sources) =
        (node.expose(node.buffer(70_001)), sizes.map(|size| node.filled(size, size as u64)));
    let (results, mut ops) = (node.buffer(8 * rounds), Vec::new());
    for (round, source) in (0..rounds).zip(sources.iter().cycle()) {
        ops.push(
            node.post(write(source, target.remote.slice(70_001 - source.len(), source.len()))),
        );
        ops.push(node.post(read(&results.slice(8 * round, 8), target.remote.slice(70_001 - 8, 8))));
    }
    node.wait_all(&ops);
    let ends = sizes.map(|size| pattern(size as u64, size).split_off(size - 8));
    results.check_bytes(&ends.iter().cycle().take(rounds).flatten().copied().collect::<Vec<_>>());
    rank.barrier();
}

/// Writes and reads alternate, and each read sees the write just before it.
fn atomics(rank: Rank) {
    let node = rank.join(Setup::new(FI_ATOMIC).ordered(ATOMIC_ORDER));
    let target = node.expose(node.buffer(KIB));
    let mut steps = Vec::new();
    for seed in 0..50 {
        let result = node.buffer(8);
        let ops = [
            node.post(atomic(FI_ATOMIC_WRITE, FI_UINT64, &node.filled(KIB, !seed), target.remote)),
            node.post(atomic(
                FI_ATOMIC_WRITE,
                FI_UINT64,
                &node.filled(8, seed),
                target.remote.slice(0, 8),
            )),
            node.post(
                atomic(FI_ATOMIC_READ, FI_UINT64, &node.buffer(8), target.remote.slice(0, 8))
                    .fetch(&result),
            ),
        ];
        steps.push((seed, ops, result));
    }
    for (seed, ops, result) in steps {
        node.wait_all(&ops);
        result.check(seed);
    }
    rank.barrier();
}

/// With no ordering asked for, a fenced operation still waits for those before it.
fn fence(rank: Rank) {
    let node = rank.join(FI_RMA | FI_TAGGED | FI_FENCE);
    for size in each([8, 100_003, 2 * MIB + 1]) {
        let (target, end) = (node.expose(node.buffer(size)), node.buffer(8));
        let ops = [
            write(&node.filled(size, 1), target.remote),
            send(&node.filled(8, 1)).tag(1).flags(FI_FENCE),
        ]
        .map(|op| node.post(op));
        node.take(8, 1);
        target.buffer.check(1);
        node.wait_all(&ops);
        rank.barrier();

        let fenced = read(&end, target.remote.slice(size - 8, 8)).flags(FI_FENCE);
        node.wait_all(
            &[write(&node.filled(size, 2), target.remote), fenced].map(|op| node.post(op)),
        );
        end.check_bytes(&pattern(2, size)[size - 8..]);
        rank.barrier();
    }
}
