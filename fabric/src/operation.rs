//! What a caller asks an endpoint to do.

use crate::atomic::Atomic;
use crate::link::PeerId;
use crate::{Addr, Buffer, CompletionFlags, RmaIovs};

/// The most bytes that an injected operation carries.
pub const INJECT_LIMIT: usize = 4096;

/// The most pieces in an operation's buffer, and the most RMA iovs that any transport takes. The
/// description of that many fits one frame.
pub const IOV_LIMIT: usize = 64;

/// The most pieces in a region.
pub const REGION_IOV_LIMIT: usize = 4;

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
    /// A write or a read of these ranges. Only a write has `data`.
    pub(crate) fn rma(is_write: bool, rma_iovs: RmaIovs, data: Option<u64>) -> Self {
        if is_write { Self::Write { rma_iovs, data } } else { Self::Read { rma_iovs } }
    }
    /// Whether it works on the peer's memory rather than on a receive.
    #[inline]
    pub fn is_one_sided(&self) -> bool {
        !matches!(self, Self::Send { .. })
    }

    /// When it completes, if it is a send.
    pub(crate) fn level(&self) -> Option<CompletionLevel> {
        if let Self::Send { level, .. } = self { Some(*level) } else { None }
    }

    #[inline]
    pub(crate) fn completion_flags(&self) -> CompletionFlags {
        use CompletionFlags as Flags;
        match self {
            Self::Send { header, .. } => Flags::SEND | Flags::of_message(header.tag.is_some()),
            Self::Write { .. } => Flags::RMA | Flags::WRITE,
            Self::Read { .. } => Flags::RMA | Flags::READ,
            Self::Atomic { atomic, .. } => Flags::of_atomic(atomic.fetches()),
        }
    }
}

bitflags::bitflags! {
    /// How an operation is carried out and reported. The bits are libfabric's.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct OpFlags: u32 {
        /// The receive buffer takes message after message until it is nearly full.
        const MULTI = 1 << 16;
        /// Further operations follow at once, so it may wait to share their GPU batch or doorbell.
        const MORE = 1 << 18;
        /// It is deferred work, or the core's own, and is not reported as other operations are.
        /// Only the core sets it.
        const DEFERRED = 1 << 20;
        /// Starts only after all earlier operations to the same peer have completed.
        const FENCE = 1 << 21;
        /// Success yields a completion. Failure always does.
        const REPORT = 1 << 24;
        /// The source buffer may be reused as soon as the call returns.
        const INJECT = 1 << 25;
    }
}

impl OpFlags {
    /// The operation is part of a block list, whose number is its context.
    pub(crate) const LISTED: Self = Self::from_bits_retain(1 << 30);
    /// The transfer carries several reads or writes, whose number as a group is its context.
    pub(crate) const MERGED: Self = Self::from_bits_retain(1 << 29);
    /// The receive fails rather than take a message that is too long for it.
    pub(crate) const WHOLE: Self = Self::from_bits_retain(1 << 28);
    /// The receive describes its message, and leaves it.
    pub(crate) const PEEK: Self = Self::from_bits_retain(1 << 27);
    /// Those of a receive that does not take every message that it matches.
    pub(crate) const SELECTIVE: Self = Self::MULTI.union(Self::WHOLE).union(Self::PEEK);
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
    pub flags: OpFlags,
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
    pub flags: OpFlags,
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

/// All that is kept of a message that a transport has copied, until it is on its way.
#[derive(Clone, Copy, Debug)]
pub struct SendReceipt {
    pub(crate) peer: PeerId,
    pub(crate) context: usize,
    pub(crate) flags: OpFlags,
    pub(crate) is_tagged: bool,
}

impl SendReceipt {
    /// Whether its caller has said that further operations follow at once.
    pub fn expects_more(&self) -> bool {
        self.flags.contains(OpFlags::MORE)
    }
}

impl Selector {
    /// Whether it is for tagged messages.
    #[inline(always)]
    pub(crate) fn is_tagged(&self) -> bool {
        self.tag.is_some()
    }
}
