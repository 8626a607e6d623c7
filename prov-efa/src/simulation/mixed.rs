//! Seeded runs of mixed traffic, in which every operation must end once, and rightly.

use std::collections::VecDeque;

use weft_fabric::atomic::{Atomic, Datatype, Op};
use weft_fabric::{Action, Cause, CompletionLevel, Header, RmaIov};

use super::network::FaultModel;
use super::pattern;
use super::world::{Memory, World};
use crate::packet::Features;
use crate::protocol::Rules;

const NODES: usize = 3;

/// Something that an operation must have brought about by its end.
struct Expectation {
    context: usize,
    outcome: Result<(), Cause>,
    bytes: Option<(Memory, Vec<u8>)>,
    data: Option<u64>,
}

/// A message that has been sent, and has no receive yet.
struct Unreceived {
    from: usize,
    to: usize,
    header: Header,
    bytes: Vec<u8>,
}

struct Traffic {
    world: World,
    longest: usize,
    /// Whether a refusal reaches the initiator.
    refusals: bool,
    expectations: Vec<Expectation>,
    unreceived: [VecDeque<Unreceived>; 2],
    /// How many atomics each node has sent to each.
    increments: [[u64; NODES]; NODES],
    next_key: u64,
}

impl Traffic {
    fn run(mut world: World, operations: usize, longest: usize, refusals: bool) -> World {
        let counters = world.memory(vec![0; 8 * NODES * NODES]);
        let counters = world.buffer(counters);
        world.open_region(counters, 0);
        let (expectations, unreceived, increments) = Default::default();
        let mut traffic =
            Self { world, longest, refusals, expectations, unreceived, increments, next_key: 1 };
        for _ in 0..operations {
            traffic.start_something();
            for _ in 0..traffic.world.random.usize(..3) {
                traffic.world.step(10);
                traffic.check();
            }
        }
        while traffic.receive(0) || traffic.receive(1) {}
        while let Some(next) = traffic.expectations.first() {
            traffic.world.finish([next.context]);
            traffic.check();
        }
        traffic.world
    }

    fn start_something(&mut self) {
        let random = &mut self.world.random;
        let (from, to, seed) = (random.usize(..NODES), random.usize(..NODES), random.u64(..));
        let len = random.usize(..=self.longest) >> random.usize(..12).saturating_sub(3);
        let (bytes, data) = (pattern(seed, len), random.bool().then_some(seed));
        match random.u8(..10) {
            0..4 => self.send(from, to, bytes, data),
            4..7 => _ = self.receive(seed as usize % 2),
            7 => self.write_or_read(from, to, bytes, true),
            8 => self.write_or_read(from, to, bytes, false),
            _ => self.increment(from, to),
        }
    }

    fn post(
        &mut self,
        [from, to]: [usize; 2],
        action: Action,
        local: Memory,
        outcome: Result<(), Cause>,
        bytes: Option<(Memory, Vec<u8>)>,
    ) {
        let buffer = self.world.buffer(local);
        let context = self.world.post(from, to, action, buffer);
        self.expectations.push(Expectation { context, outcome, bytes, data: None });
    }

    fn send(&mut self, from: usize, to: usize, bytes: Vec<u8>, data: Option<u64>) {
        let header = Header { tag: self.world.random.bool().then_some(7), data };
        let levels = [
            CompletionLevel::Inject,
            CompletionLevel::Inject,
            CompletionLevel::Transmit,
            CompletionLevel::Delivery,
            CompletionLevel::Match,
        ];
        let (level, source) =
            (levels[self.world.random.usize(..levels.len())], self.world.memory(bytes.clone()));
        self.post([from, to], Action::Send { header, level }, source, Ok(()), None);
        self.unreceived[usize::from(header.tag.is_some())].push_back(Unreceived {
            from,
            to,
            header,
            bytes,
        });
    }

    /// Posts the receive for the oldest message of a kind, now and then with too little room.
    fn receive(&mut self, tagged: usize) -> bool {
        let Some(Unreceived { from, to, header, mut bytes }) = self.unreceived[tagged].pop_front()
        else {
            return false;
        };
        let len = bytes.len();
        if self.world.random.u8(..8) == 0 {
            bytes.truncate(self.world.random.usize(..=len));
        }
        let memory = self.world.memory(vec![0; bytes.len()]);
        let buffer = self.world.buffer(memory);
        let context = self.world.receive(from, to, header.tag, buffer);
        let outcome = if bytes.len() < len { Err(Cause::Truncated) } else { Ok(()) };
        self.expectations.push(Expectation {
            context,
            outcome,
            bytes: Some((memory, bytes)),
            data: header.data,
        });
        true
    }

    fn write_or_read(&mut self, from: usize, to: usize, bytes: Vec<u8>, writes: bool) {
        let (len, key) = (bytes.len(), self.next_key);
        self.next_key += 1;
        let (source, sink) = (self.world.memory(bytes.clone()), self.world.memory(vec![0; len]));
        let region = self.world.buffer(if writes { sink } else { source });
        let is_denied = self.refusals && len > 0 && self.world.random.u8(..8) == 0;
        if !is_denied {
            self.world.open_region(region, key);
        }
        let cut = self.world.random.usize(..=len);
        let rma_iovs = [RmaIov::new(0, cut, key), RmaIov::new(cut as u64, len - cut, key)]
            .into_iter()
            .collect();
        let (action, local) = if writes {
            (Action::Write { rma_iovs, data: None }, source)
        } else {
            (Action::Read { rma_iovs }, sink)
        };
        let (outcome, bytes) =
            if is_denied { (Err(Cause::Denied), vec![0; len]) } else { (Ok(()), bytes) };
        self.post([from, to], action, local, outcome, Some((sink, bytes)));
    }

    /// Adds one to a counter of this pair. The old value shows that atomics keep their order.
    fn increment(&mut self, from: usize, to: usize) {
        let (fetches, before) = (self.world.random.bool(), self.increments[from][to]);
        self.increments[from][to] += 1;
        let atomic = Atomic::new(Datatype::U64, Op::Sum, fetches).unwrap();
        let rma_iovs = [RmaIov::new(8 * (from * NODES + to) as u64, 8, 0)].into();
        let action =
            Action::Atomic { rma_iovs, atomic, operands: 1u64.to_ne_bytes().into(), data: None };
        let old = self.world.memory(vec![0xff; if fetches { 8 } else { 0 }]);
        self.post(
            [from, to],
            action,
            old,
            Ok(()),
            fetches.then(|| (old, before.to_ne_bytes().into())),
        );
    }

    fn check(&mut self) {
        self.expectations.retain(|Expectation { context, outcome, bytes, data }| {
            let Some((completion, found)) = self.world.ended.get(context) else { return true };
            assert_eq!(
                (found, completion.data),
                (outcome, data.unwrap_or(0)),
                "operation {context}"
            );
            assert!(
                bytes.as_ref().is_none_or(|(memory, bytes)| self.world.bytes(*memory) == bytes),
                "operation {context} has wrong bytes"
            );
            false
        });
    }
}

/// Thresholds low enough for short messages to take every protocol.
fn small_rules(random: &mut fastrand::Rng, longest: usize) -> Rules {
    let mut rules = Rules { first_msg_id: u32::MAX - random.u32(..8), ..Rules::default() };
    rules.host.max_medium = random.usize(..longest / 2);
    (rules.host.min_read, rules.host.min_read_write) =
        (random.usize(1..longest), random.usize(1..longest));
    rules.host.runt_budget = random.usize(..longest) * random.usize(..2);
    rules
}

fn seeds(quick: u64) -> std::ops::Range<u64> {
    0..std::env::var("WEFT_SIMULATIONS")
        .map_or(quick, |count| count.parse().expect("WEFT_SIMULATIONS is a number"))
}

/// Runs every seed, and checks that between them they have moved each of `counters`.
fn cover(
    seeds: std::ops::Range<u64>,
    counters: &[&str],
    run: impl Fn(u64, &mut fastrand::Rng) -> World,
) {
    let mut unmoved = counters.to_vec();
    for seed in seeds {
        let world = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            run(seed, &mut fastrand::Rng::with_seed(!seed))
        }));
        let world = world.unwrap_or_else(|_| panic!("seed {seed} has failed"));
        unmoved.retain(|name| (0..NODES).all(|node| world.counter(node, name) == 0));
    }
    assert_eq!(unmoved, [""; 0]);
}

#[test]
fn on_the_simulated_device() {
    let counters = [
        "efa_eager",
        "efa_medium",
        "efa_long_cts",
        "efa_long_read",
        "efa_runt_read",
        "efa_read_nacks",
        "efa_reordered",
        "efa_not_ready",
    ];
    cover(seeds(300), &counters, |seed, random| {
        let faults = FaultModel {
            delay: 1 << random.u32(..10),
            not_ready: random.u8(..30) * random.u8(..2),
            unregistrable: random.u8(..50),
            mtu: random.usize(400..3000),
            window: random.usize(500..8000),
            reads: random.u8(..4) > 0,
            reaches_gpus: false,
        };
        let mut rules = small_rules(random, 20_000);
        rules.withheld.set(Features::WEFT, random.u8(..4) == 0);
        let world = World::simulated(NODES, faults, rules, 1 << random.u32(15..24), seed);
        Traffic::run(world, 150, 20_000, rules.withheld.is_empty())
    });
}

#[test]
fn over_udp_that_loses_repeats_and_reorders() {
    let counters = [
        "efa_medium",
        "efa_long_cts",
        "efa_long_read",
        "efa_runt_read",
        "efa_reordered",
        "efa_udp_retransmissions",
    ];
    cover(0..seeds(300).end / 20, &counters, |seed, random| {
        let (mtu, rules) =
            ([600, 1500, 9000, 65536][seed as usize % 4], small_rules(random, 200_000));
        let world =
            World::over_udp(NODES, mtu, random.u8(..20), rules, 1 << random.u32(15..24), seed);
        Traffic::run(world, 150, 200_000, true)
    });
}
