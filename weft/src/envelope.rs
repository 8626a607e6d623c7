//! What a receive or a probe tells of a message.

use weft_fabric::{Addr, Completion};

use crate::Peer;

/// All of a message but its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Its tag.
    pub tag: u64,
    /// Its length in bytes.
    pub len: usize,
    /// Its sender, if that has been [added](Endpoint::add_peer).
    pub source: Option<Peer>,
}

impl Message {
    #[inline]
    pub(crate) fn of(&Completion { tag, len, source, .. }: &Completion) -> Self {
        Self { tag, len, source: (source != Addr::UNSPECIFIED).then_some(Peer(source)) }
    }
}
