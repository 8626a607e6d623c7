//! The `weft` command line.

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use weft_fabtests::{bench, job, suite};

/// Test and measure Weft, or any other libfabric provider.
#[derive(Parser)]
#[command(name = "weft", version)]
#[command(after_help = "Exits with 0 on success, 1 if a check failed, and 2 if it could not run.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the conformance suite
    Test(suite::Options),
    /// Measure latency, message rate and bandwidth
    Bench(bench::Options),
    /// Be one process of a test or benchmark
    #[command(hide = true)]
    Rank,
}

fn main() -> ExitCode {
    let passed = match Cli::parse().command {
        Command::Test(options) => suite::run(&options),
        Command::Bench(options) => bench::run(&options),
        Command::Rank => job::be_a_rank().map(|()| true),
    };
    match passed {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("weft: {error}");
            ExitCode::from(2)
        }
    }
}
