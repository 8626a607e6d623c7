//! One measurement. It reads the clock once a batch, and checks the bytes before and after.

use std::fmt;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use libfabric_sys::*;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::{Deserialize, Serialize};

use super::median;
use super::side::{Side, WINDOW};
use crate::job::Rank;
use crate::node::Setup;
use crate::text::{MIB, format_size};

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
    /// The time per message of a stream, behind receives that do not match it
    MatchPosted,
    /// The time per message of a stream, behind messages that nobody receives
    MatchUnexpected,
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
        match self.kind {
            Kind::MatchPosted | Kind::MatchUnexpected => write!(f, ", {} queued", self.queued),
            _ => Ok(()),
        }
    }
}

impl Measurement {
    /// Plays this rank's side, and returns the seconds that one operation takes.
    pub fn run(&self, rank: Rank) -> f64 {
        self.pin(rank.index());
        let is_rma = matches!(self.kind, Kind::Write | Kind::Read);
        let caps = if is_rma { FI_TAGGED | FI_RMA } else { FI_TAGGED };
        // Some providers need to be told of a long queue, and others refuse to hear of one.
        let long_queue = Setup::new(caps).hint(|hints| hints.rx.size = self.queued + 4 * WINDOW);
        let needs_long_queue = self.kind == Kind::MatchPosted && long_queue.info(rank).is_ok();
        let node = rank.join(if needs_long_queue { long_queue } else { Setup::new(caps) });
        node.trade(8, 0);
        let (source, sink) = (node.filled(self.size, 1), node.buffer(self.size));
        let exposed = is_rma.then(|| {
            node.expose(if self.kind == Kind::Read { source.clone() } else { sink.clone() })
        });
        let mut side =
            Side::new(&node, &source, &sink, exposed.as_ref().map(|exposed| exposed.remote));
        side.queue_unmatched(self);

        let window = (256 * MIB / self.size.max(1)).clamp(2, WINDOW);
        let (operations, receives) = match self.kind {
            Kind::Latency => (2, true),
            Kind::Read => (window, rank.is(0)),
            _ => (window, rank.is(1)),
        };
        let mut batch = |repeats: u64| {
            rank.barrier();
            side.synchronize();
            let start = Instant::now();
            match self.kind {
                Kind::Latency => side.ping_pong(repeats),
                Kind::Write => side.write(repeats, window),
                Kind::Read => side.read(repeats, window),
                _ => side.stream(repeats, window),
            }
            rank.exchange(start.elapsed())[0]
        };
        let check = || {
            if receives {
                // The last write may have completed at its initiator and still be on its way.
                node.poll_briefly();
                sink.check(1);
                sink.poison();
            }
            rank.barrier();
        };
        batch(1);
        check();
        let seconds = self.time_batches(&mut batch);
        check();
        seconds / operations as f64
    }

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

    /// Pins this thread to the core of one side.
    pub(super) fn pin(&self, side: usize) {
        let allowed = sched_getaffinity(None).unwrap();
        let default =
            || (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).cycle().nth(side).unwrap();
        let core = self.cores.map_or_else(default, |cores| cores[side]);
        assert!(core < CpuSet::MAX_CPU && allowed.is_set(core), "core {core} is not available");
        let mut only = CpuSet::new();
        only.set(core);
        sched_setaffinity(None, &only).unwrap();
    }
}
