//! The lines that show a user that Weft carries the job: one when the first endpoint of a process
//! opens, and one when each endpoint ends.

use std::fmt::Display;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::settings::Settings;

/// Where launchers put a process's rank. One that another has started comes before that other.
const RANK_VARIABLES: [&str; 7] = [
    "OMPI_COMM_WORLD_RANK",
    "PMIX_RANK",
    "PMI_RANK",
    "RANK",
    "PALS_RANKID",
    "FLUX_TASK_RANK",
    "SLURM_PROCID",
];

/// The rank of this process, if a launcher has given it one.
pub fn rank() -> Option<u32> {
    RANK_VARIABLES.into_iter().find_map(|variable| std::env::var(variable).ok()?.parse().ok())
}

/// Where the lines go.
#[derive(Clone, Copy)]
pub enum Stats {
    /// `FI_WEFT_STATS` asks for them.
    StandardError,
    /// The log level does.
    Log,
}

impl Stats {
    /// Nothing, if nobody wants the lines.
    pub fn wanted(settings: &Settings) -> Option<Self> {
        if settings.stats {
            Some(Self::StandardError)
        } else {
            log::log_enabled!(log::Level::Info).then_some(Self::Log)
        }
    }

    /// Prints the opening line, unless this process has done so.
    pub fn opened(self, description: impl Display) {
        // A forked child has a line of its own.
        static LAST_PID: AtomicU32 = AtomicU32::new(0);
        if LAST_PID.swap(std::process::id(), Relaxed) != std::process::id() {
            self.print(description);
        }
    }

    /// Prints an endpoint's closing line.
    pub(crate) fn closed(self, counters: &[(&str, u64)]) {
        let moved = counters.iter().filter(|(_, value)| *value != 0);
        let pairs: Vec<_> = moved.map(|(name, value)| format!("{name}={value}")).collect();
        self.print(if pairs.is_empty() { "no traffic".into() } else { pairs.join(" ") });
    }

    fn print(self, text: impl Display) {
        let rank = rank().map(|rank| format!(" rank={rank}")).unwrap_or_default();
        let line = format!("pid={}{rank} {text}", std::process::id());
        match self {
            // By then the libfabric that takes the log may have been unloaded.
            Self::Log if !weft_os::is_exiting() => log::info!("{line}"),
            _ => weft_os::announce(line),
        }
    }
}
