//! Waits that sleep, and progress that needs no caller (`fi_cq(3)`, `fi_poll(3)`, `fi_domain(3)`).

use std::sync::{Arc, Barrier};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::prelude::*;
use crate::job::usage;
use crate::os::MemoryHog;

pub const CASES: &[Case] = &[
    case!(times_out),
    case!(no_wake_up_is_lost).any_memory(),
    case!(wakes_after_a_long_poll).weft_only(),
    case!(first_contact_wakes).weft_only(),
    case!(sleeper_serves_rma).any_memory(),
    case!(on_a_descriptor).any_memory(),
    case!(trywait_sees_an_unread_entry),
    case!(signal).ranks(1),
    case!(sleeps_cost_nothing).weft_only(),
    case!(sleeper_notices_that_memory_is_back).weft_only().environment(MemoryHog::environment),
    case!(auto_progress).any_memory(),
];

/// Far longer than any wake-up takes. A sleep that lasts this long has missed one.
const FOREVER_MS: i32 = 10_000;

fn automatic(caps: u64) -> Setup {
    Setup::new(caps).thread_safe().hint(|hints| hints.domain.data_progress = FI_PROGRESS_AUTO)
}

/// Opens an endpoint that has already reached its peer.
fn connected(rank: Rank, setup: Setup) -> Arc<Node> {
    let node = rank.join(setup);
    node.trade(8, 1);
    rank.barrier();
    node
}

/// Calls nothing but `fi_cq_sread` until `op` has completed.
#[track_caller]
fn sleep_in_sread(node: &Node, op: &Op) {
    let start = Instant::now();
    while !op.is_done() {
        assert!(matches!(code(node.cq.sread(FOREVER_MS)), FI_SUCCESS | FI_EAGAIN));
        assert!(start.elapsed().as_millis() < FOREVER_MS as u128, "a wake-up was lost");
    }
}

/// The same, with `fi_trywait` and `poll(2)`.
#[track_caller]
fn sleep_on_descriptor(node: &Node, op: &Op) {
    let descriptor = node.rank.supported(node.cq.wait_fd());
    let forever = Timespec { tv_sec: (FOREVER_MS / 1000).into(), tv_nsec: 0 };
    while !op.is_done() {
        match code(node.fabric.trywait(&node.cq)) {
            FI_SUCCESS => assert_eq!(
                poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&forever)),
                Ok(1),
                "a wake-up was lost"
            ),
            refusal => assert_eq!(refusal, FI_EAGAIN),
        }
        node.cq.poll().unwrap();
    }
}

/// Ping-pong with both sides asleep, and pauses that shift when each message arrives.
fn sleepy_ping_pong(node: &Node, sleep: fn(&Node, &Op)) {
    for round in each(0..120) {
        let size =
            if round % 10 == 9 { FEW_SIZES[round as usize / 10 % FEW_SIZES.len()] } else { 8 };
        if node.rank.is(round as usize % 2) {
            thread::sleep(Duration::from_micros(round % 7 * 20));
            let sent = node.give(size, round);
            sleep(node, &sent);
            node.wait(&sent);
        } else {
            let posted = node.expect(size, |recv| recv.tag(round));
            sleep(node, &posted.0);
            node.arrives(&posted, round);
        }
    }
}

fn times_out(rank: Rank) {
    let node = connected(rank, Setup::new(FI_TAGGED).waiting(FI_WAIT_UNSPEC));
    for timeout_ms in each([0, 30]) {
        let start = Instant::now();
        assert_eq!(code(node.cq.sread(timeout_ms)), FI_EAGAIN);
        assert!(start.elapsed().as_millis() as i32 + 2 >= timeout_ms, "the wait ended early");
    }
}

fn no_wake_up_is_lost(rank: Rank) {
    sleepy_ping_pong(
        &connected(rank, Setup::new(FI_TAGGED).waiting(FI_WAIT_UNSPEC)),
        sleep_in_sread,
    );
}

fn first_contact_wakes(rank: Rank) {
    for sleep in [sleep_in_sread, sleep_on_descriptor] {
        let node = rank.join(Setup::new(FI_TAGGED).waiting(FI_WAIT_FD));
        if rank.is(0) {
            thread::sleep(Duration::from_millis(20));
            sleep(&node, &node.give(100_003, 1));
        } else {
            let posted = node.expect(100_003, |recv| recv.tag(1));
            sleep(&node, &posted.0);
            node.arrives(&posted, 1);
        }
    }
}

fn sleeper_serves_rma(rank: Rank) {
    let node = connected(rank, Setup::new(FI_TAGGED | FI_RMA).waiting(FI_WAIT_UNSPEC));
    let source = node.expose(node.filled(MIB + 5, 2));
    if rank.is(0) {
        let buffer = node.buffer(MIB + 5);
        thread::sleep(Duration::from_millis(10));
        node.run(read(&buffer, source.remote));
        buffer.check(2);
        node.wait(&node.give(8, 3));
    } else {
        sleep_in_sread(&node, &node.expect(8, |recv| recv.tag(3)).0);
    }
}

fn on_a_descriptor(rank: Rank) {
    sleepy_ping_pong(
        &connected(rank, Setup::new(FI_TAGGED).waiting(FI_WAIT_FD)),
        sleep_on_descriptor,
    );
}

fn trywait_sees_an_unread_entry(rank: Rank) {
    let node = connected(rank, Setup::new(FI_TAGGED).waiting(FI_WAIT_FD));
    let (op, _) = node.expect(8, |recv| recv.tag(2));
    node.ep.cancel(&op).unwrap();
    assert_eq!(code(node.fabric.trywait(&node.cq)), FI_EAGAIN);
    node.wait_error(&op, FI_ECANCELED);
    node.until("leave to sleep", || node.fabric.trywait(&node.cq).ok());
}

fn signal(rank: Rank) {
    let node = rank.join(Setup::new(FI_TAGGED).waiting(FI_WAIT_UNSPEC).thread_safe());
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(Duration::from_millis(20));
            node.cq.signal().unwrap();
        });
        assert!(matches!(code(node.cq.sread(-1)), FI_EAGAIN | FI_ECANCELED));
    });
}

/// One thread sleeps on a queue and one on a counter, beside an idle progress thread.
fn sleeps_cost_nothing(rank: Rank) {
    const SLEEP_MS: i32 = 1000;
    let with_queue = connected(rank, Setup::new(FI_TAGGED).waiting(FI_WAIT_UNSPEC));
    let with_counter = connected(rank, Setup { counters: vec![FI_RECV], ..Setup::new(FI_TAGGED) });
    connected(rank, automatic(FI_TAGGED));

    let before = usage::cpu_time();
    thread::scope(|scope| {
        scope.spawn(|| assert_eq!(code(with_counter.counters[0].wait(99, SLEEP_MS)), FI_ETIMEDOUT));
        assert_eq!(code(with_queue.cq.sread(SLEEP_MS)), FI_EAGAIN);
    });
    let share = (usage::cpu_time() - before).as_secs_f64() * 1000.0 / f64::from(SLEEP_MS);
    assert!(share < 0.02, "sleeping took {:.1}% of a core", share * 100.0);
}

/// The target of a write, a read and a message never calls the provider.
fn auto_progress(rank: Rank) {
    let setup = automatic(FI_TAGGED | FI_RMA).delivered();
    // Elsewhere, connecting may count as control work, which has a progress model of its own.
    let node = if rank.on_weft() { rank.join(setup) } else { connected(rank, setup) };
    let (size, target) = (MIB + 5, node.expose(node.buffer(MIB + 5)));
    if rank.is(0) {
        let back = node.buffer(size);
        rank.barrier();
        node.run(write(&node.filled(size, 1), target.remote));
        node.run(read(&back, target.remote));
        back.check(1);
        node.wait(&node.give(size, 2));
        rank.barrier();
    } else {
        let posted = node.expect(size, |recv| recv.tag(2));
        rank.barrier_without_polling();
        rank.barrier_without_polling();
        target.buffer.check(1);
        posted.1.check(2);
        node.wait(&posted.0);
    }
}

/// Peers stop checking for a sleeper that has taken to polling, and must start again.
fn wakes_after_a_long_poll(rank: Rank) {
    let node = connected(rank, Setup::new(FI_TAGGED).waiting(FI_WAIT_UNSPEC));
    // The first sleep tells them, and a timer left from connecting may end another.
    for round in each(0..3) {
        if rank.is(0) {
            rank.barrier_without_polling();
            thread::sleep(Duration::from_millis(20));
            node.wait(&node.give(8, round));
        } else {
            let buffer = node.buffer(8);
            let receive = node.post(recv(&buffer).tag(round));
            (0..200_000).for_each(|_| node.cq.poll().map(drop).unwrap());
            rank.barrier_without_polling();
            sleep_in_sread(&node, &receive);
        }
    }
    // A hang-up would wake it too.
    rank.barrier_without_polling();
}

/// The sleeper's own message waits behind a flood, for which there is no memory at first.
fn sleeper_notices_that_memory_is_back(rank: Rank) {
    let node = connected(rank, Setup::new(FI_TAGGED).waiting(FI_WAIT_UNSPEC));
    let buffer = node.buffer(4000);
    if rank.is(0) {
        rank.barrier_without_polling();
        let flood: Vec<_> = (0..3000).map(|_| node.post(send(&buffer).tag(1))).collect();
        node.run(send(&buffer).tag(2));
        node.wait_all(&flood);
    } else {
        let last = node.post(recv(&buffer).tag(2));
        let exhausted = Barrier::new(2);
        thread::scope(|scope| {
            scope.spawn(|| {
                let _hog = MemoryHog::take();
                exhausted.wait();
                thread::sleep(Duration::from_millis(300));
            });
            exhausted.wait();
            rank.barrier_without_polling();
            sleep_in_sread(&node, &last);
        });
        for _ in 0..3000 {
            node.run(recv(&buffer).tag(1));
        }
    }
}
