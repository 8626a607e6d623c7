//! `weft bench`: how fast a provider is, alone or beside another.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::common::Common;
use crate::Result;
use crate::bench::report::{self, Comparison, Round, Row};
use crate::bench::{Distance, Kind, Limit, Measurement, Threading, median, plot};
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
    /// Only say whether the two cores are near each other, sharing a cache, or far apart
    #[arg(long, conflicts_with_all = ["kinds", "list", "vs", "json", "listen", "connect"])]
    distance: bool,
    /// Message sizes, such as 8,64k,1m [default: depends on the kind]
    #[arg(short, long, value_delimiter = ',', value_parser = |text: &str| weft_fabric::settings::size(text).map_err(|like| format!("write {like}")))]
    size: Vec<usize>,
    /// How many entries wait in the queue, for the match kinds
    #[arg(long, value_name = "N", value_delimiter = ',', default_values_t = [300, 30_000])]
    queued: Vec<usize>,
    /// How many further peers each side is connected to, such as 0,64
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "0")]
    idle_peers: Vec<usize>,
    /// How many threads each side has, each with an endpoint and a queue in one domain, such as 1,4
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "1")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..), conflicts_with = "cores")]
    threads: Vec<u16>,
    /// The threading model to ask for [default: domain, or safe if --threads goes above 1]
    #[arg(long, value_name = "MODEL")]
    threading: Option<Threading>,
    #[command(flatten)]
    common: Common,
    /// Compare with this provider, in alternating rounds; near and far rounds are reported apart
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
    if options.distance {
        let (distance, seconds) =
            Distance::probe(options.cores).ok_or("it takes two cores that this process may use")?;
        let (name, microseconds) = (distance.name(), seconds * 1e6);
        return text
            .line(format!("{name}: a cache line takes {microseconds:.3} µs"))
            .map(|()| true);
    }
    let measurements = options.measurements()?;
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
            for group in measurements.chunk_by(|a, b| (a.kind, a.size) == (b.kind, b.size)) {
                bar.set_message(format!("{} {}", target.name, group[0]));
                let series = |&each| options.series(target, baseline.as_ref(), placement, each);
                rows.extend(options.measure(&mut cluster, group.iter().map(series).collect())?);
                bar.inc(group.len() as u64);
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

/// The jobs behind one row, and their times so far.
struct Series {
    row: Row,
    /// The provider, then the baseline if there is one, then the hardware limit if there is one.
    jobs: Vec<Job>,
    /// By job, and then by round.
    times: Vec<Vec<f64>>,
    /// Likewise. Each is known if the probes before and after the job agreed.
    distances: Vec<Vec<Option<Distance>>>,
    /// Whether it compares two providers between two of this host's cores.
    probes_distance: bool,
    limit: Option<Limit>,
}

impl Options {
    fn measurements(&self) -> Result<Vec<Measurement>> {
        let is_threaded = self.threads.iter().any(|&threads| threads > 1);
        let threading = match self.threading {
            Some(Threading::Domain) if is_threaded => {
                return Err("--threading domain allows only one thread".into());
            }
            Some(threading) => threading,
            None if is_threaded => Threading::Safe,
            None => Threading::Domain,
        };
        let kinds = if self.kinds.is_empty() {
            &[Kind::Latency, Kind::Rate, Kind::Bandwidth][..]
        } else {
            &self.kinds
        };
        let (time, cores) = (Duration::from_millis(self.time.into()), self.cores);
        let mut measurements = Vec::new();
        for &kind in kinds {
            let (sizes, depths): (&[usize], &[usize]) = match kind {
                Kind::Latency => (&[8, 4 * KIB, MIB], &[0]),
                Kind::Rate => (&[8], &[0]),
                Kind::Bandwidth => (&[4 * KIB, 64 * KIB, MIB], &[0]),
                Kind::Write | Kind::Read | Kind::WriteBoth | Kind::ReadBoth => {
                    (&[8, 64 * KIB, MIB], &[0])
                }
                Kind::MatchPosted | Kind::MatchUnexpected => (&[8], &self.queued),
            };
            for &size in if self.size.is_empty() { sizes } else { &self.size } {
                for &queued in depths {
                    for &idle_peers in &self.idle_peers {
                        measurements.extend(self.threads.iter().map(|&threads| Measurement {
                            kind,
                            size,
                            queued,
                            idle_peers,
                            threads: threads.into(),
                            threading,
                            time,
                            cores,
                        }));
                    }
                }
            }
        }
        Ok(measurements)
    }

    fn series(
        &self,
        target: &Target,
        baseline: Option<&Target>,
        placement: Placement,
        measurement: Measurement,
    ) -> Series {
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
        let row = Row::new(&target.name, placement, measurement);
        Series {
            row,
            times: vec![Vec::new(); jobs.len()],
            distances: vec![Vec::new(); jobs.len()],
            probes_distance: comparable && measurement.threads == 1,
            jobs,
            limit,
        }
    }

    /// Measures a group of one kind and size. Shared machines drift, so all of its jobs take
    /// turns, in reverse order every other round.
    fn measure(&self, cluster: &mut Cluster, mut group: Vec<Series>) -> Result<Vec<Row>> {
        let mut turns: Vec<_> = (group.iter().enumerate())
            .flat_map(|(index, series)| (0..series.jobs.len()).map(move |job| (index, job)))
            .collect();
        for _ in 0..self.rounds.unwrap_or(if self.vs.is_some() { 5 } else { 1 }) {
            for &(index, job) in &turns {
                let Series { row, jobs, times, distances, probes_distance, .. } = &mut group[index];
                if row.trouble.is_some() {
                    continue;
                }
                let probe = || Some(probes_distance.then(|| Distance::probe(self.cores))??.0);
                let before = probe();
                let verdict = cluster.run(jobs[job].clone())?;
                distances[job].push(Distance::common(before, probe()));
                match verdict {
                    Verdict::Passed(seconds) => times[job].push(serde_json::from_value(seconds)?),
                    trouble => row.trouble = Some((jobs[job].provider.clone(), trouble)),
                }
            }
            turns.reverse();
        }

        let (first, first_times) = (group[0].row.measurement, group[0].times[0].clone());
        let finish = |(index, Series { mut row, times, distances, limit, .. })| {
            row.seconds = median(times[0].clone());
            if index > 0 {
                let ratios = first_times.iter().zip(&times[0]).map(|(first, own)| first / own);
                row.scaling = median(ratios.collect()).map(|speed_up| (first, speed_up));
            }
            if let (Some(baseline), None) = (&self.vs, &row.trouble) {
                let limit = limit.zip(times.get(2).cloned().and_then(median));
                let round = |index: usize| Round {
                    ours: times[0][index],
                    theirs: times[1][index],
                    distance: Distance::common(distances[0][index], distances[1][index]),
                };
                let rounds: Vec<_> = (0..times[0].len()).map(round).collect();
                row.comparison = Comparison::new(baseline, &rounds, limit);
            }
            row
        };
        Ok(group.into_iter().enumerate().map(finish).collect())
    }
}
