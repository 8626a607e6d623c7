//! One measurement. It reads the clock once a batch, and checks the bytes before and after.

use std::ops::Range;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, Scope};
use std::time::Instant;

use libfabric_sys::*;

use super::measurement::pin;
use super::side::{Side, WINDOW};
use super::{Kind, Measurement, Threading, idle};
use crate::api::Buffer;
use crate::job::Rank;
use crate::node::{Exposed, Node, Setup};
use crate::text::MIB;

/// What every thread of a rank does next.
#[derive(Clone, Copy)]
enum Step {
    /// Runs the timed loop this many times.
    Batch(u64),
    /// Checks and clears what it has received.
    Check,
}

/// One thread's endpoint and buffers.
struct Stream<'a> {
    measurement: &'a Measurement,
    node: &'a Node,
    source: Buffer,
    sink: Buffer,
    exposed: Option<Exposed>,
}

/// A thread other than the rank's first. It lasts the whole measurement, as a program's would.
struct Worker {
    steps: Sender<Step>,
    times: Receiver<Range<Instant>>,
}

impl Measurement {
    /// Runs this rank's side, and returns the seconds for one operation. The streams of several
    /// threads count as one stream.
    pub fn run(&self, rank: Rank) -> f64 {
        let cores: Vec<_> =
            (0..self.threads).map(|thread| self.core(rank.index(), thread)).collect();
        pin(cores[0]);
        let node = rank.join(self.setup(rank));
        node.trade(8, 0);
        let _idle = idle::connect(&node, self.idle_peers);
        let others: Vec<_> =
            (1..self.threads).map(|_| node.sibling_with_own_queue(FI_WAIT_NONE)).collect();
        others.iter().for_each(Node::exchange_addresses);

        let seconds = thread::scope(|scope| {
            let stream = Stream::new(self, &node);
            let workers: Vec<_> = (others.iter().zip(&cores[1..]))
                .map(|(node, &core)| Worker::spawn(scope, Stream::new(self, node), core))
                .collect();
            let mut side = stream.side();
            // From the first thread's start to the last one's end, by the clock of rank 0.
            let mut run = |step| {
                rank.barrier();
                workers.iter().for_each(|worker| worker.steps.send(step).unwrap());
                let mut all = stream.run(&mut side, step);
                for time in workers.iter().map(|worker| worker.times.recv().unwrap()) {
                    all = all.start.min(time.start)..all.end.max(time.end);
                }
                rank.exchange(all.end - all.start)[0]
            };
            run(Step::Batch(1));
            run(Step::Check);
            let seconds = self.time_batches(|repeats| run(Step::Batch(repeats)));
            run(Step::Check);
            seconds
        });
        let operations = match self.kind {
            Kind::Latency => 2,
            Kind::WriteBoth | Kind::ReadBoth => 2 * self.window() * self.threads,
            _ => self.window() * self.threads,
        };
        seconds / operations as f64
    }

    fn setup(&self, rank: Rank) -> Setup {
        let caps = if self.kind.is_rma() { FI_TAGGED | FI_RMA } else { FI_TAGGED };
        let setup = Setup::new(caps).threading(match self.threading {
            Threading::Domain => FI_THREAD_DOMAIN,
            Threading::Completion => FI_THREAD_COMPLETION,
            Threading::Safe => FI_THREAD_SAFE,
        });
        // Some providers need to be told of a long queue, and others refuse to hear of one.
        let long_queue = setup.clone().hint(|hints| hints.rx.size = self.queued + 4 * WINDOW);
        let needs_long_queue = self.kind == Kind::MatchPosted && long_queue.info(rank).is_ok();
        if needs_long_queue { long_queue } else { setup }
    }

    /// How many operations a stream has in flight.
    fn window(&self) -> usize {
        (256 * MIB / self.size.max(1)).clamp(2, WINDOW)
    }
}

impl<'a> Stream<'a> {
    fn new(measurement: &'a Measurement, node: &'a Node) -> Stream<'a> {
        let (source, sink) = (node.filled(measurement.size, 1), node.buffer(measurement.size));
        let exposed = match measurement.kind {
            Kind::Write | Kind::WriteBoth => Some(node.expose(sink.clone())),
            Kind::Read | Kind::ReadBoth => Some(node.expose(source.clone())),
            _ => None,
        };
        Stream { measurement, node, source, sink, exposed }
    }

    fn side(&self) -> Side<'a> {
        let remote = self.exposed.as_ref().map(|exposed| exposed.remote);
        let mut side = Side::new(self.node, &self.source, &self.sink, remote);
        side.queue_unmatched(self.measurement);
        side
    }

    /// Returns when the step began and ended.
    fn run(&self, side: &mut Side, step: Step) -> Range<Instant> {
        side.synchronize();
        let start = Instant::now();
        match step {
            Step::Batch(repeats) => self.batch(side, repeats),
            Step::Check => self.check(),
        }
        start..Instant::now()
    }

    fn batch(&self, side: &mut Side, repeats: u64) {
        let window = self.measurement.window();
        let one_way = if self.node.rank.is(0) { repeats } else { 0 };
        match self.measurement.kind {
            Kind::Latency => side.ping_pong(repeats),
            Kind::Write => side.write(one_way, window),
            Kind::Read => side.read(one_way, window),
            Kind::WriteBoth => side.write(repeats, window),
            Kind::ReadBoth => side.read(repeats, window),
            _ => side.stream(repeats, window),
        }
    }

    fn check(&self) {
        let receives = match self.measurement.kind {
            Kind::Latency | Kind::WriteBoth | Kind::ReadBoth => true,
            Kind::Read => self.node.rank.is(0),
            _ => self.node.rank.is(1),
        };
        // The last write may have completed at its initiator and still be on its way.
        self.node.poll_briefly();
        if receives {
            self.sink.check(1);
            self.sink.poison();
        }
    }
}

impl Worker {
    fn spawn<'scope>(
        scope: &'scope Scope<'scope, '_>,
        stream: Stream<'scope>,
        core: usize,
    ) -> Worker {
        let (steps, next_steps) = mpsc::channel();
        let (finished, times) = mpsc::channel();
        scope.spawn(move || {
            pin(core);
            let mut side = stream.side();
            for step in next_steps {
                finished.send(stream.run(&mut side, step)).unwrap();
            }
        });
        Worker { steps, times }
    }
}
