//! The state of an operation that outlasts its first packet, at either end.

use std::collections::VecDeque;

use weft_fabric::RmaIovs;
use weft_fabric::transport::{Staged, TransferId};

/// The most writes, reads and atomics in flight to one peer.
pub const ONE_SIDED_LIMIT: usize = 256;

/// Who began a flow, and for what.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Message(u32),
    /// A write, read or atomic of this end.
    Ours,
    /// A write or read of the peer.
    Theirs,
}

/// One end of an operation that outlasts its first packet.
pub struct Flow {
    pub transfer: TransferId,
    pub len: usize,
    pub purpose: Purpose,
    /// The id of the other end, if it is known and that end waits to hear from this one.
    pub partner: Option<u32>,
    /// Whether the device may have a hold on the buffer.
    pub is_held_by_device: bool,
    pub end: End,
}

pub enum End {
    Source(Source),
    Sink(Sink),
    /// A read or write of this end that its card carries out.
    Rdma(RdmaStep),
}

#[derive(Clone, Copy)]
pub enum RdmaStep {
    AwaitingKeys,
    Moving {
        /// The serial of the region, if the target must be told afterwards.
        reported: Option<u64>,
    },
    /// The target has been told, and its receipt is due.
    Reported,
}

impl Flow {
    pub fn new(transfer: TransferId, len: usize, purpose: Purpose, end: End) -> Self {
        Self { transfer, len, purpose, partner: None, is_held_by_device: false, end }
    }

    pub fn has_arrived(&self) -> bool {
        matches!(&self.end, End::Sink(sink) if sink.is_complete(self.len))
    }
}

/// What ends a source that has sent everything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The peer's device has every packet that names the flow.
    Acknowledged,
    /// A receipt, or the peer's end-of-read packet.
    Confirmed,
}

/// The end that has the bytes.
pub struct Source {
    pub sent: usize,
    /// How far the sink has allowed it to send.
    pub cleared: usize,
    pub ending: Ending,
    pub unacked_packets: u32,
    /// Whether the peer has been asked to read the buffer.
    pub exposed: bool,
    /// Whether the device takes payloads from the buffer itself, once that has been asked.
    pub is_gathered: Option<bool>,
    /// Whether the next packet is the first answer to a read.
    pub responds: bool,
    /// The next bytes, on their way out of GPU memory.
    pub chunks: VecDeque<Chunk>,
}

pub struct Chunk {
    pub staged: Staged,
    pub bytes: std::ops::Range<usize>,
}

/// The end that wants the bytes.
pub struct Sink {
    pub arrived: usize,
    /// How far the source may send.
    pub cleared: usize,
    pub matched: bool,
    /// The first bytes, which the core keeps aside because the message had to wait.
    pub early: usize,
    pub rest: Rest,
    pub confirmation: Option<Confirmation>,
    /// Whether the receipt may go before the message is matched.
    pub confirms_when_held: bool,
    /// Reads by the device that have not ended.
    pub reads: u32,
    pub copying: Copying,
}

/// How the bytes past [`Sink::cleared`] will come.
pub enum Rest {
    /// This end has asked for a read or an atomic, and has no answer yet.
    Unanswered,
    /// As they are cleared.
    Sent,
    /// They are to be read from these sources.
    Exposed(RmaIovs),
    /// They are being read.
    Read,
    /// They cannot be read, and the source is to be told once its runt is in.
    Unreadable,
    /// The source has been told, and will come back with another request.
    Declined,
    /// All is here, but not yet in GPU memory.
    CopyingToDevice,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Confirmation {
    Receipt,
    EndOfRead,
}

/// How one receive's payloads are copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Copying {
    Undecided,
    Batched,
    /// Batched, and holding one of the few slots for that.
    InSlot,
    /// By the device, which reads them from its own memory.
    LocalRead,
}

impl Sink {
    /// Whether all `len` bytes are at this end.
    pub fn is_complete(&self, len: usize) -> bool {
        self.arrived == self.cleared
            && self.reads == 0
            && match self.rest {
                Rest::Sent => self.cleared == len,
                Rest::Read | Rest::CopyingToDevice => true,
                _ => false,
            }
    }
}
