//! Senders that close or exit at once, and memory that is released in the middle of a transfer.

use std::time::Duration;

use super::fault::*;

pub const CASES: &[Case] = &[
    case!(close_after_sending).weft_only(),
    case!(exit_after_sending).weft_only(),
    case!(exit_with_work_in_flight).weft_only(),
    case!(no_call_after_a_burst).weft_only(),
    case!(region_closed_mid_write).weft_only(),
    case!(region_closed_mid_read).weft_only(),
    case!(receiver_closed_mid_message).weft_only(),
    case!(sender_closed_mid_message).weft_only(),
];

const SIZE: usize = 4000;
const LARGE: usize = 48 * MIB;

/// Sends for as long as each send completes at once, to a rank that does not poll. Then it has
/// that rank send something, which is left unread.
fn send_all_that_fits(node: &Node) {
    node.exchange_addresses();
    node.trade(MIB, 0);
    node.poll_briefly();
    node.rank.barrier();
    let completes = |&tag: &u64| {
        let sent = node.give(SIZE, tag);
        node.poll();
        sent.take().is_some_and(|completion| completion.err == FI_SUCCESS)
    };
    let count = (0..2000).take_while(completes).count();
    assert!(count > 0);
    node.rank.tell(1, count);
    node.rank.barrier_without_polling();
}

fn receive_what_fitted(rank: Rank) {
    let node = rank.open(EVERYTHING);
    node.exchange_addresses();
    node.trade(MIB, 0);
    node.poll_briefly();
    rank.barrier();
    let count: u64 = rank.hear(0);
    node.give(8, 1);
    rank.barrier_without_polling();
    std::thread::sleep(Duration::from_millis(100));
    for tag in each(0..count) {
        node.arrives(&node.expect(SIZE, |recv| recv.tag(tag).peer(node.peer(0))), tag);
    }
}

fn close_after_sending(rank: Rank) {
    if rank.is(0) { send_all_that_fits(&rank.open(EVERYTHING)) } else { receive_what_fitted(rank) }
}

fn exit_after_sending(rank: Rank) {
    if rank.is(1) {
        return receive_what_fitted(rank);
    }
    let sender = rank.continue_in_child(|| {
        send_all_that_fits(Box::leak(Box::new(rank.open(EVERYTHING))));
    });
    assert_eq!(sender.wait(), Some(0));
}

/// With the provider's own thread at work on transfers both ways.
fn exit_with_work_in_flight(rank: Rank) {
    let start = || {
        let node = rank.join(
            Setup::new(EVERYTHING).hint(|hints| hints.domain.data_progress = FI_PROGRESS_AUTO),
        );
        let (sent, peer) = (node.post(send(&node.buffer(LARGE)).tag(1)), node.peer(rank.next()));
        let (received, _) = node.expect(LARGE, |recv| recv.tag(1).peer(peer));
        rank.barrier_without_polling();
        (node, [sent, received])
    };
    if rank.is(0) {
        let child = rank.continue_in_child(|| {
            start();
            std::thread::sleep(Duration::from_millis(2));
        });
        assert_eq!(child.wait(), Some(0));
    } else {
        let (node, ops) = start();
        ops.iter().for_each(|op| drop(node.outcome(op)));
    }
}

/// A transport may hold back messages that follow each other closely, but not until the next call.
fn no_call_after_a_burst(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    node.trade(8, 1);
    let raw = node.ep.raw_transfer(&node.filled(8, 2), node.peer(rank.next()), 0);
    for pause in each([0, 30]) {
        rank.barrier();
        std::thread::sleep(Duration::from_millis(pause));
        if rank.is(0) {
            (0..20).for_each(|_| assert_eq!(raw.inject(2), 0));
        } else {
            within(PROMPTLY / 2, || (0..20).for_each(|_| drop(node.take(8, 2))));
        }
        rank.barrier_without_polling();
    }
}

fn region_closed_mid_write(rank: Rank) {
    let node = rank.join(EVERYTHING);
    let exposed = node.expose(node.buffer(LARGE));
    if rank.is(0) {
        let written = node.outcome(&node.post(write(&node.filled(LARGE, 1), exposed.remote)));
        assert!(matches!(written.err, FI_SUCCESS | FI_EACCES), "{written:?}");
    } else {
        await_first_bytes(&node, &exposed.buffer);
        drop(exposed.region);
        exposed.buffer.poison();
    }
    node.trade(MIB, 2);
    exposed.buffer.check_untouched();
}

/// What the target puts in the memory afterwards is never delivered as the region's bytes.
fn region_closed_mid_read(rank: Rank) {
    let node = rank.join(EVERYTHING);
    let exposed = node.expose(node.filled(LARGE, 1));
    if rank.is(0) {
        let into = node.buffer(LARGE);
        let op = node.post(read(&into, exposed.remote));
        await_first_bytes(&node, &into);
        rank.tell(1, ());
        rank.barrier_without_polling();
        match node.outcome(&op).err {
            FI_SUCCESS => into.check(1),
            err => assert_eq!(err, FI_EACCES),
        }
    } else {
        rank.hear::<()>(0);
        drop(exposed.region);
        exposed.buffer.poison();
        rank.barrier();
    }
    node.trade(MIB, 2);
}

fn receiver_closed_mid_message(rank: Rank) {
    let node = rank.open(EVERYTHING);
    node.exchange_addresses();
    if rank.is(0) {
        node.outcome(&node.give(LARGE, 1));
        return rank.barrier();
    }
    let (_, buffer) = node.expect(LARGE, |recv| recv.tag(1));
    await_first_bytes(&node, &buffer);
    drop(node);
    buffer.poison();
    rank.barrier();
    buffer.check_untouched();
}

/// What the sender puts in the buffer afterwards is never delivered as the message.
fn sender_closed_mid_message(rank: Rank) {
    let node = rank.open(EVERYTHING);
    node.exchange_addresses();
    if rank.is(0) {
        let buffer = node.filled(LARGE, 1);
        node.post(send(&buffer).tag(1));
        node.until("the receiver", || rank.try_hear::<()>(1));
        drop(node);
        buffer.poison();
        return rank.barrier();
    }
    let (op, buffer) = node.expect(LARGE, |recv| recv.tag(1));
    await_first_bytes(&node, &buffer);
    rank.tell(0, ());
    rank.barrier_without_polling();
    if node.outcome(&op).err == FI_SUCCESS {
        buffer.check(1);
    }
}
