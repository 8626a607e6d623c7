//! What a channel needs from its transport.

use smallvec::SmallVec;
use weft_fabric::CompletionLevel;
use weft_fabric::transport::{Core, TransferId};

use super::frame::Frame;

/// A transport's description of where a flow's bytes can be fetched. Empty means none.
pub type RemoteDescriptor = SmallVec<[u8; 80]>;

/// A request to get the bytes behind a remote descriptor.
pub struct GetRequest<'a> {
    /// Its flow.
    pub key: u64,
    /// Where the bytes go.
    pub sink: TransferId,
    /// What the peer's transport wrote.
    pub remote: &'a [u8],
    /// How many of the bytes are wanted.
    pub len: usize,
    /// Whether the peer has buffers of ours to get meanwhile.
    pub is_mutual: bool,
}

/// Bytes of a flow that a pipe may send from where they lie.
pub struct Loan<'a> {
    /// Their flow.
    pub key: u64,
    /// Where in it they begin.
    pub offset: usize,
    /// Those that the pipe takes stay valid and unchanged until it has
    /// [returned](super::Channel::loan_returned) them, or they are [recalled](Pipe::recall).
    pub bytes: &'a [u8],
    /// Whether the operation completes once they are returned, without waiting for the peer.
    pub completes: bool,
}

/// The sizes at which a pipe works best.
pub struct Limits {
    /// The longest message, or start of one, in a single frame. At least 8 KiB, at most 32 KiB.
    pub eager: usize,
    /// The longest payload of a data frame.
    pub chunk: usize,
    /// The most bytes of a message that are sent before it is matched. At least 64 KiB. The send of a
    /// longer message always waits for its receive.
    pub eager_len: usize,
    /// The widest window of credit. At least [`LEAST_WINDOW`](crate::credit::LEAST_WINDOW).
    pub window: usize,
    /// The lowest level of completion that a written frame has not reached yet.
    pub receipt_from: CompletionLevel,
}

/// The sending half of a connection.
pub trait Pipe {
    /// Its sizes.
    const LIMITS: Limits;

    /// More bytes of a flow than this are [lent](Self::lend) to it, and not written.
    const COPY_LIMIT: usize = usize::MAX;

    /// Takes a frame whose payload is the two `parts`, or refuses it for lack of room.
    /// Data frames should leave room for the other kinds.
    fn write(&mut self, frame: Frame, parts: [&[u8]; 2]) -> bool;

    /// Takes the first bytes of `loan`, and returns how many. They may reach the peer's channel after
    /// later frames, but not before earlier ones. It returns them only once they and those earlier
    /// frames would outlive this process.
    fn lend(&mut self, _loan: Loan) -> usize {
        0
    }

    /// A flow is ending. On return the pipe must have let go of its memory, and returns none of it.
    #[inline]
    fn recall(&mut self, _key: u64) {}

    /// The last frame of a send has been written. Finishes the send once that frame would outlive this
    /// process.
    #[inline]
    fn finish_send(&mut self, core: &mut Core, send: TransferId) {
        core.finish(send, Ok(()));
    }

    /// Describes the buffer of `transfer`, if the peer should fetch it rather than be sent it.
    fn remote_descriptor(&mut self, _core: &mut Core, _transfer: TransferId) -> RemoteDescriptor {
        RemoteDescriptor::new()
    }

    /// Begins getting the bytes behind a remote descriptor, and later calls
    /// [`finish_get`](super::Channel::finish_get). False if it cannot, and the bytes
    /// must be asked for with a CTS.
    fn start_get(&mut self, _core: &mut Core, _get: &GetRequest) -> bool {
        false
    }

    /// A flow has failed whose buffer the peer may read or write. On return the peer must have
    /// lost that access.
    fn invalidate(&mut self, _core: &mut Core, _key: u64) {}
}
