//! Very long messages, very many peers, and what each of them costs.

use std::time::Duration;

use rustix::process::Resource;

use super::fault::*;

pub const CASES: &[Case] = &[
    case!(hundred_thousand_addresses).weft_only().ranks(1),
    case!(clients_come_and_go).weft_only(),
    case!(ten_thousand_clients).weft_only().slow(900),
    case!(all_to_all).weft_only().one_host().ranks(3),
    case!(all_to_all_of_256).weft_only().one_host().ranks(16).slow(900),
    case!(past_four_gibibytes).weft_only().slow(900),
    case!(ten_times_the_messages).weft_only().slow(300),
    case!(ten_times_the_peers).weft_only().slow(300),
];

/// None of them is ever connected to.
fn hundred_thousand_addresses(rank: Rank) {
    const COUNT: usize = 100_000;
    let node = rank.open(EVERYTHING);
    let socket_addr = address_of(&node).socket_addr();
    let name =
        |number: u64| Address::full(socket_addr, number.try_into().unwrap(), [1; 16]).to_bytes();
    let names: Vec<Vec<u8>> = (1..=COUNT as u64).map(|number| name(number).into()).collect();
    let (memory, descriptors, start) = (footprint(), usage::descriptors(), usage::cpu_time());
    for batch in names.chunks(1000) {
        assert!(!node.av.insert_all(batch).unwrap().contains(&FI_ADDR_NOTAVAIL));
    }
    let (time, each) = (usage::cpu_time() - start, footprint().saturating_sub(memory) / COUNT);
    assert!(time < Duration::from_secs(1) && each < 256, "{time:?}, and {each} bytes each");
    assert_eq!(usage::descriptors(), descriptors);
    assert_eq!(node.av.lookup(COUNT as fi_addr_t - 1).as_ref(), Ok(&names[COUNT - 1]));
}

/// Rank 1 opens one client after another. Rank 0 learns each one's address from its request,
/// answers, and forgets it. Returns how much rank 0 grew after the first tenth.
fn serve_clients(rank: Rank, count: u64) -> Option<usize> {
    let node = rank.join(EVERYTHING);
    if rank.is(1) {
        for number in 0..count {
            let client = node.sibling(|_| ());
            client.run(send(&client.holding(&client.ep.name())).tag(1).peer(node.peer(0)));
            client.take(10_000, number);
        }
        return None;
    }
    let (idle, mut settled) = (usage::descriptors(), (0, 0));
    let measure_idle = || {
        node.until("descriptors to be given back", || {
            (usage::descriptors() <= idle + 2).then_some(())
        });
        (footprint(), usage::mappings())
    };
    for number in 0..count {
        let (request, name) = node.expect(Address::LEN, |recv| recv.tag(1));
        node.wait(&request);
        let client = node.av.insert(&name.load()).unwrap();
        node.run(send(&node.filled(10_000, number)).tag(number).peer(client));
        node.av.remove(client).unwrap();
        if number == count / 10 {
            settled = measure_idle();
        }
    }
    let (memory, mappings) = measure_idle();
    let growth = memory.saturating_sub(settled.0);
    assert!(
        growth < MIB && mappings <= settled.1 + 4,
        "{settled:?} became {memory} and {mappings}"
    );
    Some(growth)
}

fn clients_come_and_go(rank: Rank) {
    serve_clients(rank, 100);
}

fn ten_thousand_clients(rank: Rank) {
    if let Some(growth) = serve_clients(rank, 10_000) {
        figure(format_args!("over the last 9,000 the server grew by {} KiB", growth / KIB));
    }
}

fn allow_descriptors(rank: Rank, count: usize) {
    if !os::limit(Resource::Nofile, count as u64) {
        rank.skip(format_args!("needs {count} descriptors; see ulimit -Hn"));
    }
}

/// Every rank has `count` endpoints, and each of them all sends to every other at once.
fn everyone_to_everyone(rank: Rank, count: usize) {
    allow_descriptors(rank, 100 + count * (20 + 3 * count * rank.job().ranks));
    let first = rank.adopt(rank.open(EVERYTHING));
    let nodes: Vec<_> = (0..count).map(|_| rank.adopt(first.sibling(|_| ()))).collect();
    let names: Vec<_> = nodes.iter().map(|node| node.ep.name()).collect();
    let peers = first.av.insert_all(&rank.exchange(names).concat()).unwrap();
    let seed = |from: usize, to: usize| (from * peers.len() + to) as u64;
    let (mut sent, mut expected) = (Vec::new(), Vec::new());
    for (own, node) in (rank.index() * count..).zip(&nodes) {
        for (other, &peer) in peers.iter().enumerate().filter(|&(other, _)| other != own) {
            sent.push(node.post(send(&node.filled(100, seed(own, other))).tag(1).peer(peer)));
            expected.push((node.expect(100, |recv| recv.tag(1).peer(peer)), seed(other, own)));
        }
    }
    expected.iter().for_each(|(posted, seed)| drop(first.arrives(posted, *seed)));
    first.wait_all(&sent);
}

fn all_to_all(rank: Rank) {
    everyone_to_everyone(rank, 6);
}

fn all_to_all_of_256(rank: Rank) {
    everyone_to_everyone(rank, 16);
}

fn past_four_gibibytes(rank: Rank) {
    const LEN: usize = (4 << 30) + 1;
    if usage::available_bytes() < 2 * LEN + (1 << 30) {
        rank.skip("needs 9 GiB of free memory");
    }
    let node = rank.join(FI_TAGGED);
    let buffer = node.buffer(LEN);
    let parts = (0..LEN).step_by(MIB).map(|at| (buffer.slice(at, MIB.min(LEN - at)), at as u64));
    if rank.is(0) {
        parts.for_each(|(part, seed)| part.fill(seed));
        node.run(send(&buffer).tag(1));
    } else {
        assert_eq!(node.run(recv(&buffer).tag(1)).len, LEN);
        parts.for_each(|(part, seed)| part.check(seed));
    }
}

/// What a load cost rank 0.
#[derive(Debug)]
struct Cost {
    time: Duration,
    memory: usize,
}

/// Tenfold, with as much again for noise and for outgrowing the caches. A square would be 100.
fn assert_linear(rank: Rank, count: usize, load: impl Fn(usize) -> Cost) {
    let cheapest = |count| (0..3).map(|_| load(count)).min_by_key(|cost| cost.time).unwrap();
    let (few, many) = (cheapest(count), cheapest(10 * count));
    if rank.is(0) {
        let time = many.time.as_secs_f64() / few.time.as_secs_f64();
        let memory = many.memory as f64 / few.memory.max(256 * KIB) as f64;
        figure(format_args!("{count} to {}: time x{time:.1}, memory x{memory:.1}", 10 * count));
        assert!(time < 25.0 && memory < 15.0, "{few:?} became {many:?}");
    }
}

/// They all wait, and are received last first.
fn ten_times_the_messages(rank: Rank) {
    assert_linear(rank, 20_000, |count| {
        let node = rank.join(FI_TAGGED);
        flush(&node);
        let (before, tags) = (footprint(), 0..count as u64);
        rank.barrier();
        if rank.is(1) {
            tags.clone().for_each(|tag| drop(node.wait(&node.give(8, tag))));
        }
        flush(&node);
        let (memory, start) = (footprint().saturating_sub(before), usage::cpu_time());
        tags.rev().filter(|_| rank.is(0)).for_each(|tag| drop(node.take(8, tag)));
        Cost { time: usage::cpu_time() - start, memory }
    });
}

/// They all connect and stay. Rank 0 does not poll meanwhile, so that its time is work.
fn ten_times_the_peers(rank: Rank) {
    allow_descriptors(rank, 16_000);
    assert_linear(rank, 100, |count| {
        let node = rank.open(EVERYTHING);
        node.exchange_addresses();
        let clients: Vec<_> = (0..count * rank.index()).map(|_| node.sibling(|_| ())).collect();
        let (before, start) = (footprint(), usage::cpu_time());
        rank.barrier_without_polling();
        let message = send(&node.filled(8, 1)).tag(1).peer(node.peer(0));
        node.wait_all(
            &clients.iter().map(|client| client.post(message.clone())).collect::<Vec<_>>(),
        );
        rank.barrier_without_polling();
        (0..count).filter(|_| rank.is(0)).for_each(|_| drop(node.take(8, 1)));
        let cost =
            Cost { time: usage::cpu_time() - start, memory: footprint().saturating_sub(before) };
        rank.barrier_without_polling();
        cost
    });
}
