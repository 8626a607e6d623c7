//! `weft test --soak`: random traffic among eight workers that get killed, stopped and cut off.
//!
//! Rank 0 is the coordinator. In each round it hands out a `Round`, from whose seed every worker
//! knows what every other will send it, and then it injects a fault while the traffic flows.
//! Between workers that the fault leaves connected, every operation must succeed with the right
//! bytes. Between the others, every operation must end, and have the right bytes if it succeeds.

mod coordinator;
mod traffic;
mod worker;

use std::time::Duration;

pub use coordinator::Summary;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::api::Window;
use crate::job::Rank;

/// They are ranks 1 to 8, two on each host.
const WORKERS: std::ops::RangeInclusive<usize> = 1..=8;
const HOSTS: usize = 4;

/// The workers and the coordinator.
pub const RANKS: usize = *WORKERS.end() + 1;

/// A round that takes this long has hung.
pub const ROUND_TIMEOUT: Duration = Duration::from_secs(120);

/// The `FI_WEFT_TIMEOUT` of the workers.
const TIMEOUT: Duration = Duration::from_secs(6);

/// The limit is low enough to be met now and then.
pub const ENVIRONMENT: [(&str, &str); 2] =
    [("FI_WEFT_TIMEOUT", "6"), ("FI_WEFT_UNEXPECTED_LIMIT", "4M")];

fn host_of(worker: usize) -> usize {
    (worker - 1) % HOSTS
}

/// What goes wrong in a round.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum InjectedFault {
    None,
    /// This worker is killed, and restarted after the round.
    Kill(usize),
    /// This worker is stopped for so long.
    Stop(usize, Duration),
    /// This host is cut off for much less than the timeout.
    BriefCut(usize, Duration),
    /// This host is cut off until everyone has given up on it.
    Cut(usize),
}

impl InjectedFault {
    /// Whether two workers lose each other.
    fn separates(self, one: usize, other: usize) -> bool {
        match self {
            InjectedFault::Kill(victim) => [one, other].contains(&victim),
            InjectedFault::Cut(host) => (host_of(one) == host) != (host_of(other) == host),
            _ => false,
        }
    }
}

/// How to reach a worker, until it is restarted.
#[derive(Clone, Serialize, Deserialize)]
struct PeerInfo {
    name: Vec<u8>,
    window: Window,
}

#[derive(Clone, Serialize, Deserialize)]
struct Round {
    number: u32,
    seed: u64,
    fault: InjectedFault,
    /// By rank, less one.
    peers: Vec<PeerInfo>,
}

/// What a worker did in a round, and its memory and descriptors afterwards.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Totals {
    operations: u64,
    failures: u64,
    bytes: u64,
    memory: usize,
    descriptors: usize,
}

/// From a worker to the coordinator.
#[derive(Serialize, Deserialize)]
enum Status {
    Started(PeerInfo),
    Ready,
    Done(Totals),
}

/// Does this rank's part for about `time`. Rank 0 returns the [`Summary`].
pub fn run(rank: Rank, time: Duration) -> Value {
    if rank.is(0) {
        serde_json::to_value(coordinator::run(rank, time)).unwrap()
    } else {
        worker::work(rank);
        Value::Null
    }
}

/// Waits for a message from another rank, calling `sleep` meanwhile.
#[track_caller]
fn await_message<T: DeserializeOwned>(rank: Rank, from: usize, sleep: impl Fn()) -> T {
    let start = std::time::Instant::now();
    loop {
        if let Some(message) = rank.try_hear(from) {
            return message;
        }
        // Longer than a worker waits, since that knows what it is waiting for.
        assert!(start.elapsed() < ROUND_TIMEOUT * 3 / 2, "rank {from} has hung");
        sleep();
    }
}
