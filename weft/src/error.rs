//! What can go wrong, and what to do about it.

use std::{fmt, io};

use weft_fabric::{Cause, ErrorEntry, hmem};

use crate::Message;

/// Why a call or an operation failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// `FI_PROVIDER` or an `FI_WEFT_*` variable has a value that cannot be used.
    #[error("{0}")]
    Setting(String),
    /// The call makes no sense as it was made.
    #[error("{0}")]
    Invalid(String),
    /// Too many operations are waiting for this peer.
    #[error("too many operations are waiting for this peer; wait for some, then try again")]
    Full,
    /// This message was longer than the buffer, which holds its start. After
    /// [`receive_whole`](crate::Endpoint::receive_whole) it is still there to be received.
    #[error("a message of {} bytes did not fit; use a longer buffer, or claim it first", .0.len)]
    Truncated(Message),
    /// The operation was cancelled, or its peer was removed.
    #[error("the operation was cancelled, or its peer was removed")]
    Cancelled,
    /// The peer has no such region, or does not allow this access to it.
    #[error("the peer refused the access; check the key, the range and what the region allows")]
    Denied,
    /// The peer closed its endpoint, or its process ended.
    #[error("the peer closed its endpoint or died; if it restarts, add its new address")]
    Disconnected,
    /// Nothing answers at the peer's address.
    #[error("nothing answers at the peer's address; check that it runs, and its FI_WEFT_IFACE")]
    Unreachable,
    /// The peer's host went silent.
    #[error("the peer's host did not answer; check the network, or raise FI_WEFT_TIMEOUT")]
    TimedOut,
    /// One side could not prove that it belongs.
    #[error("not admitted; use the peer's own address, the same FI_WEFT_AUTH_KEY and one user")]
    Rejected,
    /// The peer speaks another version of the wire format, or broke it.
    #[error("the peer does not speak this protocol; run the same version of Weft on both sides")]
    Incompatible,
    /// A GPU library refused, here or at the peer.
    #[error("{0}; `weft info` checks the GPU libraries")]
    Gpu(String),
    /// Descriptors or memory ran out.
    #[error("out of descriptors or memory; check ulimit -n")]
    Resources,
    /// The operating system refused.
    #[error(transparent)]
    Os(io::Error),
    /// The endpoint has been [closed](crate::SharedEndpoint::close).
    #[error("the endpoint has been closed")]
    Closed,
    /// This is a forked child's copy of a [`SharedEndpoint`](crate::SharedEndpoint).
    #[error("the endpoint belongs to the parent process; open a new one after a fork")]
    Inherited,
}

impl From<hmem::Error> for Error {
    fn from(error: hmem::Error) -> Self {
        Self::Gpu(error.to_string())
    }
}

impl Error {
    #[cold]
    pub(crate) fn refused(error: weft_fabric::Error) -> Self {
        use weft_fabric::Error::*;
        match error {
            Again => Self::Full,
            Setting(message) => Self::Setting(message),
            Failed(cause) => Self::caused_by(cause),
            Memory(error) => error.into(),
            Os(error) => Self::Os(error),
            other => Self::Invalid(other.to_string()),
        }
    }

    pub(crate) fn of_entry(entry: &ErrorEntry) -> Self {
        let part = Message::of(&entry.completion);
        match entry.cause {
            Cause::Truncated => Self::Truncated(Message { len: part.len + entry.excess, ..part }),
            cause => Self::caused_by(cause),
        }
    }

    fn caused_by(cause: Cause) -> Self {
        match cause.general() {
            Cause::Canceled => Self::Cancelled,
            Cause::Denied => Self::Denied,
            Cause::Disconnected => Self::Disconnected,
            Cause::Unreachable => Self::Unreachable,
            Cause::TimedOut => Self::TimedOut,
            Cause::Rejected => Self::Rejected,
            Cause::Encryption => Self::Invalid(cause.to_string()),
            Cause::Version | Cause::Protocol => Self::Incompatible,
            Cause::Device => Self::Gpu(cause.to_string()),
            Cause::Resources | Cause::UnexpectedLimit => Self::Resources,
            other => Self::Invalid(other.to_string()),
        }
    }
}

/// An error, with the buffer of the operation. `?` turns it into the [`Error`] alone.
pub struct Failed<B> {
    /// What went wrong.
    pub error: Error,
    /// The buffer, which Weft no longer uses. One that was being filled may be filled in part.
    pub buffer: B,
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Failed").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B> std::error::Error for Failed<B> {}
