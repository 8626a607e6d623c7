//! `weft bench`: how fast a provider is, alone or beside another.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::common::Common;
use crate::Result;
use crate::bench::report::{self, Comparison, Row};
use crate::bench::{Kind, Limit, Measurement, median, plot};
use crate::job::{self, Cluster, Job, Placement, Target, Verdict};
use crate::output::{Output, progress_bar};
use crate::task::{self, Task};
use crate::text::{KIB, MIB};

/// The command line of `weft bench`.
#[derive(Args)]
pub struct Options {
    /// What to measure [default: latency rate bandwidth]
    #[arg(value_name = "KIND")]
    kinds: Vec<Kind>,
    /// Name the measurements instead of making them
    #[arg(long)]
    list: bool,
    /// Message sizes, such as 8,64k,1m [default: depends on the kind]
    #[arg(short, long, value_delimiter = ',', value_parser = |text: &str| weft_fabric::settings::size(text).map_err(|like| format!("write {like}")))]
    size: Vec<usize>,
    /// How many entries wait in the queue, for the match kinds
    #[arg(long, value_name = "N", value_delimiter = ',', default_values_t = [300, 30_000])]
    queued: Vec<usize>,
    #[command(flatten)]
    common: Common,
    /// Compare with this provider, in alternating rounds
    #[arg(long, value_name = "NAME")]
    vs: Option<String>,
    /// How often to repeat each measurement [default: 1, or 5 with --vs]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    rounds: Option<u16>,
    /// How long to time each round, in milliseconds
    #[arg(long, value_name = "MS", default_value_t = 100)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    time: u32,
    /// The cores of the two processes [default: the first two allowed]
    #[arg(long, value_name = "A,B", value_parser = parse_cores)]
    cores: Option<[usize; 2]>,
    /// Write the results as JSON; - is standard output
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Plot the comparison as SVG; - is standard output
    #[arg(long, value_name = "FILE", requires = "vs")]
    svg: Option<PathBuf>,
}

fn parse_cores(text: &str) -> std::result::Result<[usize; 2], &'static str> {
    let pair = || text.split_once(',').and_then(|(a, b)| Some([a.parse().ok()?, b.parse().ok()?]));
    pair().ok_or("name two cores, such as 0,2")
}

/// Runs the command, and returns whether every measurement that applies was made and checked.
pub fn run(options: &Options) -> Result<bool> {
    let common = &options.common;
    if let Some(address) = &common.listen {
        return job::serve(address, task::environment).map(|()| true);
    }
    let mut text =
        Output::for_people(Output::is_stdout(&options.json) || Output::is_stdout(&options.svg));
    let measurements = options.measurements();
    if options.list {
        return measurements
            .iter()
            .try_for_each(|measurement| text.line(measurement))
            .map(|()| true);
    }
    let (mut json, mut svg) = (Output::create(&options.json)?, Output::create(&options.svg)?);
    let mut cluster = Cluster::new(common.connect.as_deref(), task::environment)?;
    let mut targets = common.targets(&mut cluster, Job::DEADLINE)?;
    let baseline = options
        .vs
        .as_ref()
        .map(|name| common.find(&mut cluster, name, Job::DEADLINE))
        .transpose()?;
    if baseline.is_some() && common.providers.is_empty() {
        targets.truncate(1);
    }

    let placements: Vec<_> =
        common.placements().into_iter().filter(|placement| placement.descriptors).collect();
    let bar = progress_bar(targets.len() * placements.len() * measurements.len());
    let mut rows = Vec::new();
    for target in &targets {
        for &placement in &placements {
            for &measurement in &measurements {
                bar.set_message(format!("{} {measurement}", target.name));
                rows.push(options.measure(
                    &mut cluster,
                    target,
                    baseline.as_ref(),
                    placement,
                    measurement,
                )?);
                bar.inc(1);
            }
        }
    }
    bar.finish_and_clear();

    text.line(if baseline.is_some() { report::comparison(&rows) } else { report::table(&rows) })?;
    text.line(report::footnotes(&rows, targets.iter().chain(&baseline)))?;
    json.line(report::json(&rows, targets.iter().chain(&baseline)))?;
    svg.line(plot::svg(&rows))?;
    Ok(!rows.iter().any(Row::failed))
}

impl Options {
    fn measurements(&self) -> Vec<Measurement> {
        let kinds = if self.kinds.is_empty() {
            &[Kind::Latency, Kind::Rate, Kind::Bandwidth][..]
        } else {
            &self.kinds
        };
        let mut measurements = Vec::new();
        for &kind in kinds {
            let (sizes, depths): (&[usize], &[usize]) = match kind {
                Kind::Latency => (&[8, 4 * KIB, MIB], &[0]),
                Kind::Rate => (&[8], &[0]),
                Kind::Bandwidth => (&[4 * KIB, 64 * KIB, MIB], &[0]),
                Kind::Write | Kind::Read => (&[8, 64 * KIB, MIB], &[0]),
                Kind::MatchPosted | Kind::MatchUnexpected => (&[8], &self.queued),
            };
            for &size in if self.size.is_empty() { sizes } else { &self.size } {
                let (time, cores) = (Duration::from_millis(self.time.into()), self.cores);
                measurements.extend(depths.iter().map(|&queued| Measurement {
                    kind,
                    size,
                    queued,
                    time,
                    cores,
                }));
            }
        }
        measurements
    }

    /// Shared machines drift, so the providers take turns, in reverse order every other round.
    fn measure(
        &self,
        cluster: &mut Cluster,
        target: &Target,
        baseline: Option<&Target>,
        placement: Placement,
        measurement: Measurement,
    ) -> Result<Row> {
        let deadline =
            Duration::from_secs(10 + (measurement.size / MIB) as u64) + 4 * measurement.time;
        let job = |task, target: &Target| Job { placement, deadline, ..target.job(task) };
        let mut jobs = vec![job(Task::Measure(measurement), target)];
        jobs.extend(baseline.map(|baseline| job(Task::Measure(measurement), baseline)));
        let comparable =
            self.vs.is_some() && self.common.connect.is_none() && !placement.uses_devices();
        let limit = Limit::of(&target.name, &measurement).filter(|_| comparable);
        jobs.extend(
            limit.map(|limit| Job { ranks: 1, ..job(Task::Limit(limit, measurement), target) }),
        );

        let mut row = Row::new(&target.name, placement, measurement);
        let mut times = vec![Vec::new(); jobs.len()];
        let rounds = self.rounds.unwrap_or(if self.vs.is_some() { 5 } else { 1 });
        'rounds: for round in 0..rounds {
            let mut turns: Vec<_> = jobs.iter().zip(&mut times).collect();
            if round % 2 == 1 {
                turns.reverse();
            }
            for (job, times) in turns {
                match cluster.run(job.clone())? {
                    Verdict::Passed(seconds) => times.push(serde_json::from_value(seconds)?),
                    trouble => {
                        row.trouble = Some((job.provider.clone(), trouble));
                        break 'rounds;
                    }
                }
            }
        }

        row.seconds = median(times[0].clone());
        if let (Some(baseline), None) = (&self.vs, &row.trouble) {
            row.comparison = Some(Comparison::new(
                baseline,
                &times[0],
                &times[1],
                limit.zip(times.get(2).cloned().and_then(median)),
            ));
        }
        Ok(row)
    }
}
