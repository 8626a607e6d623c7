//! What the cluster, its hosts and their ranks say to each other, as one JSON value a line.

use std::fmt;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::api::Memory;

/// The first line between two hosts. Both need the same cases, so the whole version must agree.
pub const VERSION_LINE: &str = concat!("weft ", env!("CARGO_PKG_VERSION"), ", job protocol 2");

const MAX_LINE: u64 = 1 << 20;

/// A task, and how to run it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    /// What every rank does. It is only carried here, for the caller to interpret.
    pub task: Value,
    /// The provider's name.
    pub provider: String,
    /// Whether to bypass libfabric for Weft's names.
    pub builtin: bool,
    /// How many processes.
    pub ranks: usize,
    /// Where their buffers live.
    pub placement: Placement,
    /// Whether odd ranks run on the second host, if the cluster has one.
    pub two_hosts: bool,
    /// When a rank gives up waiting.
    pub deadline: Duration,
    /// For tasks that choose at random.
    pub seed: u64,
}

impl Job {
    /// How long a job has, unless it is given another deadline.
    pub const DEADLINE: Duration = Duration::from_secs(30);

    /// Two ranks with host memory.
    pub fn new(task: impl Serialize, provider: &str, builtin: bool) -> Job {
        Job {
            task: serde_json::to_value(task).expect("a task is plain data"),
            provider: provider.into(),
            builtin,
            ranks: 2,
            placement: Placement::default(),
            two_hosts: true,
            deadline: Job::DEADLINE,
            seed: 0,
        }
    }
}

/// Where a job's buffers live. It displays as `host to cuda`, or as nothing for host memory alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    /// For even ranks and for odd ones.
    pub memory: [Memory; 2],
    /// Whether device buffers are registered, or left for the provider to recognise.
    pub descriptors: bool,
    /// Whether each rank begins on a GPU of its own, and takes the next one for each buffer.
    pub spread: bool,
}

impl Placement {
    /// Whether any rank has device buffers.
    pub fn uses_devices(self) -> bool {
        self.memory.iter().any(|memory| !memory.is_host())
    }
}

impl Default for Placement {
    fn default() -> Placement {
        Placement { memory: [Memory::HOST; 2], descriptors: true, spread: false }
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [even, odd] = self.memory;
        if !self.uses_devices() {
            return Ok(());
        }
        write!(f, "{even} to {odd}")?;
        f.write_str(if self.descriptors { "" } else { ", unregistered" })?;
        f.write_str(if self.spread { ", spread" } else { "" })
    }
}

/// How a job ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Verdict {
    /// With the result of rank 0.
    Passed(Value),
    /// With the reason.
    Skipped(String),
    /// With the reason.
    Failed(String),
}

/// What one rank can have done to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    /// `SIGKILL`.
    Kill,
    /// `SIGSTOP`.
    Stop,
    /// `SIGCONT`.
    Resume,
    /// Kills it if it lives, and starts its script afresh in a new process.
    Restart,
}

/// What a process needs to know to be one rank of a job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankInfo {
    pub job: Job,
    pub rank: usize,
}

/// From the cluster to a rank.
#[derive(Debug, Serialize, Deserialize)]
pub enum Directive {
    Start(Box<RankInfo>),
    Message {
        from: usize,
        value: Value,
    },
    /// The action that this rank asked for has been carried out.
    Acted,
    /// Every rank has finished, so this one may close its endpoints.
    Release,
}

impl Directive {
    pub fn is_message_from(&self, sender: usize) -> bool {
        matches!(self, Directive::Message { from, .. } if *from == sender)
    }
}

/// From a rank to the cluster.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// It is about to end itself, and another rank will restart it.
    Exiting,
    Message {
        to: usize,
        value: Value,
    },
    Act {
        on: usize,
        action: Action,
    },
    Verdict(Verdict),
}

/// From the cluster to a host.
#[derive(Debug, Serialize, Deserialize)]
pub enum Command {
    Spawn(Box<RankInfo>),
    Deliver {
        to: usize,
        directive: Directive,
    },
    Act {
        on: usize,
        action: Action,
        by: usize,
    },
    /// Ends every rank.
    Clear,
}

/// From a host to the cluster.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    Report {
        from: usize,
        report: Report,
    },
    /// A rank has ended; `fault` says how, unless it did so cleanly.
    Exited {
        rank: usize,
        fault: Option<String>,
    },
    Acted {
        on: usize,
        action: Action,
        by: usize,
    },
    Cleared,
    /// The host cannot go on.
    Broken(String),
}

pub fn write_line(mut stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line)
}

/// The next message, or nothing once the stream has ended or stopped making sense.
pub fn read_line<T: DeserializeOwned>(stream: &mut BufReader<impl Read>) -> Option<T> {
    let mut line = Vec::new();
    stream.take(MAX_LINE).read_until(b'\n', &mut line).ok()?;
    serde_json::from_slice(&line).ok()
}
