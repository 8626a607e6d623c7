//! The completion queue.

use std::collections::VecDeque;

use crate::completion::{Completion, ErrorEntry};
use crate::sleepers::Sleepers;

/// Entries that have been read are kept up to this many, so that they need not be moved.
const SPARE: usize = 127;

/// What reading a completion queue found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Polled {
    /// This many completions, which may be none.
    Read(usize),
    /// An error entry is next, and must be taken on its own.
    Error,
}

/// Grows rather than overflows. Error entries keep their place among the successes.
#[derive(Default)]
pub struct CompletionQueue {
    /// Those before `next` have been read.
    successes: Vec<Completion>,
    next: usize,
    /// Until `next` passes this, it is not worth dropping them.
    spare: usize,
    /// Each error entry with the number of successes ever pushed before it.
    errors: VecDeque<(u64, ErrorEntry)>,
    /// The successes that came before those in the vector.
    dropped: u64,
    pub sleepers: Sleepers,
}

impl CompletionQueue {
    #[inline(always)]
    pub fn push(&mut self, completion: Completion) {
        self.successes.reserve(1);
        self.push_inline(completion);
        self.sleepers.wake();
    }

    /// Whether a push would be no more than a few stores.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.successes.len() < self.successes.capacity() && self.sleepers.is_empty()
    }

    /// [`Self::push`] for a queue that [has room](Self::has_room).
    #[inline(always)]
    pub fn push_inline(&mut self, completion: Completion) {
        let pushed = weft_os::push_within_capacity(&mut self.successes, completion);
        debug_assert!(pushed.is_ok());
    }

    #[inline]
    pub fn has_errors(&self) -> bool {
        !self.errors.is_empty()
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

    /// [`Self::pop`], which also tells whether an error entry is in the way.
    #[inline(always)]
    pub fn read(&mut self, most: usize, each: impl FnMut(Completion)) -> Polled {
        let count = self.pop(most, each);
        if count == 0 && self.error_is_next() { Polled::Error } else { Polled::Read(count) }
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
    use crate::CompletionFlags;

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
