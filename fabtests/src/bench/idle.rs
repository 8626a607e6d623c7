//! Peers that are connected and send nothing.

use libfabric_sys::*;

use crate::api::{Error, Op, Transfer, recv, send};
use crate::node::Node;

const TAG: u64 = 3;

/// Opens `count` endpoints in a domain of their own, and trades a message between each of them and
/// the other rank's `node`. They stay connected, and unpolled, until they are dropped.
pub fn connect(node: &Node, count: usize) -> Vec<Node> {
    let rank = node.rank;
    if count == 0 {
        return Vec::new();
    }
    let first = rank.open(FI_TAGGED);
    let idle: Vec<_> = (0..count).map(|_| first.sibling(|_| {})).collect();
    let their_node = first.av.insert(&rank.exchange(node.ep.name())[rank.next()]).unwrap();
    let names: Vec<_> = idle.iter().map(|idle| idle.ep.name()).collect();
    let their_idle = node.av.insert_all(&rank.exchange(names)[rank.next()]).unwrap();

    // Connecting needs both ends polled, so every wait here polls both of this rank's domains.
    let poll = || [node, &first].into_iter().for_each(Node::poll);
    let post = |from: &Node, transfer: Transfer| {
        rank.until("room to post", || match from.ep.post(&transfer) {
            Err(Error { code: FI_EAGAIN, .. }) => {
                poll();
                None
            }
            posted => Some(posted.unwrap()),
        })
    };
    let mut ops: Vec<Op> = Vec::new();
    for (own, theirs) in idle.iter().zip(their_idle) {
        for (from, to) in [(own, their_node), (node, theirs)] {
            ops.push(post(from, recv(&from.buffer(8)).tag(TAG)));
            ops.push(post(from, send(&from.buffer(8)).tag(TAG).peer(to)));
        }
    }
    rank.until("the idle peers", || {
        poll();
        ops.iter().all(Op::is_done).then_some(())
    });
    node.wait_all(&ops);
    rank.tell(rank.next(), ());
    rank.until("the other rank's idle peers", || {
        poll();
        rank.try_hear::<()>(rank.next())
    });
    idle
}
