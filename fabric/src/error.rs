//! Why a call was refused, and why an accepted operation failed.

use std::io;

use weft_os::LockError;

use crate::CardStatus;

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused. A refused call has no effect and yields no completion.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no room right now.
    #[error("no room right now; try again")]
    Again,
    /// An argument makes no sense.
    #[error("invalid argument: {0}")]
    Invalid(&'static str),
    /// The object is in the wrong state for the call.
    #[error("not possible now: {0}")]
    State(&'static str),
    /// Weft does not do this.
    #[error("not supported: {0}")]
    Unsupported(&'static str),
    /// The payload exceeds the limit of this kind of operation.
    #[error("too long: this kind of operation carries at most {0} bytes")]
    TooLong(usize),

    /// Another region has the requested key.
    #[error("another region has this key; choose a different one")]
    KeyInUse,

    /// A signal handler has run during a blocking call.
    #[error("interrupted by a signal")]
    Interrupted,
    /// A connected endpoint has no peer yet, or has lost it.
    #[error("the endpoint is not connected")]
    NotConnected,
    /// The object cannot be closed yet.
    #[error("still in use: {0}")]
    InUse(&'static str),
    /// No such operation is waiting.
    #[error("no such operation is waiting")]
    NotFound,
    /// An operation that has no completion to carry its failure failed at once.
    #[error(transparent)]
    Failed(#[from] Cause),
    /// A setting has a value that cannot be used.
    #[error("{0}")]
    Setting(String),
    /// The GPU library refused.
    #[error(transparent)]
    Memory(#[from] weft_hmem::Error),
    /// The operating system refused.
    #[error(transparent)]
    Os(#[from] io::Error),
}

impl From<rustix::io::Errno> for Error {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Os(errno.into())
    }
}

impl From<LockError> for Error {
    #[cold]
    fn from(error: LockError) -> Self {
        Self::State(match error {
            LockError::Inherited => "the domain belongs to the parent process",
            LockError::TimedOut => "another thread is inside a call",
            LockError::NoBarrier => {
                "a second thread cannot enter, because membarrier has been forbidden since start-up"
            }
        })
    }
}

/// Why an accepted operation failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// The message was longer than the receive buffer, which holds what fitted.
    #[error("the message was longer than the receive buffer")]
    Truncated,
    /// The caller cancelled the operation or removed its address.
    #[error("the operation was cancelled")]
    Canceled,
    /// A peek found nothing.
    #[error("no matching message has arrived")]
    NoMessage,
    /// The target has no such region, or does not allow this access to it.
    #[error("the target refused the key, the range or the kind of access")]
    Denied,
    /// The peer closed its endpoint or its process ended.
    #[error("the peer closed its endpoint or died")]
    Disconnected,
    /// Nothing answers at the address.
    #[error("nothing answers at the peer's address")]
    Unreachable,
    /// The peer's host went silent.
    #[error("the peer's host did not answer within FI_WEFT_TIMEOUT")]
    TimedOut,
    /// One side could not prove that it belongs.
    #[error("not admitted: the address token, the job key or the user differs")]
    Rejected,
    /// The peer speaks another version of the wire format.
    #[error(
        "the peer runs an incompatible version of Weft: this is wire version 2, which refuses version 1 and any other"
    )]
    Version,
    /// The peer sent something that the protocol does not allow.
    #[error("the peer broke the protocol")]
    Protocol,
    /// A copy to or from the buffer failed, here or at the peer.
    #[error("a copy to or from GPU memory failed")]
    Device,
    /// Descriptors or memory ran out.
    #[error("out of descriptors or memory; check ulimit -n")]
    Resources,
    /// The receive's message may be queued behind others, for which there is no room.
    #[error("messages without a receive have reached FI_WEFT_UNEXPECTED_HARD_LIMIT")]
    UnexpectedLimit,
    /// One side encrypts, and the other does not.
    #[error("only one side encrypts: FI_WEFT_ENCRYPT must be the same on both")]
    Encryption,
    /// An EFA card failed a request.
    #[error("{0}")]
    Card(CardStatus),
    /// The operation has succeeded, but its peer is not in the address vector.
    #[error("the sender is not in the address vector")]
    UnknownSource,
}

impl Cause {
    /// The cause that every transport would give for this one.
    pub fn general(self) -> Self {
        match self {
            Self::Card(CardStatus::BadRemoteKey) => Self::Denied,
            Self::Card(CardStatus::Aborted | CardStatus::NoQueuePair) => Self::Disconnected,
            Self::Card(CardStatus::Unresponsive) => Self::TimedOut,
            Self::Card(_) => Self::Unreachable,
            other => other,
        }
    }
    /// The cause that a failed attempt to reach a peer stands for.
    pub fn of_io(error: &io::Error) -> Self {
        use rustix::io::Errno as E;
        match E::from_io_error(error) {
            Some(E::MFILE | E::NFILE | E::NOMEM | E::NOBUFS | E::NOSPC) => Self::Resources,
            Some(E::ADDRNOTAVAIL | E::TOOMANYREFS | E::AGAIN) => Self::Resources,
            Some(E::TIMEDOUT) => Self::TimedOut,
            Some(E::CONNRESET | E::PIPE) => Self::Disconnected,
            _ => Self::Unreachable,
        }
    }
}
