//! What one completion says about earlier operations that have none (`fi_cq(3)`).

use std::sync::Arc;

use super::prelude::*;
use crate::job::Action;

pub const CASES: &[Case] = &[
    case!(earlier_receive_is_filled).weft_only().any_memory(),
    case!(counter_counts_in_order).weft_only(),
    case!(reported_receive_holds_nothing_up)
        .weft_only()
        .environment(|_| vec![("FI_WEFT_CROSS_COPY", "no")]),
];

const LONG: usize = 4 * MIB + 1;

/// Rank 1 hears only of the receives that ask for it.
fn join(rank: Rank, counters: &[u64]) -> Arc<Node> {
    rank.join(Setup { selective: rank.is(1), counters: counters.to_vec(), ..Setup::new(MESSAGES) })
}

fn earlier_receive_is_filled(rank: Rank) {
    let node = join(rank, &[]);
    for (len, is_unexpected) in each([(8, false), (8, true), (100_003, false), (100_003, true)]) {
        if rank.is(0) {
            let (long, short) = (node.filled(LONG, 1), node.filled(len, 2));
            rank.barrier();
            let sends = [node.post(send(&long).tag(1)), node.post(send(&short))];
            node.run(send(&node.buffer(0)).tag(3));
            node.wait_all(&sends);
            continue;
        }
        let (long, short) = (node.buffer(LONG), node.buffer(len));
        let await_marker = || node.run(recv(&node.buffer(0)).tag(3).flags(FI_COMPLETION));
        if is_unexpected {
            rank.barrier();
            await_marker();
        }
        node.post(recv(&long).tag(1));
        let second = node.post(recv(&short).flags(FI_COMPLETION));
        if !is_unexpected {
            rank.barrier();
        }
        node.wait(&second);
        long.check(1);
        short.check(2);
        if !is_unexpected {
            await_marker();
        }
    }
}

fn counter_counts_in_order(rank: Rank) {
    let node = join(rank, &[FI_RECV]);
    if rank.is(0) {
        let (long, short) = (node.filled(LONG, 1), node.filled(8, 2));
        rank.barrier();
        node.wait_all(&[node.post(send(&long)), node.post(send(&short))]);
    } else {
        let (_, long) = node.expect(LONG, |recv| recv);
        node.expect(8, |recv| recv);
        rank.barrier();
        node.counters[0].wait(1, 10_000).unwrap();
        long.check(1);
    }
}

/// The long message needs its sender, which is stopped until the short one has been received.
fn reported_receive_holds_nothing_up(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    let sends = rank.is(0).then(|| [node.give(LONG, 1), node.give(8, 2)]);
    flush(&node);
    if let Some(sends) = sends {
        return node.wait_all(&sends);
    }
    rank.act(Action::Stop, 0);
    let long = node.expect(LONG, |recv| recv.tag(1));
    node.take(8, 2);
    rank.act(Action::Resume, 0);
    node.arrives(&long, 1);
}
