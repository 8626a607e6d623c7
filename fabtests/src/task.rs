//! The things that a rank can be started to do.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::bench::{Limit, Measurement};
use crate::job::{Job, Rank};
use crate::{soak, suite};

/// The work of one job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Task {
    /// Opens an endpoint for the job's memory, and says where the provider was found.
    Probe,
    /// Runs the conformance case of this name.
    Case(String),
    /// Soaks a provider for about this long.
    Soak(Duration),
    /// Times a provider.
    Measure(Measurement),
    /// Times the hardware alone.
    Limit(Limit, Measurement),
}

fn task_of(job: &Job) -> serde_json::Result<Task> {
    Task::deserialize(&job.task)
}

/// Does this rank's part of its job's task, and returns its result.
pub fn run(rank: Rank) -> Value {
    match task_of(rank.job()).expect("no such task") {
        Task::Probe => {
            if let Err(error) = rank.memory().probe() {
                rank.skip(error);
            }
            rank.open(libfabric_sys::FI_MSG);
            rank.provider().to_string().into()
        }
        Task::Case(name) => {
            (suite::find(&name).expect("no such case").script)(rank);
            Value::Null
        }
        Task::Soak(time) => soak::run(rank, time),
        Task::Measure(measurement) => measurement.run(rank).into(),
        Task::Limit(limit, measurement) => limit.run(&measurement).into(),
    }
}

/// The extra variables that one rank of `job` starts with.
pub fn environment(job: &Job, rank: usize) -> Vec<(&'static str, &'static str)> {
    match task_of(job) {
        Ok(Task::Case(name)) => {
            // A case must not depend on how many cores the machine has. Its own setting comes later.
            const THREADS: &str = "FI_WEFT_TCP_THREADS";
            let no_threads = std::env::var_os(THREADS).is_none().then_some((THREADS, "0"));
            let own = suite::find(&name).map(|case| (case.environment)(rank));
            no_threads.into_iter().chain(own.into_iter().flatten()).collect()
        }
        Ok(Task::Soak(_)) => soak::ENVIRONMENT.into(),
        _ => Vec::new(),
    }
}
