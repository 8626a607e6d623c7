//! What a caller asks an endpoint to do.

use smallvec::SmallVec;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::atomic::Atomic;
use crate::{Addr, Buffer, CompletionFlags};

/// The most bytes that an injected operation carries.
pub const INJECT_LIMIT: usize = 4096;

/// The most pieces in a buffer or a region, and the most RMA iovs in an operation.
pub const IOV_LIMIT: usize = 4;

/// What a message says about itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// Its tag. Untagged messages match only untagged receives.
    pub tag: Option<u64>,
    /// A value for the receiver's completion.
    pub data: Option<u64>,
}

/// How far a send must have got before it completes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum CompletionLevel {
    /// The buffer may be reused.
    #[default]
    Inject,
    /// The message no longer depends on this process or on the network.
    Transmit,
    /// The receiver holds the bytes, in the application's buffer if one was posted.
    Delivery,
    /// The bytes are in the application's buffer.
    Match,
}

/// A range in a peer's region.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned,
)]
#[repr(C)]
pub struct RmaIov {
    /// An offset into the region or a virtual address, whichever the target's domain uses.
    pub address: U64,
    /// The length in bytes.
    pub len: U64,
    /// The region's key.
    pub key: U64,
}

impl RmaIov {
    /// `len` bytes at `address` of the region with `key`.
    pub fn new(address: u64, len: usize, key: u64) -> Self {
        Self { address: address.into(), len: (len as u64).into(), key: key.into() }
    }

    /// The length of all `rma_iovs` together, unless it overflows.
    pub fn total(rma_iovs: &[Self]) -> Option<usize> {
        rma_iovs
            .iter()
            .try_fold(0usize, |sum, rma_iov| sum.checked_add(rma_iov.len.get().try_into().ok()?))
    }
}

/// The ranges that one operation touches.
pub type RmaIovs = SmallVec<[RmaIov; 1]>;

/// What an operation does at its destination.
#[derive(Debug)]
pub enum Action {
    /// Sends the buffer as a message.
    Send {
        /// Its tag and data.
        header: Header,
        /// When the send completes.
        level: CompletionLevel,
    },
    /// Copies the buffer into the peer's memory. Completes once it is there.
    Write {
        /// Where to.
        rma_iovs: RmaIovs,
        /// A value that gives the target a completion.
        data: Option<u64>,
    },
    /// Fills the buffer from the peer's memory.
    Read {
        /// Where from.
        rma_iovs: RmaIovs,
    },
    /// Changes the peer's memory element by element. A fetch puts the old values in the buffer.
    Atomic {
        /// Where.
        rma_iovs: RmaIovs,
        /// The operation and the type of the elements.
        atomic: Atomic,
        /// The operands, then the values to compare with.
        operands: Box<[u8]>,
        /// A value that gives the target a completion.
        data: Option<u64>,
    },
}

impl Action {
    /// Whether it works on the peer's memory rather than on a receive.
    #[inline]
    pub fn is_one_sided(&self) -> bool {
        !matches!(self, Self::Send { .. })
    }

    #[inline]
    pub(crate) fn completion_flags(&self) -> CompletionFlags {
        use CompletionFlags as Flags;
        match self {
            Self::Send { header, .. } => Flags::SEND | Flags::of_message(header.tag.is_some()),
            Self::Write { .. } => Flags::RMA | Flags::WRITE,
            Self::Read { .. } => Flags::RMA | Flags::READ,
            Self::Atomic { atomic, .. } if atomic.fetches() => Flags::ATOMIC | Flags::READ,
            Self::Atomic { .. } => Flags::ATOMIC | Flags::WRITE,
        }
    }
}

bitflags::bitflags! {
    /// How an operation is carried out and reported.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct OpFlags: u8 {
        /// Success yields a completion. Failure always does.
        const REPORT = 1;
        /// The source buffer may be reused as soon as the call returns.
        const INJECT = 1 << 1;
        /// Starts only after all earlier operations to the same peer have completed.
        const FENCE = 1 << 2;
        /// The receive buffer takes message after message until it is nearly full.
        const MULTI = 1 << 3;
    }
}

/// A send, write, read or atomic.
#[derive(Debug)]
pub struct Operation {
    /// The peer.
    pub to: Addr,
    /// What to do there.
    pub action: Action,
    /// The local memory.
    pub buffer: Buffer,
    /// An opaque value that comes back in the completion.
    pub context: usize,
    /// How.
    pub options: OpFlags,
}

/// Which messages a receive or a probe accepts.
#[derive(Clone, Copy, Debug)]
pub struct Selector {
    /// The sender, or [`Addr::UNSPECIFIED`] for any.
    pub from: Addr,
    /// The tag, or `None` for untagged messages.
    pub tag: Option<u64>,
    /// The bits of the tag that do not matter.
    pub ignore: u64,
}

/// A buffer for a message.
#[derive(Debug)]
pub struct Receive {
    /// The local memory.
    pub buffer: Buffer,
    /// An opaque value that comes back in the completion.
    pub context: usize,
    /// How.
    pub options: OpFlags,
}

/// What a probe does with the message it finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    /// Leaves it.
    Peek,
    /// Sets it aside under the probe's context.
    Claim,
    /// Drops it.
    Discard,
}
