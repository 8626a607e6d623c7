//! Peers that are not authorised. Every socket here leads to the case's own endpoint or listener.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};

use super::fault::*;

pub const CASES: &[Case] = &[
    case!(wrong_token).weft_only(),
    case!(host_and_port_are_not_enough).weft_only().network().one_host(),
    case!(job_key_from_the_environment).weft_only().one_host().ranks(4).environment(job_keys),
    case!(job_key_from_the_hints).weft_only().one_host().ranks(4),
    case!(other_user).weft_only().one_host(),
    case!(other_user_by_consent)
        .weft_only()
        .one_host()
        .environment(|_| vec![("FI_WEFT_ANY_USER", "on")]),
    case!(keys_cannot_be_guessed).weft_only(),
    case!(junk_and_silence).weft_only().one_host().environment(short_timeout),
    case!(impostor_answers).weft_only().network().one_host().ranks(1).environment(short_timeout),
];

const JOB_KEYS: [Option<&str>; 4] = [Some("sesame"), Some("sesame"), Some("barley"), None];

fn job_keys(rank: usize) -> Vec<(&'static str, &'static str)> {
    vec![("FI_WEFT_AUTH_KEY", JOB_KEYS[rank].unwrap_or(""))]
}

fn short_timeout(_: usize) -> Vec<(&'static str, &'static str)> {
    [("FI_WEFT_TIMEOUT", "500ms")].into_iter().chain(job_keys(0)).collect()
}

/// Every rank but 0 tries a message and a write at the address that `guess` makes of rank 0's.
/// The ranks up to `last_accepted` are accepted, and the others change nothing.
fn assert_accepts(node: &Node, last_accepted: usize, guess: impl Fn(Address) -> Address) {
    let rank = node.rank;
    let memory = node.buffer(8 * rank.job().ranks);
    let region = node.domain.register(&memory, FI_REMOTE_WRITE).unwrap();
    let (target, window) = (guess(addresses(node)[0]), rank.exchange(region.window)[0]);
    if !rank.is(0) {
        let (peer, window) = (insert(node, target), window.slice(8 * rank.index(), 8));
        let written = node.post(write(&node.filled(8, 1), window).peer(peer));
        for outcome in [send_delivered(node, peer, rank.index() as u64), node.outcome(&written)] {
            match rank.index() <= last_accepted {
                true => assert_eq!(outcome.err, FI_SUCCESS, "{outcome:?}"),
                false => assert_peer_error(&outcome, target, ""),
            }
        }
    }
    rank.barrier();
    for other in each(rank.others().filter(|_| rank.is(0))) {
        let (found, slot) =
            (node.outcome(&node.post(peek(other as u64))), memory.slice(8 * other, 8));
        assert_eq!(found.err, if other <= last_accepted { FI_SUCCESS } else { FI_ENOMSG });
        if other <= last_accepted { slot.check(1) } else { slot.check_untouched() }
    }
}

fn wrong_token(rank: Rank) {
    assert_accepts(&rank.adopt(rank.open(EVERYTHING)), 0, |address| {
        let mut token = *address.token();
        token[15] ^= 1;
        Address::full(address.socket_addr(), address.instance_id().unwrap(), token)
    });
}

fn plain(address: Address) -> Address {
    Address::plain(address.socket_addr())
}

fn host_and_port_are_not_enough(rank: Rank) {
    assert_accepts(&rank.adopt(rank.open(EVERYTHING)), 0, plain);
}

fn server_or_client(rank: Rank) -> Setup {
    if rank.is(0) { listening(EVERYTHING, free_address().port()) } else { EVERYTHING.into() }
}

fn job_key_from_the_environment(rank: Rank) {
    assert_accepts(&rank.adopt(rank.open(server_or_client(rank))), 1, plain);
}

fn job_key_from_the_hints(rank: Rank) {
    let setup = server_or_client(rank)
        .hint(|hints| hints.auth_key = JOB_KEYS[rank.index()].map(Into::into));
    assert_accepts(&rank.adopt(rank.open(setup)), 1, plain);
}

fn open_as_two_users(rank: Rank) -> std::sync::Arc<Node> {
    rank.provider();
    if rank.is(1) {
        permitted(rank, os::become_nobody());
    }
    rank.adopt(rank.open(EVERYTHING))
}

/// The full address admits another user over the network, but never to shared memory.
fn other_user(rank: Rank) {
    let node = open_as_two_users(rank);
    assert_accepts(&node, usize::from(rank.job().provider != "weft_shm"), |address| address);
    assert_eq!(statistic(&node, "shm_operations"), 0);
}

fn other_user_by_consent(rank: Rank) {
    let node = open_as_two_users(rank);
    node.exchange_addresses();
    trade_few_sizes(&node);
    assert_eq!(statistic(&node, "shm_operations") > 0, shares_memory(rank));
}

fn keys_cannot_be_guessed(rank: Rank) {
    let node = rank.open(Setup { mr_mode: Some(FI_MR_PROV_KEY), ..Setup::new(FI_RMA) });
    let key = |_| node.domain.register(&node.buffer(8), FI_REMOTE_WRITE).unwrap().window.key;
    let mut keys = rank.exchange((0..16).map(key).collect::<Vec<_>>()).concat();
    keys.sort();
    assert!(keys.windows(2).all(|pair| pair[1] - pair[0] > 1 << 24), "{keys:x?}");
}

/// A connection to each socket that the endpoint at `address` listens on.
fn connect_to_listeners(rank: Rank, address: Address) -> Vec<TcpStream> {
    let network = (rank.job().provider != "weft_shm")
        .then(|| TcpStream::connect(address.socket_addr()).unwrap());
    let local = shares_memory(rank).then(|| {
        let socket = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
        let name = format!("weft/{:016x}", address.instance_id().unwrap());
        net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap())
            .unwrap();
        socket.into()
    });
    network.into_iter().chain(local).collect()
}

/// Rank 0 makes no call meanwhile, and afterwards holds the same resources as before.
fn junk_and_silence(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    node.trade(8, 1);
    node.poll_briefly();
    let target = addresses(&node)[0];
    let (descriptors, memory) = (usage::descriptors(), footprint());
    rank.barrier();
    if rank.is(1) {
        let family = rank.job().provider.strip_prefix("weft_").unwrap_or("tcp");
        let future = [format!("weft {family} v9\0").into_bytes(), vec![0; 200]].concat();
        let openings = [vec![], b"weft".into(), vec![0xff; 4096], pattern(1, 4096), future];
        let mut calls = Vec::new();
        for opening in openings.iter().cycle().take(50) {
            for mut connection in connect_to_listeners(rank, target) {
                if !opening.is_empty() {
                    connection.write_all(opening).unwrap();
                }
                calls.push(connection);
            }
        }
        for mut call in calls {
            call.set_read_timeout(Some(Duration::from_secs(3))).unwrap();
            let ended = call.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
            assert!(matches!(ended, Ok(..100) | Err(ErrorKind::ConnectionReset)), "{ended:?}");
        }
    }
    rank.barrier_without_polling();
    assert!(usage::descriptors() <= descriptors && footprint() < memory + MIB);
    node.trade(MIB, 2);
}

/// Something else listens at a peer's host and port. It learns no secret, and gets no message.
fn impostor_answers(rank: Rank) {
    type Reply = fn(&[u8]) -> Vec<u8>;
    let replies: [(Reply, &str); 4] = [
        (|_| Vec::new(), "did not answer"),
        (|_| b"HTTP/1.1 400 Bad Request\r\n\r\n".into(), "protocol"),
        (|hello| [&hello[..10], b"9\0", &[0; 100]].concat(), "version"),
        (|hello| [&hello[..12], &[0; 18], &[1; 400]].concat(), "not admitted"),
    ];
    for (reply, why) in replies {
        let (node, listener) = (rank.open(FI_TAGGED), TcpListener::bind("127.0.0.1:0").unwrap());
        let socket_addr: SocketAddr = listener.local_addr().unwrap();
        let impostor = std::thread::spawn(move || {
            let (mut call, mut heard) = (listener.accept().unwrap().0, vec![0; 12]);
            call.read_exact(&mut heard).unwrap();
            call.write_all(&reply(&heard)).unwrap();
            _ = call.read_to_end(&mut heard);
            heard
        });
        let target = Address::plain(socket_addr);
        assert_peer_error(&send_delivered(&node, insert(&node, target), 1), target, why);
        let heard = impostor.join().unwrap();
        for secret in [JOB_KEYS[0].unwrap().as_bytes(), address_of(&node).token(), &pattern(1, 8)] {
            assert!(!heard.windows(secret.len()).any(|bytes| bytes == secret));
        }
    }
}
