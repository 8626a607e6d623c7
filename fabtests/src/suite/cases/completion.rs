//! What completion queues report, and when (`fi_cq(3)`).

use super::prelude::*;
use crate::job::Action;

pub const CASES: &[Case] = &[
    case!(formats),
    case!(separate_queues),
    case!(selective),
    case!(selective_by_default_flags),
    case!(selective_still_reports_errors),
    case!(small_queue_loses_nothing).weft_only(),
    case!(errors_keep_their_place).weft_only(),
    case!(reads_of_any_count).ranks(1),
    case!(reads_of_any_count_with_errors).ranks(1).weft_only(),
    case!(empty_read_makes_progress),
    case!(context_is_opaque).weft_only(),
    case!(levels).any_memory(),
    case!(delivery_waits_for_the_receiver).any_memory(),
    case!(delivery_needs_no_match).weft_only(),
    case!(match_waits_for_a_receive).weft_only().any_memory(),
];

const FORMATS: [fi_cq_format; 4] =
    [FI_CQ_FORMAT_CONTEXT, FI_CQ_FORMAT_MSG, FI_CQ_FORMAT_DATA, FI_CQ_FORMAT_TAGGED];

fn selective_setup() -> Setup {
    Setup { selective: true, ..Setup::new(MESSAGES) }
}

fn formats(rank: Rank) {
    for format in each(FORMATS) {
        let node = rank.join(Setup { format, ..Setup::new(FI_TAGGED) });
        let posted: Vec<_> =
            (1..=8).map(|tag| (tag, node.expect(tag as usize, |recv| recv.tag(tag)))).collect();
        let first = node.expect(0, |recv| recv.tag(0)).0;
        node.wait_all([&node.give(0, 0), &first]);
        rank.barrier();
        let sends: Vec<_> = (1..=8)
            .map(|tag| node.post(send(&node.filled(tag as usize, tag)).tag(tag).data(!tag)))
            .collect();
        // Entries pile up meanwhile, so that one read returns several.
        rank.barrier_without_polling();
        for (tag, (op, buffer)) in posted {
            let got = node.wait(&op);
            buffer.check(tag);
            assert!(
                format < FI_CQ_FORMAT_MSG
                    || (got.len, got.flags & FI_RECV) == (buffer.len(), FI_RECV),
                "{got:?}"
            );
            assert!(format < FI_CQ_FORMAT_DATA || got.data as u32 == !tag as u32, "{got:?}");
            assert!(format < FI_CQ_FORMAT_TAGGED || got.tag == tag, "{got:?}");
        }
        node.wait_all(&sends);
    }
}

fn separate_queues(rank: Rank) {
    let node = rank.join(Setup { separate_cqs: true, ..Setup::new(FI_TAGGED) });
    trade_few_sizes(&node);
}

fn selective(rank: Rank) {
    let node = rank.join(selective_setup());
    for tag in each(TAGS) {
        for size in each([8, 100_003]) {
            let (quiet_recv, buffer) = node.expect(size, |recv| recv.tag(tag).flags(0));
            let loud_recv = node.expect(size, |recv| recv.tag(tag).flags(FI_COMPLETION));
            let quiet_send = node.post(send(&node.filled(size, 1)).tag(tag).flags(0));
            node.run(send(&node.filled(size, 2)).tag(tag).flags(FI_COMPLETION));
            node.arrives(&loud_recv, 2);
            node.until("the quiet message", || (buffer.load() == pattern(1, size)).then_some(()));
            rank.barrier();
            node.poll_briefly();
            assert!(!quiet_send.is_done() && !quiet_recv.is_done());
        }
    }
}

/// The calls without a flags argument take the endpoint's `op_flags`.
fn selective_by_default_flags(rank: Rank) {
    let node = rank.join(selective_setup().hint(|hints| hints.rx.op_flags = FI_COMPLETION));
    let sent = node.give(8, 1);
    node.take(8, 1);
    rank.barrier();
    node.poll_briefly();
    assert!(!sent.is_done());

    let node = rank.join(selective_setup().hint(|hints| hints.tx.op_flags = FI_COMPLETION));
    let (received, buffer) = node.expect(8, |recv| recv.tag(1));
    node.wait(&node.give(8, 1));
    node.until("the message", || (buffer.load() == pattern(1, 8)).then_some(()));
    node.poll_briefly();
    assert!(!received.is_done());
}

fn selective_still_reports_errors(rank: Rank) {
    let node = rank.join(selective_setup());
    let (short, _) = node.expect(4, |recv| recv.tag(1).flags(0));
    node.give(8, 1);
    node.wait_error(&short, FI_ETRUNC);
}

/// Open MPI asks for 100 entries and posts without counting.
fn small_queue_loses_nothing(rank: Rank) {
    let node = rank.join(Setup { cq_size: 4, ..Setup::new(FI_TAGGED) });
    let posted: Vec<_> = (0..500).map(|tag| node.expect(8, |recv| recv.tag(tag))).collect();
    let mut sends = Vec::new();
    for tag in 0..500 {
        let transfer = send(&node.filled(8, tag)).tag(tag).peer(node.peer(rank.next()));
        sends.push(rank.until("room to send", || {
            node.cq.progress();
            node.ep.post(&transfer).ok()
        }));
    }
    for (tag, receive) in (0..).zip(&posted) {
        node.arrives(receive, tag);
    }
    node.wait_all(&sends);
}

fn errors_keep_their_place(rank: Rank) {
    let node = rank.join(Setup { separate_cqs: true, ..Setup::new(FI_TAGGED) });
    let receives = [8, 4, 8].map(|room| node.expect(room, |recv| recv.tag(1)).0);
    rank.barrier_without_polling();
    let transfer = send(&node.filled(8, 1)).tag(1).peer(node.peer(rank.next()));
    for _ in 0..3 {
        let sent = rank
            .until("room to send", || node.cq.poll().and_then(|_| node.ep.post(&transfer)).ok());
        rank.until("the send", || node.cq.poll().ok().and_then(|_| sent.take()));
    }
    // No read can cross an error entry, so each one yields the next completion.
    for count in each(1..=3) {
        rank.until("an entry", || (node.rx_cq.poll().unwrap() > 0).then_some(()));
        assert_eq!(receives.each_ref().map(Op::is_done), [0, 1, 2].map(|index| index < count));
    }
    assert!(
        !node.wait_error(&receives[1], FI_ETRUNC).reason.is_empty(),
        "fi_cq_strerror says nothing"
    );
}

fn reads_of_any_count(rank: Rank) {
    read_in_every_way(rank, |_| false);
}

/// Errors come first and last, alone and in a row, and after runs of several lengths.
fn reads_of_any_count_with_errors(rank: Rank) {
    read_in_every_way(rank, |tag| [0, 2, 3, 6, 10, 11, 12, 40, 149].contains(&tag));
}

fn read_in_every_way(rank: Rank, is_truncated: fn(u64) -> bool) {
    for format in each(FORMATS) {
        let node = rank.join(Setup { format, separate_cqs: true, ..Setup::new(FI_TAGGED) });
        // This connects. The format may have no length, which `Node::trade` would check.
        node.wait_all([&node.expect(8, |recv| recv.tag(1)).0, &node.give(8, 1)]);
        for count in each([1, 2, 1000]) {
            for already_queued in each([false, true]) {
                read_in_order(&node, format, count, already_queued, is_truncated);
            }
        }
    }
}

/// Sends 150 messages to itself, and reads their completions `count` at a time. They are either
/// in the queue before the first read, or found by the reads themselves.
fn read_in_order(
    node: &Node,
    format: fi_cq_format,
    count: usize,
    already_queued: bool,
    is_truncated: fn(u64) -> bool,
) {
    let (rank, tags) = (node.rank, 0..150);
    let room = |tag| if is_truncated(tag) { 4 } else { 8 + tag as usize };
    let post_receive = |tag| node.expect(room(tag), |recv| recv.tag(tag));
    let receives: Vec<_> = tags.clone().map(post_receive).collect();
    let post_send = |tag| {
        let message = send(&node.filled(8 + tag as usize, tag)).tag(tag).data(tag + 1);
        let message = message.peer(node.peer(0));
        rank.until("room to send", || {
            node.ep.post(&message).inspect_err(|_| node.cq.progress()).ok()
        })
    };
    let sends: Vec<_> = tags.clone().map(post_send).collect();
    if already_queued {
        let (_, last) = receives.last().unwrap();
        rank.until("the last message", || {
            node.rx_cq.progress();
            (last.load() == pattern(tags.end - 1, last.len())).then_some(())
        });
    }

    let mut read = 0;
    while read < receives.len() {
        read += rank
            .until("an entry", || Some(node.rx_cq.poll_up_to(count).unwrap()).filter(|&n| n > 0));
        let done = receives.iter().take_while(|(op, _)| op.is_done()).count();
        assert_eq!(done, read, "the entries read must be those of the first receives");
    }
    for (tag, (op, buffer)) in each(tags).zip(&receives) {
        let got = node.wait_error(op, if is_truncated(tag) { FI_ETRUNC } else { FI_SUCCESS });
        buffer.check(tag);
        // An error entry has every field, whatever the format.
        let has = |least| format >= least || is_truncated(tag);
        assert!(!has(FI_CQ_FORMAT_MSG) || got.len == buffer.len(), "{got:?}");
        assert!(!has(FI_CQ_FORMAT_DATA) || got.data == tag + 1, "{got:?}");
        assert!(!has(FI_CQ_FORMAT_TAGGED) || got.tag == tag, "{got:?}");
    }
    node.wait_all(&sends);
}

fn empty_read_makes_progress(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    if rank.is(0) {
        rank.barrier();
        node.wait(&node.give(100_003, 1));
    } else {
        let posted = node.expect(100_003, |recv| recv.tag(1));
        rank.barrier_without_polling();
        rank.until("the message", || {
            node.cq.progress();
            (posted.1.load() == pattern(1, 100_003)).then_some(())
        });
        node.arrives(&posted, 1);
    }
}

fn context_is_opaque(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    for size in each(FEW_SIZES) {
        let sent = node.give(size, 1);
        flush(&node);
        let claimed = node.post(peek(1).flags(FI_CLAIM));
        node.wait(&claimed);
        node.run(claim(&claimed, &node.buffer(size)));
        node.wait(&sent);
        assert!(sent.context_is_untouched() && claimed.context_is_untouched());
    }
}

fn levels(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    for level in each([FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE]) {
        for size in each(FEW_SIZES) {
            let (posted, buffer) =
                (node.expect(size, |recv| recv.tag(1)), node.filled(size, level));
            node.run(send(&buffer).tag(1).flags(level));
            buffer.poison();
            node.arrives(&posted, level);
        }
    }
}

/// The receiver is stopped, since a provider's own thread may take delivery for one that is idle.
fn delivery_waits_for_the_receiver(rank: Rank) {
    let node = rank.join(Setup::new(FI_TAGGED).delivered());
    node.trade(8, 1);
    for size in each([8, 100_003]) {
        let posted = rank.is(1).then(|| node.expect(size, |recv| recv.tag(2)));
        rank.barrier();
        if let Some(posted) = posted {
            node.arrives(&posted, 2);
        } else {
            rank.act(Action::Stop, 1);
            let sent = node.give(size, 2);
            node.poll_briefly();
            assert!(!sent.is_done(), "the send completed before it was delivered");
            rank.act(Action::Resume, 1);
            node.wait(&sent);
        }
    }
}

/// MPICH makes this level the default, and expects a small send to finish before its receive.
fn delivery_needs_no_match(rank: Rank) {
    let node = rank.join(Setup::new(FI_TAGGED).delivered());
    for size in each([0, 8, 4096]) {
        node.wait(&node.give(size, 1));
        rank.barrier();
        node.take(size, 1);
    }
}

fn match_waits_for_a_receive(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    for size in each(FEW_SIZES) {
        let sent = node.post(send(&node.filled(size, 1)).tag(1).flags(FI_MATCH_COMPLETE));
        flush(&node);
        node.poll_briefly();
        assert!(!sent.is_done(), "the send completed before it was matched");
        rank.barrier();
        node.take(size, 1);
        node.wait(&sent);
    }
}
