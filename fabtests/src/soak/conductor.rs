//! The rank that plans the rounds, does the harm, and watches what the workers hold.

use std::time::{Duration, Instant};
use std::{fmt, thread};

use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::*;
use crate::job::{Action, each};
use crate::os::Network;
use crate::text::MIB;

/// The workers up to this one are never killed, so that a leak has the whole run to show.
const LAST_SURVIVOR: usize = 2;

/// What rings and socket buffers may still add once the first rounds are over.
const MEMORY_SLACK: usize = 8 * MIB;

/// Two sides that call each other at once may keep a connection each.
const DESCRIPTOR_SLACK: usize = 8;

/// What a soak did.
#[derive(Default, Serialize, Deserialize)]
pub struct Summary {
    rounds: u32,
    kills: u32,
    stops: u32,
    cuts: u32,
    /// Why no link was cut.
    no_network: Option<String>,
    total: Tally,
    /// The most that a survivor held, in the first third of the rounds and in the last.
    memory: [usize; 2],
    descriptors: [usize; 2],
}

struct Conductor {
    rank: Rank,
    random: Rng,
    network: Option<Network>,
    summary: Summary,
}

pub(super) fn conduct(rank: Rank, time: Duration) -> Summary {
    let network = match rank.job().provider.as_str() {
        "weft_shm" => Err("shared memory has no links".into()),
        _ => Network::new(HOSTS).map_err(|why| format!("that needs root: {why}")),
    };
    let summary = Summary { no_network: network.as_ref().err().cloned(), ..Default::default() };
    let random = Rng::with_seed(rank.job().seed);
    let mut conductor = Conductor { rank, random, network: network.ok(), summary };
    let mut cards: Vec<_> = WORKERS.map(|worker| conductor.welcome(worker)).collect();

    let (start, mut holdings) = (Instant::now(), Vec::new());
    for number in each((0..).take_while(|&number| number < 12 || start.elapsed() < time)) {
        let harm = conductor.choose_harm(number);
        let round = Round { number, seed: conductor.random.u64(..), harm, cards: cards.clone() };
        holdings.push(conductor.play(&round));
        if let Harm::Kill(victim) = harm {
            rank.act(Action::Restart, victim);
            cards[victim - 1] = conductor.welcome(victim);
        }
    }
    WORKERS.for_each(|worker| rank.tell(worker, None::<Round>));

    let mut summary = conductor.summary;
    let third = holdings.len() / 3;
    let thirds = [&holdings[..third], &holdings[holdings.len() - third..]];
    let peaks = |of: fn(&Tally) -> usize| {
        thirds.map(|rounds| rounds.iter().flatten().map(of).max().unwrap_or(0))
    };
    (summary.memory, summary.descriptors) = (peaks(|t| t.memory), peaks(|t| t.descriptors));
    assert!(
        summary.memory[1] <= summary.memory[0] + MEMORY_SLACK
            && summary.descriptors[1] <= summary.descriptors[0] + DESCRIPTOR_SLACK,
        "the survivors grew\n{summary}"
    );
    summary
}

impl Conductor {
    #[track_caller]
    fn news(&self, worker: usize) -> News {
        await_word(self.rank, worker, || thread::sleep(Duration::from_millis(2)))
    }

    /// Gives a new worker its host. Whatever its last life said is skipped.
    fn welcome(&self, worker: usize) -> Card {
        self.rank.tell(worker, self.network.as_ref().map(|network| network.host(host_of(worker))));
        loop {
            if let News::Born(card) = self.news(worker) {
                return card;
            }
        }
    }

    /// The first rounds have one of each kind, so that even a short soak has them all.
    fn choose_harm(&mut self, number: u32) -> Harm {
        let random = &mut self.random;
        let (worker, host) = (random.usize(WORKERS), random.usize(..HOSTS));
        let victim = random.usize(LAST_SURVIVOR + 1..=*WORKERS.end());
        let moment = Duration::from_millis(random.u64(..300));
        let kind = [99, 10, 50, 5, 0].get(number as usize).copied().unwrap_or(random.u32(..100));
        match kind {
            0..2 if self.network.is_some() => Harm::Cut(host),
            2 => Harm::Stop(worker, TIMEOUT + Duration::from_secs(1)),
            3..10 if self.network.is_some() => Harm::Glitch(host, moment),
            10..50 => Harm::Kill(victim),
            50..75 => Harm::Stop(worker, moment),
            _ => Harm::None,
        }
    }

    /// Returns what the survivors held at the end.
    fn play(&mut self, round: &Round) -> Vec<Tally> {
        let rank = self.rank;
        WORKERS.for_each(|worker| rank.tell(worker, Some(round)));
        WORKERS.for_each(|worker| assert!(matches!(self.news(worker), News::Ready)));
        WORKERS.for_each(|worker| rank.tell(worker, ()));
        let delay = 1 << self.random.u32(8..17);
        thread::sleep(Duration::from_micros(self.random.u64(..delay)));
        self.do_harm(round.harm);

        let mut held = Vec::new();
        for worker in WORKERS.filter(|&worker| !matches!(round.harm, Harm::Kill(v) if v == worker))
        {
            let News::Done(tally) = self.news(worker) else {
                panic!("rank {worker} is out of step")
            };
            let total = &mut self.summary.total;
            total.operations += tally.operations;
            total.failures += tally.failures;
            total.bytes += tally.bytes;
            held.extend((worker <= LAST_SURVIVOR).then_some(tally));
        }
        if let (Harm::Cut(host), Some(network)) = (round.harm, &self.network) {
            network.mend(host);
        }
        self.summary.rounds += 1;
        held
    }

    fn do_harm(&mut self, harm: Harm) {
        match (harm, &self.network) {
            (Harm::Kill(victim), _) => {
                self.rank.act(Action::Kill, victim);
                self.summary.kills += 1;
            }
            (Harm::Stop(worker, time), _) => {
                self.rank.act(Action::Stop, worker);
                thread::sleep(time);
                self.rank.act(Action::Resume, worker);
                self.summary.stops += 1;
            }
            (Harm::Glitch(host, time), Some(network)) => {
                let start = Instant::now();
                network.cut(host);
                thread::sleep(time);
                network.mend(host);
                let lasted = start.elapsed();
                assert!(
                    lasted < TIMEOUT / 3,
                    "this machine is too busy: a cut of {time:?} lasted {lasted:?}"
                );
                self.summary.cuts += 1;
            }
            (Harm::Cut(host), Some(network)) => {
                network.cut(host);
                self.summary.cuts += 1;
            }
            _ => {}
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Summary { rounds, kills, stops, cuts, total, memory, descriptors, .. } = self;
        write!(f, "  {rounds} rounds with {kills} kills, {stops} stops and ")?;
        match &self.no_network {
            Some(why) => writeln!(f, "no cuts ({why})")?,
            None => writeln!(f, "{cuts} cuts")?,
        }
        let Tally { operations, failures, bytes, .. } = total;
        let moved = bytes / MIB as u64;
        writeln!(
            f,
            "  {operations} operations checked {moved} MiB; {failures} failed with a lost peer"
        )?;
        let ([early, late], [few, many]) =
            (memory.map(|bytes| bytes as f64 / MIB as f64), descriptors);
        write!(f, "  first third to last: {early:.1} to {late:.1} MiB, {few} to {many} descriptors")
    }
}
