//! A worker's grant of inline polls: one word for other work, and one countdown.

use weft_os::KeyId;

bitflags::bitflags! {
    /// Why a poll is not over just because nothing has arrived.
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub struct Duties: u8 {
        /// There is no grant, or its conditions may have ceased to hold.
        const RECHECK = 1;
        /// A queue may hold completions.
        const COMPLETIONS = 1 << 1;
        /// Some links are not looked at by every poll, and must have their turn.
        const IDLE_LINKS = 1 << 2;
        /// The progress thread must hear that the application is polling.
        const AUTOMATIC_PROGRESS = 1 << 3;
        /// There is more than one endpoint to poll.
        const SEVERAL_ENDPOINTS = 1 << 4;
    }
}

pub struct InlinePolls {
    pub duties: Duties,
    /// The queue whose reader may be handed the completion of a message at once.
    pub receive_queue: KeyId,
    /// The idle polls that may still follow in a row. Work restores it to `idle_limit`.
    idle_left: i32,
    idle_limit: i32,
    /// The polls that had work or duties, and how many of those there may be.
    counted: u32,
    limit: u32,
}

/// The polls that were made under a grant, but for idle ones between those that had work.
pub struct Made {
    pub polls: u32,
    /// How many of them, at the end, did nothing.
    pub idle_at_end: u32,
}

impl Default for InlinePolls {
    fn default() -> Self {
        Self::granted(0, 0, Duties::RECHECK, KeyId::NONE)
    }
}

impl InlinePolls {
    /// A grant of `limit` polls, of which `idle_limit` in a row may be idle.
    #[inline(always)]
    pub fn granted(limit: u32, idle_limit: u32, duties: Duties, queue: KeyId) -> Self {
        let idle_limit = idle_limit.min(limit) as i32;
        Self { duties, receive_queue: queue, idle_left: idle_limit, idle_limit, counted: 0, limit }
    }

    #[inline(always)]
    pub fn is_granted(&self) -> bool {
        self.limit > 0
    }

    #[inline(always)]
    pub fn suspend(&mut self) {
        self.duties = Duties::RECHECK;
    }

    /// Counts a poll that found nothing. False if a general one is due instead.
    #[inline(always)]
    pub fn count_idle(&mut self) -> bool {
        self.idle_left = self.idle_left.wrapping_sub(1);
        self.idle_left >= 0
    }

    #[inline(always)]
    pub fn count_work(&mut self) {
        (self.idle_left, self.counted) = (self.idle_limit, self.counted.wrapping_add(1));
    }

    /// Counts a poll that passes over the idle links, whether or not it has work.
    #[inline(always)]
    pub fn count_pass(&mut self) {
        self.counted = self.counted.wrapping_add(1);
    }

    #[inline(always)]
    pub fn is_used_up(&self) -> bool {
        self.counted > self.limit
    }

    /// Ends the grant, if there has been one.
    #[inline(always)]
    pub fn settle(&mut self) -> Option<Made> {
        let Self { idle_left, idle_limit, counted, limit, .. } = *self;
        (limit > 0).then(|| {
            *self = Self::default();
            let idle_at_end = (idle_limit - idle_left.max(0)) as u32;
            Made { polls: counted.saturating_add(idle_at_end), idle_at_end }
        })
    }
}
