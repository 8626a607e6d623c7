//! The timed loops, which add a counter and a branch to each call.

use std::time::{Duration, Instant};

use libfabric_sys::FI_EAGAIN;

use super::{Kind, Measurement};
use crate::api::{Buffer, Error, Lane, Window};
use crate::node::Node;

/// The most operations that a stream has in flight.
pub const WINDOW: usize = 64;

const DATA_TAG: u64 = 1;
const ACK_TAG: u64 = 2;
/// The queued entries of the match kinds count up from here.
const DECOY_TAG: u64 = 1 << 16;
/// MPI keeps protocol bits in the tag, so its receives always ignore some.
const IGNORED: u64 = 0b11 << 56;

/// Calls `attempt` until it succeeds. A long wait yields, in case the other side needs this core.
#[inline(always)]
pub fn spin(mut attempt: impl FnMut() -> bool) {
    let mut failures = 0u32;
    while !attempt() {
        failures = failures.wrapping_add(1);
        if failures.is_multiple_of(1 << 14) {
            std::thread::yield_now();
        }
    }
}

/// One end of a benchmark. Rank 0 leads.
pub struct Side<'a> {
    node: &'a Node,
    leads: bool,
    outgoing: Lane<'a>,
    incoming: Lane<'a>,
    /// Empty messages, for acknowledgements.
    signals: Lane<'a>,
    remote: Option<Window>,
    injects: bool,
    /// Completions that are still to come.
    owed: usize,
}

impl<'a> Side<'a> {
    pub fn new(node: &'a Node, source: &Buffer, sink: &Buffer, remote: Option<Window>) -> Side<'a> {
        let lane = |buffer: &Buffer| node.ep.lane(buffer, node.peer(node.rank.next()), WINDOW);
        let injects = source.len() <= node.info.tx().inject_size && node.rank.memory().is_host();
        Side {
            node,
            leads: node.rank.is(0),
            outgoing: lane(source),
            incoming: lane(sink),
            signals: lane(&node.host_buffer(0)),
            remote,
            injects,
            owed: 0,
        }
    }

    /// One round trip. Unlike a barrier, it leaves both sides awake and polling.
    pub fn rendezvous(&mut self) {
        self.hand_over(self.leads);
        self.hand_over(!self.leads);
    }

    pub fn ping_pong(&mut self, repeats: u64) {
        for _ in 0..repeats {
            if self.leads {
                self.send(0);
            }
            self.receive(0);
            self.settle();
            if !self.leads {
                self.send(0);
                self.settle();
            }
        }
    }

    /// The receiver posts a window of receives and asks for that many messages.
    pub fn stream(&mut self, repeats: u64, window: usize) {
        for _ in 0..repeats {
            if self.leads {
                self.expect_signal();
                self.settle();
                (0..window).for_each(|slot| self.send(slot));
            } else {
                (0..window).for_each(|slot| self.receive(slot));
                self.signal();
                self.settle();
            }
        }
        self.hand_over(!self.leads);
    }

    pub fn write(&mut self, repeats: u64, window: usize) {
        self.rma(repeats, window, |side, slot, remote| side.outgoing.write(slot, remote));
    }

    pub fn read(&mut self, repeats: u64, window: usize) {
        self.rma(repeats, window, |side, slot, remote| side.incoming.read(slot, remote));
    }

    fn rma(&mut self, repeats: u64, window: usize, access: impl Fn(&Self, usize, Window) -> isize) {
        let remote = self.remote.unwrap();
        for _ in 0..if self.leads { repeats } else { 0 } {
            for slot in 0..window {
                self.post(1, |side| access(side, slot, remote));
            }
            self.settle();
        }
        self.rendezvous();
    }

    /// Passes one signal, which this side either `gives` or waits for.
    fn hand_over(&mut self, gives: bool) {
        if gives {
            self.signal()
        } else {
            self.expect_signal()
        }
        self.settle();
    }

    pub fn queue_decoys(&mut self, &Measurement { kind, queued, .. }: &Measurement) {
        let (node, tags) = (self.node, (DECOY_TAG..).take(queued));
        let lane = node.ep.lane(&node.host_buffer(8), node.peer(node.rank.next()), queued);
        for (slot, tag) in tags.enumerate() {
            let post = || match kind {
                Kind::MatchPosted if !self.leads => lane.recv(slot, tag, IGNORED),
                Kind::MatchUnexpected if self.leads => lane.inject(tag),
                _ => 0,
            };
            let start = Instant::now();
            node.until("room in the queue", || match post() {
                0 => Some(()),
                _ if start.elapsed() < Duration::from_secs(2) => None,
                _ => node.rank.lacks(format_args!("room to queue more than {slot}")),
            });
        }
    }

    #[inline(always)]
    fn send(&mut self, slot: usize) {
        if self.injects {
            self.post(0, |side| side.outgoing.inject(DATA_TAG));
        } else {
            self.post(1, |side| side.outgoing.send(slot, DATA_TAG));
        }
    }

    #[inline(always)]
    fn receive(&mut self, slot: usize) {
        self.post(1, |side| side.incoming.recv(slot, DATA_TAG, IGNORED));
    }

    fn signal(&mut self) {
        self.post(0, |side| side.signals.inject(ACK_TAG));
    }

    fn expect_signal(&mut self) {
        self.post(1, |side| side.signals.recv(0, ACK_TAG, 0));
    }

    /// Makes a call that will yield this many completions.
    #[inline(always)]
    fn post(&mut self, completions: usize, call: impl Fn(&Self) -> isize) {
        spin(|| match call(self) {
            0 => true,
            busy => {
                self.accept_only_eagain("posting", busy);
                self.reap();
                false
            }
        });
        self.owed += completions;
    }

    /// Polls until no completion is owed.
    #[inline(always)]
    fn settle(&mut self) {
        spin(|| self.owed == 0 || self.reap() == 0);
    }

    /// Polls once, and returns how many completions are still owed.
    #[inline(always)]
    fn reap(&mut self) -> usize {
        match self.signals.reap(self.owed.max(1)) {
            count @ 0.. => {
                self.owed = self.owed.checked_sub(count as usize).expect("a completion too many")
            }
            error => self.accept_only_eagain("fi_cq_read", error),
        }
        self.owed
    }

    #[inline(always)]
    fn accept_only_eagain(&self, call: &'static str, returned: isize) {
        if returned != -FI_EAGAIN as isize {
            self.fail(Error { call, code: -returned as i32 });
        }
    }

    #[cold]
    fn fail(&self, error: Error) -> ! {
        self.node.poll();
        self.node.assert_no_notice();
        panic!("{error}");
    }
}
