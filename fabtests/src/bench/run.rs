//! One measurement. It reads the clock once a batch, and checks the bytes before and after.

use std::time::Instant;

use libfabric_sys::*;

use super::side::{Side, WINDOW};
use super::{Kind, Measurement};
use crate::job::Rank;
use crate::node::Setup;
use crate::text::MIB;

impl Measurement {
    /// Runs this rank's side, and returns the seconds that one operation takes.
    pub fn run(&self, rank: Rank) -> f64 {
        self.pin(rank.index());
        let is_rma = matches!(self.kind, Kind::Write | Kind::Read);
        let caps = if is_rma { FI_TAGGED | FI_RMA } else { FI_TAGGED };
        // Some providers need to be told of a long queue, and others refuse to hear of one.
        let long_queue = Setup::new(caps).hint(|hints| hints.rx.size = self.queued + 4 * WINDOW);
        let needs_long_queue = self.kind == Kind::MatchPosted && long_queue.info(rank).is_ok();
        let node = rank.join(if needs_long_queue { long_queue } else { Setup::new(caps) });
        node.trade(8, 0);
        let (source, sink) = (node.filled(self.size, 1), node.buffer(self.size));
        let exposed = is_rma.then(|| {
            node.expose(if self.kind == Kind::Read { source.clone() } else { sink.clone() })
        });
        let mut side =
            Side::new(&node, &source, &sink, exposed.as_ref().map(|exposed| exposed.remote));
        side.queue_unmatched(self);

        let window = (256 * MIB / self.size.max(1)).clamp(2, WINDOW);
        let (operations, receives) = match self.kind {
            Kind::Latency => (2, true),
            Kind::Read => (window, rank.is(0)),
            _ => (window, rank.is(1)),
        };
        let mut batch = |repeats: u64| {
            rank.barrier();
            side.synchronize();
            let start = Instant::now();
            match self.kind {
                Kind::Latency => side.ping_pong(repeats),
                Kind::Write => side.write(repeats, window),
                Kind::Read => side.read(repeats, window),
                _ => side.stream(repeats, window),
            }
            rank.exchange(start.elapsed())[0]
        };
        let check = || {
            if receives {
                // The last write may have completed at its initiator and still be on its way.
                node.poll_briefly();
                sink.check(1);
                sink.poison();
            }
            rank.barrier();
        };
        batch(1);
        check();
        let seconds = self.time_batches(&mut batch);
        check();
        seconds / operations as f64
    }
}
