//! The timed loops, which add a counter and a branch to each call.

use std::time::{Duration, Instant};

use libfabric_sys::FI_EAGAIN;

use super::{Kind, Measurement};
use crate::api::{Buffer, Error, RawTransfer, Window};
use crate::node::Node;

/// The most operations that a stream has in flight.
pub const WINDOW: usize = 64;

const DATA_TAG: u64 = 1;
const ACK_TAG: u64 = 2;
/// The queued entries of the match kinds count up from here.
const UNMATCHED_TAG: u64 = 1 << 16;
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

/// One end of a benchmark. Rank 0 is the initiator.
pub struct Side<'a> {
    node: &'a Node,
    is_initiator: bool,
    outgoing: RawTransfer<'a>,
    incoming: RawTransfer<'a>,
    /// Empty messages, for acknowledgements.
    signals: RawTransfer<'a>,
    remote: Option<Window>,
    injects: bool,
    /// Completions that are still to come.
    pending: usize,
}

impl<'a> Side<'a> {
    pub fn new(node: &'a Node, source: &Buffer, sink: &Buffer, remote: Option<Window>) -> Side<'a> {
        let raw =
            |buffer: &Buffer| node.ep.raw_transfer(buffer, node.peer(node.rank.next()), WINDOW);
        let injects = source.len() <= node.info.tx().inject_size && node.rank.memory().is_host();
        Side {
            node,
            is_initiator: node.rank.is(0),
            outgoing: raw(source),
            incoming: raw(sink),
            signals: raw(&node.host_buffer(0)),
            remote,
            injects,
            pending: 0,
        }
    }

    /// One round trip. Unlike a barrier, it leaves both sides awake and polling.
    pub fn synchronize(&mut self) {
        self.pass_signal(self.is_initiator);
        self.pass_signal(!self.is_initiator);
    }

    pub fn ping_pong(&mut self, repeats: u64) {
        for _ in 0..repeats {
            if self.is_initiator {
                self.send(0);
            }
            self.receive(0);
            self.wait_all();
            if !self.is_initiator {
                self.send(0);
                self.wait_all();
            }
        }
    }

    /// The receiver posts a window of receives and asks for that many messages.
    pub fn stream(&mut self, repeats: u64, window: usize) {
        for _ in 0..repeats {
            if self.is_initiator {
                self.expect_signal();
                self.wait_all();
                (0..window).for_each(|slot| self.send(slot));
            } else {
                (0..window).for_each(|slot| self.receive(slot));
                self.signal();
                self.wait_all();
            }
        }
        self.pass_signal(!self.is_initiator);
    }

    /// With no repeats, this side is only the target.
    pub fn write(&mut self, repeats: u64, window: usize) {
        self.rma(repeats, window, |side, slot, remote| side.outgoing.write(slot, remote));
    }

    /// With no repeats, this side is only the target.
    pub fn read(&mut self, repeats: u64, window: usize) {
        self.rma(repeats, window, |side, slot, remote| side.incoming.read(slot, remote));
    }

    fn rma(&mut self, repeats: u64, window: usize, access: impl Fn(&Self, usize, Window) -> isize) {
        let remote = self.remote.unwrap();
        for _ in 0..repeats {
            for slot in 0..window {
                self.post(1, |side| access(side, slot, remote));
            }
            self.wait_all();
        }
        self.synchronize();
    }

    /// Passes one signal, which this side either `gives` or waits for.
    fn pass_signal(&mut self, gives: bool) {
        if gives {
            self.signal()
        } else {
            self.expect_signal()
        }
        self.wait_all();
    }

    pub fn queue_unmatched(&mut self, &Measurement { kind, queued, .. }: &Measurement) {
        let (node, tags) = (self.node, (UNMATCHED_TAG..).take(queued));
        let raw = node.ep.raw_transfer(&node.host_buffer(8), node.peer(node.rank.next()), queued);
        for (slot, tag) in tags.enumerate() {
            let post = || match kind {
                Kind::MatchPosted if !self.is_initiator => raw.recv(slot, tag, IGNORED),
                Kind::MatchUnexpected if self.is_initiator => raw.inject(tag),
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
                self.poll();
                false
            }
        });
        self.pending += completions;
    }

    /// Polls until no completion is pending.
    #[inline(always)]
    fn wait_all(&mut self) {
        spin(|| self.pending == 0 || self.poll() == 0);
    }

    /// Polls once, and returns how many completions are still pending.
    #[inline(always)]
    fn poll(&mut self) -> usize {
        match self.signals.read_cq(self.pending.max(1)) {
            count @ 0.. => {
                self.pending =
                    self.pending.checked_sub(count as usize).expect("a completion too many")
            }
            error => self.accept_only_eagain("fi_cq_read", error),
        }
        self.pending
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
        self.node.assert_no_unsolicited();
        panic!("{error}");
    }
}
