//! Completions, and the queue that holds them until they are read.

use std::fmt;

use crate::address::Address;

use crate::{Addr, Cause};

bitflags::bitflags! {
    /// What completed. The bits are libfabric's, so the C layer passes them on unchanged.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct CompletionFlags: u64 {
        /// An untagged message.
        const MSG = 1 << 1;
        /// A read or write.
        const RMA = 1 << 2;
        /// A tagged message.
        const TAGGED = 1 << 3;
        /// An atomic.
        const ATOMIC = 1 << 4;
        /// This endpoint read or fetched.
        const READ = 1 << 8;
        /// This endpoint wrote.
        const WRITE = 1 << 9;
        /// This endpoint received.
        const RECV = 1 << 10;
        /// This endpoint sent.
        const SEND = 1 << 11;
        /// A peer read or fetched.
        const REMOTE_READ = 1 << 12;
        /// A peer wrote.
        const REMOTE_WRITE = 1 << 13;
        /// The multi-receive buffer is the caller's again.
        const MULTI_RECV = 1 << 16;
        /// [`Completion::data`] came from the peer.
        const REMOTE_CQ_DATA = 1 << 17;
    }
}

impl CompletionFlags {
    #[inline]
    pub(crate) fn of_message(tagged: bool) -> Self {
        if tagged { Self::TAGGED } else { Self::MSG }
    }

    #[inline]
    pub(crate) fn of_atomic(fetches: bool) -> Self {
        Self::ATOMIC | if fetches { Self::READ } else { Self::WRITE }
    }

    #[inline]
    pub(crate) fn of_data(data: Option<u64>) -> Self {
        if data.is_some() { Self::REMOTE_CQ_DATA } else { Self::empty() }
    }
}

/// The end of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    /// The value given with the operation.
    pub context: usize,
    /// What it was.
    pub flags: CompletionFlags,
    /// The bytes received.
    pub len: usize,
    /// Where they start.
    pub buffer: usize,
    /// The value that the peer attached.
    pub data: u64,
    /// The message's tag.
    pub tag: u64,
    /// The peer that sent or wrote, if it is in the address vector.
    pub source: Addr,
}

impl Completion {
    #[inline(always)]
    pub(crate) fn of_send(context: usize, is_tagged: bool) -> Self {
        Self::new(context, CompletionFlags::SEND | CompletionFlags::of_message(is_tagged))
    }
    #[inline]
    pub(crate) fn new(context: usize, flags: CompletionFlags) -> Self {
        Self { context, flags, len: 0, buffer: 0, data: 0, tag: 0, source: Addr::UNSPECIFIED }
    }
}

/// The end of an operation that failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ErrorEntry {
    /// The operation, and how far it got.
    pub completion: Completion,
    /// Why.
    pub cause: Cause,
    /// The bytes of a truncated message that did not fit.
    pub excess: usize,
    /// The peer concerned.
    pub peer: Option<Address>,
}

impl fmt::Display for ErrorEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.peer {
            Some(peer) => write!(f, "{peer}: {}", self.cause),
            None => self.cause.fmt(f),
        }
    }
}

impl std::error::Error for ErrorEntry {}
