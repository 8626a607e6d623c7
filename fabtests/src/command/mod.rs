//! The `weft` command line.

mod bench;
mod common;
mod test;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::{info, job, launch, task};

/// Run jobs on Weft, and test and measure it or any other libfabric provider.
#[derive(Parser)]
#[command(name = "weft", version)]
#[command(after_help = "Exits with 0 on success, 1 if a check failed, and 2 if it could not run.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show what works on this machine, and what to do about the rest
    Info,
    /// Run a command, such as mpirun, on Weft
    Run(launch::Options),
    /// Run the conformance suite
    Test(test::Options),
    /// Measure latency, message rate and bandwidth
    Bench(bench::Options),
    /// Be one process of a test or benchmark
    #[command(hide = true)]
    Rank,
    /// Be one process of a trial by `weft info`
    #[command(hide = true, subcommand)]
    Probe(info::probe::Role),
}

/// Runs the `weft` command, with the arguments of this process.
pub fn main() -> ExitCode {
    let status = |passed| if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    let result = match Cli::parse().command {
        Command::Info => info::run().map(status),
        Command::Run(options) => launch::run(&options),
        Command::Test(options) => test::run(&options).map(status),
        Command::Bench(options) => bench::run(&options).map(status),
        Command::Rank => job::run_rank(task::run).map(|()| ExitCode::SUCCESS),
        Command::Probe(role) => Ok(info::probe::run(&role)),
    };
    result.unwrap_or_else(|error| {
        eprintln!("weft: {error}");
        ExitCode::from(2)
    })
}
