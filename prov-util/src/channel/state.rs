//! What a channel keeps, and the steps that all of its protocols share: opening and ending flows,
//! and sending replies.

use std::collections::VecDeque;

use foldhash::HashMap;
use weft_fabric::Cause;
use weft_fabric::transport::{Core, Link, Origin, PeerId, RmaReceipt, Traffic, TransferId};

use super::flow::{Chunk, End, Flow, Phase, Source};
use super::frame::{Fields, Frame, is_from_peer};
use super::pipe::Pipe;
use crate::credit::{RxCredits, TxCredits};
use crate::release::Release;

/// The most reads, writes and atomics that one side has under way on a channel.
const ONE_SIDED_LIMIT: usize = 1024;

/// Both directions of the conversation with one peer.
pub struct Channel<P> {
    /// Where frames go.
    pub pipe: P,
    /// What has passed.
    pub traffic: Traffic,
    pub(super) peer: PeerId,
    pub(super) link: Link,
    pub(super) tx_credits: TxCredits,
    pub(super) rx_credits: RxCredits,

    /// Whether any of the lists below may have an entry.
    pub(super) busy: bool,
    pub(super) flows: HashMap<u64, Flow>,
    pub(super) next_key: u64,
    /// The flows of this end's reads and writes.
    pub(super) our_one_sided: usize,
    /// The flows and deferred replies of the peer's reads, writes and atomics.
    pub(super) their_one_sided: usize,
    /// Flows whose bytes the peer is to get.
    pub(super) exposed_sources: usize,
    /// This end's operations without a flow that await their reply, oldest first.
    pub(super) short: VecDeque<Short>,
    /// The peer's operations without a flow that have succeeded since the last reply.
    pub(super) applied: u64,
    /// Replies that found the pipe full.
    pub(super) deferred: VecDeque<Deferred>,
    /// Sources with bytes to send.
    pub(super) send_queue: VecDeque<u64>,
    /// Chunks on their way out of GPU memory.
    pub(super) staged: VecDeque<Chunk>,
    /// The bytes of them that are not written yet.
    pub(super) staged_bytes: usize,
    /// Chunks that are all in the pipe, which has yet to return some of their bytes.
    pub(super) lent: Vec<Chunk>,
    /// Whether the peer has said that its endpoint is closing.
    pub(super) has_peer_closed: bool,
    /// Sinks whose last bytes are on their way into GPU memory.
    pub(super) device_copies: Vec<u64>,
    pub(super) release: Release,
}

/// What the reply to an operation without a flow completes.
pub(super) enum Short {
    Small(RmaReceipt),
    /// A read or an atomic, whose reply brings `len` bytes for its buffer.
    Transfer {
        transfer: TransferId,
        len: usize,
    },
}

impl Short {
    #[inline]
    pub fn reply_len(&self) -> usize {
        match *self {
            Self::Small(ref receipt) => receipt.reply_len(),
            Self::Transfer { len, .. } => len,
        }
    }
}

pub(super) struct Deferred {
    frame: Frame,
    payload: Box<[u8]>,
    one_sided: bool,
}

impl<P: Pipe> Channel<P> {
    /// A channel to `peer` on which nothing has been said.
    pub fn new(pipe: P, peer: PeerId, link: Link) -> Self {
        Self {
            pipe,
            traffic: Traffic::default(),
            peer,
            link,
            tx_credits: Default::default(),
            rx_credits: Default::default(),

            busy: false,
            flows: HashMap::default(),
            next_key: 0,
            our_one_sided: 0,
            their_one_sided: 0,
            exposed_sources: 0,
            short: VecDeque::new(),
            applied: 0,
            deferred: VecDeque::new(),
            send_queue: VecDeque::new(),
            staged: VecDeque::new(),
            staged_bytes: 0,
            lent: Vec::new(),
            has_peer_closed: false,
            device_copies: Vec::new(),
            release: Release::new(peer, link),
        }
    }

    /// The other end.
    pub fn peer(&self) -> PeerId {
        self.peer
    }

    pub(super) fn origin(&self, key: u64) -> Origin {
        Origin { link: self.link, handle: key }
    }

    #[inline]
    pub(super) fn may_start_one_sided(&self) -> bool {
        self.our_one_sided + self.short.len() < ONE_SIDED_LIMIT
    }

    /// Whether any read, write or atomic of this end is under way.
    pub(super) fn has_one_sided(&self) -> bool {
        self.our_one_sided + self.short.len() > 0
    }

    /// Fails if the peer has more one-sided operations under way than it may. Each can hold a flow
    /// and a deferred reply here.
    #[inline]
    pub(super) fn check_one_sided(&self) -> Result<(), Cause> {
        if self.their_one_sided > 2 * ONE_SIDED_LIMIT { Err(Cause::Protocol) } else { Ok(()) }
    }

    fn one_sided_count(&mut self, key: u64) -> &mut usize {
        if is_from_peer(key) { &mut self.their_one_sided } else { &mut self.our_one_sided }
    }

    pub(super) fn open_flow(&mut self, key: u64, flow: Flow) {
        *self.one_sided_count(key) += usize::from(flow.one_sided);
        self.exposed_sources += usize::from(flow.is_exposed());
        self.flows.insert(key, flow);
    }

    pub(super) fn end_flow(&mut self, core: &mut Core, key: u64, status: Result<(), Cause>) {
        let Some(flow) = self.flows.remove(&key) else { return };
        *self.one_sided_count(key) -= usize::from(flow.one_sided);
        self.exposed_sources -= usize::from(flow.is_exposed());
        self.pipe.recall(key);
        if !self.lent.is_empty() {
            let recalled = self.lent.extract_if(.., |chunk| chunk.key == key);
            recalled.for_each(|chunk| core.unstage(chunk.staged));
        }
        let is_shared = match &flow.end {
            End::Source(source) => source.exposed && status.is_err(),
            End::Sink(sink) => matches!(sink.phase, Phase::Getting(_)),
        };
        if is_shared {
            self.pipe.invalidate(core, key);
        }
        match flow.end {
            End::Source(Source { awaits_fin: false, ends_in_loan: false, .. })
                if status.is_ok() && !flow.one_sided =>
            {
                core.forbid_cancel(flow.transfer);
                self.pipe.finish_send(core, flow.transfer)
            }
            _ => core.finish(flow.transfer, status),
        }
    }

    /// Fails a flow at both ends.
    pub(super) fn abort(&mut self, core: &mut Core, key: u64, cause: Cause) {
        if let Some(flow) = self.flows.get(&key) {
            let one_sided = flow.one_sided && is_from_peer(key);
            self.end_flow(core, key, Err(cause));
            self.reply(Fields::Fin { key, status: Err(cause) }, &[], one_sided);
        }
    }

    /// Sends a frame that may not be refused. `one_sided` if it answers the peer's RMA or atomic.
    #[inline]
    pub(super) fn reply(&mut self, fields: Fields, payload: &[u8], one_sided: bool) {
        self.write_or_defer(Frame::new(fields, payload.len()), payload, one_sided);
    }

    fn write_or_defer(&mut self, frame: Frame, payload: &[u8], one_sided: bool) {
        if !self.deferred.is_empty() || !self.pipe.write(frame, [&[], payload]) {
            self.their_one_sided += usize::from(one_sided);
            self.deferred.push_back(Deferred { frame, payload: payload.into(), one_sided });
            self.busy = true;
        }
    }

    /// Sends deferred replies. True if the pipe took any.
    pub(super) fn send_deferred(&mut self) -> bool {
        let before = self.deferred.len();
        while let Some(reply) = self.deferred.front()
            && self.pipe.write(reply.frame, [&[], &reply.payload])
        {
            self.their_one_sided -= usize::from(reply.one_sided);
            self.deferred.pop_front();
        }
        self.deferred.len() < before
    }
}
