//! Completions, and the queue that holds them until they are read.

use std::collections::VecDeque;
use std::fmt;

use crate::address::Address;
use crate::domain::{EndpointId, Sleepers};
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

/// Entries that have been read are kept up to this many, so that they need not be moved.
const SPARE: usize = 127;

/// Grows rather than overflows. Error entries keep their place among the successes.
#[derive(Default)]
pub(crate) struct CompletionQueue {
    /// Those before `next` have been read.
    successes: Vec<Completion>,
    next: usize,
    /// Until `next` passes this, it is not worth dropping them.
    spare: usize,
    /// Each fault with the number of successes ever pushed before it.
    errors: VecDeque<(u64, ErrorEntry)>,
    /// The successes that came before those in the vector.
    dropped: u64,
    pub sleepers: Sleepers,
    /// The endpoints that reading it drives.
    pub endpoints: Vec<EndpointId>,
}

impl CompletionQueue {
    #[inline(always)]
    pub fn push(&mut self, completion: Completion) {
        self.successes.extend([completion]);
        self.sleepers.wake();
    }

    pub fn push_error(&mut self, entry: ErrorEntry) {
        self.errors.push_back((self.dropped + self.successes.len() as u64, entry));
        self.sleepers.wake();
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.successes.len() - self.next + self.errors.len()
    }

    #[inline(always)]
    pub fn error_is_next(&self) -> bool {
        self.errors.front().is_some_and(|(place, _)| *place == self.dropped + self.next as u64)
    }

    /// Hands `each` up to `most` of the successes that are next, and counts them.
    #[inline(always)]
    pub fn pop(&mut self, most: usize, mut each: impl FnMut(Completion)) -> usize {
        let end = match self.errors.front() {
            Some((place, _)) => (place - self.dropped) as usize,
            None => self.successes.len(),
        };
        let first = self.next;
        while self.next < end && self.next - first < most {
            // First, so that an entry is not handed out again if `each` panics.
            self.next += 1;
            each(self.successes[self.next - 1]);
        }
        let count = self.next - first;
        if self.next > self.spare {
            self.drop_read();
        }
        count
    }

    #[cold]
    fn drop_read(&mut self) {
        if self.next > self.successes.len() / 2 {
            self.dropped += self.successes.drain(..std::mem::take(&mut self.next)).len() as u64;
            self.successes.shrink_to(4 * self.successes.len().max(1024));
        }
        self.spare = SPARE.max(self.successes.len() / 2);
    }

    /// The next entry, if it is an error entry.
    pub fn pop_error(&mut self) -> Option<ErrorEntry> {
        self.error_is_next().then(|| self.errors.pop_front()).flatten().map(|(_, entry)| entry)
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use super::*;

    #[test]
    fn a_reader_that_panics_is_not_given_the_same_entry_again() {
        let mut queue = CompletionQueue::default();
        (1..=2).for_each(|context| queue.push(Completion::new(context, CompletionFlags::SEND)));
        let read = catch_unwind(AssertUnwindSafe(|| queue.pop(2, |_| panic!("in a destructor"))));
        assert!(read.is_err());
        let mut rest = Vec::new();
        queue.pop(2, |completion| rest.push(completion.context));
        assert_eq!(rest, [2]);
    }
}
