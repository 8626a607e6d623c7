//! `FI_PEEK`, `FI_CLAIM` and `FI_DISCARD` (`fi_tagged(3)`).

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(at_a_peer_that_has_gone).weft_only().ranks(3),
    case!(miss),
    case!(hit).any_memory(),
    case!(claim_then_receive).any_memory(),
    case!(claimed_is_hidden).any_memory(),
    case!(claims_in_any_order).any_memory(),
    case!(claim_truncated).any_memory(),
    case!(discard_at_once).any_memory(),
    case!(discard_after_claim).any_memory(),
    case!(masks_and_sources),
    case!(makes_progress).weft_only(),
];

/// Peeks until there is a hit.
#[track_caller]
fn find(node: &Node, peek: Transfer) -> (Op, Completion) {
    node.until("a peek to hit", || {
        let op = node.post(peek.clone());
        let found = node.outcome(&op);
        assert!(matches!(found.err, FI_SUCCESS | FI_ENOMSG), "{found:?}");
        (found.err == FI_SUCCESS).then_some((op, found))
    })
}

#[track_caller]
fn assert_miss(node: &Node, peek: Transfer) {
    node.wait_error(&node.post(peek), FI_ENOMSG);
}

/// Has rank 0 send a message of every size, with tag 1 and data 9, and rank 1 run `receiver` on it.
fn at_every_size(rank: Rank, receiver: impl Fn(&Node, usize)) {
    let node = rank.join(FI_TAGGED | FI_SOURCE);
    for size in each(sizes()) {
        if rank.is(0) {
            node.run(send(&node.filled(size, 1)).tag(1).data(9));
        } else {
            receiver(&node, size);
            assert_miss(&node, peek(1));
        }
        rank.barrier();
    }
}

fn miss(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    let sent = node.give(8, 1);
    flush(&node);
    for flags in each([0, FI_CLAIM, FI_DISCARD]) {
        assert_miss(&node, peek(2).flags(flags));
    }
    node.take(8, 1);
    node.wait(&sent);

    // A miss leaves nothing posted.
    rank.barrier();
    node.trade(8, 2);
}

fn hit(rank: Rank) {
    at_every_size(rank, |node, size| {
        for _ in 0..2 {
            let (_, found) = find(node, peek(1));
            assert_eq!(
                (found.len, found.tag, found.data, found.source),
                (size, 1, 9, node.peer(0))
            );
            assert_flags(&found, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA, 0);
        }
        node.take(size, 1);
    });
}

fn claim_then_receive(rank: Rank) {
    at_every_size(rank, |node, size| {
        let (claimed, found) = find(node, peek(1).flags(FI_CLAIM));
        assert_eq!((found.len, found.tag, found.data), (size, 1, 9));
        let buffer = node.buffer(size);
        let got = node.arrives(&(node.post(claim(&claimed, &buffer).tag(1)), buffer), 1);
        assert_eq!((got.tag, got.data, got.source), (1, 9, node.peer(0)));
    });
}

fn claimed_is_hidden(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    for size in each(FEW_SIZES) {
        let sent = node.give(size, 1);
        let (claimed, _) = find(&node, peek(1).flags(FI_CLAIM));
        assert_miss(&node, peek(1));
        let ordinary = node.expect(8, |recv| recv.tag(1));
        rank.barrier();
        node.run(send(&node.filled(8, 2)).tag(1));
        node.arrives(&ordinary, 2);

        let buffer = node.buffer(size);
        node.arrives(&(node.post(claim(&claimed, &buffer).tag(1)), buffer), 1);
        node.wait(&sent);
    }
}

/// The context alone picks the message: Open MPI passes neither its tag nor its source.
fn claims_in_any_order(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    let sends = FEW_SIZES.map(|size| node.post(send(&node.filled(size, size as u64)).tag(1)));
    let claims = FEW_SIZES.map(|size| (size, find(&node, peek(1).flags(FI_CLAIM)).0));
    for (size, claimed) in claims.iter().rev() {
        let buffer = node.buffer(*size);
        node.arrives(&(node.post(claim(claimed, &buffer).peer(0)), buffer), *size as u64);
    }
    node.wait_all(&sends);
}

fn claim_truncated(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    for size in each([8, 4097, MIB + 5]) {
        let sent = node.give(size, 1);
        let ((claimed, _), buffer) = (find(&node, peek(1).flags(FI_CLAIM)), node.buffer(size / 2));
        let got = node.wait_error(&node.post(claim(&claimed, &buffer).tag(1)), FI_ETRUNC);
        assert_eq!((got.len, got.olen), (size / 2, size - size / 2));
        buffer.check(1);
        node.wait(&sent);
    }
}

fn discard_at_once(rank: Rank) {
    at_every_size(rank, |node, size| {
        let (_, found) = find(node, peek(1).flags(FI_DISCARD));
        assert_eq!((found.len, found.tag), (size, 1));
    });
}

fn discard_after_claim(rank: Rank) {
    at_every_size(rank, |node, _| {
        let (claimed, _) = find(node, peek(1).flags(FI_CLAIM));
        node.run(discard(&claimed).tag(1));
    });
}

fn masks_and_sources(rank: Rank) {
    let node = rank.join(FI_TAGGED | FI_DIRECTED_RECV);
    let sends = [node.give(8, 0x21), node.give(16, 0x12)];
    flush(&node);
    assert_eq!(find(&node, peek(0).ignore(0xff)).1.tag, 0x21);
    assert_eq!(find(&node, peek(0x10).ignore(0xf).peer(node.peer(rank.next()))).1.len, 16);
    assert_miss(&node, peek(0x21).peer(node.peer(rank.index())));
    node.take(8, 0x21);
    node.take(16, 0x12);
    node.wait_all(&sends);
}

/// A program that only ever peeks still sees its message, though it never reads the misses.
fn makes_progress(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    node.trade(8, 1);
    rank.barrier();
    if rank.is(0) {
        rank.barrier();
        node.run(send(&node.filled(8, 2)).tag(2).flags(FI_INJECT_COMPLETE));
        node.poll_briefly();
        rank.barrier();
    } else {
        rank.barrier_without_polling();
        rank.barrier_without_polling();
        let peeks: Vec<_> = (0..5000).map(|_| node.ep.post(&peek(2)).unwrap()).collect();
        assert_eq!(node.wait(&peeks[peeks.len() - 1]).len, 8);
        node.take(8, 2);
    }
}

/// Rank 1 closes its endpoint, and rank 2 is killed. Only a death makes a peek fail.
fn at_a_peer_that_has_gone(rank: Rank) {
    let node = rank.open(FI_TAGGED | FI_DIRECTED_RECV);
    node.exchange_addresses();
    if !rank.is(0) {
        node.run(send(&node.filled(8, 1)).tag(1).peer(node.peer(0)).flags(FI_DELIVERY_COMPLETE));
        rank.tell(0, ());
        return node.until("the word to close", || rank.try_hear(0));
    }
    let node = rank.adopt(node);
    [1, 2].into_iter().for_each(|other| rank.hear(other));
    rank.act(crate::job::Action::Kill, 2);
    rank.tell(1, ());
    for (gone, expected) in each([(1, FI_ENOMSG), (2, FI_ECONNRESET)]) {
        let peer = node.peer(gone);
        node.wait_error(&node.expect(8, |recv| recv.tag(2).peer(peer)).0, FI_ECONNRESET);
        for flags in [0, FI_CLAIM, FI_DISCARD] {
            node.wait_error(&node.post(peek(2).peer(peer).flags(flags)), expected);
        }
        node.arrives(&node.expect(8, |recv| recv.tag(1).peer(peer)), 1);
    }
}
