//! Cancelling sends, and buffers that messages are being written into (`fi_endpoint(3)`).

use super::prelude::*;
use crate::job::Action;

pub const CASES: &[Case] = &[
    case!(behind_a_fence).weft_only(),
    case!(unmatched_send).weft_only().any_memory(),
    case!(claimed_send).weft_only(),
    case!(send_races_its_receive).weft_only(),
    case!(send_to_a_stopped_peer).weft_only(),
    case!(many_sends).weft_only(),
    case!(multi_recv_in_use).weft_only(),
    case!(needs_a_context).weft_only().ranks(1),
];

/// No transport sends all of this before its receive is posted.
const LONG: usize = 2 * MIB + 3;

fn connected(rank: Rank, caps: u64) -> std::sync::Arc<Node> {
    let node = rank.join(FI_TAGGED | caps);
    flush(&node);
    node
}

#[track_caller]
fn cancel(node: &Node, op: &Op) -> Completion {
    node.ep.cancel(op).unwrap();
    node.wait_error(op, FI_ECANCELED)
}

/// Fails if a message is waiting. Every rank calls it.
#[track_caller]
fn assert_nothing_waits(node: &Node) {
    flush(node);
    node.wait_error(&node.post(peek(0).ignore(u64::MAX)), FI_ENOMSG);
    node.rank.barrier();
}

fn behind_a_fence(rank: Rank) {
    let node = connected(rank, FI_RMA | FI_FENCE);
    let (target, word) = (node.expose(node.buffer(8)), node.filled(8, 2));
    let first = node.give(LONG, 1);
    let fenced = node.post(send(&word).tag(2).flags(FI_FENCE));
    let written = node.post(write(&word, target.remote));
    let last = node.give(8, 3);
    assert_flags(&cancel(&node, &written), FI_RMA | FI_WRITE, 0);
    assert_flags(&cancel(&node, &fenced), FI_TAGGED | FI_SEND, 0);
    rank.barrier();
    // The fence has gone with its operation.
    node.take(8, 3);
    node.take(LONG, 1);
    node.wait_all([&first, &last]);
    node.run(send(&word).tag(2).flags(FI_FENCE));
    node.take(8, 2);
    assert_nothing_waits(&node);
    target.buffer.check_untouched();
}

/// The receive gets the next message with the same tag.
fn unmatched_send(rank: Rank) {
    let node = connected(rank, FI_MSG);
    let sends = [
        (LONG, 0),
        (LONG, FI_DELIVERY_COMPLETE),
        (8, FI_MATCH_COMPLETE),
        (20_000, FI_MATCH_COMPLETE),
    ];
    for (tag, (len, flags)) in each(TAGS.into_iter().flat_map(|tag| sends.map(|send| (tag, send))))
    {
        let [cancelled, next] =
            [1, 2].map(|seed| node.post(send(&node.filled(len, seed)).tag(tag).flags(flags)));
        cancel(&node, &cancelled);
        assert_eq!(code(node.ep.cancel(&cancelled)), FI_ENOENT);
        rank.barrier();
        node.arrives(&node.expect(len, |recv| recv.tag(tag)), 2);
        node.wait(&next);
        rank.barrier();
    }
}

/// A claim is a match, however long the receive then takes to come.
fn claimed_send(rank: Rank) {
    let node = connected(rank, 0);
    let sent = node.give(LONG, 1);
    flush(&node);
    let claimed = node.post(peek(1).flags(FI_CLAIM));
    node.wait(&claimed);
    rank.barrier();
    _ = node.ep.cancel(&sent);
    node.poll_for(std::time::Duration::from_millis(700));
    let buffer = node.buffer(LONG);
    node.arrives(&(node.post(claim(&claimed, &buffer)), buffer), 1);
    node.wait(&sent);
}

/// Either the send succeeds and the message arrives, or neither.
fn send_races_its_receive(rank: Rank) {
    let node = connected(rank, 0);
    for round in each(0..24) {
        let (len, flags) = [(LONG, 0), (40_000, 0), (100, FI_MATCH_COMPLETE)][round as usize % 3];
        if rank.is(0) {
            let buffer = node.filled(len, round);
            rank.barrier();
            let sent = node.post(send(&buffer).tag(round).flags(flags));
            (0..round).for_each(|_| node.poll());
            _ = node.ep.cancel(&sent);
            let err = node.outcome(&sent).err;
            buffer.poison();
            rank.tell(1, err);
        } else {
            let buffer = node.buffer(len);
            rank.barrier();
            (0..round % 4 * 30).for_each(|_| node.poll());
            let receive = (node.post(recv(&buffer).tag(round)), buffer);
            match rank.hear(0) {
                FI_SUCCESS => _ = node.arrives(&receive, round),
                FI_ECANCELED => {
                    _ = node.ep.cancel(&receive.0);
                    node.wait_error(&receive.0, FI_ECANCELED);
                }
                other => panic!("the send failed with {other}"),
            }
        }
    }
    assert_nothing_waits(&node);
}

/// The sends end although nobody answers, and wake a sleeper. A receive that turns out to match one
/// fails, and gets none of what the buffer holds by then.
fn send_to_a_stopped_peer(rank: Rank) {
    let node = rank.join(Setup::new(FI_TAGGED).waiting(FI_WAIT_UNSPEC));
    flush(&node);
    if rank.is(0) {
        rank.barrier();
        rank.act(Action::Stop, 1);
        let buffer = node.filled(LONG, 1);
        let sends = [1, 2].map(|tag| node.post(send(&buffer).tag(tag)));
        sends.iter().for_each(|sent| node.ep.cancel(sent).unwrap());
        while !sends.iter().all(Op::is_done) {
            assert_eq!(node.cq.sread(10_000), Ok(1));
        }
        sends.iter().for_each(|sent| _ = node.wait_error(sent, FI_ECANCELED));
        buffer.fill(2);
        rank.act(Action::Resume, 1);
    } else {
        let (matched, buffer) = node.expect(LONG, |recv| recv.tag(1));
        rank.barrier();
        node.wait_error(&matched, FI_ECANCELED);
        assert_ne!(buffer.load()[LONG - 8..], pattern(2, LONG)[LONG - 8..]);
    }
    assert_nothing_waits(&node);
    node.trade(LONG, 3);
}

/// The receiver has the RTS of some, and some still wait for room.
fn many_sends(rank: Rank) {
    let node = connected(rank, 0);
    let buffer = node.filled(8, 1);
    let post = |_| node.post(send(&buffer).tag(1).flags(FI_MATCH_COMPLETE));
    let sends: Vec<_> = (0..3000).map(post).collect();
    sends.iter().rev().for_each(|sent| node.ep.cancel(sent).unwrap());
    sends.iter().for_each(|sent| _ = node.wait_error(sent, FI_ECANCELED));
    assert_nothing_waits(&node);
}

/// The error is the buffer's last entry, since the caller may free it then.
fn multi_recv_in_use(rank: Rank) {
    let node = connected(rank, FI_MSG | FI_MULTI_RECV);
    let sent = node.post(send(&node.filled(LONG, 1)));
    flush(&node);
    let (op, buffer) = node.expect(2 * LONG, |recv| recv.flags(FI_MULTI_RECV));
    node.ep.cancel(&op).unwrap();
    assert_flags(&node.wait(&op), FI_RECV, FI_MULTI_RECV);
    assert_flags(&node.wait_error(&op, FI_ECANCELED), FI_MULTI_RECV, 0);
    buffer.check_bytes(&pattern(1, LONG));
    node.wait(&sent);
}

fn needs_a_context(rank: Rank) {
    assert_eq!(code(rank.open(FI_MSG).ep.cancel_without_context()), FI_ENOENT);
}
