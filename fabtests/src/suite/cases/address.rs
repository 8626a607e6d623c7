//! Names, address vectors, and hosts and ports (`fi_av(3)`, `fi_cm(3)`).

use std::ffi::CStr;
use std::net::TcpListener;

use super::fault::{Address, address_of, insert, listening, send_delivered};
use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(name_reports_its_length),
    case!(names_are_short_and_equal).weft_only(),
    case!(table_counts_up).ranks(3),
    case!(lookup_and_text),
    case!(inserted_twice).weft_only(),
    case!(nonsense_is_refused).weft_only(),
    case!(removed_and_inserted_again),
    case!(reused_slot_inherits_nothing).ranks(3),
    case!(removed_is_unreachable).weft_only(),
    case!(receive_ends_with_the_last_number).weft_only().one_host().ranks(1),
    case!(ipv4).network().one_host(),
    case!(ipv6).network().one_host(),
    case!(host_and_port).network().one_host(),
    case!(source_address_hint).network().one_host(),
];

fn table() -> Setup {
    Setup::new(FI_TAGGED | FI_DIRECTED_RECV | FI_SOURCE)
        .hint(|hints| hints.domain.av_type = FI_AV_TABLE)
}

fn bound(format: u32, host: &CStr, port: Option<u16>) -> Setup {
    listening_at(FI_TAGGED, host, port).hint(|hints| hints.addr_format = format)
}

fn name_reports_its_length(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    let len = node.ep.name().len();
    for room in each([0, len - 1]) {
        let mut bytes = vec![POISON; len];
        let (result, needed) = node.ep.name_into(&mut bytes[..room]);
        assert_eq!((code(result), needed), (FI_ETOOSMALL, len));
        assert_eq!(bytes[len - 1], POISON, "fi_getname overran its buffer");
    }
}

/// NCCL's plugin has room for 56 bytes, and MPICH needs one length on every rank.
fn names_are_short_and_equal(rank: Rank) {
    let names = rank.exchange(rank.open(FI_TAGGED).ep.name());
    assert!(names[0].len() <= 56 && names[0].len() == names[1].len() && names[0] != names[1]);
}

fn table_counts_up(rank: Rank) {
    let node = rank.join(table());
    assert_eq!([0, 1, 2].map(|index| node.peer(index)), [0, 1, 2]);
}

fn lookup_and_text(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    let names = rank.exchange(node.ep.name());
    for (index, name) in names.iter().enumerate() {
        // A string address may come back without its scheme.
        let found = node.av.lookup(node.peer(index)).unwrap();
        let is_text = node.info.addr_format == FI_ADDR_STR;
        assert!(found == *name || is_text && name.ends_with(&found), "{found:?} is not {name:?}");
    }
    let [(text, needed), (other, _)] = [0, 1].map(|index| node.av.straddr(&names[index], 256));
    assert!(needed == text.len() + 1 && text != other, "{text:?} and {other:?}");
    assert_eq!(node.av.straddr(&names[0], 6), (text[..5].into(), needed));
}

fn inserted_twice(rank: Rank) {
    let node = rank.join(table());
    let name = &rank.exchange(node.ep.name())[rank.next()];
    assert_eq!(node.av.insert(name), Ok(node.peer(rank.next())));
    node.trade(8, 1);
}

/// One bad address does not fail the others in its call.
fn nonsense_is_refused(rank: Rank) {
    let node = rank.adopt(rank.open(FI_TAGGED));
    let name = rank.exchange(node.ep.name()).swap_remove(rank.next());
    let peers = node.av.insert_all(&[vec![0; name.len()], name]).unwrap();
    assert_eq!(peers[0], FI_ADDR_NOTAVAIL);
    let sent = node.post(send(&node.filled(8, 1)).tag(1).peer(peers[1]));
    node.take(8, 1);
    node.wait(&sent);
}

fn removed_and_inserted_again(rank: Rank) {
    let node = rank.join(table());
    let (name, mut peer) = (&rank.exchange(node.ep.name())[rank.next()], node.peer(rank.next()));
    for round in each(0..4) {
        let posted = node.expect(5001, |recv| recv.tag(round).peer(peer));
        node.run(send(&node.filled(5001, round)).tag(round).peer(peer));
        assert_eq!(node.arrives(&posted, round).source, peer);
        rank.barrier();
        node.av.remove(peer).unwrap();
        rank.barrier();
        node.poll_briefly();
        peer = node.av.insert(name).unwrap();
        rank.barrier();
    }
}

/// Rank 0 talks to rank 1, and then puts rank 2 in its place.
fn reused_slot_inherits_nothing(rank: Rank) {
    let node = rank.adopt(rank.open(table()));
    let names = rank.exchange(node.ep.name());
    let exchange = |peer, tag| {
        let posted = node.expect(5001, |recv| recv.tag(tag).peer(peer));
        node.run(send(&node.filled(5001, tag)).tag(tag).peer(peer));
        assert_eq!(node.arrives(&posted, tag).source, peer);
    };
    for partner in each([1, 2]) {
        let other = if rank.is(0) { Some(partner) } else { rank.is(partner).then_some(0) };
        let peer = other.map(|other| node.av.insert(&names[other]).unwrap());
        rank.barrier();
        peer.inspect(|&peer| exchange(peer, partner as u64));
        rank.barrier();
        if rank.is(0) {
            assert_eq!(peer, Some(0), "the first free slot");
            node.av.remove(0).unwrap();
        }
    }
}

fn removed_is_unreachable(rank: Rank) {
    let node = rank.join(table());
    node.av.remove(node.peer(rank.next())).unwrap();
    for peer in each([node.peer(rank.next()), 1000]) {
        assert!(node.try_post(send(&node.buffer(8)).tag(1).peer(peer)).is_err());
        assert!(node.av.lookup(peer).is_err());
    }
}

/// A peer has one number for its full address, and another for its host and port.
fn receive_ends_with_the_last_number(rank: Rank) {
    let node = rank.open(listening(FI_TAGGED | FI_DIRECTED_RECV, free_address().port()));
    let full = insert(&node, address_of(&node));
    assert_eq!(send_delivered(&node, full, 1).err, FI_SUCCESS);
    let plain = insert(&node, Address::plain(address_of(&node).socket_addr()));
    node.av.remove(full).unwrap();
    let (directed, _) = node.expect(8, |recv| recv.tag(2).peer(plain));
    node.av.remove(plain).unwrap();
    node.wait_error(&directed, FI_ECANCELED);
}

fn ipv4(rank: Rank) {
    over(rank, FI_SOCKADDR_IN, c"127.0.0.1");
}

fn ipv6(rank: Rank) {
    if TcpListener::bind("[::1]:0").is_err() {
        rank.skip("this host has no IPv6 loopback");
    }
    over(rank, FI_SOCKADDR_IN6, c"::1");
}

fn over(rank: Rank, format: u32, host: &CStr) {
    for asked in each([format, FI_SOCKADDR, FI_FORMAT_UNSPEC]) {
        let node = rank.join(bound(asked, host, None));
        if asked != FI_FORMAT_UNSPEC {
            assert!([asked, format].contains(&node.info.addr_format));
            let address = socket_address(&node.ep.name()).expect("a socket address");
            assert!(
                address.ip().to_string() == host.to_str().unwrap() && address.port() != 0,
                "{address}"
            );
        }
        trade_few_sizes(&node);
    }
}

/// A client that knows only where the server listens, through `fi_getinfo` and `fi_av_insertsvc`.
fn host_and_port(rank: Rank) {
    let address = rank.exchange(free_address())[0];
    let node = rank.adopt(rank.open(bound(
        FI_SOCKADDR_IN,
        c"127.0.0.1",
        rank.is(0).then_some(address.port()),
    )));
    rank.barrier();
    if rank.is(0) {
        assert_eq!(socket_address(&node.ep.name()), Some(address));
        node.take(5001, 1);
        node.take(5001, 2);
    } else {
        let server =
            bound(FI_SOCKADDR_IN, c"127.0.0.1", Some(address.port())).hint(|hints| hints.flags = 0);
        let name = server.info(rank).unwrap().destination();
        assert_eq!(socket_address(&name), Some(address));
        node.run(send(&node.filled(5001, 1)).tag(1).peer(node.av.insert(&name).unwrap()));
        let peer = rank.supported(node.av.insert_service(c"127.0.0.1", &*service(address.port())));
        node.run(send(&node.filled(5001, 2)).tag(2).peer(peer));
    }
}

fn source_address_hint(rank: Rank) {
    let address = free_address();
    let name = rank
        .supported(bound(FI_SOCKADDR_IN, c"127.0.0.1", Some(address.port())).info(rank))
        .source();
    let node = rank.join(
        Setup::new(FI_TAGGED)
            .hint(|hints| (hints.addr_format, hints.src_addr) = (FI_SOCKADDR_IN, Some(name))),
    );
    assert_eq!(socket_address(&node.ep.name()), Some(address));
    node.trade(8, 1);
}
