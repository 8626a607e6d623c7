//! What decides when a send completes, what that completion promises, and that no wait is endless.

use std::net::TcpListener;
use std::time::Duration;

use rustix::process::{Signal, getpid, kill_process};

use super::fault::*;

pub const CASES: &[Case] = &[
    case!(head_to_head_when_fresh).weft_only(),
    case!(head_to_head_when_warm).weft_only(),
    case!(long_send_always_waits).weft_only(),
    case!(burst_survives_its_sender).weft_only().one_host(),
    case!(injects_survive_their_sender).weft_only().one_host(),
    case!(full_link_survives_its_sender).weft_only().one_host(),
    case!(send_behind_a_full_link_wakes_a_sleeper).weft_only(),
    case!(barrier_behind_a_flood).weft_only().environment(small_limits),
    case!(barrier_behind_a_flood_wakes_a_sleeper).weft_only().environment(small_limits),
    case!(late_receive_behind_a_flood_wakes_a_sleeper).weft_only().environment(impatient),
    case!(probe_behind_a_flood).weft_only().environment(small_limits),
    case!(slow_receiver_stays_within_the_limit).weft_only().environment(small_limits),
    case!(receive_fails_at_the_hard_limit).weft_only().environment(small_limits),
    case!(limit_of_zero_is_none)
        .weft_only()
        .environment(|_| vec![("FI_WEFT_UNEXPECTED_LIMIT", "0")]),
    case!(limit_is_named_once_by_a_sleeper).weft_only().environment(impatient),
    case!(limit_is_named_when_a_send_cannot_be_fetched).weft_only().environment(impatient),
    case!(refused_send_never_succeeds).weft_only().environment(different_job_keys),
    case!(fence_waits_for_a_lost_send).weft_only().ranks(1),
    case!(exit_has_one_deadline).weft_only().network().one_host().slow(60),
    case!(silent_stranger_on_a_dead_peers_port)
        .weft_only()
        .network()
        .one_host()
        .ranks(1)
        .environment(short_timeout),
    case!(stopped_behind_a_host_and_port)
        .weft_only()
        .network()
        .one_host()
        .environment(short_timeout),
    case!(target_without_descriptors).weft_only().environment(short_timeout),
];

fn short_timeout(_: usize) -> Vec<(&'static str, &'static str)> {
    vec![("FI_WEFT_TIMEOUT", "300ms")]
}

const LIMIT: usize = MIB;
const HARD_LIMIT: usize = 4 * MIB;

fn small_limits(_: usize) -> Vec<(&'static str, &'static str)> {
    vec![("FI_WEFT_UNEXPECTED_LIMIT", "1M"), ("FI_WEFT_UNEXPECTED_HARD_LIMIT", "4M")]
}

fn impatient(rank: usize) -> Vec<(&'static str, &'static str)> {
    [small_limits(rank), short_timeout(rank)].concat()
}

fn different_job_keys(rank: usize) -> Vec<(&'static str, &'static str)> {
    vec![("FI_WEFT_AUTH_KEY", ["sesame", "barley"][rank])]
}

/// The longest message whose send does not wait for its receive.
fn buffered_limit(node: &Node) -> usize {
    if statistic(node, "tcp_operations") > 0 { MIB } else { 64 * KIB }
}

/// Both ranks wait for their send before they post the receive.
fn head_to_head(node: &Node, size: usize) {
    node.wait(&node.give(size, 2));
    node.rank.barrier();
    node.take(size, 2);
}

fn head_to_head_when_fresh(rank: Rank) {
    let mut limit = 0;
    for size in each([8 * KIB + 1, 16 * KIB + 1, 32 * KIB + 1, 64 * KIB]) {
        let node = rank.join(FI_TAGGED);
        head_to_head(&node, size);
        limit = buffered_limit(&node);
    }
    head_to_head(&rank.join(FI_TAGGED), limit);
}

/// Shared memory chooses its copy by timing, and now and then tries the other one.
fn head_to_head_when_warm(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    (0..150).for_each(|_| node.trade(64 * KIB, 1));
    for size in each(sizes().into_iter().filter(|&size| size <= buffered_limit(&node))) {
        (0..4).for_each(|_| head_to_head(&node, size));
    }
}

fn long_send_always_waits(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    node.trade(8, 1);
    let size = buffered_limit(&node) + 1;
    for _fresh_then_warm in 0..2 {
        let sent = node.give(size, 2);
        flush(&node);
        node.poll_briefly();
        assert!(!sent.is_done());
        rank.barrier();
        node.take(size, 2);
        node.wait(&sent);
        (0..20).for_each(|_| node.trade(size, 1));
    }
}

/// Rank 0 runs `send` in a process that is killed as soon as that returns the number of sends that
/// have completed. Rank 1 polls only afterwards, and must get them all.
fn assert_survives_its_sender(rank: Rank, size: usize, send: impl FnOnce(&Node) -> u64) {
    let connect = || {
        let node = rank.open(EVERYTHING);
        node.exchange_addresses();
        (0..3).for_each(|_| node.trade(MIB, u64::MAX));
        node.poll_briefly();
        rank.barrier_without_polling();
        node
    };
    if rank.is(0) {
        let (mut report, mut reporter) = std::io::pipe().unwrap();
        let sender = rank.continue_in_child(move || {
            let node = connect();
            std::io::Write::write_all(&mut reporter, &send(&node).to_ne_bytes()).unwrap();
            kill_process(getpid(), Signal::KILL).unwrap();
        });
        assert_eq!(sender.wait(), None);
        let mut count = [0; 8];
        std::io::Read::read_exact(&mut report, &mut count).unwrap();
        return rank.tell(1, u64::from_ne_bytes(count));
    }
    let node = connect();
    for _ in each(0..rank.hear::<u64>(0)) {
        node.take(size, 1);
    }
}

fn burst_survives_its_sender(rank: Rank) {
    assert_survives_its_sender(rank, 8, |node| {
        let message = send(&node.filled(8, 1)).tag(1);
        let sent: Vec<_> = (0..10).map(|_| node.post(message.clone())).collect();
        while !sent.iter().all(Op::is_done) {
            node.cq.poll().unwrap();
        }
        10
    });
}

fn injects_survive_their_sender(rank: Rank) {
    assert_survives_its_sender(rank, 8, |node| {
        let raw = node.ep.raw_transfer(&node.filled(8, 1), node.peer(1), 0);
        (0..40).for_each(|_| assert_eq!(raw.inject(1), 0));
        40
    });
}

/// Sends until one does not complete by itself. Returns that, and how many did.
fn fill_link(node: &Node, size: usize) -> (Op, u64) {
    let message = send(&node.filled(size, 1)).tag(1);
    for count in 0.. {
        let sent = node.post(message.clone());
        node.poll();
        if !sent.is_done() {
            node.poll_briefly();
        }
        if !sent.is_done() {
            return (sent, count);
        }
        node.wait(&sent);
    }
    unreachable!()
}

fn full_link_survives_its_sender(rank: Rank) {
    assert_survives_its_sender(rank, 4000, |node| fill_link(node, 4000).1);
}

fn send_behind_a_full_link_wakes_a_sleeper(rank: Rank) {
    let node = rank.join(Setup::new(FI_TAGGED).waiting(FI_WAIT_UNSPEC));
    (0..3).for_each(|_| node.trade(MIB, 2));
    rank.barrier();
    if rank.is(0) {
        rank.act(Action::Stop, 1);
        let (held, count) = fill_link(&node, 4000);
        rank.tell(1, count);
        rank.act(Action::Resume, 1);
        within(PROMPTLY * 3, || {
            while !held.is_done() {
                node.cq.sread(5000).unwrap();
            }
        });
    } else {
        (0..=rank.hear::<u64>(0)).for_each(|_| drop(node.take(4000, 1)));
    }
    rank.barrier();
}

/// Rank 0 sends enough messages with tag 1 to take up `memory`, then one with tag 2. Rank 1 runs
/// `meanwhile`, and then receives those with tag 1.
fn flood(node: &Node, memory: usize, meanwhile: impl FnOnce()) {
    const SIZE: usize = 400;
    let count = memory / (SIZE + 192);
    if node.rank.is(0) {
        let message = send(&node.filled(SIZE, 1)).tag(1);
        let sent: Vec<_> = (0..count).map(|_| node.post(message.clone())).collect();
        node.wait(&node.give(8, 2));
        node.wait_all(&sent);
    } else {
        meanwhile();
        (0..count).for_each(|_| drop(node.take(SIZE, 1)));
    }
    node.rank.barrier();
}

fn barrier_behind_a_flood(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    flood(&node, 3 * LIMIT, || drop(node.take(8, 2)));
}

fn barrier_behind_a_flood_wakes_a_sleeper(rank: Rank) {
    let node = rank.join(Setup::new(FI_TAGGED).waiting(FI_WAIT_UNSPEC));
    flood(&node, 3 * LIMIT, || {
        let (received, _) = node.expect(8, |recv| recv.tag(2));
        within(PROMPTLY * 3, || node.rx_cq.sread(5000).unwrap());
        node.wait(&received);
    });
}

/// The receive is posted once the limit has been named, and by a thread that does not poll.
fn late_receive_behind_a_flood_wakes_a_sleeper(rank: Rank) {
    let node = rank.join(Setup::new(FI_TAGGED).waiting(FI_WAIT_UNSPEC));
    let stderr = rank.is(1).then(os::StandardError::capture);
    flood(&node, 3 * LIMIT, || {
        let (received, _) = std::thread::scope(|scope| {
            scope.spawn(|| node.rx_cq.sread(10_000).unwrap());
            rank.until("the warning", || stderr.as_ref().filter(|it| it.count("held back") > 0));
            node.expect(8, |recv| recv.tag(2))
        });
        node.wait(&received);
    });
}

fn probe_behind_a_flood(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    flood(&node, 3 * LIMIT, || while node.outcome(&node.post(peek(2))).err != FI_SUCCESS {});
}

/// A receive that is always posted, as for active messages, does not lift the limit by itself.
fn slow_receiver_stays_within_the_limit(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    let _standing = node.expect(8, |recv| recv.tag(3));
    flood(&node, 3 * HARD_LIMIT / 2, || node.poll_briefly());
    assert!(statistic(&node, "unexpected_peak") < HARD_LIMIT);
}

fn receive_fails_at_the_hard_limit(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    flood(&node, 3 * HARD_LIMIT / 2, || {
        let failure = node.wait_error(&node.expect(8, |recv| recv.tag(2)).0, FI_ENOSPC);
        assert!(failure.reason.contains("FI_WEFT_UNEXPECTED_HARD_LIMIT"), "{failure:?}");
        assert!(statistic(&node, "unexpected_peak") < HARD_LIMIT + LIMIT / 4);
    });
}

fn limit_of_zero_is_none(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    (0..100).for_each(|_| drop(node.wait(&node.give(64 * KIB, 1))));
    rank.barrier();
}

/// Rank 1 posts nothing, and sleeps until the warning has been given. Then it receives all.
fn assert_limit_is_named(rank: Rank, size: usize, count: usize) {
    let node = rank.join(Setup::new(FI_TAGGED).waiting(FI_WAIT_UNSPEC));
    if rank.is(0) {
        (0..count).for_each(|_| drop(node.wait(&node.give(size, 1))));
    } else {
        let stderr = os::StandardError::capture();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let is_named = || stderr.count("FI_WEFT_UNEXPECTED_LIMIT") > 0;
                rank.until("the warning", || is_named().then_some(()));
                node.cq.signal().unwrap();
            });
            _ = node.cq.sread(-1);
        });
        node.poll_briefly();
        (0..count).for_each(|_| drop(node.take(size, 1)));
        assert_eq!(stderr.count("held back"), 1);
    }
    rank.barrier();
}

fn limit_is_named_once_by_a_sleeper(rank: Rank) {
    assert_limit_is_named(rank, 400, 2 * LIMIT / 400);
}

/// Its sender has credit, and so is not stalled for that.
fn limit_is_named_when_a_send_cannot_be_fetched(rank: Rank) {
    assert_limit_is_named(rank, 64 * KIB, 2 * LIMIT / (64 * KIB));
}

fn refused_send_never_succeeds(rank: Rank) {
    for flags in each([FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE]) {
        let node = rank.join(FI_TAGGED);
        if rank.is(0) {
            let message = send(&node.filled(8, 1)).tag(1).flags(flags);
            assert_eq!(node.outcome(&node.post(message)).err, FI_EKEYREJECTED);
        }
        rank.barrier();
    }
}

/// A message and a fenced write go to one place, and the message's first datagram is lost.
fn fence_waits_for_a_lost_send(rank: Rank) {
    let node = rank.open(EVERYTHING | FI_FENCE);
    let target = node.sibling(|_| ());
    let peer = insert(&node, address_of(&target));
    assert_eq!(send_delivered(&node, peer, 3).err, FI_SUCCESS);
    let (received, place) = target.expect(8, |recv| recv.tag(1));
    let region = target.domain.register(&place, FI_REMOTE_WRITE).unwrap();
    let fenced = write(&node.filled(8, 2), region.window).flags(FI_FENCE).peer(peer);
    os::losing_datagrams(|| drop(node.run(send(&node.filled(8, 1)).tag(1).peer(peer))));
    node.run(fenced);
    node.wait(&received);
    place.check(2);
}

/// Each of four endpoints has bytes for a peer that is stopped.
fn exit_has_one_deadline(rank: Rank) {
    let connect = || {
        [(); 4].map(|()| join_without_shared_memory(rank, FI_TAGGED)).map(|node| {
            node.trade(MIB, 1);
            node
        })
    };
    if rank.is(1) {
        let _nodes = connect();
        return rank.hear(0);
    }
    let sender = rank.continue_in_child(|| {
        let nodes = connect();
        rank.act(Action::Stop, 1);
        for node in &nodes {
            (0..200).for_each(|_| drop(node.give(16 * KIB, 2)));
            node.poll_briefly();
        }
    });
    assert_eq!(within(9 * PROMPTLY, || sender.wait()), Some(0));
    rank.act(Action::Resume, 1);
    rank.tell(1, ());
}

fn silent_stranger_on_a_dead_peers_port(rank: Rank) {
    let node = rank.open(EVERYTHING);
    let dead = address_of(&rank.open(EVERYTHING));
    let _stranger = TcpListener::bind(dead.socket_addr()).unwrap();
    assert_peer_error(&send_delivered(&node, insert(&node, dead), 1), dead, "did not answer");
}

fn stopped_behind_a_host_and_port(rank: Rank) {
    let node = rank.adopt(rank.open(listening(EVERYTHING, free_address().port())));
    let target = Address::plain(addresses(&node)[1].socket_addr());
    if rank.is(0) {
        rank.act(Action::Stop, 1);
        let message = send(&node.filled(8, 1)).tag(1).flags(FI_DELIVERY_COMPLETE);
        let sent = node.post(message.peer(insert(&node, target)));
        node.poll_for(Duration::from_millis(800));
        rank.act(Action::Resume, 1);
        node.wait(&sent);
    }
    rank.barrier();
}

/// The operation fails once the target has had none for the timeout, and works when it has some.
fn target_without_descriptors(rank: Rank) {
    target_runs_out(&rank.join(FI_TAGGED));
    if rank.job().provider == "weft" {
        target_runs_out(&join_without_shared_memory(rank, FI_TAGGED));
    }
}

fn target_runs_out(node: &Node) {
    let rank = node.rank;
    let descriptors = rank.is(1).then(os::exhaust_descriptors);
    rank.barrier();
    if rank.is(0) {
        assert_eq!(node.outcome(&node.give(8, 1)).err, FI_EMFILE);
    }
    rank.barrier();
    drop(descriptors);
    rank.barrier();
    node.trade(8, 2);
}
