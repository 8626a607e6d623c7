//! Hosts with odd networks, containers, and the limits of an ordinary user.

use std::os::unix::net::UnixListener;
use std::time::Duration;
use std::{env, fs};

use super::fault::*;

pub const CASES: &[Case] = &[
    case!(no_network).weft_only().one_host(),
    case!(only_ipv6).weft_only().network().one_host(),
    case!(only_link_local).weft_only().network().one_host(),
    case!(clients_behind_nat).weft_only().network().one_host().ranks(3),
    case!(clients_behind_nat_at_once).weft_only().network().one_host().ranks(3),
    case!(containers_share_a_folder).weft_only().one_host().any_memory(),
    case!(descriptors_in_flight_for_a_while).weft_only().one_host(),
    case!(descriptors_in_flight_for_good)
        .weft_only()
        .one_host()
        .environment(|_| vec![("FI_WEFT_TIMEOUT", "200ms")]),
];

fn require_shared_memory(rank: Rank) {
    if !shares_memory(rank) {
        rank.skip("it is about shared memory");
    }
}

fn no_network(rank: Rank) {
    require_shared_memory(rank);
    permitted(rank, os::enter_empty_network());
    let node = rank.open(EVERYTHING);
    let other = rank.adopt(node.sibling(|_| ()));
    assert_eq!(send_delivered(&node, insert(&node, address_of(&other)), 1).err, FI_SUCCESS);
    other.take(8, 1);
}

/// Each host has one address, which is `prefix` and a number, and no setting names it.
fn with_only(rank: Rank, prefix: &str) {
    let _network = spread_over_hosts(rank);
    let (device, own) = (os::INTERFACE, format!("{prefix}{}", rank.index() + 1));
    let commands = [
        format!("link set {device} addrgenmode none"),
        format!("address flush dev {device}"),
        format!("address add {own}/64 dev {device} nodad"),
    ];
    permitted(rank, os::ip(&commands.each_ref().map(String::as_str)));
    os::set_variable("FI_WEFT_IFACE", "");
    // An interface is passed over until the kernel has seen its link come up.
    let chosen = || address_of(&rank.open(FI_TAGGED)).socket_addr().ip().to_string();
    rank.until("the interface to be chosen", || (chosen() == own).then_some(()));
    let node = rank.adopt(rank.open(EVERYTHING));
    let other = addresses(&node)[rank.next()];
    // Its scope is the number of an interface on the other host, which this one need not have.
    let mut place = other.socket_addr_v6();
    place.set_scope_id(77);
    let peer =
        insert(&node, Address::full(place.into(), other.instance_id().unwrap(), *other.token()));
    let sent = node.post(send(&node.filled(MIB, 1)).tag(1).peer(peer));
    node.take(MIB, 1);
    node.wait(&sent);
    rank.barrier();
}

fn only_ipv6(rank: Rank) {
    with_only(rank, "2001:db8::");
}

fn only_link_local(rank: Rank) {
    with_only(rank, "fe80::");
}

/// Rank 0 is a server. Both others have one private host and port, which nobody can call. Each asks
/// when it is told to, and must get its own answer if it is told to expect one.
fn serve_behind_nat(rank: Rank, serve: impl FnOnce(&Node, &dyn Fn() -> Result<fi_addr_t>)) {
    let _network = spread_over_hosts(rank);
    os::set_variable("FI_WEFT_IFACE", "");
    let server = Address::plain(([192, 0, 2, 1], 7000).into());
    let private = Address::plain(([198, 51, 100, 1], 7000).into());
    if rank.is(0) {
        let node = rank.adopt(rank.open(listening_at(EVERYTHING, c"192.0.2.1", Some(7000))));
        rank.barrier();
        serve(&node, &|| node.av.insert(&private.to_bytes()));
        return rank.barrier();
    }
    permitted(rank, os::ip(&["address add 198.51.100.1/32 dev lo"]));
    permitted(rank, os::translate_source(&format!("192.0.2.{}", rank.index() + 1)));
    let node = rank.adopt(rank.open(listening_at(EVERYTHING, c"198.51.100.1", Some(7000))));
    rank.barrier();
    rank.hear::<()>(0);
    assert_eq!(send_delivered(&node, insert(&node, server), 1).err, FI_SUCCESS);
    if rank.hear(0) {
        node.arrives(&node.expect(MIB, |recv| recv.tag(2)), rank.index() as u64);
    }
    rank.barrier();
}

fn clients_behind_nat(rank: Rank) {
    serve_behind_nat(rank, |node, insert_client| {
        let meet = |client| {
            rank.tell(client, ());
            node.take(8, 1);
            (client, insert_client().unwrap())
        };
        for (client, peer) in [1, 2].map(meet) {
            rank.tell(client, true);
            node.run(send(&node.filled(MIB, client as u64)).tag(2).peer(peer));
        }
    });
}

/// Nothing says which of the two the host and port is meant to be.
fn clients_behind_nat_at_once(rank: Rank) {
    serve_behind_nat(rank, |node, insert_client| {
        for client in [1, 2] {
            rank.tell(client, ());
            node.take(8, 1);
            rank.tell(client, false);
        }
        assert_eq!(code(insert_client()), FI_EINVAL);
    });
}

/// The folder's path is too long for a socket's address, and a killed process has left a name there.
fn containers_share_a_folder(rank: Rank) {
    require_shared_memory(rank);
    permitted(rank, rustix::process::geteuid().is_root().then_some(()).ok_or("for namespaces"));
    let own = env::temp_dir().join(format!("weft-test-{}", std::process::id()));
    let short = rank.exchange(own).swap_remove(0);
    let long = short.join("x".repeat(120));
    if rank.is(0) {
        fs::create_dir_all(&long).unwrap();
        drop(UnixListener::bind(short.join("socket")).unwrap());
        let stale = long.join("weft-0000000000000001");
        fs::rename(short.join("socket"), &stale).unwrap();
        let long_ago = rustix::fs::Timestamps {
            last_access: Default::default(),
            last_modification: Default::default(),
        };
        rustix::fs::utimensat(rustix::fs::CWD, stale, &long_ago, rustix::fs::AtFlags::empty())
            .unwrap();
    }
    rank.barrier();
    permitted(rank, os::enter_empty_network());
    os::set_variable("FI_WEFT_SHM_DIR", long.to_str().unwrap());
    let node = rank.join(EVERYTHING);
    trade_few_sizes(&node);
    node.trade(8 * MIB, 1);
    assert!(statistic(&node, "shm_bytes_sent") > 8 * MIB);
    let kinds = rank.job().placement.memory.map(|memory| memory.to_string());
    assert!(kinds != ["cuda", "cuda"] || statistic(&node, "copies_ipc") > 0, "no GPU IPC");
    drop(node);
    rank.leave();
    rank.barrier();
    if rank.is(0) {
        fs::remove_dir(long).expect("a name was left behind");
        fs::remove_dir(short).unwrap();
    }
}

fn join_as_ordinary_user(rank: Rank) -> std::sync::Arc<Node> {
    require_shared_memory(rank);
    rank.provider();
    if rustix::process::geteuid().is_root() {
        permitted(rank, os::become_nobody());
    }
    rank.join(EVERYTHING)
}

/// The descriptors in flight between all processes of a user count against one limit, which the
/// first all-to-all of a large job reaches.
fn descriptors_in_flight_for_a_while(rank: Rank) {
    let node = join_as_ordinary_user(rank);
    if rank.is(0) {
        let in_flight = os::exhaust_descriptors_in_flight();
        let sent = node.give(8, 1);
        node.poll_for(Duration::from_millis(30));
        assert!(!sent.is_done());
        drop(in_flight);
        node.wait(&sent);
        assert_eq!(statistic(&node, "shm_operations"), 1);
    } else {
        node.take(8, 1);
    }
}

fn descriptors_in_flight_for_good(rank: Rank) {
    let node = join_as_ordinary_user(rank);
    if rank.is(0) {
        let (_in_flight, stderr) =
            (os::exhaust_descriptors_in_flight(), os::StandardError::capture());
        let outcome =
            (send_delivered(&node, node.peer(1), 1).err, stderr.count("using the network"));
        let has_network = rank.job().provider == "weft";
        assert_eq!(outcome, if has_network { (FI_SUCCESS, 1) } else { (FI_EMFILE, 0) });
    }
    rank.barrier();
}
