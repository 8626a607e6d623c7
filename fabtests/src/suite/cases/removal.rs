//! Removing an address closes its connection, and loses nothing that either side sends.

use std::time::{Duration, Instant};

use super::fault::*;

pub const CASES: &[Case] = &[
    case!(frees_the_connection).weft_only(),
    case!(removed_peer_goes_on_sending).weft_only(),
    case!(waits_for_what_is_under_way).weft_only(),
    case!(inserted_again_while_closing).weft_only(),
];

/// A node that has traded a message, and the descriptors that were open before that.
fn connected(rank: Rank) -> (std::sync::Arc<Node>, usize) {
    let node = rank.join(EVERYTHING);
    let idle = usage::descriptors();
    rank.barrier();
    node.trade(8, 1);
    rank.barrier();
    (node, idle)
}

/// Makes no call into the provider.
fn await_descriptors(rank: Rank, count: usize) {
    rank.until("the connection to close", || {
        std::thread::sleep(Duration::from_millis(5));
        (usage::descriptors() == count).then_some(())
    });
}

/// Neither side makes a call meanwhile. Afterwards either can call the other again.
fn frees_the_connection(rank: Rank) {
    let (node, idle) = connected(rank);
    let other = addresses(&node)[rank.next()];
    if rank.is(0) {
        node.av.remove(node.peer(1)).unwrap();
    }
    await_descriptors(rank, idle);
    rank.barrier_without_polling();
    assert_eq!(insert(&node, other), node.peer(rank.next()));
    trade_few_sizes(&node);
}

/// It sends all through the closing, and each message arrives once and in order.
fn removed_peer_goes_on_sending(rank: Rank) {
    let (node, _) = connected(rank);
    let sender = addresses(&node)[1];
    for _ in 0..3 {
        if rank.is(0) {
            node.av.remove(node.peer(1)).unwrap();
            let next = |tag| node.arrives(&node.expect(100, |recv| recv.tag(0).ignore(!0)), tag);
            let mut tag = 0;
            while next(tag).data == 0 {
                tag += 1;
            }
            insert(&node, sender);
        } else {
            let end = Instant::now() + Duration::from_millis(150);
            for tag in 0_u64.. {
                let is_last = Instant::now() > end;
                node.run(send(&node.filled(100, tag)).tag(tag).data(u64::from(is_last)));
                if is_last {
                    break;
                }
            }
        }
        rank.barrier();
    }
}

/// First a send waits for its receive, and then a receive at the peer relies on the connection.
fn waits_for_what_is_under_way(rank: Rank) {
    let (node, idle) = connected(rank);
    let linger = || {
        node.poll_for(Duration::from_millis(250));
        assert!(usage::descriptors() > idle, "the connection has closed");
        rank.barrier();
    };
    if rank.is(0) {
        let sent = node.give(4 * MIB, 2);
        node.av.remove(node.peer(1)).unwrap();
        linger();
        node.wait(&sent);
        linger();
    } else {
        linger();
        let (directed, _) = node.expect(8, |recv| recv.tag(3).peer(node.peer(0)));
        node.take(4 * MIB, 2);
        linger();
        node.ep.cancel(&directed).unwrap();
        node.wait_error(&directed, FI_ECANCELED);
    }
    await_descriptors(rank, idle);
    rank.barrier();
}

/// The peer is stopped, so the send comes between the question and its answer.
fn inserted_again_while_closing(rank: Rank) {
    let (node, _) = connected(rank);
    let other = addresses(&node)[1];
    if rank.is(1) {
        rank.hear::<()>(0);
        return drop(node.take(8, 2));
    }
    node.poll_briefly();
    rank.act(Action::Stop, 1);
    node.av.remove(node.peer(1)).unwrap();
    node.poll_for(Duration::from_millis(250));
    let sent = node.post(send(&node.filled(8, 2)).tag(2).peer(insert(&node, other)));
    rank.act(Action::Resume, 1);
    rank.tell(1, ());
    node.wait(&sent);
}
