//! Triggered operations, deferred work and aliases (`fi_trigger(3)`).

use std::sync::Arc;

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(starts_at_its_threshold).any_memory(),
    case!(in_the_order_of_thresholds),
    case!(buffers_are_read_late),
    case!(an_inject_is_copied_at_once).weft_only(),
    case!(a_receive_forwards_itself),
    case!(fires_without_a_call).weft_only(),
    case!(through_an_alias),
    case!(cancelled).weft_only().ranks(1),
    case!(bad_triggers_are_refused).weft_only().ranks(1),
    case!(work_of_every_kind).weft_only(),
    case!(work_reports_on_request).weft_only(),
    case!(work_on_counters).ranks(1),
    case!(errors_count_for_work).weft_only().ranks(1),
    case!(work_is_cancelled).weft_only().ranks(1),
];

fn setup() -> Setup {
    Setup::new(MESSAGES | FI_RMA | FI_ATOMIC | FI_TRIGGER)
}

fn join(rank: Rank) -> (Arc<Node>, Counter) {
    let node = rank.join(setup());
    let counter = node.domain.counter().unwrap();
    (node, counter)
}

fn at(transfer: Transfer, counter: &Counter, threshold: usize) -> Transfer {
    transfer.when(counter, threshold).flags(FI_TRIGGER | FI_COMPLETION)
}

fn starts_at_its_threshold(rank: Rank) {
    let (node, counter) = join(rank);
    let (target, receive) =
        (node.expose(node.buffer(100_003)), node.expect(1001, |recv| recv.tag(1)));
    let ops = [write(&node.filled(100_003, 2), target.remote), send(&node.filled(1001, 1)).tag(1)];
    let ops = ops.map(|transfer| node.post(at(transfer, &counter, 2)));
    counter.add(1, 0).unwrap();
    node.poll_briefly();
    rank.barrier();
    assert!(!receive.0.is_done() && !ops.iter().any(Op::is_done));
    target.buffer.check_untouched();
    rank.barrier();
    counter.add(1, 0).unwrap();
    node.arrives(&receive, 1);
    node.wait_all(&ops);
    node.run(at(read(&node.buffer(8), target.remote.slice(0, 8)), &counter, 1));
    rank.barrier();
    target.buffer.check(2);
}

fn in_the_order_of_thresholds(rank: Rank) {
    let (node, counter) = join(rank);
    let post = |(threshold, seed)| node.post(at(send(&node.filled(8, seed)), &counter, threshold));
    let sends = [(9, 4), (3, 1), (5, 2), (5, 3), (1, 0)].map(post);
    counter.add(10, 0).unwrap();
    each(0..5).for_each(|seed| drop(node.arrives(&node.expect(8, |recv| recv), seed)));
    node.wait_all(&sends);
}

fn buffers_are_read_late(rank: Rank) {
    let (node, counter) = join(rank);
    let (target, source, old) = (node.expose(node.filled(8, 1)), node.buffer(8), node.buffer(8));
    let swap = atomic(FI_ATOMIC_WRITE, FI_UINT64, &source, target.remote).fetch(&old);
    let ops = [swap, send(&source).tag(2)].map(|transfer| node.post(at(transfer, &counter, 1)));
    source.fill(2);
    counter.add(1, 0).unwrap();
    node.take(8, 2);
    node.wait_all(&ops);
    rank.barrier();
    old.check(1);
    target.buffer.check(2);
}

fn an_inject_is_copied_at_once(rank: Rank) {
    let (node, counter) = join(rank);
    let (target, source) = (node.expose(node.buffer(16)), node.filled(8, 1));
    let ops = [
        send(&source).tag(1),
        write(&source, target.remote.slice(0, 8)),
        atomic(FI_ATOMIC_WRITE, FI_UINT64, &source, target.remote.slice(8, 8)),
    ];
    let ops = ops.map(|transfer| node.post(at(transfer, &counter, 1).flags(FI_INJECT)));
    source.poison();
    counter.add(1, 0).unwrap();
    node.take(8, 1);
    node.wait_all(&ops);
    rank.barrier();
    target.buffer.check_bytes(&pattern(1, 8).repeat(2));
}

/// Rank 1 has polled for long enough to be on the inline path, and then only reads its queue.
fn a_receive_forwards_itself(rank: Rank) {
    let node = rank.join(Setup {
        counters: vec![FI_RECV, FI_REMOTE_WRITE],
        ..setup().hint(|it| it.caps |= FI_RMA_EVENT)
    });
    let target = node.expose(node.buffer(8));
    node.trade(8, 9);
    if rank.is(0) {
        rank.barrier();
        node.run(write(&node.filled(8, 1), target.remote));
        node.take(8, 1);
        node.wait(&node.give(8, 2));
        node.take(8, 2);
    } else {
        let (buffer, [received, written]) =
            (node.buffer(8), [0, 1].map(|index| &node.counters[index]));
        let ops = [
            at(send(&target.buffer).tag(1), written, 1),
            at(recv(&buffer).tag(2), written, 1),
            at(send(&buffer).tag(2), received, 2),
        ];
        let ops = ops.map(|transfer| node.post(transfer));
        spin(&node);
        rank.barrier();
        node.wait_all(&ops);
    }
}

fn fires_without_a_call(rank: Rank) {
    let automatic =
        setup().thread_safe().hint(|hints| hints.domain.data_progress = FI_PROGRESS_AUTO);
    let node = rank.join(Setup { counters: vec![FI_RECV], ..automatic });
    if rank.is(1) {
        let (receive, buffer) = node.expect(8, |recv| recv.tag(1));
        let echo = node.post(at(send(&buffer).tag(1), &node.counters[0], 1));
        (0..2).for_each(|_| rank.barrier_without_polling());
        node.wait_all([&receive, &echo]);
    } else {
        rank.barrier();
        node.trade(8, 1);
        rank.barrier();
    }
}

fn through_an_alias(rank: Rank) {
    let (node, counter) = join(rank);
    let (alias, peer) = (node.ep.alias(FI_TRANSMIT | FI_TRIGGER).unwrap(), node.peer(rank.next()));
    let later = alias.post(&send(&node.filled(8, 2)).when(&counter, 1).peer(peer)).unwrap();
    node.run(send(&node.filled(8, 1)));
    counter.add(1, 0).unwrap();
    each([1, 2]).for_each(|seed| drop(node.arrives(&node.expect(8, |recv| recv), seed)));
    node.wait(&later);
    assert_eq!(code(node.ep.alias(FI_TRANSMIT | FI_RECV)), FI_EINVAL);
}

fn cancelled(rank: Rank) {
    let (node, counter) = join(rank);
    let [first, second] =
        [1, 2].map(|seed| node.post(at(send(&node.filled(8, seed)), &counter, 1)));
    counter.assert_busy();
    node.ep.cancel(&first).unwrap();
    assert_flags(&node.wait_error(&first, FI_ECANCELED), FI_SEND | FI_MSG, FI_RECV);
    counter.add(1, 0).unwrap();
    node.arrives(&node.expect(8, |recv| recv), 2);
    node.wait(&second);

    // Closing an endpoint drops its triggers, or the counter could not close.
    let sibling = node.sibling(|_| {});
    sibling.post(at(send(&node.buffer(8)).peer(node.peer(0)), &counter, 2));
}

fn bad_triggers_are_refused(rank: Rank) {
    let (node, counter) = join(rank);
    let (buffer, target) = (node.buffer(8), node.expose(node.buffer(64)));
    let refusal = |transfer, counter| code(node.try_post(at(transfer, counter, 1)));
    assert_eq!(refusal(send(&buffer).peer(77), &counter), FI_EINVAL);
    assert_eq!(refusal(atomic(FI_SUM, FI_UINT64, &buffer, target.remote), &counter), FI_EINVAL);
    assert_eq!(refusal(peek(1), &counter), FI_ENOSYS);
    let foreign = rank.open(setup()).domain.counter().unwrap();
    assert_eq!(refusal(send(&buffer), &foreign), FI_EDOMAIN);
    assert_eq!(
        code(node.try_post(send(&buffer).flags(FI_TRIGGER))),
        FI_EINVAL,
        "without a counter"
    );
}

/// Each piece waits for the one before it, and the endpoint's queue and counter see none of them.
fn work_of_every_kind(rank: Rank) {
    let node =
        rank.join(Setup { counters: vec![FI_SEND | FI_RECV | FI_READ | FI_WRITE], ..setup() });
    let (steps, peer) = (node.domain.counter().unwrap(), node.peer(rank.next()));
    let word = |value: u64| node.holding(&value.to_ne_bytes());
    let (target, [fetched, swapped, last, untagged, tagged]) =
        (node.expose(word(0)), [0; 5].map(word));
    let chain = [
        write(&word(10), target.remote),
        atomic(FI_SUM, FI_UINT64, &word(1), target.remote),
        atomic(FI_SUM, FI_UINT64, &word(2), target.remote).fetch(&fetched),
        atomic(FI_CSWAP, FI_UINT64, &word(20), target.remote).fetch(&swapped).compare(&word(13)),
        read(&last, target.remote),
        send(&last),
        recv(&untagged),
        send(&untagged).tag(1),
        recv(&tagged).tag(1),
    ];
    let queue = |(step, transfer): (u64, Transfer)| {
        node.domain
            .queue_transfer((&steps, step), &node.ep, &transfer.or_to(|| peer), Some(&steps))
            .unwrap()
    };
    let work: Vec<_> = (1..).zip(chain).map(queue).collect();
    steps.add(1, 0).unwrap();
    steps.wait(work.len() as u64 + 1, 15_000).unwrap();
    rank.barrier();
    for (buffer, value) in [(&fetched, 11u64), (&swapped, 13), (&target.buffer, 20), (&tagged, 20)]
    {
        buffer.check_bytes(&value.to_ne_bytes());
    }
    node.poll();
    assert!(!work.iter().any(|work| work.op.is_done()));
    assert_eq!((node.counters[0].read(), steps.read()), ((0, 0), (10, 0)));
}

/// A counter that is both the endpoint's and the work's counts it once.
fn work_reports_on_request(rank: Rank) {
    let node = rank.join(Setup { counters: vec![FI_SEND | FI_RECV], ..setup() });
    let (own, other, buffer) = (&node.counters[0], node.domain.counter().unwrap(), node.buffer(8));
    let message = send(&node.filled(8, 1)).tag(1).peer(node.peer(rank.next()));
    let work = [(recv(&buffer).tag(1), &other), (message, own)].map(|(transfer, completion)| {
        node.domain
            .queue_transfer((own, 0), &node.ep, &transfer.flags(FI_COMPLETION), Some(completion))
            .unwrap()
    });
    assert_eq!(node.wait(&work[0].op).len, 8);
    node.wait(&work[1].op);
    buffer.check(1);
    assert_eq!((own.read(), other.read()), ((2, 0), (1, 0)));
}

fn work_on_counters(rank: Rank) {
    let (node, first) = join(rank);
    let [second, third] = [(); 2].map(|()| node.domain.counter().unwrap());
    rank.supported(node.domain.queue_count((&second, 5), &third, FI_OP_CNTR_SET, 42));
    node.domain.queue_count((&first, 1), &second, FI_OP_CNTR_ADD, 5).unwrap();
    assert_eq!(third.read(), (0, 0));
    first.add(1, 0).unwrap();
    third.wait(42, 5000).unwrap();
    assert_eq!((second.read(), third.read()), ((5, 0), (42, 0)));
}

/// They do not count for a triggered operation.
fn errors_count_for_work(rank: Rank) {
    let (node, start) = join(rank);
    let [failed, after] = [(); 2].map(|()| node.domain.counter().unwrap());
    let nowhere = Window { addr: 0, len: 8, key: 0x7777 };
    let refused = write(&node.buffer(8), nowhere).peer(node.peer(0));
    let work = node.domain.queue_transfer((&start, 0), &node.ep, &refused, Some(&failed)).unwrap();
    node.domain.queue_count((&failed, 1), &after, FI_OP_CNTR_ADD, 1).unwrap();
    let triggered = node.post(at(send(&node.buffer(8)), &failed, 1));
    node.wait_error(&work.op, FI_EACCES);
    assert_eq!((failed.read(), after.read()), ((0, 1), (1, 0)));
    node.ep.cancel(&triggered).unwrap();
    node.wait_error(&triggered, FI_ECANCELED);
}

fn work_is_cancelled(rank: Rank) {
    let (node, sum) = join(rank);
    let [first, second, third] = [(); 3].map(|()| node.domain.counter().unwrap());
    let add = |trigger, value| {
        node.domain.queue_count((trigger, 1), &sum, FI_OP_CNTR_ADD, value).unwrap()
    };
    let [cancelled, kept, ..] =
        [(&first, 1), (&first, 2), (&second, 4), (&third, 8)].map(|(it, value)| add(it, value));
    sum.assert_busy();
    cancelled.cancel().unwrap();
    node.domain.flush_work(Some(&second)).unwrap();
    [&first, &second].into_iter().for_each(|trigger| trigger.add(1, 0).unwrap());
    assert_eq!(code(kept.cancel()), FI_ENOENT);
    node.domain.flush_work(None).unwrap();
    third.add(1, 0).unwrap();
    assert_eq!(sum.read(), (2, 0));

    let receive = node
        .domain
        .queue_transfer((&first, 1), &node.ep, &recv(&node.buffer(8)), Some(&sum))
        .unwrap();
    node.ep.cancel(&receive.op).unwrap();
    node.wait_error(&receive.op, FI_ECANCELED);
    assert_eq!(sum.read(), (2, 1));
}
