//! Whatever a blocking call waits for, and whatever else happens meanwhile, it returns.

use std::sync::mpsc;
use std::thread::{self, Scope, ScopedJoinHandle};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::thread::{Pid, gettid};

use super::prelude::*;
use crate::job::usage;
use crate::os;

pub const CASES: &[Case] = &[
    case!(signal_ends_every_call).ranks(1).weft_only(),
    case!(signal_ends_a_busy_call).weft_only(),
    case!(rare_poll_finds_all_that_has_arrived).weft_only().one_host(),
    case!(cq_signal_wakes_all).ranks(1).weft_only(),
    case!(counter_bound_later).weft_only(),
    case!(region_bound_later).weft_only(),
    case!(descriptor_covers_a_later_endpoint).weft_only(),
    case!(refused_trywait_keeps_another_awake).ranks(1).weft_only(),
];

/// Far longer than any wake-up takes. A sleep that lasts this long has missed one.
const FOREVER_MS: i32 = 10_000;

fn setup(caps: u64, wait_obj: fi_wait_obj) -> Setup {
    Setup::new(caps).waiting(wait_obj).thread_safe()
}

/// Starts `call` on a thread, and returns once that is asleep.
fn put_to_sleep<'scope, T: Send + 'scope>(
    rank: Rank,
    scope: &'scope Scope<'scope, '_>,
    call: impl FnOnce() -> T + Send + 'scope,
) -> (Pid, ScopedJoinHandle<'scope, T>) {
    let (started, id) = mpsc::channel();
    let sleeper = scope.spawn(move || {
        started.send(gettid()).unwrap();
        call()
    });
    let id = id.recv().unwrap();
    rank.until("a thread to sleep", || usage::is_polling(id).then_some(()));
    (id, sleeper)
}

#[track_caller]
fn woken<T>(rank: Rank, sleeper: ScopedJoinHandle<T>) -> T {
    rank.until("a thread to wake", || sleeper.is_finished().then_some(()));
    sleeper.join().unwrap()
}

fn is_readable(cq: &Cq, timeout_ms: i32) -> bool {
    let timeout = Timespec { tv_sec: (timeout_ms / 1000).into(), tv_nsec: 0 };
    poll(&mut [PollFd::new(&cq.wait_fd().unwrap(), PollFlags::IN)], Some(&timeout)) == Ok(1)
}

fn signal_ends_every_call(rank: Rank) {
    let node = rank.open(Setup { counters: vec![FI_RECV], ..setup(FI_MSG, FI_WAIT_UNSPEC) });
    let eq = node.fabric.eq(FI_WAIT_UNSPEC).unwrap();
    let calls: [(&(dyn Fn() -> i32 + Sync), _); 3] = [
        (&|| code(node.cq.sread(-1)), FI_EAGAIN),
        (&|| code(eq.read(0, Some(-1))), FI_EAGAIN),
        (&|| code(node.counters[0].wait(1, -1)), FI_EINTR),
    ];
    for (call, expected) in calls {
        thread::scope(|scope| {
            let (id, sleeper) = put_to_sleep(rank, scope, call);
            os::interrupt(id);
            assert_eq!(woken(rank, sleeper), expected);
        });
    }
}

/// Rank 1 writes without pause, so the call on rank 0 is mostly serving it when the signal comes.
fn signal_ends_a_busy_call(rank: Rank) {
    let node = rank.join(setup(FI_RMA, FI_WAIT_UNSPEC));
    let target = node.expose(node.buffer(MIB));
    if rank.is(1) {
        let transfer = write(&node.filled(MIB, 1), target.remote);
        while rank.try_hear::<()>(0).is_none() {
            node.wait_all(&[(); 4].map(|()| node.post(transfer.clone())));
        }
        return rank.tell(0, ());
    }
    for _ in each(0..5) {
        thread::scope(|scope| {
            let (started, id) = mpsc::channel();
            let node = &node;
            let sleeper = scope.spawn(move || {
                started.send(gettid()).unwrap();
                code(node.cq.sread(-1))
            });
            // Only the sleeper makes progress, so this much shows that it is well inside its call.
            for _ in 0..20 {
                target.buffer.word().store(0, std::sync::atomic::Ordering::Relaxed);
                let is_written =
                    || target.buffer.word().load(std::sync::atomic::Ordering::Relaxed) != 0;
                rank.until("a write", || is_written().then_some(()));
            }
            os::interrupt(id.recv().unwrap());
            assert_eq!(woken(rank, sleeper), FI_EAGAIN);
        });
    }
    rank.tell(1, ());
    rank.hear::<()>(1);
}

/// Rank 0 polls once between spells of other work. What it waits for comes behind other messages.
fn rare_poll_finds_all_that_has_arrived(rank: Rank) {
    const OTHERS: usize = 200;
    let node = rank.join(FI_TAGGED);
    flush(&node);
    if rank.is(1) {
        let word = node.filled(8, 1);
        rank.barrier();
        let mut sends: Vec<_> = (0..OTHERS).map(|_| node.post(send(&word).tag(1))).collect();
        sends.push(node.give(8, 2));
        node.wait_all(&sends);
        return rank.barrier();
    }
    spin(&node);
    let last = node.expect(8, |recv| recv.tag(2));
    let work_and_poll = || {
        thread::sleep(std::time::Duration::from_millis(15));
        node.cq.poll().unwrap();
    };
    (0..3).for_each(|_| work_and_poll());
    rank.barrier_without_polling();
    rank.barrier_without_polling();
    work_and_poll();
    assert!(last.0.is_done(), "one poll did not find the message");
    (0..OTHERS).for_each(|_| _ = node.take(8, 1));
}

fn cq_signal_wakes_all(rank: Rank) {
    let node = rank.open(setup(FI_MSG, FI_WAIT_FD));
    rank.until("leave to sleep", || node.fabric.trywait(&node.cq).ok());
    thread::scope(|scope| {
        let sleepers = [(); 3].map(|()| put_to_sleep(rank, scope, || code(node.cq.sread(-1))).1);
        node.cq.signal().unwrap();
        assert_eq!(sleepers.map(|sleeper| woken(rank, sleeper)), [FI_EAGAIN; 3]);
    });
    assert!(is_readable(&node.cq, 0));
}

/// Has rank 0 sleep on a counter that nothing is bound to, until `bind` has made it count a write.
fn count_a_write(rank: Rank, bind: impl FnOnce(&Node, &Region, &Counter)) {
    let node = rank.join(setup(FI_TAGGED | FI_RMA | FI_RMA_EVENT, FI_WAIT_NONE));
    // A first contact would be served by the progress thread.
    flush(&node);
    node.poll_briefly();
    let target = node.expose(node.buffer(100_003));
    if rank.is(1) {
        rank.barrier();
        node.run(write(&node.filled(100_003, 1), target.remote));
        return rank.barrier();
    }
    let counter = node.domain.counter().unwrap();
    thread::scope(|scope| {
        let (_, sleeper) = put_to_sleep(rank, scope, || counter.wait(1, -1));
        bind(&node, &target.region, &counter);
        rank.barrier_without_polling();
        assert_eq!(woken(rank, sleeper), Ok(()));
    });
    target.buffer.check(1);
    rank.barrier();
}

fn counter_bound_later(rank: Rank) {
    count_a_write(rank, |node, _, counter| node.ep.bind_counter(counter, FI_REMOTE_WRITE).unwrap());
}

fn region_bound_later(rank: Rank) {
    count_a_write(rank, |_, region, counter| region.bind(counter, FI_REMOTE_WRITE).unwrap());
}

fn descriptor_covers_a_later_endpoint(rank: Rank) {
    let first = rank.open(setup(FI_TAGGED, FI_WAIT_FD));
    let later = thread::scope(|scope| {
        let (_, sleeper) = put_to_sleep(rank, scope, || {
            while first.cq.poll() == Ok(0) {
                let may_sleep = first.fabric.trywait(&first.cq).is_ok();
                assert!(!may_sleep || is_readable(&first.cq, FOREVER_MS), "a wake-up was lost");
            }
        });
        let later = first.sibling(|_| {});
        later.exchange_addresses();
        let post =
            |transfer: Transfer| rank.until("room to post", || later.ep.post(&transfer).ok());
        let buffer = later.buffer(2 * MIB);
        let op = match rank.index() {
            0 => post(recv(&buffer).tag(1)),
            _ => post(send(&buffer).tag(1).peer(later.peer(0))),
        };
        woken(rank, sleeper);
        later.wait(&op);
        later
    });
    rank.adopt(later);
}

/// A second thread's `fi_trywait` must not take the wake-up from one that is about to sleep.
fn refused_trywait_keeps_another_awake(rank: Rank) {
    let node = rank.open(setup(FI_TAGGED, FI_WAIT_FD));
    let (op, _) = node.expect(8, |recv| recv.tag(1));
    rank.until("leave to sleep", || node.fabric.trywait(&node.cq).ok());
    node.ep.cancel(&op).unwrap();
    assert_eq!(code(node.fabric.trywait(&node.cq)), FI_EAGAIN);
    assert!(is_readable(&node.cq, 0));
}
