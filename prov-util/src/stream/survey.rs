//! Finding out which of a peer's further addresses lead to it, before they are needed.
//!
//! Private addresses repeat, so one that a peer offers may lead to a stranger. A refusal there shows
//! that the peer has died only if the peer has answered there before.

use std::sync::Arc;
use std::time::{Duration, Instant};

use weft_fabric::address::Address;

use super::config::Config;
use super::paths::Path;
use super::probe::{Answer, Probe};

/// No survey begins while an endpoint has this many probes open. It needs its descriptors for peers.
const PROBE_LIMIT: usize = 32;

/// How long a probe stays open.
const TIMEOUT: Duration = Duration::from_secs(1);

/// The time between the questions on one path doubles, up to this.
const LONGEST_PERIOD: Duration = Duration::from_secs(64);

/// Asks along those of a session's paths that are not [proven](Path::is_proven).
#[derive(Default)]
pub struct Survey {
    /// Each with the index of its path, and a share of the endpoint's `open_probes`.
    probes: Vec<(usize, Probe, Arc<()>)>,
    asked: Option<Instant>,
    period: Duration,
}

impl Survey {
    /// Marks the paths on which `peer` has answered, and asks on the others if that is due.
    pub fn advance(&mut self, paths: &mut [Path], peer: &Address, config: &Config) {
        let age = self.asked.map_or(Duration::MAX, |asked| asked.elapsed());
        self.probes.retain(|(index, probe, _)| {
            let answer = probe.answer();
            paths[*index].is_proven |= answer == Some(Answer::Alive);
            answer.is_none() && age < TIMEOUT
        });
        if age < self.period || Arc::strong_count(&config.open_probes) > PROBE_LIMIT {
            return;
        }
        (self.asked, self.period) =
            (Some(Instant::now()), (2 * self.period).clamp(TIMEOUT, LONGEST_PERIOD));
        for (index, path) in paths.iter().enumerate().filter(|(_, path)| !path.is_proven) {
            if let Ok(probe) = Probe::open(path.source, path.destination, peer.instance_id()) {
                probe.ask(true);
                self.probes.push((index, probe, config.open_probes.clone()));
            }
        }
    }
}
