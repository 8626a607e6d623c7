//! Opening an endpoint on a queue that a thread already sleeps on.

use std::sync::{OnceLock, mpsc};
use std::thread;

use super::protocol::ROUND_TIMEOUT;
use crate::api::*;
use crate::job::usage;
use crate::node::Node;

/// The new endpoint sends itself `len` bytes, and only the sleeper makes progress.
pub fn open_under_a_sleeper(node: &Node, len: usize) {
    let (rank, ops, buffer) = (node.rank, OnceLock::<[Op; 2]>::new(), node.buffer(len));
    let (started, id) = mpsc::channel();
    let (_later, own) = thread::scope(|scope| {
        let sleeper = scope.spawn(|| {
            started.send(rustix::thread::gettid()).unwrap();
            loop {
                node.cq.sread(ROUND_TIMEOUT.as_millis() as i32).expect("a wake-up was lost");
                if ops.wait().iter().all(Op::is_done) {
                    return;
                }
            }
        });
        let id = id.recv().unwrap();
        rank.until("a thread to sleep", || usage::is_asleep(id).then_some(()));

        let later = node.sibling(|_| {});
        let own = node.av.insert(&later.ep.name()).unwrap();
        let post =
            |transfer: Transfer| rank.until("room to post", || later.ep.post(&transfer).ok());
        ops.get_or_init(|| [recv(&buffer), send(&node.filled(len, 1)).peer(own)].map(post));
        sleeper.join().unwrap();
        (later, own)
    });
    node.wait_all(ops.wait());
    buffer.check(1);
    node.av.remove(own).unwrap();
}
