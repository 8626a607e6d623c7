//! Work that outlasts a call.

use smallvec::SmallVec;

use super::rx::Incoming;
use crate::link::{Origin, PeerId};
use crate::{Action, Buffer, Cause, CompletionFlags, Event, OpFlags, RmaIov};

pub struct Transfer {
    pub peer: PeerId,
    pub buffer: Buffer,
    pub role: Role,
    /// GPU copies still queued on the buffer.
    pub copies: u32,
    /// The first thing that went wrong.
    pub outcome: Result<(), Cause>,
    /// Whether the transport has given it back.
    pub finished: bool,
    /// Whether it counts as [overtakable](super::tx::Backlog::overtakable).
    pub is_overtakable: bool,
    /// How many transfers the endpoint opened before it.
    pub sequence: u64,
    /// For a send that its transport can still take back: the transport's name for it.
    pub cancel_handle: Option<Origin>,
}

pub enum Role {
    Initiator { action: Action, context: usize, flags: OpFlags },
    Message(Incoming),
    Target(RmaTarget),
}

impl Transfer {
    /// How many bytes of the buffer it moves.
    pub fn expected_len(&self) -> usize {
        match &self.role {
            Role::Message(incoming) => incoming.envelope.len.min(self.buffer.len()),
            _ => self.buffer.len(),
        }
    }

    pub fn set_error(&mut self, cause: Cause) {
        self.outcome = self.outcome.and(Err(cause));
    }
}

/// A peer's access to regions, as it is reported once over.
pub struct AccessRecord {
    pub keys: SmallVec<[u64; 2]>,
    pub flags: CompletionFlags,
    pub data: Option<u64>,
    /// What the endpoint counts it as. An atomic that fetches is a read, even if it writes too.
    pub event: Event,
}

/// A read or write that is still going on.
pub struct RmaTarget {
    pub record: AccessRecord,
    pub origin: Origin,
    /// The range and the data of each operation that the peer has merged into this one. They are
    /// reported in its place.
    pub merged: Box<[(RmaIov, Option<u64>)]>,
}

impl AccessRecord {
    #[inline]
    pub fn new(
        kind: CompletionFlags,
        rma_iovs: &[RmaIov],
        writes: bool,
        data: Option<u64>,
    ) -> Self {
        let side =
            if writes { CompletionFlags::REMOTE_WRITE } else { CompletionFlags::REMOTE_READ };
        let mut keys = SmallVec::new();
        for key in rma_iovs.iter().map(|rma_iov| rma_iov.key.get()) {
            if !keys.contains(&key) {
                keys.push(key);
            }
        }
        Self {
            keys,
            flags: kind | side | CompletionFlags::of_data(data),
            data,
            event: Event::of(side),
        }
    }
}
