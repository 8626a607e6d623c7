//! Telling a burst of short operations, which can share system calls, from a lone one.

use std::time::{Duration, Instant};

/// Posts that follow each other this closely leave in batches of so many.
const GAP: Duration = Duration::from_micros(20);
const BATCH: u32 = 32;

/// The posts to one link that have followed each other since the last pass.
pub struct Burst {
    link: u32,
    posts: u32,
    last: Instant,
}

impl Burst {
    pub fn new(now: Instant) -> Self {
        Self { link: 0, posts: 0, last: now }
    }

    /// A pass has sent all that was held.
    #[inline]
    pub fn end(&mut self) {
        self.posts = 0;
    }

    /// Counts a post. True if another is likely to follow, so that this one may wait for it.
    #[inline]
    pub fn goes_on(&mut self, link: u32) -> bool {
        self.posts = if std::mem::replace(&mut self.link, link) == link {
            self.posts.wrapping_add(1)
        } else {
            1
        };
        if self.posts == 1 {
            return false;
        }
        let now = Instant::now();
        let is_close = now - std::mem::replace(&mut self.last, now) < GAP;
        is_close && self.posts > 2 && !self.posts.is_multiple_of(BATCH)
    }
}
