//! The rank that plans the rounds, injects the faults, and watches the workers for leaks.

use std::time::{Duration, Instant};
use std::{fmt, thread};

use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::protocol::*;
use crate::job::{Action, Rank, each};
use crate::os::Network;
use crate::text::MIB;

/// The workers up to this one are never killed, so that a leak has the whole run to show.
const LAST_SURVIVOR: usize = 2;

/// What rings and socket buffers may still add once the first rounds are over.
const MEMORY_SLACK: usize = 8 * MIB;

/// Two sides that connect to each other at once may keep a connection each, and lanes come and go.
const DESCRIPTOR_SLACK: usize = 8 + 2 * (RANKS - 2);

/// What a soak did.
#[derive(Default, Serialize, Deserialize)]
pub struct Summary {
    rounds: u32,
    kills: u32,
    exits: u32,
    stops: u32,
    cuts: u32,
    /// Why no link was cut.
    no_network: Option<String>,
    total: Totals,
    /// The most that a survivor held, in the first third of the rounds and in the last.
    memory: [usize; 2],
    descriptors: [usize; 2],
}

struct Coordinator {
    rank: Rank,
    random: Rng,
    network: Option<Network>,
    summary: Summary,
}

pub(super) fn run(rank: Rank, time: Duration) -> Summary {
    let network = match rank.job().provider.as_str() {
        "weft_shm" => Err("shared memory has no links".into()),
        _ => Network::new(HOSTS).map_err(|why| format!("that needs root: {why}")),
    };
    let summary = Summary { no_network: network.as_ref().err().cloned(), ..Default::default() };
    let random = Rng::with_seed(rank.job().seed);
    let mut coordinator = Coordinator { rank, random, network: network.ok(), summary };
    let mut peers: Vec<_> = WORKERS.map(|worker| coordinator.start_worker(worker)).collect();

    let (start, mut usages) = (Instant::now(), Vec::new());
    for number in each((0..).take_while(|&number| number < 12 || start.elapsed() < time)) {
        let fault = coordinator.choose_fault(number);
        let round = Round { number, seed: coordinator.random.u64(..), fault, peers: peers.clone() };
        usages.push(coordinator.run_round(&round));
        if let Some(victim) = fault.victim() {
            rank.act(Action::Restart, victim);
            peers[victim - 1] = coordinator.start_worker(victim);
        }
    }
    WORKERS.for_each(|worker| rank.tell(worker, None::<Round>));

    let mut summary = coordinator.summary;
    let third = usages.len() / 3;
    let thirds = [&usages[..third], &usages[usages.len() - third..]];
    let peaks = |of: fn(&Totals) -> usize| {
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

impl Coordinator {
    #[track_caller]
    fn await_status(&self, worker: usize) -> Status {
        await_message(self.rank, worker, || thread::sleep(Duration::from_millis(2)))
    }

    /// Gives a new worker its host. Messages from the process that it replaces are skipped.
    fn start_worker(&self, worker: usize) -> PeerInfo {
        self.rank.tell(worker, self.network.as_ref().map(|network| network.host(host_of(worker))));
        loop {
            if let Status::Started(info) = self.await_status(worker) {
                return info;
            }
        }
    }

    /// The first rounds have one of each kind, so that even a short soak has them all.
    fn choose_fault(&mut self, number: u32) -> InjectedFault {
        let random = &mut self.random;
        let (worker, host) = (random.usize(WORKERS), random.usize(..HOSTS));
        let victim = random.usize(LAST_SURVIVOR + 1..=*WORKERS.end());
        let moment = Duration::from_millis(random.u64(..300));
        let kind =
            [99, 10, 40, 50, 5, 0].get(number as usize).copied().unwrap_or(random.u32(..100));
        match kind {
            0..2 if self.network.is_some() => InjectedFault::Cut(host),
            2 => InjectedFault::Stop(worker, TIMEOUT + Duration::from_secs(1)),
            3..10 if self.network.is_some() => InjectedFault::BriefCut(host, moment),
            10..35 => InjectedFault::Kill(victim),
            35..50 => InjectedFault::Exit(victim),
            50..75 => InjectedFault::Stop(worker, moment),
            _ => InjectedFault::None,
        }
    }

    /// Returns what the survivors held at the end.
    fn run_round(&mut self, round: &Round) -> Vec<Totals> {
        let rank = self.rank;
        WORKERS.for_each(|worker| rank.tell(worker, Some(round)));
        WORKERS.for_each(|worker| assert!(matches!(self.await_status(worker), Status::Ready)));
        WORKERS.for_each(|worker| rank.tell(worker, ()));
        let delay = 1 << self.random.u32(8..17);
        thread::sleep(Duration::from_micros(self.random.u64(..delay)));
        self.inject(round.fault);

        let mut usage = Vec::new();
        for worker in WORKERS.filter(|&worker| round.fault.victim() != Some(worker)) {
            let Status::Done(totals) = self.await_status(worker) else {
                panic!("rank {worker} is out of step")
            };
            let total = &mut self.summary.total;
            total.operations += totals.operations;
            total.failures += totals.failures;
            total.cancels += totals.cancels;
            total.resets += totals.resets;
            total.later_endpoints += totals.later_endpoints;
            total.bytes += totals.bytes;
            usage.extend((worker <= LAST_SURVIVOR).then_some(totals));
        }
        if let (InjectedFault::Cut(host), Some(network)) = (round.fault, &self.network) {
            network.reconnect(host);
        }
        self.summary.rounds += 1;
        usage
    }

    fn inject(&mut self, fault: InjectedFault) {
        match (fault, &self.network) {
            (InjectedFault::Kill(victim), _) => {
                self.rank.act(Action::Kill, victim);
                self.summary.kills += 1;
            }
            (InjectedFault::Exit(_), _) => self.summary.exits += 1,
            (InjectedFault::Stop(worker, time), _) => {
                self.rank.act(Action::Stop, worker);
                thread::sleep(time);
                self.rank.act(Action::Resume, worker);
                self.summary.stops += 1;
            }
            (InjectedFault::BriefCut(host, time), Some(network)) => {
                let start = Instant::now();
                network.cut(host);
                thread::sleep(time);
                network.reconnect(host);
                let lasted = start.elapsed();
                assert!(
                    lasted < TIMEOUT / 3,
                    "this machine is too busy: a cut of {time:?} lasted {lasted:?}"
                );
                self.summary.cuts += 1;
            }
            (InjectedFault::Cut(host), Some(network)) => {
                network.cut(host);
                self.summary.cuts += 1;
            }
            _ => {}
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Summary { rounds, kills, exits, stops, cuts, total, memory, descriptors, .. } = self;
        write!(f, "  {rounds} rounds with {kills} kills, {exits} exits, {stops} stops and ")?;
        match &self.no_network {
            Some(why) => writeln!(f, "no cuts ({why})")?,
            None => writeln!(f, "{cuts} cuts")?,
        }
        let Totals { operations, failures, cancels, resets, later_endpoints, bytes, .. } = total;
        let moved = bytes / MIB as u64;
        writeln!(
            f,
            "  {operations} operations checked {moved} MiB; {failures} failed with a lost peer"
        )?;
        writeln!(
            f,
            "  {resets} connections reset; {cancels} sends cancelled; {later_endpoints} endpoints opened under a sleeper"
        )?;
        let ([early, late], [few, many]) =
            (memory.map(|bytes| bytes as f64 / MIB as f64), descriptors);
        write!(f, "  first third to last: {early:.1} to {late:.1} MiB, {few} to {many} descriptors")
    }
}
