//! The transmit context: operations that wait to start, and where operations are reported.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use slab::Slab;
use weft_os::Key;

use crate::counter::Counter;
use crate::cq::CompletionQueue;
use crate::link::{PeerId, TransferId};
use crate::{Action, Cause, Completion, Notification, OpFlags};

/// The most operations that wait for one peer before the caller is told to try again.
pub const BACKLOG_LIMIT: usize = 16384;

#[derive(Default)]
pub struct TxContext {
    pub queue: Option<Key<CompletionQueue>>,
    pub send_counter: Option<Key<Counter>>,
    pub read_counter: Option<Key<Counter>>,
    pub write_counter: Option<Key<Counter>>,
    /// No operation overtakes an earlier read, write or atomic to its peer.
    pub strict_order: bool,
    pub is_datagram: bool,
    /// The peers that have operations waiting to start.
    pub backlogged: Vec<PeerId>,
    /// The operations that a cancel may find, by context and sequence number. Few programs cancel
    /// any, so the list is kept only from the first attempt.
    pub cancellable: Option<BTreeMap<(usize, u64), TransferId>>,
    /// The sends whose receivers were asked to drop them, oldest first.
    pub cancelling: VecDeque<Cancelling>,
    /// The block lists that have not completed.
    pub lists: Slab<ListState>,
    /// For each merged transfer, its operations in the order of its RMA iovs.
    pub merged: Slab<Vec<MergedOperation>>,
}

/// What a read or write has of its own, once it shares a transfer with others.
#[derive(Clone, Copy)]
pub struct MergedOperation {
    pub context: usize,
    pub flags: OpFlags,
    pub data: Option<u64>,
}

pub struct ListState {
    pub completion: Completion,
    /// Until it is sent.
    pub notification: Option<Notification>,
    /// How many of the operations that make up the list have yet to end.
    pub unfinished: usize,
    /// The first thing that went wrong.
    pub outcome: Result<(), Cause>,
}

/// A send whose receiver was asked to drop it. It may have ended since.
pub struct Cancelling {
    pub transfer: TransferId,
    pub sequence: u64,
    /// When to stop waiting for the answer.
    pub deadline: Instant,
}

/// The two classes queue apart, so that a receiver with no room for messages still serves RMA.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    Message,
    OneSided,
}

/// The unfinished operations to one peer.
#[derive(Default)]
pub struct Backlog {
    /// Messages that are past any fence and not yet complete.
    messages: u32,
    /// The same for reads, writes and atomics.
    one_sided: u32,
    /// Under strict order: those of them that a later operation could overtake.
    pub overtakable: u32,
    pub queues: Option<Box<Queues>>,
    /// Whether the peer is in [`TxContext::backlogged`].
    pub is_listed: bool,
}

#[derive(Default)]
pub struct Queues {
    /// Waiting for earlier operations to complete, or behind one that is.
    pub fenced: VecDeque<TransferId>,
    /// Waiting for room in the transport.
    pub messages: VecDeque<TransferId>,
    /// Likewise.
    pub one_sided: VecDeque<TransferId>,
}

impl Class {
    pub const ALL: [Self; 2] = [Self::Message, Self::OneSided];

    pub fn of(action: &Action) -> Self {
        if action.is_one_sided() { Self::OneSided } else { Self::Message }
    }

    /// The length of a backlog at which the caller is told to try again.
    pub fn backlog_limit(self) -> usize {
        match self {
            Self::Message => BACKLOG_LIMIT,
            Self::OneSided => 2 * BACKLOG_LIMIT,
        }
    }
}

impl Backlog {
    /// How many operations wait to start.
    pub fn len(&self) -> usize {
        self.queues.as_ref().map_or(0, |q| q.fenced.len() + q.messages.len() + q.one_sided.len())
    }

    /// How many operations have yet to complete, whether or not they have started.
    pub fn unfinished(&self) -> usize {
        let fenced = self.queues.as_ref().map_or(0, |queues| queues.fenced.len());
        self.messages as usize + self.one_sided as usize + fenced
    }

    /// Whether every operation to the peer has completed.
    pub fn is_idle(&self) -> bool {
        self.messages + self.one_sided == 0 && self.len() == 0
    }

    pub fn queues(&mut self) -> &mut Queues {
        self.queues.get_or_insert_default()
    }

    /// Whether ordering keeps an operation from starting before the earlier ones have completed.
    #[inline]
    pub fn must_wait(&self, flags: OpFlags) -> bool {
        self.overtakable > 0
            || (flags.contains(OpFlags::FENCE) && self.messages + self.one_sided > 0)
    }

    /// The count of operations that are past any fence and not yet complete.
    #[inline]
    pub fn released(&mut self, class: Class) -> &mut u32 {
        match class {
            Class::Message => &mut self.messages,
            Class::OneSided => &mut self.one_sided,
        }
    }
}

impl Queues {
    /// The operations that only wait for room in the transport.
    pub fn ready(&mut self, class: Class) -> &mut VecDeque<TransferId> {
        match class {
            Class::Message => &mut self.messages,
            Class::OneSided => &mut self.one_sided,
        }
    }
}
