//! Endpoints and peers that come and go.

use super::prelude::*;
use crate::job::{Action, usage};

pub const CASES: &[Case] = &[
    case!(close_with_work_in_flight).weft_only().any_memory(),
    case!(sender_closes_at_once).weft_only(),
    case!(peer_closes).weft_only(),
    case!(peer_pauses),
    case!(peer_restarts).weft_only(),
    case!(closing_frees_everything).weft_only(),
];

fn close_with_work_in_flight(rank: Rank) {
    let node = rank.open(FI_TAGGED);
    node.exchange_addresses();
    node.trade(8, 1);
    let (_, buffer) = node.expect(100, |recv| recv.tag(2));
    for size in FEW_SIZES {
        node.give(size, 3);
    }
    node.poll_briefly();
    rank.barrier();
    drop(node);
    buffer.check_untouched();
}

fn sender_closes_at_once(rank: Rank) {
    let node = rank.open(FI_TAGGED);
    node.exchange_addresses();
    node.trade(8, 1);
    if rank.is(0) {
        rank.barrier();
        node.wait(&node.give(1000, 2));
        node.post(send(&node.filled(8, 3)).tag(3).form(Form::Inject));
        drop(node);
    } else {
        rank.barrier();
        node.take(1000, 2);
        node.take(8, 3);
    }
}

/// Receives that name the peer fail, and one for any peer stays posted.
fn peer_closes(rank: Rank) {
    let node = rank.open(FI_TAGGED | FI_DIRECTED_RECV);
    node.exchange_addresses();
    node.trade(8, 1);
    if rank.is(1) {
        return rank.barrier();
    }
    let (directed, _) = node.expect(8, |recv| recv.tag(2).peer(node.peer(1)));
    let wildcard = node.expect(8, |recv| recv.tag(3));
    rank.barrier();
    assert_ne!(node.outcome(&directed).err, FI_SUCCESS);
    node.run(send(&node.filled(8, 3)).tag(3).peer(node.peer(0)));
    node.arrives(&wildcard, 3);
}

fn peer_pauses(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    node.trade(8, 1);
    rank.barrier();
    if rank.is(1) {
        node.take(MIB, 2);
        return;
    }
    rank.act(Action::Stop, 1);
    let sent = node.post(send(&node.filled(MIB, 2)).tag(2).flags(FI_DELIVERY_COMPLETE));
    node.poll_briefly();
    assert!(!sent.is_done(), "a stopped peer took delivery");
    rank.act(Action::Resume, 1);
    node.wait(&sent);
}

fn peer_restarts(rank: Rank) {
    let node = rank.join(FI_TAGGED | FI_DIRECTED_RECV);
    node.trade(8, 1);
    rank.barrier();
    if rank.is(0) {
        let (directed, _) = node.expect(8, |recv| recv.tag(2).peer(node.peer(1)));
        rank.act(Action::Kill, 1);
        assert_ne!(node.outcome(&directed).err, FI_SUCCESS);

        rank.act(Action::Restart, 1);
        node.exchange_addresses();
        node.trade(8, 1);
        rank.barrier();
    }
}

fn closing_frees_everything(rank: Rank) {
    let cycle = || {
        let node = rank.open(Setup::new(FI_TAGGED).waiting(FI_WAIT_FD));
        node.exchange_addresses();
        node.trade(100_003, 1);
        node.poll_briefly();
        rank.barrier();
    };
    cycle();
    let (descriptors, resident) = (usage::descriptors(), usage::resident_bytes());
    (0..10).for_each(|_| cycle());
    // A socket may outlast its endpoint for a moment, to deliver what was already sent.
    rank.until("descriptors to close", || (usage::descriptors() <= descriptors).then_some(()));
    assert!(usage::resident_bytes() < resident + 4 * MIB);
}
