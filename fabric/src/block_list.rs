//! Many reads or writes between one buffer and one peer, which complete as one.

use crate::{Addr, Buffer, Header, RmaIov};

/// One read or write of a list.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    /// Where it starts in the list's buffer.
    pub offset: usize,
    /// Where it is at the peer, and its length.
    pub remote: RmaIov,
}

/// Which way the blocks go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListAction {
    /// Into the peer's memory.
    Write,
    /// Out of it.
    Read,
}

/// A message that the peer gets once every block is in place, and not at all if one has failed.
#[derive(Clone, Debug)]
pub struct Notification {
    /// Its tag and data.
    pub header: Header,
    /// Its bytes, at most [`INJECT_LIMIT`](crate::INJECT_LIMIT).
    pub payload: Vec<u8>,
}

/// A list of blocks to write or read. They move in no particular order.
///
/// It has one completion, once all of them have ended and the notification has reached the peer.
/// After a failure, any of the blocks may have been moved.
#[derive(Debug)]
pub struct BlockList {
    /// The peer.
    pub to: Addr,
    /// What to do there.
    pub action: ListAction,
    /// The local memory of all the blocks.
    pub buffer: Buffer,
    /// The blocks.
    pub blocks: Vec<Block>,
    /// What to tell the peer afterwards.
    pub notification: Option<Notification>,
    /// An opaque value that comes back in the completion.
    pub context: usize,
}
