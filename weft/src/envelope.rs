//! What a receive or a probe tells of a message.

use weft_fabric::{Addr, Completion, CompletionFlags};

/// An address that was [added](crate::Endpoint::add_peer) to an endpoint. It means nothing to any
/// other endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Peer(pub(crate) Addr);

/// All of a message but its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Its tag, or 0 if it is untagged.
    pub tag: u64,
    /// Its length in bytes.
    pub len: usize,
    /// Its sender, if that has been [added](crate::Endpoint::add_peer).
    pub source: Option<Peer>,
    /// The completion data that its sender attached.
    pub data: Option<u64>,
}

impl Message {
    #[inline]
    pub(crate) fn of(&Completion { tag, len, source, data, flags, .. }: &Completion) -> Self {
        let source = (source != Addr::UNSPECIFIED).then_some(Peer(source));
        let data = flags.contains(CompletionFlags::REMOTE_CQ_DATA).then_some(data);
        Self { tag, len, source, data }
    }
}

/// What a message is sent with, besides its bytes. A `u64` converts to a header with that tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Header(pub(crate) weft_fabric::Header);

impl Header {
    /// No tag. Only [`Filter::UNTAGGED`](crate::Filter::UNTAGGED) accepts such a message.
    pub const UNTAGGED: Self = Self(weft_fabric::Header { tag: None, data: None });

    /// This tag.
    pub const fn tag(tag: u64) -> Self {
        Self(weft_fabric::Header { tag: Some(tag), data: None })
    }

    /// The same, with completion data that the receiver finds in [`Message::data`].
    pub const fn with_data(self, data: u64) -> Self {
        Self(weft_fabric::Header { data: Some(data), ..self.0 })
    }
}

impl From<u64> for Header {
    fn from(tag: u64) -> Self {
        Self::tag(tag)
    }
}
