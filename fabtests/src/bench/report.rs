//! Figures, as tables and as JSON.

use serde::Serialize;
use serde_json::json;

use super::{Distance, Kind, Limit, Measurement, median};
use crate::job::{Placement, Target, Verdict};

/// One measurement of one provider.
pub struct Row {
    pub provider: String,
    pub placement: Placement,
    pub measurement: Measurement,
    /// For one operation.
    pub seconds: Option<f64>,
    /// The first measurement of the same kind and size, and the speed-up of this one over it.
    pub scaling: Option<(Measurement, f64)>,
    pub comparison: Option<Comparison>,
    /// The provider that stopped the measurement, and why.
    pub trouble: Option<(String, Verdict)>,
}

/// The seconds of one operation for a provider and for the baseline, in one round.
#[derive(Clone, Copy)]
pub struct Round {
    pub ours: f64,
    pub theirs: f64,
    /// Of the two cores, if it stayed the same.
    pub distance: Option<Distance>,
}

/// The medians of some rounds.
#[derive(Serialize)]
pub struct Summary {
    rounds: usize,
    /// Of the row's provider.
    own_seconds: f64,
    /// Of the baseline.
    seconds: f64,
    /// The median of the rounds' ratios. Above 1, the row's provider is the faster.
    pub speed_up: f64,
    /// The lowest and highest of those ratios.
    pub range: [f64; 2],
}

impl Summary {
    fn of(rounds: &[Round]) -> Option<Summary> {
        let mut ratios: Vec<_> = rounds.iter().map(|round| round.theirs / round.ours).collect();
        ratios.sort_by(f64::total_cmp);
        Some(Summary {
            rounds: rounds.len(),
            own_seconds: median(rounds.iter().map(|round| round.ours).collect())?,
            seconds: median(rounds.iter().map(|round| round.theirs).collect())?,
            range: [*ratios.first()?, *ratios.last()?],
            speed_up: median(ratios)?,
        })
    }
}

#[derive(Serialize)]
pub struct Comparison {
    pub provider: String,
    #[serde(flatten)]
    all: Summary,
    near: Option<Summary>,
    far: Option<Summary>,
    limit: Option<Limit>,
    pub limit_seconds: Option<f64>,
}

impl Comparison {
    /// There is none without a round.
    pub fn new(
        baseline: &str,
        rounds: &[Round],
        limit: Option<(Limit, f64)>,
    ) -> Option<Comparison> {
        let at = |distance| {
            let same = rounds.iter().filter(|round| round.distance == Some(distance));
            Summary::of(&same.copied().collect::<Vec<_>>())
        };
        let (limit, limit_seconds) = limit.unzip();
        Some(Comparison {
            provider: baseline.into(),
            all: Summary::of(rounds)?,
            near: at(Distance::Near),
            far: at(Distance::Far),
            limit,
            limit_seconds,
        })
    }

    /// The near rounds and the far ones, each with its name. Failing both, all the rounds.
    pub fn parts(&self) -> Vec<(Option<String>, &Summary)> {
        let parts: Vec<_> = [(Distance::Near, &self.near), (Distance::Far, &self.far)]
            .into_iter()
            .filter_map(|(distance, part)| {
                let part = part.as_ref()?;
                let name = format!("{}, {} of {}", distance.name(), part.rounds, self.all.rounds);
                Some((Some(name), part))
            })
            .collect();
        if parts.is_empty() { vec![(None, &self.all)] } else { parts }
    }

    /// How much faster than the baseline the bare hardware is. It is a median of all the rounds, so
    /// it says nothing if some were near and some far.
    pub fn limit_speed_up(&self) -> Option<f64> {
        let is_mixed = self.near.is_some() && self.far.is_some();
        self.limit_seconds.filter(|_| !is_mixed).map(|limit| self.all.seconds / limit)
    }
}

impl Row {
    pub fn new(provider: &str, placement: Placement, measurement: Measurement) -> Row {
        Row {
            provider: provider.into(),
            placement,
            measurement,
            seconds: None,
            scaling: None,
            comparison: None,
            trouble: None,
        }
    }

    pub fn failed(&self) -> bool {
        matches!(self.trouble, Some((_, Verdict::Failed(_))))
    }

    pub fn label(&self) -> String {
        let Row { measurement, placement, .. } = self;
        if placement.uses_devices() {
            format!("{measurement} [{placement}]")
        } else {
            measurement.to_string()
        }
    }

    /// `seconds` in the unit that suits the measurement.
    fn figure(&self, seconds: Option<f64>) -> String {
        let (Some(seconds), Measurement { kind, size, .. }) = (seconds, self.measurement) else {
            return "-".into();
        };
        let (value, unit) = match kind {
            Kind::Latency | Kind::MatchPosted | Kind::MatchUnexpected => (seconds * 1e6, "µs  "),
            Kind::Rate => (1e-6 / seconds, "M/s "),
            _ if kind.is_rma() && size < 1024 => (1e-6 / seconds, "M/s "),
            _ => (size as f64 * 1e-9 / seconds, "GB/s"),
        };
        let decimals = (2.0 - value.log10().floor()).clamp(0.0, 4.0) as usize;
        format!("{value:.decimals$} {unit}")
    }

    fn reason_missing(&self) -> Option<String> {
        match self.trouble.as_ref()? {
            (provider, Verdict::Failed(why)) => Some(format!("failed on {provider}: {why}")),
            (provider, Verdict::Skipped(why)) => Some(format!("skipped on {provider}: {why}")),
            (_, Verdict::Passed(_)) => None,
        }
    }
}

fn by_provider(rows: &[Row]) -> Vec<&[Row]> {
    rows.chunk_by(|a, b| a.provider == b.provider).collect()
}

/// A column for each provider.
pub fn table(rows: &[Row]) -> String {
    let providers = by_provider(rows);
    let mut lines = vec![
        [String::new()]
            .into_iter()
            .chain(providers.iter().map(|rows| rows[0].provider.clone()))
            .collect(),
    ];
    for (index, row) in providers[0].iter().enumerate() {
        let figures = providers
            .iter()
            .map(|rows| rows.get(index).map_or("-".into(), |row| row.figure(row.seconds)));
        lines.push([row.label()].into_iter().chain(figures).collect());
    }
    align(&lines)
}

/// A table for each provider, beside the baseline and the hardware.
pub fn comparison(rows: &[Row]) -> String {
    let one_table = |rows: &&[Row]| {
        let baseline = rows
            .iter()
            .find_map(|row| row.comparison.as_ref())
            .map_or("", |baseline| &baseline.provider);
        let mut lines = vec![
            ["", &rows[0].provider, baseline, "speed-up", "range", "cores", "hardware", ""]
                .map(String::from)
                .to_vec(),
        ];
        for row in *rows {
            let Some(comparison) = &row.comparison else {
                lines.push(vec![row.label(), row.figure(row.seconds)]);
                continue;
            };
            for (cores, part) in comparison.parts() {
                let mut cells = vec![
                    row.label(),
                    row.figure(Some(part.own_seconds)),
                    row.figure(Some(part.seconds)),
                    format!("{:.2}×", part.speed_up),
                    format!("{:.2} to {:.2}", part.range[0], part.range[1]),
                    cores.unwrap_or("-".into()),
                ];
                if let (Some(limit), Some(_)) = (comparison.limit, comparison.limit_speed_up()) {
                    cells.extend([row.figure(comparison.limit_seconds), limit.name().into()]);
                }
                lines.push(cells);
            }
        }
        align(&lines)
    };
    by_provider(rows).iter().map(one_table).collect::<Vec<_>>().join("\n")
}

/// Where each provider came from, and why any figure is missing.
pub fn footnotes<'a>(rows: &[Row], targets: impl Iterator<Item = &'a Target>) -> String {
    let targets: Vec<_> = targets.collect();
    let origin = |same: &[&Target]| {
        let names: Vec<_> = same.iter().map(|target| target.name.as_str()).collect();
        format!("From {}: {}.", same[0].origin, names.join(", "))
    };
    let mut notes: Vec<_> = targets.chunk_by(|a, b| a.origin == b.origin).map(origin).collect();
    notes.extend(
        rows.iter().filter_map(|row| Some(format!("{} {}", row.label(), row.reason_missing()?))),
    );
    notes.extend(rows.iter().filter_map(|row| {
        let (first, speed_up) = row.scaling?;
        Some(format!("On {}, {} is {speed_up:.2}× as fast as {first}.", row.provider, row.label()))
    }));
    let mut comparisons = rows.iter().filter_map(|row| row.comparison.as_ref());
    if comparisons.any(|each| each.near.is_some() || each.far.is_some()) {
        notes.push("Near cores share a cache, and far ones do not. Rounds in which that changed are left out.".into());
    }
    if !rows.iter().any(Row::failed) {
        notes.push("Two processes on pinned cores. The bytes received were checked.".into());
    }
    notes.join("\n")
}

pub fn json<'a>(rows: &[Row], targets: impl Iterator<Item = &'a Target>) -> String {
    let result = |row: &Row| {
        let Measurement { kind, size, queued, idle_peers, threads, threading, .. } =
            row.measurement;
        json!({
            "provider": row.provider, "kind": kind, "size": size, "queued": queued,
            "idle_peers": idle_peers, "threads": threads, "threading": threading,
            "scaling": row.scaling.map(|(_, speed_up)| speed_up),
            "memory": row.placement.memory.map(|memory| memory.to_string()),
            "seconds": row.seconds, "vs": row.comparison, "trouble": row.reason_missing(),
        })
    };
    let origins: serde_json::Map<_, _> =
        targets.map(|target| (target.name.clone(), target.origin.clone().into())).collect();
    let results: Vec<_> = rows.iter().map(result).collect();
    format!("{:#}", json!({ "version": 1, "providers": origins, "results": results }))
}

/// Sets the first column to the left and the others to the right.
fn align(lines: &[Vec<String>]) -> String {
    let width = |column: usize| {
        lines
            .iter()
            .filter_map(|cells| cells.get(column))
            .map(|cell| cell.chars().count())
            .max()
            .unwrap()
    };
    let pad = |(column, cell): (usize, &String)| match column {
        0 => format!("{cell:<0$}", width(0)),
        _ => format!("{cell:>0$}", width(column) + 3),
    };
    lines
        .iter()
        .map(|cells| {
            cells.iter().enumerate().map(pad).collect::<String>().trim_end().to_owned() + "\n"
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compare<const N: usize>(rounds: [(f64, f64, Option<Distance>); N]) -> Comparison {
        let rounds = rounds.map(|(ours, theirs, distance)| Round { ours, theirs, distance });
        Comparison::new("shm", &rounds, Some((Limit::CacheLine, 1.0))).unwrap()
    }

    #[test]
    fn the_speed_up_is_the_median_of_ratios_and_not_a_ratio_of_medians() {
        let comparison = compare([(1.0, 3.0, None), (2.0, 2.0, None), (10.0, 20.0, None)]);
        let [(None, all)] = comparison.parts()[..] else { panic!("no distance is known") };
        assert_eq!((all.speed_up, all.range), (2.0, [1.0, 3.0]));
    }

    #[test]
    fn near_and_far_rounds_are_reported_apart() {
        let [near, far] = [Distance::Near, Distance::Far].map(Some);
        let moved = Distance::common(near, far);
        let comparison =
            compare([(1.0, 0.5, near), (4.0, 8.0, far), (1.0, 9.0, moved), (4.0, 16.0, far)]);
        let parts: Vec<_> = comparison
            .parts()
            .into_iter()
            .map(|(name, part)| (name.unwrap(), part.speed_up))
            .collect();
        assert_eq!(parts, [("near, 1 of 4".into(), 0.5), ("far, 2 of 4".into(), 3.0)]);
        assert_eq!(comparison.limit_speed_up(), None);

        // The fields for all the rounds stay where released programs look for them.
        let json = json!(comparison);
        assert_eq!((&json["seconds"], &json["range"]), (&json!(8.5), &json!([0.5, 9.0])));
        assert_eq!((&json["speed_up"], &json["near"]["speed_up"]), (&json!(3.0), &json!(0.5)));
    }
}
