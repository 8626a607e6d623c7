//! Whether two cores share a cache. The host of a virtual machine can change that at any time.

use std::thread;
use std::time::Duration;

use super::{Kind, Limit, Measurement, Threading};

/// A cache line takes about 0.1 µs or less within a shared cache, and 0.25 µs or more between two.
const NEAR_SECONDS: f64 = 0.18e-6;

/// How far apart two cores are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Distance {
    /// They share a cache.
    Near,
    /// They do not.
    Far,
}

impl Distance {
    /// Times a cache line between `cores`, or the first two allowed, and returns their distance with
    /// the seconds of one hop. There is none unless they are two cores that this process may use.
    pub fn probe(cores: Option<[usize; 2]>) -> Option<(Distance, f64)> {
        let measurement = Measurement {
            kind: Kind::Latency,
            size: 8,
            queued: 0,
            idle_peers: 0,
            threads: 1,
            threading: Threading::Domain,
            time: Duration::from_millis(2),
            cores,
        };
        if measurement.allowed_core(0, 0).ok()? == measurement.allowed_core(1, 0).ok()? {
            return None;
        }
        // The thread that runs it gets pinned, and the processes that this one starts must not be.
        let seconds = thread::spawn(move || Limit::CacheLine.run(&measurement)).join().ok()?;
        Some((if seconds < NEAR_SECONDS { Distance::Near } else { Distance::Far }, seconds))
    }

    /// The distance that both have, if they agree.
    pub fn common(one: Option<Distance>, other: Option<Distance>) -> Option<Distance> {
        one.filter(|_| one == other)
    }

    /// What to call it.
    pub fn name(self) -> &'static str {
        match self {
            Distance::Near => "near",
            Distance::Far => "far",
        }
    }
}
