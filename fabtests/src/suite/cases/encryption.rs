//! `FI_WEFT_ENCRYPT`. Every socket here leads to the case's own endpoint or relay.

use std::sync::Arc;

use super::fault::*;
use super::lane::trade_until;
use super::session::work_under_resets;

const fn encrypted(case: Case) -> Case {
    case.weft_only().network().one_host().environment(|_| vec![("FI_WEFT_ENCRYPT", "yes")])
}

pub const CASES: &[Case] = &[
    encrypted(case!(everything_works)).any_memory(),
    encrypted(case!(everything_works_on_threads))
        .environment(|_| vec![("FI_WEFT_ENCRYPT", "yes"), ("FI_WEFT_TCP_THREADS", "2")]),
    encrypted(case!(capture_holds_no_payload)).environment(only_rank_zero),
    encrypted(case!(tampering_never_arrives)).ranks(1),
    encrypted(case!(peer_without_it_is_refused)).environment(only_rank_zero),
    encrypted(case!(efa_does_not_open))
        .ranks(1)
        .environment(|_| vec![("FI_WEFT_ENCRYPT", "yes"), ("FI_WEFT_NET", "efa")]),
];

fn only_rank_zero(rank: usize) -> Vec<(&'static str, &'static str)> {
    vec![("FI_WEFT_ENCRYPT", ["yes", "no"][rank])]
}

fn everything_works(rank: Rank) {
    require_tcp(rank);
    let node = join_without_shared_memory(rank, EVERYTHING);
    trade_few_sizes(&node);
    trade_until(&node, || statistic(&node, "tcp_bytes_on_lanes") > 2 * MIB);
    work_under_resets(&node, 6);
}

fn everything_works_on_threads(rank: Rank) {
    everything_works(rank);
}

/// Sends messages of each size from one endpoint to another, through a relay.
fn send_through_relay(rank: Rank, tamper: fn(usize, &mut Vec<u8>)) -> (Arc<Node>, os::Relay) {
    require_tcp(rank);
    let [sender, receiver] = [(); 2]
        .map(|()| join_without_shared_memory(rank, listening_at(FI_TAGGED, c"127.0.0.1", None)));
    let target = address_of(&receiver);
    let relay = os::Relay::new(target.socket_addr(), tamper);
    let peer = insert(
        &sender,
        Address::full(relay.socket_addr, target.instance_id().unwrap(), *target.token()),
    );
    for size in each(FEW_SIZES) {
        let received = receiver.expect(size, |recv| recv.tag(DATA));
        let sent = sender.post(send(&sender.filled(size, 1)).tag(DATA).peer(peer));
        sender.until("both ends", || {
            receiver.poll();
            (sent.is_done() && received.0.is_done()).then_some(())
        });
        sender.wait(&sent);
        receiver.arrives(&received, 1);
    }
    receiver.wait_error(&receiver.post(peek(DATA)), FI_ENOMSG);
    (sender, relay)
}

/// Rank 1 does not encrypt, which shows that the payload would be found.
fn capture_holds_no_payload(rank: Rank) {
    let capture = send_through_relay(rank, |_, _| ()).1.capture();
    assert!(capture.len() > MIB);
    for secret in [&pattern(1, 1001)[..16], &DATA.to_le_bytes()] {
        assert_eq!(capture.windows(secret.len()).any(|bytes| bytes == secret), rank.is(1));
    }
}

/// Each time the connection is replaced, and the messages arrive as they were sent.
fn tampering_never_arrives(rank: Rank) {
    fn is_due(before: usize, piece: &[u8]) -> bool {
        (before..before + piece.len()).contains(&50_000)
    }
    let tamperings: [fn(usize, &mut Vec<u8>); 3] = [
        |before, piece| piece[0] ^= u8::from(is_due(before, piece)),
        |before, piece| {
            piece.extend_from_within(..if is_due(before, piece) { piece.len() } else { 0 })
        },
        |before, piece| piece.extend(is_due(before, piece).then_some(0)),
    ];
    for tamper in tamperings {
        assert!(statistic(&send_through_relay(rank, tamper).0, "reconnections") > 0);
    }
}

fn peer_without_it_is_refused(rank: Rank) {
    require_tcp(rank);
    let stderr = os::StandardError::capture();
    let node = join_without_shared_memory(rank, FI_TAGGED);
    let (other, outcome) =
        (addresses(&node)[rank.next()], send_delivered(&node, node.peer(rank.next()), 1));
    assert_peer_error(&outcome, other, "FI_WEFT_ENCRYPT");
    rank.barrier();
    assert!(stderr.count("FI_WEFT_ENCRYPT") > 0);
    node.wait_error(&node.post(peek(1)), FI_ENOMSG);
}

fn efa_does_not_open(rank: Rank) {
    if rank.job().provider == "weft_tcp" {
        rank.skip("it is about EFA");
    }
    let stderr = os::StandardError::capture();
    assert!(Node::open(rank, &FI_TAGGED.into()).is_err() && stderr.count("FI_WEFT_ENCRYPT") > 0);
}
