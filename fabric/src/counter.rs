//! Counters of completed operations.

use crate::CompletionFlags;
use crate::sleepers::Sleepers;

/// The two values of a counter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count {
    /// Operations that succeeded.
    pub successes: u64,
    /// Operations that failed.
    pub errors: u64,
}

/// A kind of operation that can be counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// A message was sent.
    Send,
    /// A message was received.
    Receive,
    /// A read or a fetching atomic completed.
    Read,
    /// A write or a plain atomic completed.
    Write,
    /// A peer read or fetched.
    RemoteRead,
    /// A peer wrote.
    RemoteWrite,
}

impl Event {
    /// Every kind, with the flag that marks it in a completion.
    pub const ALL: [(Self, CompletionFlags); 6] = [
        (Self::Send, CompletionFlags::SEND),
        (Self::Receive, CompletionFlags::RECV),
        (Self::Read, CompletionFlags::READ),
        (Self::Write, CompletionFlags::WRITE),
        (Self::RemoteRead, CompletionFlags::REMOTE_READ),
        (Self::RemoteWrite, CompletionFlags::REMOTE_WRITE),
    ];

    #[inline]
    pub(crate) fn of(flags: CompletionFlags) -> Self {
        let marked = Self::ALL.into_iter().find(|(_, flag)| flags.contains(*flag));
        marked.map_or(Self::Receive, |(event, _)| event)
    }

    #[inline]
    pub(crate) fn is_initiated_here(self) -> bool {
        matches!(self, Self::Send | Self::Read | Self::Write)
    }
}

#[derive(Default)]
pub struct Counter {
    count: Count,
    pub sleepers: Sleepers,
}

impl Counter {
    pub fn count(&self) -> Count {
        self.count
    }

    #[inline]
    pub fn change(&mut self, change: impl FnOnce(&mut Count)) {
        change(&mut self.count);
        self.sleepers.wake();
    }

    #[inline]
    pub fn add_success(&mut self) {
        self.change(|count| count.successes = count.successes.wrapping_add(1));
    }

    pub fn add_error(&mut self) {
        self.change(|count| count.errors = count.errors.wrapping_add(1));
    }
}
