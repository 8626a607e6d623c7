//! What to measure, and how it is timed.

use std::fmt;
use std::time::Duration;

use clap::ValueEnum;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::{Deserialize, Serialize};

use crate::text::format_size;

/// How many batches are timed. The figure is their median.
const BATCHES: u32 = 9;

/// What to time.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// Half a round trip of tagged messages
    Latency,
    /// A stream of tagged messages, in messages a second
    Rate,
    /// The same stream, in bytes a second
    Bandwidth,
    /// A stream of RMA writes
    Write,
    /// A stream of RMA reads
    Read,
    /// RMA writes in both directions at once
    WriteBoth,
    /// RMA reads in both directions at once
    ReadBoth,
    /// The time per message of a stream, behind receives that do not match it
    MatchPosted,
    /// The time per message of a stream, behind messages that nobody receives
    MatchUnexpected,
}

impl Kind {
    /// Whether it writes or reads the peer's memory.
    pub fn is_rma(self) -> bool {
        matches!(self, Kind::Write | Kind::Read | Kind::WriteBoth | Kind::ReadBoth)
    }
}

/// The threading model to ask for.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Threading {
    /// FI_THREAD_DOMAIN
    Domain,
    /// FI_THREAD_COMPLETION
    Completion,
    /// FI_THREAD_SAFE
    Safe,
}

/// One figure to obtain.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Measurement {
    /// What to time.
    pub kind: Kind,
    /// Of each message.
    pub size: usize,
    /// How many entries wait in the matcher.
    pub queued: usize,
    /// How many further endpoints each side is connected to, which send nothing.
    pub idle_peers: usize,
    /// On each side. Each has an endpoint and a queue of its own, in the side's one domain.
    pub threads: usize,
    /// Of that domain.
    pub threading: Threading,
    /// How long to time it for.
    pub time: Duration,
    /// For the two sides.
    pub cores: Option<[usize; 2]>,
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "{} {}",
            self.kind.to_possible_value().unwrap().get_name(),
            format_size(self.size)
        )?;
        if matches!(self.kind, Kind::MatchPosted | Kind::MatchUnexpected) {
            write!(f, ", {} queued", self.queued)?;
        }
        if self.idle_peers > 0 {
            write!(f, ", {} idle peers", self.idle_peers)?;
        }
        if self.threads > 1 {
            write!(f, ", {} threads", self.threads)?;
        }
        Ok(())
    }
}

impl Measurement {
    /// Warms up while finding a batch size, and returns the median seconds of one repeat.
    pub(super) fn time_batches(&self, mut batch: impl FnMut(u64) -> Duration) -> f64 {
        let (target, mut repeats) = (self.time / BATCHES, 1);
        // The faster of two, so that one interruption does not end the search.
        while batch(repeats).min(batch(repeats)) < target / 8 {
            repeats *= 4;
        }
        repeats = (repeats as f64 * target.div_duration_f64(batch(repeats))).ceil() as u64;
        median((0..BATCHES).map(|_| batch(repeats).as_secs_f64() / repeats as f64).collect())
            .unwrap()
    }

    /// The core for one thread of one side. Ask before this thread is pinned.
    pub(super) fn core(&self, side: usize, thread: usize) -> usize {
        self.allowed_core(side, thread)
            .unwrap_or_else(|core| panic!("core {core} is not available"))
    }

    /// The same core, which is the error if this thread may not use it.
    pub(super) fn allowed_core(&self, side: usize, thread: usize) -> Result<usize, usize> {
        let allowed = sched_getaffinity(None).unwrap();
        let mut in_turn = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).cycle();
        let core = match self.cores {
            Some(cores) => cores[side],
            None => in_turn.nth(2 * thread + side).unwrap(),
        };
        if core < CpuSet::MAX_CPU && allowed.is_set(core) { Ok(core) } else { Err(core) }
    }
}

/// Pins this thread to `core`.
pub(super) fn pin(core: usize) {
    let mut only = CpuSet::new();
    only.set(core);
    sched_setaffinity(None, &only).unwrap();
}

/// The middle one of `values`, unless there are none.
pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    Some((values.get(values.len() / 2)? + values[(values.len() - 1) / 2]) / 2.0)
}
