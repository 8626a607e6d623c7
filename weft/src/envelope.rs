//! What a receive or a probe tells of a message.

use weft_fabric::{Addr, Completion};

/// An address that was [added](crate::Endpoint::add_peer) to an endpoint. It means nothing to any
/// other endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Peer(pub(crate) Addr);

/// All of a message but its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Its tag.
    pub tag: u64,
    /// Its length in bytes.
    pub len: usize,
    /// Its sender, if that has been [added](crate::Endpoint::add_peer).
    pub source: Option<Peer>,
}

impl Message {
    #[inline]
    pub(crate) fn of(&Completion { tag, len, source, .. }: &Completion) -> Self {
        Self { tag, len, source: (source != Addr::UNSPECIFIED).then_some(Peer(source)) }
    }
}
