//! Sharing system calls between sends, without reporting a send that could still be lost.
//!
//! A lone post leaves at once. One that closely follows another is held, and leaves with the rest
//! of its [`Burst`]: at the next poll at the latest. A send completes only when its bytes are on
//! their way, because the process may end right after the completion. Until then it waits in
//! [`HeldSends`].
//!
//! An inject has no completion to wait for, so its caller cannot know when it is safe to end. It is
//! held only in a stream, where a system call for each would cost most of the rate.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use weft_fabric::Cause;
use weft_fabric::transport::{Core, SendReceipt, TransferId};

/// A post that follows another this closely, with no poll between, joins a batch.
const BURST_GAP: Duration = Duration::from_micros(10);

/// A burst that goes on is cut into batches of this age.
const LONGEST_HOLD: Duration = Duration::from_micros(100);

/// Posts make a stream once this many have closely followed another, with no longer pause than this.
const STREAM_POSTS: u32 = 256;
const STREAM_PAUSE: Duration = Duration::from_millis(10);

/// The posts that have followed each other since the last poll.
pub struct Burst {
    batch: Option<Batch>,
    batch_limit: u32,
    /// The last post that closely followed another, and how many have since the last pause.
    stream: Option<(Instant, u32)>,
}

struct Batch {
    began: Instant,
    last_post: Instant,
    posts: u32,
}

impl Burst {
    /// For batches of at most `batch_limit` posts.
    pub fn new(batch_limit: u32) -> Self {
        Self { batch: None, batch_limit, stream: None }
    }

    /// Counts a post made `now`. True if it may wait for the next; otherwise flush.
    #[inline]
    pub fn holds(&mut self, now: Instant, has_completion: bool) -> bool {
        let Some(Batch { began, last_post, posts }) = &mut self.batch else { return false };
        let is_close = now - *last_post < BURST_GAP && now - *began < LONGEST_HOLD;
        (*last_post, *posts) = (now, *posts + 1);
        if !is_close {
            return false;
        }
        let stream = self.stream.filter(|&(last, _)| now - last < STREAM_PAUSE);
        let streamed = stream.map_or(0, |(_, count)| count.saturating_add(1));
        self.stream = Some((now, streamed));
        *posts < self.batch_limit && (has_completion || streamed >= STREAM_POSTS)
    }

    /// A batch has left. Pass the time after the system call, which is no gap between posts.
    #[inline]
    pub fn flushed(&mut self, now: Instant) {
        self.batch = Some(Batch { began: now, last_post: now, posts: 0 });
    }

    /// The application has polled, so its next post is a lone one.
    #[inline]
    pub fn end(&mut self) {
        self.batch = None;
    }

    /// Whether there has been a post since the last [`Self::end`].
    #[inline]
    pub fn is_on(&self) -> bool {
        self.batch.is_some()
    }
}

/// A send that is complete once its bytes are on their way.
pub enum HeldSend {
    /// It was [started](weft_fabric::transport::Transport::start).
    Transfer(TransferId),
    /// It was [deferred](Core::defer_send).
    Deferred(SendReceipt),
}

impl HeldSend {
    #[inline]
    fn complete(self, core: &mut Core, status: Result<(), Cause>) {
        match self {
            Self::Transfer(transfer) => core.finish(transfer, status),
            Self::Deferred(receipt) => core.complete_send(receipt, status),
        }
    }
}

/// Sends whose bytes are queued on this host, oldest first.
///
/// A *position* counts what has ever been queued for the link, in a unit of the transport's choice.
#[derive(Default)]
pub struct HeldSends(VecDeque<(u64, HeldSend)>);

impl HeldSends {
    /// Whether no send waits.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds a send whose bytes end at `position`.
    #[inline]
    pub fn push(&mut self, position: u64, send: HeldSend) {
        self.0.push_back((position, send));
    }

    /// Whether any send ends at or before `position`.
    #[inline]
    pub fn may_complete(&self, position: u64) -> bool {
        self.0.front().is_some_and(|(end, _)| *end <= position)
    }

    /// Completes the sends whose bytes have left, as all have up to `position`. True if there were any.
    #[inline]
    pub fn complete(&mut self, core: &mut Core, position: u64) -> bool {
        let before = self.0.len();
        while let Some((_, send)) = self.0.pop_front_if(|(end, _)| *end <= position) {
            send.complete(core, Ok(()));
        }
        self.0.len() < before
    }

    /// The link has failed with its bytes sent up to `position`. Ends every send.
    pub fn close(&mut self, core: &mut Core, position: u64, cause: Cause) {
        self.complete(core, position);
        self.0.drain(..).for_each(|(_, send)| send.complete(core, Err(cause)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which of the posts at these microseconds are held.
    fn held(burst: &mut Burst, micros: impl IntoIterator<Item = u64>) -> Vec<bool> {
        held_if(burst, true, micros)
    }

    fn held_if(
        burst: &mut Burst,
        has_completion: bool,
        micros: impl IntoIterator<Item = u64>,
    ) -> Vec<bool> {
        let start = Instant::now();
        let post = |micros| {
            let now = start + Duration::from_micros(micros);
            let is_held = burst.holds(now, has_completion);
            if !is_held {
                burst.flushed(now);
            }
            is_held
        };
        micros.into_iter().map(post).collect()
    }

    #[test]
    fn only_a_post_that_closely_follows_another_is_held() {
        assert_eq!(
            held(&mut Burst::new(100), [0, 1, 10, 20, 21]),
            [false, true, true, false, true]
        );
    }

    #[test]
    fn the_first_post_after_a_poll_is_not_held() {
        let burst = &mut Burst::new(100);
        held(burst, [0, 1]);
        burst.end();
        assert_eq!(held(burst, [2, 3]), [false, true]);
    }

    #[test]
    fn injects_are_held_only_in_a_stream() {
        let held = held_if(&mut Burst::new(1000), false, (0..300).chain(20_000..20_100));
        assert_eq!(held.iter().position(|&is_held| is_held), Some(STREAM_POSTS as usize + 1));
        assert!(!held[300..].contains(&true), "a pause ends the stream");
    }

    #[test]
    fn a_long_burst_is_cut_by_age_and_by_count() {
        let flushes = |held: Vec<bool>| (0..held.len()).filter(|&i| !held[i]).collect::<Vec<_>>();
        assert_eq!(flushes(held(&mut Burst::new(1000), 0..250)), [0, 100, 200]);
        assert_eq!(flushes(held(&mut Burst::new(32), 0..70)), [0, 32, 64]);
    }
}
