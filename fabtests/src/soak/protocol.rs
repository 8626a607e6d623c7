//! What the coordinator and the workers agree on, and say to each other.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::api::Window;
use crate::job::Rank;

/// They are ranks 1 to 8, two on each host.
pub const WORKERS: std::ops::RangeInclusive<usize> = 1..=8;
pub const HOSTS: usize = 4;

/// The workers and the coordinator.
pub const RANKS: usize = *WORKERS.end() + 1;

/// A round that takes this long has hung.
pub const ROUND_TIMEOUT: Duration = Duration::from_secs(120);

/// The `FI_WEFT_TIMEOUT` of the workers.
pub const TIMEOUT: Duration = Duration::from_secs(6);

/// The limit is low enough to be met now and then.
pub const ENVIRONMENT: [(&str, &str); 3] =
    [("FI_WEFT_TIMEOUT", "6"), ("FI_WEFT_UNEXPECTED_LIMIT", "4M"), ("FI_WEFT_TCP_LANES", "2")];

/// How often each worker resets all of its connections.
pub const RESET_PERIOD: Duration = Duration::from_secs(1);

pub fn host_of(worker: usize) -> usize {
    (worker - 1) % HOSTS
}

/// What goes wrong in a round.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum InjectedFault {
    None,
    /// This worker is killed, and restarted after the round.
    Kill(usize),
    /// This worker calls `_exit` once its sends are complete, and is restarted after the round.
    Exit(usize),
    /// This worker is stopped for so long.
    Stop(usize, Duration),
    /// This host is cut off for much less than the timeout.
    BriefCut(usize, Duration),
    /// This host is cut off until everyone has given up on it.
    Cut(usize),
}

impl InjectedFault {
    /// The worker whose process ends.
    pub fn victim(self) -> Option<usize> {
        match self {
            InjectedFault::Kill(victim) | InjectedFault::Exit(victim) => Some(victim),
            _ => None,
        }
    }

    /// Whether two workers lose each other.
    pub fn separates(self, one: usize, other: usize) -> bool {
        match self {
            InjectedFault::Kill(victim) | InjectedFault::Exit(victim) => {
                [one, other].contains(&victim)
            }
            InjectedFault::Cut(host) => (host_of(one) == host) != (host_of(other) == host),
            _ => false,
        }
    }
}

/// How to reach a worker, until it is restarted.
#[derive(Clone, Serialize, Deserialize)]
pub struct PeerInfo {
    pub name: Vec<u8>,
    pub window: Window,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Round {
    pub number: u32,
    pub seed: u64,
    pub fault: InjectedFault,
    /// By rank, less one.
    pub peers: Vec<PeerInfo>,
}

/// What a worker did in a round, and its memory and descriptors afterwards.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Totals {
    pub operations: u64,
    pub failures: u64,
    pub cancels: u64,
    pub resets: u64,
    pub later_endpoints: u64,
    pub bytes: u64,
    pub memory: usize,
    pub descriptors: usize,
}

/// From a worker to the coordinator.
#[derive(Serialize, Deserialize)]
pub enum Status {
    Started(PeerInfo),
    Ready,
    Done(Totals),
}

/// Waits for a message from another rank, calling `sleep` meanwhile.
#[track_caller]
pub fn await_message<T: DeserializeOwned>(rank: Rank, from: usize, sleep: impl Fn()) -> T {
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
