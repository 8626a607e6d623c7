//! `weft test --soak`: random traffic among eight workers that get killed, stopped and cut off.
//!
//! Rank 0 is the coordinator. In each round it hands out a `Round`, from whose seed every worker
//! knows what every other will send it, and then it injects a fault while the traffic flows.
//! Between workers that the fault leaves connected, every operation must succeed with the right
//! bytes. Between the others, every operation must end, and have the right bytes if it succeeds.
//! A worker that ends itself by `_exit` does so once its sends are complete, so those must arrive.
//!
//! Workers also cancel sends, and open endpoints under a sleeping thread. They never run as root.

mod coordinator;
mod later_endpoint;
mod protocol;
mod traffic;
mod worker;

use std::time::Duration;

pub use coordinator::Summary;
pub use protocol::{ENVIRONMENT, RANKS, ROUND_TIMEOUT};
use serde_json::Value;

use crate::job::Rank;

/// Does this rank's part for about `time`. Rank 0 returns the [`Summary`].
pub fn run(rank: Rank, time: Duration) -> Value {
    if rank.is(0) {
        serde_json::to_value(coordinator::run(rank, time)).unwrap()
    } else {
        worker::work(rank);
        Value::Null
    }
}
