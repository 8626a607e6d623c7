//! What decides when a send completes, what that completion promises, and that no wait is endless.

use std::net::TcpListener;
use std::time::Duration;

use super::fault::*;

pub const CASES: &[Case] = &[
    case!(transmit_complete_fails_if_refused).weft_only().environment(different_job_keys),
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
    case!(target_without_descriptors).weft_only().network().environment(short_timeout),
];

fn short_timeout(_: usize) -> Vec<(&'static str, &'static str)> {
    vec![("FI_WEFT_TIMEOUT", "300ms")]
}

fn different_job_keys(rank: usize) -> Vec<(&'static str, &'static str)> {
    vec![("FI_WEFT_AUTH_KEY", ["sesame", "barley"][rank])]
}

fn transmit_complete_fails_if_refused(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    if rank.is(0) {
        let message = send(&node.filled(8, 1)).tag(1).flags(FI_TRANSMIT_COMPLETE);
        assert_eq!(node.outcome(&node.post(message)).err, FI_EKEYREJECTED);
    }
    rank.barrier();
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
    let node = join_without_shared_memory(rank, FI_TAGGED);
    let descriptors = rank.is(1).then(os::exhaust_descriptors);
    rank.barrier();
    if rank.is(0) {
        assert_eq!(send_delivered(&node, node.peer(1), 1).err, FI_EMFILE);
    }
    rank.barrier();
    drop(descriptors);
    rank.barrier();
    node.trade(8, 2);
}
