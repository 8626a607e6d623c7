//! `weft test`: choosing cases, running them and reporting.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Args;

use super::common::Common;
use crate::api::is_weft;
use crate::job::{self, Cluster, Job, Placement, Target, Verdict};
use crate::output::{Output, progress_bar};
use crate::suite::report::{self, Record, Totals};
use crate::suite::{self, Case};
use crate::task::{self, Task};
use crate::{Result, soak};

/// The command line of `weft test`.
#[derive(Args)]
pub struct Options {
    /// Run only the cases whose names contain one of these
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
    /// Leave out the cases whose names contain this; repeat for more
    #[arg(long, value_name = "FILTER")]
    skip: Vec<String>,
    /// Name the cases instead of running them
    #[arg(long)]
    list: bool,
    /// Include the cases that take long or need much memory
    #[arg(long)]
    slow: bool,
    /// Instead of the cases, run random traffic among eight processes that get killed, stopped
    /// and, given root, cut off; for this long on each provider
    #[arg(long, value_name = "SECONDS", num_args = 0..=1, default_missing_value = "600")]
    #[arg(conflicts_with_all = ["filters", "skip", "list", "slow", "timeout", "connect", "memory"])]
    soak: Option<u32>,
    #[command(flatten)]
    common: Common,
    /// Give each case this long, instead of its own deadline
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    timeout: Option<u32>,
    /// Vary the cases that choose at random
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Print a line for the cases that pass, too
    #[arg(short, long)]
    verbose: bool,
    /// Write the results as JUnit XML; - is standard output
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Write the results as JSON; - is standard output
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

/// Runs the command, and returns whether nothing failed.
pub fn run(options: &Options) -> Result<bool> {
    let common = &options.common;
    if let Some(address) = &common.listen {
        return job::serve(address, task::environment).map(|()| true);
    }
    let mut text =
        Output::for_people(Output::is_stdout(&options.json) || Output::is_stdout(&options.junit));
    let cases = options.cases()?;
    if options.list {
        return cases.iter().try_for_each(|case| text.line(case.name())).map(|()| true);
    }
    let (mut junit, mut json) = (Output::create(&options.junit)?, Output::create(&options.json)?);
    let mut cluster = Cluster::new(common.connect.as_deref(), task::environment)?;
    let runs: Vec<_> = (common.placements().into_iter())
        .flat_map(|placement| cases.iter().map(move |&case| (case, placement)))
        .filter(|(case, placement)| case.suits(*placement))
        .collect();
    if runs.is_empty() {
        Err("these cases need GPU memory; name a kind with --memory")?;
    }

    let mut records = Vec::new();
    // Whatever slows the cases down, such as valgrind, slows the opening of a provider as much.
    let open_timeout = options.timeout().unwrap_or_default().max(Job::DEADLINE);
    for target in common.targets(&mut cluster, open_timeout)? {
        text.line(format_args!("{}, from {}", target.name, target.origin))?;
        if let Some(seconds) = options.soak {
            records.push(options.soak(&mut cluster, &target, seconds, &mut text)?);
            continue;
        }
        let (bar, first, start) = (progress_bar(runs.len()), records.len(), Instant::now());
        for &(case, placement) in &runs {
            let name = if placement.uses_devices() {
                format!("{} [{placement}]", case.name())
            } else {
                case.name()
            };
            bar.set_message(name.clone());
            let start = Instant::now();
            let verdict = match case.exemption(&target.name) {
                Some(why) => Verdict::Skipped(why.into()),
                None => cluster.run(options.job(case, &target, placement))?,
            };
            let record = Record::new(&target, name, verdict, start.elapsed());
            if options.verbose || !record.passed() {
                bar.suspend(|| text.line(&record))?;
            }
            records.push(record);
            bar.inc(1);
        }
        bar.finish_and_clear();
        let totals = Totals::of(&records[first..]);
        text.line(format_args!(
            "  {} of {} passed in {:.1} s\n",
            totals.passed,
            runs.len(),
            start.elapsed().as_secs_f64()
        ))?;
    }

    junit.line(report::junit(&records))?;
    json.line(report::json(&records))?;
    let totals = Totals::of(&records);
    text.line(&totals)?;
    Ok(totals.failed == 0)
}

impl Options {
    fn timeout(&self) -> Option<Duration> {
        self.timeout.map(|seconds| Duration::from_secs(seconds.into()))
    }

    fn cases(&self) -> Result<Vec<&'static Case>> {
        let matches =
            |case: &Case, filters: &[String]| filters.iter().any(|filter| case.matches(filter));
        let available = || suite::all().filter(|case| self.slow || !case.slow);
        if let Some(filter) =
            self.filters.iter().find(|&filter| !available().any(|case| case.matches(filter)))
        {
            Err(format!("no case matches {filter:?}; see --list and --slow"))?;
        }
        let wanted = |case: &&Case| {
            (self.filters.is_empty() || matches(case, &self.filters)) && !matches(case, &self.skip)
        };
        let cases: Vec<_> = available().filter(wanted).collect();
        if cases.is_empty() { Err("--skip leaves no case to run".into()) } else { Ok(cases) }
    }

    fn soak(
        &self,
        cluster: &mut Cluster,
        target: &Target,
        seconds: u32,
        text: &mut Output,
    ) -> Result<Record> {
        let (time, start) = (Duration::from_secs(seconds.into()), Instant::now());
        let job = Job {
            ranks: soak::RANKS,
            deadline: time + 2 * soak::ROUND_TIMEOUT,
            seed: self.seed,
            ..target.job(Task::Soak(time))
        };
        let verdict = match is_weft(&target.name) {
            true => cluster.run(job)?,
            false => Verdict::Skipped("a promise of Weft's own".into()),
        };
        if let Verdict::Passed(summary) = &verdict {
            text.line(serde_json::from_value::<soak::Summary>(summary.clone())?)?;
        }
        let record =
            Record::new(target, format!("soak/seed_{}", self.seed), verdict, start.elapsed());
        text.line(format_args!("{record}\n"))?;
        Ok(record)
    }

    fn job(&self, case: &Case, target: &Target, placement: Placement) -> Job {
        Job {
            ranks: case.ranks,
            placement,
            two_hosts: !case.one_host,
            deadline: self.timeout().unwrap_or(case.deadline),
            seed: self.seed,
            ..target.job(Task::Case(case.name()))
        }
    }
}
