//! Counters, on endpoints and on regions (`fi_cntr(3)`).

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(by_hand).ranks(1),
    case!(messages).any_memory(),
    case!(without_completions),
    case!(inject_counts_at_the_default_level).weft_only(),
    case!(rma_and_atomics).any_memory(),
    case!(remote_access).any_memory(),
    case!(fetch_counts_as_a_read).weft_only(),
    case!(on_a_region).weft_only().any_memory(),
    case!(bound_after_enable).weft_only(),
    case!(errors),
    case!(wait_drives_progress),
];

fn counting(caps: u64, counters: &[u64]) -> Setup {
    Setup { counters: counters.to_vec(), ..Setup::new(caps) }
}

/// Waits until `counter` has reached `count`, and fails if it goes further.
#[track_caller]
fn assert_settles(node: &Node, counter: &Counter, count: (u64, u64)) {
    node.until("a counter", || {
        Some(counter.read()).filter(|now| now.0 >= count.0 && now.1 >= count.1)
    });
    node.poll_briefly();
    assert_eq!(counter.read(), count, "successes and errors");
}

fn by_hand(rank: Rank) {
    let counter = rank.supported(rank.open(FI_MSG).domain.counter());
    assert_eq!(counter.read(), (0, 0));
    counter.set(5, 1).unwrap();
    counter.add(1 << 40, 2).unwrap();
    assert_eq!(counter.read(), (5 + (1 << 40), 3));

    counter.set(5, 0).unwrap();
    counter.wait(5, 0).unwrap();
    for timeout_ms in each([0, 10]) {
        assert_eq!(code(counter.wait(6, timeout_ms)), FI_ETIMEDOUT);
    }
}

fn messages(rank: Rank) {
    let node = rank.join(counting(FI_TAGGED, &[FI_SEND, FI_RECV]));
    trade_few_sizes(&node);
    for counter in &node.counters {
        assert_settles(&node, counter, (FEW_SIZES.len() as u64, 0));
    }
}

/// Injects count, and so do operations that write no entry.
fn without_completions(rank: Rank) {
    let node = rank.join(Setup { selective: true, ..counting(FI_TAGGED, &[FI_SEND, FI_RECV]) });
    let posted = [8, 100_003].map(|size| node.expect(size, |recv| recv.tag(1)));
    node.post(send(&node.filled(8, 1)).tag(1).form(Form::Inject));
    node.give(100_003, 1);
    for counter in &node.counters {
        assert_settles(&node, counter, (2, 0));
    }
    posted.iter().for_each(|(_, buffer)| buffer.check(1));
}

/// The message cannot be matched before the barrier, which is what the default level waits for.
fn inject_counts_at_the_default_level(rank: Rank) {
    let setup = counting(FI_TAGGED, &[FI_SEND]).hint(|hints| hints.tx.op_flags = FI_MATCH_COMPLETE);
    let node = rank.join(setup);
    node.post(send(&node.filled(8, 1)).tag(1).form(Form::Inject));
    assert_settles(&node, &node.counters[0], (0, 0));
    rank.barrier();
    node.take(8, 1);
    assert_settles(&node, &node.counters[0], (1, 0));
}

/// Makes three writes and two reads, of both the RMA and the atomic kind.
fn access(node: &Node, window: Window) {
    let (word, result) = (node.filled(8, 1), node.buffer(8));
    node.post(write(&node.host_buffer(8), window.slice(0, 8)).form(Form::Inject));
    node.run(write(&node.filled(window.len, 1), window));
    node.run(atomic(FI_SUM, FI_UINT64, &word, window.slice(0, 8)));
    node.run(read(&node.buffer(window.len), window));
    node.run(atomic(FI_ATOMIC_READ, FI_UINT64, &word, window.slice(0, 8)).fetch(&result));
}

/// MPICH trips an assertion if any of these counts twice.
fn rma_and_atomics(rank: Rank) {
    let node = rank.join(counting(FI_RMA | FI_ATOMIC, &[FI_WRITE, FI_READ]));
    let target = node.expose(node.buffer(MIB + 8));
    access(&node, target.remote);
    assert_settles(&node, &node.counters[0], (3, 0));
    assert_settles(&node, &node.counters[1], (2, 0));
    rank.barrier();
}

fn remote_access(rank: Rank) {
    let node =
        rank.join(counting(FI_RMA | FI_ATOMIC | FI_RMA_EVENT, &[FI_REMOTE_WRITE, FI_REMOTE_READ]));
    let target = node.expose(node.buffer(MIB + 8));
    access(&node, target.remote);
    assert_settles(&node, &node.counters[0], (3, 0));
    assert_settles(&node, &node.counters[1], (2, 0));
    rank.barrier();
}

/// The region's counter is for changes to its memory, so that counts them too.
fn fetch_counts_as_a_read(rank: Rank) {
    let node = rank.join(counting(FI_ATOMIC | FI_RMA_EVENT, &[FI_REMOTE_WRITE, FI_REMOTE_READ]));
    let (target, changes) = (node.expose(node.buffer(8)), node.domain.counter().unwrap());
    target.region.bind(&changes, FI_REMOTE_WRITE).unwrap();
    rank.barrier();
    let (word, result) = (node.filled(8, 1), node.buffer(8));
    node.run(atomic(FI_SUM, FI_UINT64, &word, target.remote).fetch(&result));
    node.run(atomic(FI_CSWAP, FI_UINT64, &word, target.remote).fetch(&result).compare(&word));
    rank.barrier();
    let counts = [&node.counters[0], &node.counters[1], &changes].map(Counter::read);
    assert_eq!(counts, [(0, 0), (2, 0), (2, 0)]);
}

fn on_a_region(rank: Rank) {
    let node = rank.join(FI_RMA | FI_ATOMIC | FI_RMA_EVENT);
    let (watched, other) = (node.expose(node.buffer(MIB + 8)), node.expose(node.buffer(8)));
    let counter = node.domain.counter().unwrap();
    watched.region.bind(&counter, FI_REMOTE_WRITE).unwrap();
    rank.barrier();
    access(&node, watched.remote);
    access(&node, other.remote);
    rank.barrier();
    assert_settles(&node, &counter, (3, 0));
}

/// Sandia OpenSHMEM does this.
fn bound_after_enable(rank: Rank) {
    let node = rank.join(FI_RMA | FI_ATOMIC);
    let (target, counter) = (node.expose(node.buffer(8)), node.domain.counter().unwrap());
    node.ep.bind_counter(&counter, FI_READ | FI_WRITE).unwrap();
    access(&node, target.remote);
    assert_settles(&node, &counter, (5, 0));
    rank.barrier();
}

/// An error counts apart, and ends a wait.
fn errors(rank: Rank) {
    let node = rank.join(counting(FI_TAGGED, &[FI_RECV]));
    if rank.is(0) {
        rank.barrier();
        node.wait(&node.give(8, 1));
    } else {
        let (short, _) = node.expect(4, |recv| recv.tag(1));
        rank.barrier_without_polling();
        assert_eq!(code(node.counters[0].wait(1, 10_000)), FI_EAVAIL);
        node.wait_error(&short, FI_ETRUNC);
        assert_settles(&node, &node.counters[0], (0, 1));
    }
}

fn wait_drives_progress(rank: Rank) {
    let node = rank.join(counting(FI_TAGGED, &[FI_SEND | FI_RECV]));
    for (done, size) in each((1..).zip(FEW_SIZES)) {
        let posted = node.expect(size, |recv| recv.tag(1));
        let sent = node.give(size, 1);
        node.counters[0].wait(2 * done, 10_000).unwrap();
        posted.1.check(1);
        node.wait_all([&posted.0, &sent]);
    }
}
