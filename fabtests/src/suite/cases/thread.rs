//! Several threads in one process (`fi_domain(3)`).

use std::thread;
use std::time::Duration;

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(one_endpoint).any_memory(),
    case!(a_domain_each).any_memory(),
    case!(registering_while_moving),
    case!(posting_past_a_sleeper),
];

const THREADS: u64 = 3;

/// Trades messages under tags that no other thread uses.
fn trade_messages(node: &Node, thread: u64) {
    for round in each(0..60) {
        node.trade([8, 41, 5001, 100_003][round as usize % 4], thread << 32 | round);
    }
}

fn one_endpoint(rank: Rank) {
    let node = &rank.join(Setup::new(FI_TAGGED).thread_safe());
    thread::scope(|scope| {
        (0..THREADS).for_each(|thread| _ = scope.spawn(move || trade_messages(node, thread)))
    });
}

fn a_domain_each(rank: Rank) {
    let nodes: Vec<_> = (0..THREADS).map(|_| rank.join(FI_TAGGED)).collect();
    thread::scope(|scope| {
        (0..)
            .zip(&nodes)
            .for_each(|(thread, node)| _ = scope.spawn(move || trade_messages(node, thread)))
    });
}

fn registering_while_moving(rank: Rank) {
    let node = rank.join(Setup::new(FI_RMA).delivered().thread_safe());
    let target = node.expose(node.buffer(5001));
    thread::scope(|scope| {
        let writer = scope.spawn(|| {
            (0..200).for_each(|seed| _ = node.run(write(&node.filled(5001, seed), target.remote)))
        });
        node.until("the writer", || {
            node.domain.register(&node.buffer(64), FI_REMOTE_WRITE).unwrap();
            writer.is_finished().then_some(())
        });
    });
    rank.barrier();
    target.buffer.check(199);
}

/// A thread asleep in `fi_cq_sread` holds no lock, and wakes for what another thread posts.
fn posting_past_a_sleeper(rank: Rank) {
    let node = rank.join(Setup::new(FI_TAGGED).thread_safe().waiting(FI_WAIT_UNSPEC));
    node.trade(8, 1);
    rank.barrier();
    if rank.is(1) {
        node.take(100_003, 2);
        return;
    }
    let transfer = send(&node.filled(100_003, 2)).tag(2).peer(node.peer(1));
    thread::scope(|scope| {
        let sleeper = scope.spawn(|| node.cq.sread(10_000));
        thread::sleep(Duration::from_millis(20));
        let sent = rank.until("room to send", || node.ep.post(&transfer).ok());
        assert_eq!(sleeper.join().unwrap(), Ok(1));
        node.wait(&sent);
    });
}
