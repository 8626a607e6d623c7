//! The state of one endpoint's card.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use weft_fabric::Cause;
use weft_fabric::pinning::{Adapter, Pin, PinnedIov};
use weft_fabric::transport::TransferId;

use super::queue::{Completion, Queue, Request, Target};
use super::verbs::Sge;
use super::work::{Posted, Waiting};
use crate::device::lent::Lent;
use crate::device::{Event, PeerCard, SendCounts};

#[derive(Default)]
pub struct Link {
    /// Known once the link is attached.
    pub target: Option<Target>,
    pub peer_card: Option<PeerCard>,
    pub waiting: VecDeque<Waiting>,
    pub waiting_bytes: usize,
    pub counts: SendCounts,
    pub posted: usize,
    pub is_active: bool,
    /// Whether it has a control connection, which can forward packets at close.
    pub has_control: bool,
    /// What the periodic check last found it waiting for, and since when.
    pub awaited: Option<(Awaited, Instant)>,
    /// Whether its failure has been reported, or is about to be.
    pub has_failed: bool,
}

/// What a link needs of the card next, by the [serial](Posted::serial) of a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Awaited {
    /// The end of its oldest request.
    Completion(u64),
    /// A slot for the card's next request, since all are taken.
    Slot(u64),
}

/// A transfer's buffer that the card reaches.
pub struct Reached {
    pub pieces: Vec<PinnedIov>,
    /// The posted requests that use it.
    pub posted: usize,
    /// The parts of its read or write that have not ended, and how the others did.
    pub parts: usize,
    pub outcome: Result<(), Cause>,
}

impl Reached {
    /// Up to `len` bytes at `offset`, as the card names them.
    pub fn iov(
        &mut self,
        adapter: &Arc<dyn Adapter>,
        mut offset: usize,
        len: usize,
    ) -> Option<Sge> {
        self.pieces.iter_mut().find_map(|piece| {
            piece.renew(adapter);
            let rest = piece.len.checked_sub(offset).filter(|&rest| rest > 0);
            let address = piece.address + offset as u64;
            offset = offset.saturating_sub(piece.len);
            Some(Sge { address, len: rest?.min(len) as u32, lkey: piece.pin.lkey })
        })
    }

    pub fn pin_of(&self, iov: Sge) -> Option<Arc<Pin>> {
        let holds = |piece: &&PinnedIov| iov.address.wrapping_sub(piece.address) < piece.len as u64;
        self.pieces.iter().find(holds).map(|piece| piece.pin.clone())
    }
}

/// What a card has done, for `FI_WEFT_STATS`.
#[derive(Default)]
pub struct CardCounters {
    pub requests: u64,
    pub batches: u64,
    pub gathered: u64,
}

/// The card of one endpoint.
pub struct Card {
    /// First, so that the queue pair is gone before the pins that its requests name.
    pub(super) queue: Box<Queue>,
    pub(super) adapter: Arc<dyn Adapter>,
    pub(super) itself: Target,
    pub(super) links: HashMap<u32, Link>,
    /// The links with work that waits.
    pub(super) active: VecDeque<u32>,
    /// What each send slot is taken by.
    pub(super) posted: Vec<Option<Posted>>,
    pub(super) free: Vec<usize>,
    /// The requests that have their slots, and go to the card at the next flush.
    pub(super) batch: Vec<Request>,
    /// What the card has just reported, and the packets among that which are yet to be handed on.
    pub(super) completions: VecDeque<Completion>,
    pub(super) arrived: VecDeque<Event>,
    pub(super) events: VecDeque<Event>,
    /// The packet that was handed on last.
    pub(super) current: Option<Lent>,
    /// The completions taken in this poll.
    pub(super) polled: usize,
    /// Whether receive slots are withheld, so that senders find this end not ready.
    pub(super) is_full: bool,
    /// The links that fail at these times unless they have closed by then, the earliest first.
    pub(super) failing: VecDeque<(Instant, u32, Cause)>,
    pub(super) reached: HashMap<TransferId, Reached>,
    pub(super) timeout: Duration,
    pub(super) counters: CardCounters,
}

impl Card {
    pub(super) fn new(queue: Box<Queue>, itself: Target, timeout: Duration) -> Box<Self> {
        let slots = 0..queue.send_depth;
        Box::new(Self {
            adapter: queue.adapter.clone(),
            queue,
            itself,
            links: HashMap::default(),
            active: VecDeque::new(),
            posted: slots.clone().map(|_| None).collect(),
            free: slots.collect(),
            batch: Vec::new(),
            completions: VecDeque::new(),
            arrived: VecDeque::new(),
            events: VecDeque::new(),
            current: None,
            polled: 0,
            is_full: false,
            failing: VecDeque::new(),
            reached: HashMap::default(),
            timeout,
            counters: CardCounters::default(),
        })
    }
}
