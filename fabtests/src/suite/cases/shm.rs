//! What only shared memory has: a peer that writes into this process, rings, and their doorbell.

use std::time::Duration;
use std::{fs, thread};

use super::fault::*;

pub const CASES: &[Case] = &[
    case!(close_waits_for_a_slow_copy).weft_only().one_host(),
    case!(close_does_not_wait_for_a_stopped_peer).weft_only().one_host(),
    case!(idle_rings_are_given_back).weft_only().one_host(),
    case!(no_budget_for_rings).weft_only().one_host(),
    case!(sleeping_without_membarrier).weft_only().one_host(),
];

const LARGE: usize = 32 * MIB;

fn require_shared_memory(rank: Rank) {
    if !shares_memory(rank) {
        rank.skip("it is about shared memory");
    }
}

/// The sender is held up inside the system call that writes into the receiver's buffer.
fn close_waits_for_a_slow_copy(rank: Rank) {
    require_shared_memory(rank);
    let node = rank.open(FI_TAGGED);
    node.exchange_addresses();
    if rank.is(0) {
        let buffer = node.filled(LARGE, 1);
        #[allow(unsafe_code)]
        // SAFETY: the page is within the buffer, whose contents are not checked.
        let page = permitted(rank, unsafe { os::SlowPage::below(buffer.address() + LARGE) });
        rank.barrier();
        let pager = thread::spawn(move || {
            page.await_fault();
            rank.tell(1, ());
            thread::sleep(Duration::from_millis(400));
        });
        node.outcome(&node.post(send(&buffer).tag(1)));
        pager.join().unwrap();
        return rank.barrier();
    }
    let (_, buffer) = node.expect(LARGE, |recv| recv.tag(1));
    rank.barrier();
    await_first_bytes(&node, &buffer);
    rank.hear::<()>(0);
    drop(node);
    buffer.poison();
    rank.barrier();
    buffer.check_untouched();
}

/// The writer spends nearly all of its time on chunks that it has claimed, and is stopped in one.
fn close_does_not_wait_for_a_stopped_peer(rank: Rank) {
    require_shared_memory(rank);
    let node = rank.join(EVERYTHING);
    let exposed = node.expose(node.buffer(LARGE));
    if rank.is(0) {
        let written = node.outcome(&node.post(write(&node.filled(LARGE, 1), exposed.remote)));
        assert!(matches!(written.err, FI_SUCCESS | FI_EACCES), "{written:?}");
    } else {
        await_first_bytes(&node, &exposed.buffer);
        let tail = exposed.buffer.slice(LARGE - 8, 8);
        rank.until("the writer to begin", || (tail.load() != [POISON; 8]).then_some(()));
        rank.act(Action::Stop, 0);
        drop(exposed.region);
        exposed.buffer.poison();
        rank.act(Action::Resume, 0);
    }
    node.trade(MIB, 2);
    exposed.buffer.check_untouched();
}

fn resident_shared_bytes() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let figure = status.lines().find_map(|line| line.strip_prefix("RssShmem:")).unwrap();
    figure.trim_end_matches("kB").trim().parse::<usize>().unwrap() * KIB
}

/// Neither rank makes a call while the memory goes back.
fn idle_rings_are_given_back(rank: Rank) {
    require_shared_memory(rank);
    let node = rank.join(EVERYTHING);
    node.trade(8, 1);
    rank.barrier();
    // A trimmed ring keeps one more page than a new one.
    let trimmed = resident_shared_bytes() + 2 * rustix::param::page_size();
    let exposed = node.expose(node.buffer(4 * KIB));
    rank.barrier_without_polling();
    if rank.is(0) {
        // Longer writes may be copied straight between the processes.
        let source = node.filled(4 * KIB, 1);
        let writes: Vec<_> = (0..60).map(|_| node.post(write(&source, exposed.remote))).collect();
        assert!(resident_shared_bytes() > trimmed, "the ring did not grow");
        rank.barrier_without_polling();
        node.wait_all(&writes);
    } else {
        rank.barrier_without_polling();
    }
    rank.barrier();
    while resident_shared_bytes() > trimmed {
        thread::sleep(Duration::from_millis(20));
    }
    rank.barrier_without_polling();
    trade_few_sizes(&node);
}

fn no_budget_for_rings(rank: Rank) {
    require_shared_memory(rank);
    os::set_variable("FI_WEFT_SHM_BUDGET", "0");
    os::set_variable("FI_WEFT_CROSS_COPY", "no");
    let node = rank.join(EVERYTHING);
    node.trade(8, 1);
    let before = resident_shared_bytes();
    for size in each(sizes()) {
        node.trade(size, 1);
    }
    assert!(resident_shared_bytes() - before <= 2 * 64 * KIB);
}

/// Rank 0 loses the system call once its peer skips the fence, and rank 1 never has it.
fn sleeping_without_membarrier(rank: Rank) {
    require_shared_memory(rank);
    let deny =
        || os::deny(&[libc::SYS_membarrier], libc::EPERM).unwrap_or_else(|why| rank.skip(why));
    for denied in each([0, 1]) {
        if denied == 1 && rank.is(1) {
            deny();
        }
        let node = rank.join(Setup::new(FI_TAGGED).waiting(FI_WAIT_UNSPEC));
        node.trade(8, 1);
        if denied == 0 && rank.is(0) {
            deny();
        }
        for round in 0..20 {
            let received = node.expect(8, |recv| recv.tag(round));
            if rank.is(round as usize % 2) {
                thread::sleep(Duration::from_millis(1));
            }
            let sent = node.give(8, round);
            within(5 * PROMPTLY, || {
                while !received.0.is_done() {
                    node.cq.sread(10_000).unwrap();
                }
            });
            node.arrives(&received, round);
            node.wait(&sent);
        }
        rank.barrier();
    }
}
