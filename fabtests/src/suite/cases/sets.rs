//! Wait sets, poll sets and lists of descriptors (`fi_poll(3)`).

use std::os::fd::BorrowedFd;
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(any_member_ends_the_wait).weft_only(),
    case!(a_later_member_ends_it_too).ranks(1),
    case!(the_sets_descriptor),
    case!(a_list_of_descriptors),
    case!(poll_set_lists_news),
];

/// A node whose queue is in a new wait set.
fn in_set(rank: Rank, wait_obj: fi_wait_obj) -> (Node, WaitSet) {
    let base = rank.open(Setup::new(FI_TAGGED).thread_safe());
    let set = rank.supported(base.fabric.wait_set(wait_obj));
    let cq = rank.supported(set.cq(&base.domain));
    let node = base.sibling_on(&cq, &cq, |_| {});
    node.exchange_addresses();
    node.trade(8, 1);
    (node, set)
}

/// Rank 1 sends once rank 0 has had time to fall asleep in `sleep`.
fn wakes_for_a_message(node: &Node, mut sleep: impl FnMut()) {
    let receive = node.rank.is(0).then(|| node.expect(8, |recv| recv.tag(2)));
    node.rank.barrier();
    if let Some(receive) = receive {
        while !receive.0.is_done() {
            sleep();
            node.poll();
        }
        node.arrives(&receive, 2);
    } else {
        thread::sleep(Duration::from_millis(20));
        node.wait(&node.give(8, 2));
    }
    node.rank.barrier();
}

fn sleep_on(fds: &[BorrowedFd]) {
    let mut fds: Vec<_> = fds.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
    let timeout = Duration::from_secs(10).try_into().unwrap();
    assert_ne!(poll(&mut fds, Some(&timeout)), Ok(0), "no descriptor became readable");
}

fn any_member_ends_the_wait(rank: Rank) {
    let (node, set) = in_set(rank, FI_WAIT_UNSPEC);
    let (counter, eq) = (set.counter(&node.domain).unwrap(), set.eq().unwrap());
    set.assert_busy();
    assert_eq!(code(set.wait(5)), FI_ETIMEDOUT);
    wakes_for_a_message(&node, || set.wait(10_000).unwrap());
    let changes: [&(dyn Fn() + Sync); 2] =
        [&|| counter.add(1, 0).unwrap(), &|| eq.write(FI_NOTIFY, 1).unwrap()];
    for change in changes {
        assert_eq!(code(set.wait(0)), FI_ETIMEDOUT);
        thread::scope(|scope| {
            scope.spawn(|| (thread::sleep(Duration::from_millis(10)), change()));
            set.wait(10_000).unwrap();
        });
    }
    drop(eq);
    assert_eq!(code(set.wait(0)), FI_ETIMEDOUT);
    rank.barrier();
}

fn a_later_member_ends_it_too(rank: Rank) {
    let node = rank.open(Setup::new(FI_TAGGED).thread_safe());
    let set = node.fabric.wait_set(FI_WAIT_UNSPEC).unwrap();
    thread::scope(|scope| {
        let sleeper =
            scope.spawn(|| super::fault::within(Duration::from_secs(5), || set.wait(10_000)));
        thread::sleep(Duration::from_millis(20));
        let counter = set.counter(&node.domain).unwrap();
        counter.add(1, 0).unwrap();
        sleeper.join().unwrap().unwrap();
    });
}

fn the_sets_descriptor(rank: Rank) {
    let (node, set) = in_set(rank, FI_WAIT_FD);
    let fd = rank.supported(set.wait_fd());
    wakes_for_a_message(&node, || set.trywait().into_iter().for_each(|()| sleep_on(&[fd])));
}

fn a_list_of_descriptors(rank: Rank) {
    let node = rank.join(Setup::new(FI_TAGGED).waiting(FI_WAIT_POLLFD));
    node.trade(8, 1);
    assert_eq!(code(node.cq.poll_fds(0)), FI_ETOOSMALL);
    wakes_for_a_message(&node, || {
        node.fabric
            .trywait(&node.cq)
            .into_iter()
            .for_each(|()| sleep_on(&node.cq.poll_fds(64).unwrap()))
    });
}

/// Only `fi_poll` makes progress.
fn poll_set_lists_news(rank: Rank) {
    let node = rank.open(Setup { counters: vec![FI_RECV], ..Setup::new(FI_TAGGED) });
    node.exchange_addresses();
    let set = rank.supported(node.domain.poll_set(&node.cq, &node.counters[0]));
    if rank.is(0) {
        let (receive, mut seen) = (node.expect(8, |recv| recv.tag(1)), [false; 2]);
        assert_eq!(set.poll(2), Ok(vec![]));
        rank.barrier();
        rank.until("both members", || {
            set.poll(1).unwrap().into_iter().for_each(|member| seen[member] = true);
            (seen == [true; 2] || (seen[0] && !rank.on_weft())).then_some(())
        });
        node.arrives(&receive, 1);
        if rank.on_weft() {
            node.counters[0].add(1, 0).unwrap();
            assert_eq!(set.poll(2), Ok(vec![]));
        }
    } else {
        rank.barrier();
        node.wait(&node.give(8, 1));
    }
    rank.barrier();
}
