//! The terms of the *inline path*, which carries small messages and small RMA between the processes of one host.
//!
//! The general path asks many questions on every call. It answers most of them in advance for the
//! inline path, in two places:
//!
//! - Each address has a link for inline sends, which any obstacle to sending takes away.
//! - A general poll that leaves nothing to do grants some inline polls. Any other general call may
//!   leave work behind, so locking the worker for one suspends the grant until its conditions have
//!   been checked again.
//!
//! An inline call either does all of its job or nothing, and then the general path does it.

/// The two forms of an inline send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendForm {
    /// For a [small message](SMALL_MESSAGE) for which there is known to be room. It makes no call.
    Small,
    /// For any message that is sent eagerly.
    Eager,
}

/// A transport's quickest way to a link. It checks that this still holds whenever it is used.
#[derive(Clone, Copy, Debug)]
pub struct InlineLink {
    /// The transport's own number for the link.
    pub index: u32,
    /// Where the transport kept the link when it was asked.
    pub position: u32,
}

impl InlineLink {
    /// One that never holds.
    pub const NONE: Self = Self { index: u32::MAX, position: u32::MAX };
}

/// How long a transport can do without a general poll.
#[derive(Clone, Copy, Debug)]
pub struct InlineGrant {
    /// The number of polls.
    pub polls: u32,
    /// Whether there are links that not every inline poll looks at.
    pub has_idle_links: bool,
}

/// The longest message that the shortest form of each inline call handles.
pub const SMALL_MESSAGE: usize = 40;

/// What became of a message that an inline poll offered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// It was received, and the next one may follow.
    Continue,
    /// It was received. This poll has no room for more.
    Pause,
    /// It cannot be received that way, and has been left alone.
    Declined,
}

/// What an inline poll has done besides offering messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Served {
    /// Nothing.
    Nothing,
    /// It has handed frames to the core as a general poll does. That may have added entries to
    /// queues, and may have left the core work.
    Frames,
}

/// An inline poll has met something that only a general poll can deal with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NeedsProgress;
