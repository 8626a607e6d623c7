//! Bulk traffic over several connections, several interfaces and several threads.

use std::sync::Arc;
use std::time::Duration;

use super::fault::*;
use super::session::work_under_resets;

const fn on_tcp(case: Case) -> Case {
    case.weft_only().network().one_host()
}

pub const CASES: &[Case] = &[
    on_tcp(case!(only_bulk_opens_lanes))
        .any_memory()
        .environment(|_| vec![("FI_WEFT_TCP_LANES", "3")]),
    on_tcp(case!(either_side_can_forbid_lanes))
        .environment(|rank| vec![("FI_WEFT_TCP_LANES", ["3", "0"][rank])]),
    on_tcp(case!(idle_lanes_close)).slow(30),
    on_tcp(case!(threads_move_bulk)).any_memory().environment(threads),
    on_tcp(case!(threads_are_the_default_on_many_cores))
        .environment(|_| vec![("FI_WEFT_TCP_THREADS", "")]),
    on_tcp(case!(threads_wake_a_sleeper)).environment(threads),
    on_tcp(case!(threads_let_go_of_a_closed_region)).environment(threads),
    on_tcp(case!(hosts_either_link_may_fail_and_return)),
    on_tcp(case!(hosts_first_link_is_down_from_the_start)),
    on_tcp(case!(hosts_death_is_prompt_by_a_link_never_used)),
    on_tcp(case!(hosts_death_is_prompt_beside_a_silent_link_without_udp)),
    on_tcp(case!(hosts_stranger_at_the_second_address_is_no_death)),
];

fn threads(_: usize) -> Vec<(&'static str, &'static str)> {
    vec![("FI_WEFT_TCP_THREADS", "2")]
}

fn join(rank: Rank, setup: impl Into<Setup>) -> Arc<Node> {
    require_tcp(rank);
    join_without_shared_memory(rank, setup)
}

/// Trades long messages until `is_enough` holds for both ranks.
#[track_caller]
pub fn trade_until(node: &Node, is_enough: impl Fn() -> bool) {
    while node.rank.exchange(is_enough()) != [true; 2] {
        node.trade(2 * MIB + 1, 1);
    }
}

fn only_bulk_opens_lanes(rank: Rank) {
    let node = join(rank, EVERYTHING);
    let threads = usage::threads();
    (0..150).for_each(|_| node.trade(30_000, 1));
    assert_eq!(statistic(&node, "tcp_lanes_opened"), 0);
    trade_until(&node, || {
        statistic(&node, "tcp_bytes_on_lanes") > 4 * MIB
            && statistic(&node, "tcp_lanes_opened") >= 3
    });
    assert_eq!(statistic(&node, "tcp_bytes_by_threads"), 0);
    assert!(usage::threads() == threads || rank.job().placement.uses_devices());
    work_under_resets(&node, 5);
}

/// That holds only for an endpoint that forbids shared memory.
fn threads_are_the_default_on_many_cores(rank: Rank) {
    let has_many = std::thread::available_parallelism().unwrap().get() >= 8;
    let forbidding = join(rank, EVERYTHING);
    trade_until(&forbidding, || statistic(&forbidding, "tcp_bytes_on_lanes") > 4 * MIB);
    assert_eq!(statistic(&forbidding, "tcp_bytes_by_threads") > 0, has_many);

    let usual = rank.join(EVERYTHING);
    (0..6).for_each(|_| usual.trade(2 * MIB, 1));
    assert_eq!(statistic(&usual, "tcp_bytes_by_threads"), 0);
}

fn either_side_can_forbid_lanes(rank: Rank) {
    let node = join(rank, EVERYTHING);
    (0..4).for_each(|_| node.trade(2 * MIB, 1));
    assert_eq!(statistic(&node, "tcp_lanes_opened"), 0);
}

fn idle_lanes_close(rank: Rank) {
    let node = join(rank, EVERYTHING);
    node.trade(8, 1);
    node.poll_briefly();
    let descriptors = usage::descriptors();
    for round in 1..=2 {
        trade_until(&node, || statistic(&node, "tcp_lanes_opened") >= round);
        rank.until("the lanes to close", || (usage::descriptors() <= descriptors).then_some(()));
    }
}

fn join_with_threads(rank: Rank, setup: impl Into<Setup>) -> Arc<Node> {
    let node = join(rank, setup);
    trade_until(&node, || statistic(&node, "tcp_bytes_by_threads") > 4 * MIB);
    node
}

fn threads_move_bulk(rank: Rank) {
    work_under_resets(&join_with_threads(rank, EVERYTHING), 10);
}

fn threads_wake_a_sleeper(rank: Rank) {
    let node = join_with_threads(rank, Setup::new(EVERYTHING).waiting(FI_WAIT_UNSPEC));
    let (source, sink) = (node.filled(24 * MIB, 2), node.buffer(24 * MIB));
    rank.barrier();
    let op = node.post(if rank.is(0) { send(&source).tag(2) } else { recv(&sink).tag(2) });
    // If only the alarm of a link woke it, each chunk would take a fifth of a second.
    within(PROMPTLY * 2, || {
        while !op.is_done() {
            node.cq.sread(10_000).unwrap();
        }
    });
    node.wait(&op);
    if rank.is(1) {
        sink.check(2);
    }
}

fn threads_let_go_of_a_closed_region(rank: Rank) {
    let node = join_with_threads(rank, EVERYTHING);
    let source = node.filled(8 * MIB, 1);
    for _ in each(0..6) {
        let exposed = node.expose(node.buffer(8 * MIB));
        if rank.is(0) {
            let written = node.outcome(&node.post(write(&source, exposed.remote)));
            assert!(matches!(written.err, FI_SUCCESS | FI_EACCES), "{written:?}");
            rank.barrier();
        } else {
            let before = statistic(&node, "tcp_bytes_by_threads");
            rank.until("a thread to begin", || {
                node.cq.progress();
                (statistic(&node, "tcp_bytes_by_threads") > before).then_some(())
            });
            drop(exposed.region);
            exposed.buffer.poison();
            rank.barrier();
            exposed.buffer.check_untouched();
        }
    }
}

fn join_by_two_links(rank: Rank) -> (Option<os::Network>, Arc<Node>) {
    require_tcp(rank);
    let network = spread_over_hosts(rank);
    network.iter().for_each(|network| permitted(rank, network.add_cable()));
    rank.barrier();
    os::set_variable("FI_WEFT_IFACE", &[os::INTERFACE, os::SECOND_INTERFACE].join(","));
    (network, rank.join(EVERYTHING))
}

/// The first link, which the session began on, falls silent. The second is taken down.
fn hosts_either_link_may_fail_and_return(rank: Rank) {
    let (network, node) = join_by_two_links(rank);
    let await_use = |interface| {
        let before = os::bytes_sent(interface);
        trade_until(&node, || os::bytes_sent(interface) > before + MIB);
    };
    for interface in each([os::INTERFACE, os::SECOND_INTERFACE]) {
        let switch = |is_up: bool| match (&network, interface) {
            (Some(network), os::INTERFACE) if is_up => network.reconnect(1),
            (Some(network), os::INTERFACE) => network.cut(1),
            (Some(_), _) => {
                os::ip(&[&format!("link set {interface} {}", if is_up { "up" } else { "down" })])
                    .unwrap()
            }
            (None, _) => {}
        };
        await_use(os::SECOND_INTERFACE);
        await_use(os::INTERFACE);
        let (received, sent) = (node.expect(8 * MIB, |recv| recv.tag(2)), node.give(8 * MIB, 2));
        (0..3).for_each(|_| node.poll());
        switch(false);
        node.arrives(&received, 2);
        node.wait(&sent);
        node.trade(4 * MIB, 3);
        rank.barrier();
        switch(true);
        await_use(interface);
    }
}

fn hosts_first_link_is_down_from_the_start(rank: Rank) {
    let (network, node) = join_by_two_links(rank);
    network.iter().for_each(|network| network.cut(1));
    rank.barrier();
    within(Duration::from_secs(3), || node.trade(8, 1));
    node.trade(4 * MIB, 2);
    rank.barrier();
}

/// Has the two ranks meet by their first link, and leaves them time to ask about the second.
fn meet(node: &Node) {
    node.trade(8, 1);
    node.poll_for(Duration::from_millis(300));
    node.rank.barrier();
}

fn hosts_death_is_prompt_by_a_link_never_used(rank: Rank) {
    let (network, node) = join_by_two_links(rank);
    meet(&node);
    let Some(network) = network else { return rank.hear(0) };
    network.cut(1);
    rank.act(Action::Kill, 1);
    // Most of the time goes into noticing that the first link is silent.
    let outcome = within(PROMPTLY * 2, || send_delivered(&node, node.peer(1), 2));
    assert_eq!(outcome.err, FI_ECONNRESET);
}

/// The attempts on the silent link take ever longer, and must not hold up the probes on the other.
fn hosts_death_is_prompt_beside_a_silent_link_without_udp(rank: Rank) {
    let (_network, node) = join_by_two_links(rank);
    meet(&node);
    let silent = format!("iifname {} drop", os::SECOND_INTERFACE);
    permitted(rank, os::filter_input(&[&silent, "meta l4proto { udp, icmp } drop"]));
    rank.barrier();
    if rank.is(1) {
        return rank.hear(0);
    }
    let (directed, _) = node.expect(8, |recv| recv.tag(2).peer(node.peer(1)));
    rank.act(Action::Kill, 1);
    within(PROMPTLY * 2, || node.wait_error(&directed, FI_ECONNRESET));
}

/// Private addresses repeat, so a peer's second one may lead to a host that has never heard of it.
fn hosts_stranger_at_the_second_address_is_no_death(rank: Rank) {
    let (network, node) = join_by_two_links(rank);
    let rules = ["meta l4proto tcp reject with tcp reset", "meta l4proto udp reject"]
        .map(|rule| format!("iifname {} {rule}", os::SECOND_INTERFACE));
    permitted(rank, os::filter_input(&[&rules[0], &rules[1]]));
    rank.barrier();
    meet(&node);
    network.iter().for_each(|network| network.cut(1));
    rank.barrier();
    let sent = node.give(8, 2);
    node.poll_for(Duration::from_millis(1500));
    network.iter().for_each(|network| network.reconnect(1));
    node.take(8, 2);
    node.wait(&sent);
    rank.barrier();
}
