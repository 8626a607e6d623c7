//! A link to a living peer outlasts its connections, and one to a dead peer does not.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::sleep;
use std::time::Duration;

use super::fault::*;

const fn on_hosts(case: Case) -> Case {
    case.weft_only().network().one_host()
}

pub const CASES: &[Case] = &[
    case!(resets_lose_nothing).weft_only().network().any_memory(),
    case!(resets_at_first_contact).weft_only().network(),
    case!(reset_wakes_nobody_for_good).weft_only().network(),
    case!(long_send_to_a_peer_that_does_not_poll).weft_only().network(),
    on_hosts(case!(released_version_is_named)).ranks(1),
    on_hosts(case!(damaged_hello_ends_nothing)).ranks(1),
    on_hosts(case!(hosts_firewall_refuses_for_a_while)),
    on_hosts(case!(hosts_route_is_a_blackhole_for_a_while)),
    on_hosts(case!(hosts_link_is_down_at_first_contact)),
    on_hosts(case!(hosts_outage_just_under_the_timeout))
        .environment(|_| vec![("FI_WEFT_TIMEOUT", "4")]),
    on_hosts(case!(hosts_sender_ends_during_an_outage)),
    on_hosts(case!(hosts_death_is_prompt_without_udp)),
    on_hosts(case!(hosts_client_behind_nat_reconnects)),
];

/// Every kind of operation is under way, in both directions, whenever either rank resets.
pub fn work_under_resets(node: &Node, rounds: u64) {
    const SIZES: [usize; 5] = [8, 20_000, 100_003, 0, MIB + 300_000];
    let (exposed, counter) =
        (node.expose(node.buffer(300_000)), node.expose(node.holding(&[0; 8])));
    let (one, random) = (
        node.holding(&1u64.to_ne_bytes()),
        &mut fastrand::Rng::with_seed(node.rank.index() as u64),
    );
    for round in each(0..rounds) {
        let seed = |index: usize| 10 * round + index as u64;
        let received = SIZES.map(|size| node.expect(size, |recv| recv.tag(1)));
        let (fetched, back) = (node.buffer(8), node.buffer(300_000));
        let messages =
            (0..).zip(SIZES).map(|(index, size)| send(&node.filled(size, seed(index))).tag(1));
        let others = [
            atomic(FI_SUM, FI_UINT64, &one, counter.remote).fetch(&fetched),
            write(&node.filled(300_000, round), exposed.remote),
        ];
        let (mut ops, reset_at) = (Vec::new(), random.usize(..7));
        for (index, transfer) in messages.chain(others).enumerate() {
            ops.push(node.post(transfer));
            if index == reset_at {
                (0..random.u8(..3)).for_each(|_| node.poll());
                os::reset_connections();
            }
        }
        node.wait_all(&ops);
        node.run(read(&back, exposed.remote));
        back.check(round);
        fetched.check_bytes(&round.to_ne_bytes());
        (0..)
            .zip(&received)
            .for_each(|(index, received)| drop(node.arrives(received, seed(index))));
    }
    node.rank.barrier();
    node.wait_error(&node.post(peek(1)), FI_ENOMSG);
    node.until("a reconnection", || (statistic(node, "reconnections") > 0).then_some(()));
    node.rank.barrier();
}

fn resets_lose_nothing(rank: Rank) {
    work_under_resets(&join_without_shared_memory(rank, EVERYTHING), 25);
}

/// Both sides connect at once, and are reset at ever later moments of that.
fn resets_at_first_contact(rank: Rank) {
    for polls in each(0..12) {
        let node = join_without_shared_memory(rank, EVERYTHING);
        rank.barrier();
        let sent = [1, 2].map(|seed| node.post(send(&node.filled(8, seed)).tag(1)));
        for _ in 0..4 {
            (0..polls).for_each(|_| node.poll());
            os::reset_connections();
        }
        for seed in [1, 2] {
            node.arrives(&node.expect(8, |recv| recv.tag(1)), seed);
        }
        node.wait_all(&sent);
        rank.barrier();
    }
}

/// Neither rank makes a call while the link heals, and a sleeper is woken by the new connection.
fn reset_wakes_nobody_for_good(rank: Rank) {
    let node = join_without_shared_memory(rank, Setup::new(EVERYTHING).waiting(FI_WAIT_UNSPEC));
    node.trade(8, 1);
    let (received, _) = node.expect(8, |recv| recv.tag(2).peer(node.peer(rank.next())));
    rank.barrier();
    if rank.is(0) {
        assert!(os::reset_connections() > 0);
        rank.until("the reconnection", || (statistic(&node, "reconnections") > 0).then_some(()));
        node.give(8, 2);
    }
    while !received.is_done() {
        node.cq.sread(5000).unwrap();
    }
    node.wait(&received);
    if rank.is(1) {
        node.wait(&node.give(8, 2));
    }
    rank.barrier();
}

/// The bytes must be kept until they are acknowledged, but the sender's buffer need not be.
fn long_send_to_a_peer_that_does_not_poll(rank: Rank) {
    require_tcp(rank);
    let node = join_without_shared_memory(rank, FI_TAGGED);
    node.trade(8, 1);
    rank.barrier_without_polling();
    if rank.is(0) {
        let buffer = node.filled(40_000, 2);
        node.run(send(&buffer).tag(2));
        buffer.poison();
    }
    rank.barrier_without_polling();
    if rank.is(1) {
        os::reset_connections();
        node.take(40_000, 2);
    }
    rank.barrier();
}

fn released_version_is_named(rank: Rank) {
    let (node, listener) = (rank.open(FI_TAGGED), TcpListener::bind("127.0.0.1:0").unwrap());
    let target = Address::plain(listener.local_addr().unwrap());
    let released = std::thread::spawn(move || {
        let (mut call, mut hello) = (listener.accept().unwrap().0, [0; 84]);
        call.read_exact(&mut hello).unwrap();
        call.write_all(&[&hello[..10], b"1\0\x02", &[0; 16]].concat()).unwrap();
    });
    let outcome = send_delivered(&node, insert(&node, target), 1);
    ["version 1", "version 2"]
        .into_iter()
        .for_each(|name| assert_peer_error(&outcome, target, name));
    released.join().unwrap();
}

/// The server answers that it has no such instance or session, and cannot prove that answer.
fn damaged_hello_ends_nothing(rank: Rank) {
    const INSTANCE_ID_AT: usize = 60;
    static HELLOS: AtomicUsize = AtomicUsize::new(0);
    let [sender, receiver] = [(); 2]
        .map(|()| join_without_shared_memory(rank, listening_at(FI_TAGGED, c"127.0.0.1", None)));
    let target = address_of(&receiver);
    let relay = os::Relay::new(target.socket_addr(), |_, piece| {
        let is_hello = piece.starts_with(b"weft ") && piece.len() > INSTANCE_ID_AT;
        if is_hello && HELLOS.fetch_add(1, Relaxed) % 3 != 2 {
            piece[INSTANCE_ID_AT] ^= 2;
        }
    });
    let relayed = Address::full(relay.socket_addr, target.instance_id().unwrap(), *target.token());
    let peer = insert(&sender, relayed);
    for tag in each(0..2) {
        let message = send(&sender.filled(8, tag)).tag(tag).flags(FI_DELIVERY_COMPLETE);
        let (sent, received) =
            (sender.post(message.peer(peer)), receiver.expect(8, |recv| recv.tag(tag)));
        sender.until("the send", || {
            // Left to itself the receiver is slow, so the sender is the one to connect again.
            if HELLOS.load(Relaxed) > 3 * tag as usize {
                receiver.poll();
            }
            sent.is_done().then_some(())
        });
        sender.wait(&sent);
        receiver.arrives(&received, tag);
        os::reset_connections();
    }
}

const RESET: &str = "meta l4proto tcp reject with tcp reset";

/// For longer than a dead peer is given. Its resets and its ICMP errors look like a dead peer's.
fn hosts_firewall_refuses_for_a_while(rank: Rank) {
    let _network = spread_over_hosts(rank);
    let node = rank.join(EVERYTHING);
    node.trade(8, 1);
    for rule in each([RESET, "reject"]) {
        if rank.is(1) {
            permitted(rank, os::filter_input(&[rule]));
            os::reset_connections();
        }
        rank.barrier();
        let sent = node.give(MIB, 2);
        node.poll_for(Duration::from_millis(900));
        permitted(rank, os::filter_input(&[]));
        node.take(MIB, 2);
        node.wait(&sent);
        rank.barrier();
    }
}

/// Connecting then fails with `EINVAL`, at first contact and after a reset.
fn hosts_route_is_a_blackhole_for_a_while(rank: Rank) {
    let _network = spread_over_hosts(rank);
    let node = rank.join(EVERYTHING);
    let route = |verb| {
        let other = rank.next() + 1;
        permitted(rank, os::ip(&[&format!("route {verb} blackhole 192.0.2.{other}")]))
    };
    for seed in each(0..2) {
        route("add");
        rank.barrier();
        os::reset_connections();
        let sent = node.give(8, seed);
        node.poll_for(Duration::from_millis(300));
        route("delete");
        node.take(8, seed);
        node.wait(&sent);
        rank.barrier();
    }
}

fn hosts_link_is_down_at_first_contact(rank: Rank) {
    let _network = spread_over_hosts(rank);
    let node = rank.join(EVERYTHING);
    let set_link =
        |state| permitted(rank, os::ip(&[&format!("link set {} {state}", os::INTERFACE)]));
    if rank.is(0) {
        set_link("down");
        let sent = node.give(8, 1);
        node.poll_for(Duration::from_millis(500));
        set_link("up");
        node.wait(&sent);
    } else {
        node.take(8, 1);
    }
    rank.barrier();
}

/// The link has been idle for most of the time between two probes, which must not count.
fn hosts_outage_just_under_the_timeout(rank: Rank) {
    let network = spread_over_hosts(rank);
    let node = rank.join(EVERYTHING);
    node.trade(8, 1);
    let directed = node.expect(8, |recv| recv.tag(2).peer(node.peer(rank.next())));
    if let Some(network) = &network {
        sleep(Duration::from_millis(800));
        network.cut(1);
        sleep(Duration::from_millis(3400));
        network.reconnect(1);
    }
    rank.barrier_without_polling();
    node.wait(&node.give(8, 2));
    node.arrives(&directed, 2);
    rank.barrier();
}

/// Its last send has completed, but has met a firewall. It closes its endpoint, or only exits.
fn hosts_sender_ends_during_an_outage(rank: Rank) {
    const SIZE: usize = 1000;
    require_tcp(rank);
    let _network = spread_over_hosts(rank);
    for closes in each([true, false]) {
        if rank.is(0) {
            let sender = rank.continue_in_child(|| {
                let node = rank.open(EVERYTHING);
                node.exchange_addresses();
                node.trade(8, 1);
                (0..2).for_each(|_| rank.barrier_without_polling());
                node.wait(&node.give(SIZE, 2));
                rank.tell(1, ());
                if !closes {
                    std::mem::forget(node);
                }
            });
            assert_eq!(sender.wait(), Some(0));
        } else {
            let node = rank.open(EVERYTHING);
            node.exchange_addresses();
            node.trade(8, 1);
            rank.barrier_without_polling();
            // A reset that an earlier acknowledgement met would keep the send from completing.
            permitted(rank, os::filter_input(&[&format!("meta length > {SIZE} {RESET}")]));
            rank.barrier_without_polling();
            rank.hear::<()>(0);
            sleep(Duration::from_millis(100));
            permitted(rank, os::filter_input(&[]));
            node.arrives(&node.expect(SIZE, |recv| recv.tag(2).peer(node.peer(0))), 2);
        }
        rank.barrier_without_polling();
    }
}

/// Nothing says that its UDP port is closed.
fn hosts_death_is_prompt_without_udp(rank: Rank) {
    let _network = spread_over_hosts(rank);
    let node = rank.join(EVERYTHING);
    node.trade(8, 1);
    rank.barrier();
    permitted(rank, os::filter_input(&["meta l4proto { udp, icmp } drop"]));
    rank.barrier();
    if rank.is(1) {
        return rank.hear(0);
    }
    let (directed, _) = node.expect(8, |recv| recv.tag(2).peer(node.peer(1)));
    rank.act(Action::Kill, 1);
    within(PROMPTLY, || node.wait_error(&directed, FI_ECONNRESET));
}

/// The server cannot call it, and waits.
fn hosts_client_behind_nat_reconnects(rank: Rank) {
    let _network = spread_over_hosts(rank);
    os::set_variable("FI_WEFT_IFACE", "");
    if rank.is(1) {
        permitted(rank, os::ip(&["address add 198.51.100.1/32 dev lo"]));
        permitted(rank, os::translate_source("192.0.2.2"));
    }
    let node =
        rank.join(listening_at(EVERYTHING, [c"192.0.2.1", c"198.51.100.1"][rank.index()], None));
    if rank.is(1) {
        node.wait(&node.give(8, 2));
    } else {
        node.take(8, 2);
    }
    work_under_resets(&node, 4);
}
