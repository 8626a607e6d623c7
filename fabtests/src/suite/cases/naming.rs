//! Addresses come back as they went in: from lookup, from text and from `fi_setname`.

use std::ffi::CString;
use std::net::SocketAddr;

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(family_and_scope_come_back).weft_only().ranks(1),
    case!(text_reaches_the_endpoint).weft_only().one_host(),
    case!(text_as_people_write_it).weft_only().ranks(1),
    case!(a_name_is_taken_over).weft_only().ranks(1),
    case!(an_old_client_finds_the_successor).weft_only().ranks(1),
    case!(a_refused_name_loses_nothing).weft_only().ranks(1),
];

fn in_format(format: u32) -> Setup {
    listening_at(FI_TAGGED, c"127.0.0.1", None).hint(|hints| hints.addr_format = format)
}

fn text_of(node: &Node, name: &[u8]) -> CString {
    CString::new(node.av.straddr(name, 256).0).unwrap()
}

/// A `sockaddr_in` or a `sockaddr_in6`.
fn encoded(text: &str) -> Vec<u8> {
    let address: SocketAddr = text.parse().unwrap();
    let start =
        |family: i32| [(family as u16).to_ne_bytes(), address.port().to_be_bytes()].concat();
    match address {
        SocketAddr::V4(v4) => [&start(libc::AF_INET)[..], &v4.ip().octets(), &[0; 8]].concat(),
        SocketAddr::V6(v6) => {
            [&start(libc::AF_INET6)[..], &[0; 4], &v6.ip().octets(), &v6.scope_id().to_ne_bytes()]
                .concat()
        }
    }
}

/// Nothing is sent to any of these.
fn family_and_scope_come_back(rank: Rank) {
    let addresses = ["[fe80::5%1]:70", "[fe80::5%2]:70", "[::ffff:127.0.0.1]:71", "127.0.0.1:72"];
    let node = rank.open(in_format(FI_SOCKADDR_IP));
    for (address, number) in each(addresses.into_iter().zip(0..)) {
        let name = encoded(address);
        assert_eq!(node.av.insert(&name), Ok(number));
        assert_eq!(node.av.lookup(number), Ok(name.clone()));
        let family = if address.starts_with('[') { "in6" } else { "in" };
        let text = text_of(&node, &name);
        assert_eq!(text.to_str().unwrap(), format!("fi_sockaddr_{family}://{address}"));
        assert_eq!(node.av.insert_service(&text, None), Ok(number));
    }

    let opaque = rank.open(FI_TAGGED);
    let name = opaque.av.lookup(opaque.av.insert_service(c"fe80::5%1", c"70").unwrap()).unwrap();
    assert_eq!(text_of(&opaque, &name).as_c_str(), c"weft://[fe80::5%1]:70");
}

fn text_reaches_the_endpoint(rank: Rank) {
    for setup in [Setup::new(FI_TAGGED), in_format(FI_SOCKADDR_IN)] {
        let node = rank.adopt(rank.open(setup.clone()));
        let name = rank.exchange(node.ep.name()).swap_remove(rank.next());
        let text = text_of(&node, &name);
        let to_peer = setup.hint(|hints| (hints.node, hints.flags) = (Some(text.clone()), 0));
        assert_eq!(to_peer.info(rank).unwrap().destination(), name);

        let sent = node.post(
            send(&node.filled(8, 1)).tag(1).peer(node.av.insert_service(&text, None).unwrap()),
        );
        node.take(8, 1);
        node.wait(&sent);
    }
}

fn text_as_people_write_it(rank: Rank) {
    let node = rank.open(in_format(FI_SOCKADDR_IN));
    let resolved =
        |text, service| node.av.lookup(node.av.insert_service(text, service).unwrap()).ok();
    for text in each([
        c"fi_sockaddr://127.0.0.1:70",
        c"FI_SOCKADDR_IN://localhost:70",
        c"weft://127.0.0.1:70",
    ]) {
        assert_eq!(resolved(text, None), Some(encoded("127.0.0.1:70")));
    }
    for (text, service) in each([
        (c"fi_sockaddr_in://127.0.0.1:70", Some(c"70")),
        (c"fi_sockaddr_in://127.0.0.1:70?qos=3", None),
        (c"fi_sockaddr_in6://[::1]:70", None),
        (c"fi_addr_psmx2://1:2", None),
    ]) {
        assert_eq!(resolved(text, service), None);
    }
}

/// Sends a message from a new endpoint to `name`, and has `server` receive it.
#[track_caller]
fn assert_reached_by(server: &Node, setup: Setup, name: &[u8]) {
    let client = server.rank.open(setup);
    assert_reaches(&client, client.av.insert(name).unwrap(), server);
}

#[track_caller]
fn assert_reaches(client: &Node, peer: fi_addr_t, server: &Node) {
    let sent = client.post(send(&client.filled(8, 1)).tag(1).peer(peer));
    let posted = server.expect(8, |recv| recv.tag(1));
    server.until("both ends", || {
        client.poll();
        (sent.is_done() && posted.0.is_done()).then_some(())
    });
    client.wait(&sent);
    server.arrives(&posted, 1);
}

/// A server restarts under the name that it had, by `fi_setname` or by its hints.
fn a_name_is_taken_over(rank: Rank) {
    for setup in [Setup::new(FI_TAGGED), in_format(FI_SOCKADDR_IN)] {
        let node = rank.open(setup.clone());
        let name = node.sibling(|_| {}).ep.name();
        let renamed = node.sibling(|ep| ep.set_name(&name).unwrap());
        assert_eq!(renamed.ep.name(), name);
        assert_reached_by(&renamed, setup.clone(), &name);
        drop(renamed);

        let as_source =
            |hints: &mut Hints| (hints.node, hints.src_addr) = (None, Some(name.clone()));
        let reopened = rank.open(setup.clone().hint(as_source));
        assert_eq!(reopened.ep.name(), name);
        assert_reached_by(&reopened, setup, &name);
    }
}

fn an_old_client_finds_the_successor(rank: Rank) {
    let (client, host) = (rank.open(FI_TAGGED | FI_DIRECTED_RECV), rank.open(FI_TAGGED));
    let first = host.sibling(|_| {});
    let name = first.ep.name();
    let peer = client.av.insert(&name).unwrap();
    assert_reaches(&client, peer, &first);
    let (directed, _) = client.expect(8, |recv| recv.tag(2).peer(peer));
    drop(first);
    client.wait_error(&directed, FI_ECONNRESET);

    let second = host.sibling(|ep| ep.set_name(&name).unwrap());
    client.av.remove(peer).unwrap();
    assert_reaches(&client, client.av.insert(&name).unwrap(), &second);
}

fn a_refused_name_loses_nothing(rank: Rank) {
    let node = rank.open(in_format(FI_SOCKADDR_IN));
    let mut name = Vec::new();
    let other = node.sibling(|ep| {
        name = ep.name();
        assert_eq!(code(ep.set_name(&node.ep.name())), FI_EADDRINUSE);
        assert_eq!(code(ep.set_name(&encoded("[::1]:0"))), FI_EINVAL);
    });
    assert_eq!(other.ep.name(), name);
    assert_reached_by(&other, in_format(FI_SOCKADDR_IN), &name);
}
