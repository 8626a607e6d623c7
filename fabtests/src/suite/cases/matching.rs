//! Which receive gets which message (`fi_tagged(3)`).

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(every_tag_bit),
    case!(ignore_masks),
    case!(oldest_receive_wins),
    case!(oldest_message_wins),
    case!(kinds_stay_apart),
    case!(reverse_order).any_memory(),
    case!(deep_queues).weft_only(),
    case!(directed).ranks(3),
    case!(directed_unexpected).ranks(3),
    case!(source_ignored_unless_directed).ranks(3),
    case!(source_reported).ranks(3),
    case!(sender_inserted_late),
    case!(sender_never_inserted),
    case!(cancel).any_memory(),
    case!(cancel_too_late),
    case!(cancel_races_arrival).any_memory(),
];

const ANY_TAG: u64 = u64::MAX;

fn every_tag_bit(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    rank.require(node.info.ep().mem_tag_format.leading_zeros() == 0, "64 tag bits");
    let tags = || (0..64).map(|bit| 1 << bit).chain([0, u64::MAX]);
    let posted: Vec<_> = tags().map(|tag| node.expect(8, |recv| recv.tag(tag))).collect();
    rank.barrier();
    node.wait_all(&tags().rev().map(|tag| node.give(8, tag)).collect::<Vec<_>>());
    for (tag, receive) in tags().zip(&posted) {
        assert_eq!(node.arrives(receive, tag).tag, tag);
    }
}

fn ignore_masks(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    // A receive's tag and mask, a tag that just misses it, and one that matches.
    let trials = [
        (0x1200, 0xff, 0x1300, 0x12ab),
        (0x12ff, 0xff, 0x02ff, 0x1200),
        (0x5, 0xffff << 32, 0x4, 0xbeef << 32 | 0x5),
        (0, 0xaaaa, 0x1, 0x8822),
    ];
    for unexpected in each([false, true]) {
        for (tag, ignore, miss, hit) in each(trials) {
            let post = || node.expect(8, |recv| recv.tag(tag).ignore(ignore));
            let early = (!unexpected).then(post);
            rank.barrier();
            let sends = [node.give(8, miss), node.give(8, hit)];
            flush(&node);
            assert_eq!(node.arrives(&early.unwrap_or_else(post), hit).tag, hit);
            node.take(8, miss);
            node.wait_all(&sends);
        }
    }
}

fn oldest_receive_wins(rank: Rank) {
    let node = rank.join(FI_TAGGED | FI_DIRECTED_RECV);
    let peer = node.peer(rank.next());
    let shapes = [
        (0, peer),
        (ANY_TAG, FI_ADDR_UNSPEC),
        (0, FI_ADDR_UNSPEC),
        (0xf, peer),
        (0, peer),
        (0xf0, FI_ADDR_UNSPEC),
    ];
    let posted =
        shapes.map(|(ignore, from)| node.expect(8, |recv| recv.tag(7).ignore(ignore).peer(from)));
    rank.barrier();
    for (seed, receive) in each((0..).zip(0..posted.len())) {
        node.run(send(&node.filled(8, seed)).tag(7));
        node.arrives(&posted[receive], seed);
    }
}

fn oldest_message_wins(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    let sends = [0x21, 0x12, 0x23, 0x14].map(|tag| node.give(8, tag));
    flush(&node);
    for (tag, ignore, oldest) in
        each([(0x10, 0xf, 0x12), (0, ANY_TAG, 0x21), (0, 0xff, 0x23), (0x4, 0xf0, 0x14)])
    {
        node.arrives(&node.expect(8, |recv| recv.tag(tag).ignore(ignore)), oldest);
    }
    node.wait_all(&sends);
}

fn kinds_stay_apart(rank: Rank) {
    let node = rank.join(MESSAGES);
    let tagged = node.expect(8, |recv| recv.tag(0).ignore(ANY_TAG));
    let untagged = node.expect(8, |recv| recv);
    rank.barrier();
    node.run(send(&node.filled(8, 1)));
    node.run(send(&node.filled(8, 2)).tag(0));
    node.arrives(&untagged, 1);
    node.arrives(&tagged, 2);
}

/// An unmatched message, however long, does not hold up those behind it.
fn reverse_order(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    let messages: Vec<_> = (0..).zip(sizes()).collect();
    if rank.is(0) {
        node.wait_all(
            &messages.iter().map(|&(tag, size)| node.give(size, tag)).collect::<Vec<_>>(),
        );
    } else {
        for (tag, size) in each(messages.into_iter().rev()) {
            node.take(size, tag);
        }
    }
}

/// Long enough for any index to be in use, under two masks, from both sides of the matcher.
fn deep_queues(rank: Rank) {
    const DEPTH: u64 = 3000;
    let node = rank.join(FI_TAGGED);
    let shuffled = || (0..DEPTH).map(|index| index * 1237 % DEPTH);
    for unexpected in each([false, true]) {
        let post =
            |tag: u64| node.expect(8, |recv| recv.tag(tag).ignore(0xff << (32 + tag % 2 * 8)));
        let early: Option<Vec<_>> = (!unexpected).then(|| shuffled().map(post).collect());
        rank.barrier();
        let sends: Vec<_> = (0..DEPTH).map(|tag| node.give(8, tag)).collect();
        flush(&node);
        let posted = early.unwrap_or_else(|| shuffled().map(post).collect());
        for (tag, receive) in shuffled().zip(&posted) {
            node.arrives(receive, tag);
        }
        node.wait_all(&sends);
    }
}

/// Has rank 1 and then rank 2 send to rank 0, each with its own number as the seed.
fn others_send_in_turn(node: &Node, tag: Option<u64>) -> Option<Op> {
    let mut sent = None;
    for sender in [1, 2] {
        node.rank.barrier();
        if node.rank.is(sender) {
            sent =
                Some(node.post(send(&node.filled(100, sender as u64)).tag(tag).peer(node.peer(0))));
        }
        node.rank.barrier();
        node.poll_briefly();
    }
    sent
}

fn directed(rank: Rank) {
    let node = rank.join(MESSAGES | FI_DIRECTED_RECV);
    for tag in each(TAGS) {
        let post = |from| node.expect(100, |recv| recv.tag(tag).peer(from));
        let posted = rank.is(0).then(|| [post(node.peer(2)), post(FI_ADDR_UNSPEC)]);
        node.wait_all(&others_send_in_turn(&node, tag));
        if let Some([from_two, from_any]) = posted {
            node.arrives(&from_two, 2);
            node.arrives(&from_any, 1);
        }
    }
}

fn directed_unexpected(rank: Rank) {
    let node = rank.join(MESSAGES | FI_DIRECTED_RECV);
    for tag in each(TAGS) {
        node.wait_all(&others_send_in_turn(&node, tag));
        if rank.is(0) {
            for from in [2, 1] {
                node.arrives(
                    &node.expect(100, |recv| recv.tag(tag).peer(node.peer(from))),
                    from as u64,
                );
            }
        }
    }
}

fn source_ignored_unless_directed(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    rank.require(node.info.caps & FI_DIRECTED_RECV == 0, "a way to turn FI_DIRECTED_RECV off");
    match rank.index() {
        0 => _ = node.arrives(&node.expect(8, |recv| recv.tag(1).peer(node.peer(1))), 1),
        2 => _ = node.wait(&node.give(8, 1)),
        _ => {}
    }
}

fn source_reported(rank: Rank) {
    let node = rank.join(FI_TAGGED | FI_SOURCE);
    for size in each(FEW_SIZES) {
        let buffer = node.filled(size, rank.index() as u64);
        let sends: Vec<_> = rank
            .others()
            .map(|to| node.post(send(&buffer).tag(rank.index() as u64).peer(node.peer(to))))
            .collect();
        let posted: Vec<_> =
            rank.others().map(|from| node.expect(size, |recv| recv.tag(from as u64))).collect();
        for (from, receive) in rank.others().zip(&posted) {
            assert_eq!(node.arrives(receive, from as u64).source, node.peer(from));
        }
        node.wait_all(&sends);
    }
}

/// The message is kept, and a receive directed at its sender finds it once that is known.
fn sender_inserted_late(rank: Rank) {
    for size in each([8, 100_003]) {
        let node = rank.adopt(rank.open(FI_TAGGED | FI_DIRECTED_RECV | FI_SOURCE));
        let name = &rank.exchange(node.ep.name())[rank.next()];
        if rank.is(0) {
            let sent =
                node.post(send(&node.filled(size, 1)).tag(1).peer(node.av.insert(name).unwrap()));
            rank.barrier();
            node.wait(&sent);
        } else {
            rank.barrier();
            node.poll_briefly();
            let sender = node.av.insert(name).unwrap();
            let got = node.arrives(&node.expect(size, |recv| recv.tag(1).peer(sender)), 1);
            assert_eq!(got.source, sender);
        }
    }
}

fn sender_never_inserted(rank: Rank) {
    let node = rank.adopt(rank.open(FI_TAGGED | FI_SOURCE));
    let name = &rank.exchange(node.ep.name())[rank.next()];
    let peer = rank.is(0).then(|| node.av.insert(name).unwrap());
    for size in each(FEW_SIZES) {
        match peer {
            Some(peer) => _ = node.run(send(&node.filled(size, 1)).tag(1).peer(peer)),
            None => assert_eq!(node.take(size, 1).source, FI_ADDR_NOTAVAIL),
        }
    }
}

fn cancel(rank: Rank) {
    let node = rank.join(MESSAGES);
    for tag in each(TAGS) {
        let [first, (cancelled, buffer), last] =
            [(); 3].map(|()| node.expect(100, |recv| recv.tag(tag)));
        node.ep.cancel(&cancelled).unwrap();
        node.wait_error(&cancelled, FI_ECANCELED);
        rank.barrier();
        for (seed, receive) in [(1, first), (2, last)] {
            node.run(send(&node.filled(100, seed)).tag(tag));
            node.arrives(&receive, seed);
        }
        buffer.check_untouched();
    }
}

fn cancel_too_late(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    let posted = node.expect(8, |recv| recv.tag(1));
    node.wait(&node.give(8, 1));
    node.arrives(&posted, 1);
    assert!(matches!(code(node.ep.cancel(&posted.0)), FI_SUCCESS | FI_ENOENT));
    node.poll_briefly();
    node.assert_no_unsolicited();
}

/// Either the receive gets the message or the next one does, and never both.
fn cancel_races_arrival(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    for round in each(0..40) {
        let size = FEW_SIZES[round % FEW_SIZES.len()];
        let (op, buffer) = node.expect(size, |recv| recv.tag(1));
        rank.barrier();
        let sent = node.give(size, 1);
        (0..round / 4).for_each(|_| node.poll());
        _ = node.ep.cancel(&op);
        match node.outcome(&op).err {
            FI_SUCCESS => buffer.check(1),
            FI_ECANCELED => {
                node.take(size, 1);
                buffer.check_untouched();
            }
            other => panic!("the receive failed with {other}"),
        }
        node.wait(&sent);
        rank.barrier();
    }
}
