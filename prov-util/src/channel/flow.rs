//! The state of one flow of bytes, at either end.

use weft_fabric::transport::{Staged, TransferId};

pub(super) struct Flow {
    pub transfer: TransferId,
    pub len: usize,
    /// Whether it is a read or a write, and not a message.
    pub one_sided: bool,
    pub end: End,
}

impl Flow {
    pub fn is_exposed(&self) -> bool {
        matches!(&self.end, End::Source(source) if source.exposed)
    }
}

pub(super) enum End {
    Source(Source),
    Sink(Sink),
}

/// The end that has the bytes.
pub(super) struct Source {
    /// Bytes written to the pipe or staged.
    pub issued: usize,
    /// Bytes written or lent to the pipe.
    pub written: usize,
    /// Those of them that the pipe has yet to return.
    pub on_loan: usize,
    /// Whether the last of them were lent, so that no frame of the flow follows its loans.
    pub ends_in_loan: bool,
    /// How far the sink expects bytes.
    pub goal: usize,
    pub awaits_fin: bool,
    /// Whether the peer has the buffer's remote descriptor.
    pub exposed: bool,
}

impl Source {
    pub fn new(written: usize, goal: usize, awaits_fin: bool, exposed: bool) -> Self {
        Self {
            issued: written,
            written,
            on_loan: 0,
            ends_in_loan: false,
            goal,
            awaits_fin,
            exposed,
        }
    }
}

/// Bytes of a source on their way out of GPU memory.
pub(super) struct Chunk {
    pub key: u64,
    pub offset: usize,
    pub len: usize,
    /// Bytes of it that are written or lent to the pipe.
    pub written: usize,
    /// Those of them that the pipe has yet to return.
    pub on_loan: usize,
    pub staged: Staged,
}

/// The end that wants the bytes.
pub(super) struct Sink {
    pub received: usize,
    /// How far the source has been allowed to send.
    pub goal: usize,
    pub sends_fin: bool,
    pub was_asked_to_cancel: bool,
    pub phase: Phase,
}

pub(super) enum Phase {
    /// A message waits for its receive, with the remote descriptor that came with it.
    Unmatched(Box<[u8]>),
    /// The transport is getting this many bytes itself.
    Getting(usize),
    /// The flow ends when the goal is reached.
    Receiving,
    /// All is here, but not yet in GPU memory.
    CopyingToDevice,
}

impl Sink {
    pub fn awaiting_reply(len: usize) -> Self {
        Self {
            received: 0,
            goal: len,
            sends_fin: false,
            was_asked_to_cancel: false,
            phase: Phase::Receiving,
        }
    }
}
