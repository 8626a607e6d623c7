//! Which interface and which port an endpoint takes.

use std::net::{IpAddr, TcpListener, UdpSocket};

use super::fault::*;

const fn on_hosts(case: Case) -> Case {
    case.weft_only().network().one_host()
}

pub const CASES: &[Case] = &[
    on_hosts(case!(ports_come_from_their_range)).ranks(1),
    on_hosts(case!(hosts_low_ports_need_privilege)).ranks(1),
    on_hosts(case!(hosts_choice_follows_setting_and_routes)).ranks(1),
    on_hosts(case!(hosts_traffic_leaves_by_the_one_chosen)),
];

fn ports_come_from_their_range(rank: Rank) {
    // Below those that the kernel hands out, so that they stay free.
    let is_free = |port| {
        TcpListener::bind(("127.0.0.1", port)).is_ok()
            && UdpSocket::bind(("127.0.0.1", port)).is_ok()
    };
    let mut starts = (20_000 + std::process::id() as u16 % 2000 * 4..).step_by(4);
    let first = starts.find(|&first| (first..first + 4).all(is_free)).unwrap();
    let _taken = (
        TcpListener::bind(("127.0.0.1", first)).unwrap(),
        UdpSocket::bind(("127.0.0.1", first + 2)).unwrap(),
    );
    os::set_variable("FI_WEFT_PORTS", &format!("{first}-{}", first + 3));

    let setup = || listening_at(EVERYTHING, c"127.0.0.1", None);
    let nodes = [(); 2].map(|()| rank.adopt(rank.open(setup())));
    let mut ports = nodes.each_ref().map(|node| address_of(node).socket_addr().port());
    ports.sort();
    assert_eq!(ports, [first + 1, first + 3]);
    let [sender, receiver] = &nodes;
    let message = send(&sender.filled(8, 1)).tag(1).flags(FI_DELIVERY_COMPLETE);
    let sent = sender.post(message.peer(insert(sender, address_of(receiver))));
    let completion = sender.until("the delivery", || {
        receiver.poll();
        sent.take()
    });
    assert_eq!(completion.err, FI_SUCCESS);
    let stderr = os::StandardError::capture();
    assert!(Node::open(rank, &setup()).is_err() && stderr.count("FI_WEFT_PORTS") > 0);
}

/// In a new network namespace, the ports below 1024 are privileged.
fn hosts_low_ports_need_privilege(rank: Rank) {
    permitted(rank, os::enter_empty_network());
    // An ordinary user may not be able to read the provider's file.
    drop(rank.open(FI_TAGGED));
    permitted(rank, os::become_nobody());
    os::set_variable("FI_WEFT_PORTS", "1-1024");
    assert_eq!(address_of(&rank.open(FI_TAGGED)).socket_addr().port(), 1024);

    os::set_variable("FI_WEFT_PORTS", "600-700");
    let stderr = os::StandardError::capture();
    assert!(Node::open(rank, &FI_TAGGED.into()).is_err());
    assert!(stderr.count("FI_WEFT_PORTS is \"600-700\", but this process may not") > 0);
}

fn hosts_choice_follows_setting_and_routes(rank: Rank) {
    permitted(rank, os::enter_empty_network());
    let commands = [
        "link add near type veth peer name far",
        "address add 10.1.0.1/24 dev near",
        "address add 10.2.0.1/24 dev far",
        "address add 2001:db8::1/64 dev far nodad",
        "link set near up",
        "link set far up",
        "-6 route add default via 2001:db8::2",
    ];
    permitted(rank, os::ip(&commands));
    let ip = |text: &str| text.parse::<IpAddr>().unwrap();
    let chosen = || address_of(&rank.open(FI_TAGGED)).socket_addr().ip();
    // An interface is passed over until the kernel has seen its link come up.
    rank.until("the default route of IPv6 to count", || {
        (chosen() == ip("2001:db8::1")).then_some(())
    });

    let towards = Setup::new(FI_TAGGED)
        .hint(|hints| (hints.node, hints.service) = (Some(c"10.1.0.2".into()), Some(service(1))));
    let source = Address::from_bytes(&towards.info(rank).unwrap().source()).unwrap();
    assert_eq!(source.socket_addr().ip(), ip("10.1.0.1"));

    for (setting, expected) in
        each([("absent,n*", "10.1.0.1"), ("10.2.0.0/16", "10.2.0.1"), ("^lo,fa", "10.1.0.1")])
    {
        os::set_variable("FI_WEFT_IFACE", setting);
        rank.until("the interface to be chosen", || (chosen() == ip(expected)).then_some(()));
    }
}

/// Rank 0 has a second way to rank 1, which its rules take for packets from its second address.
fn hosts_traffic_leaves_by_the_one_chosen(rank: Rank) {
    let (network, second) = (spread_over_hosts(rank), os::SECOND_INTERFACE);
    if let Some(network) = &network {
        permitted(rank, network.add_cable());
        let route = format!("route add 192.0.2.0/24 via 203.0.113.2 dev {second} table 7");
        permitted(rank, os::ip(&[&route, "rule add from 203.0.113.1 table 7"]));
        os::set_variable("FI_WEFT_IFACE", second);
    }
    let node = rank.join(EVERYTHING);
    if is_on_card(&node) {
        rank.skip("a card's traffic takes no IP interface");
    }
    if rank.is(0) {
        assert_eq!(node.run(send(&node.filled(4 * MIB, 1)).tag(1)).err, FI_SUCCESS);
        assert!(os::bytes_sent(second) > 4 * MIB && os::bytes_sent(os::INTERFACE) < 4 * KIB);
    } else {
        node.take(4 * MIB, 1);
    }
    rank.barrier();
}
