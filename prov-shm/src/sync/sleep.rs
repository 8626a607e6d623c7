//! How a side goes to sleep without missing a frame.
//!
//! The sleeper sets a flag and then checks the ring. The waker writes to the ring and then checks
//! the flag. Each needs a fence between its two steps, which would slow every small message. So a
//! side that only polls lets its peers skip theirs. When it does want to sleep, it withdraws that
//! permission and has the kernel run a barrier on the peers' threads.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::compiler_fence;

use super::atomic::{AtomicU32, fence};

/// The bits of [`SleepFlags::mode`]. The waker skips its fence only if both are set.
const SLEEPER_ONLY_POLLS: u32 = 1;
const WAKER_GETS_BARRIERS: u32 = 2;
const UNFENCED: u32 = SLEEPER_ONLY_POLLS | WAKER_GETS_BARRIERS;

/// This many ticks without a sleep take far longer than the barrier that the next sleep will cost.
const TICKS_UNTIL_POLLING: u32 = 32;

/// What a side wants to be woken for.
#[derive(Clone, Copy)]
pub enum WakeFor {
    Frames = 1,
    /// Frames, or room in its own ring.
    RoomToo = 2,
}

/// One side's flags on one connection. Zeros mean that it is awake and that the waker fences.
#[derive(Default)]
#[repr(C)]
pub struct SleepFlags {
    mode: AtomicU32,
    /// A [`WakeFor`], which the waker clears.
    asleep: AtomicU32,
}

impl SleepFlags {
    /// For the waker: says that the sleeper's barriers reach this process.
    pub fn accept_barriers(&self) {
        self.mode.fetch_or(WAKER_GETS_BARRIERS, Relaxed);
    }

    /// For the waker, after it has written a frame or made room: whether it must go on to
    /// [`Self::take_sleeper`].
    #[inline(always)]
    pub fn may_sleep(&self) -> bool {
        // Pairs with the barrier in `Sleeper::arm`.
        compiler_fence(SeqCst);
        self.mode.load(Relaxed) != UNFENCED
    }

    /// Whether to ring the doorbell.
    pub fn take_sleeper(&self, event: WakeFor) -> bool {
        // Pairs with the fence in `Sleeper::arm`.
        fence(SeqCst);
        self.asleep.load(Relaxed) >= event as u32 && self.asleep.swap(0, Relaxed) != 0
    }
}

/// An endpoint's side of the protocol, over all of its connections.
pub struct Sleeper {
    has_barrier: bool,
    /// Zero while the endpoint counts as only polling.
    ticks_left: u32,
    barrier_failed: bool,
}

impl Sleeper {
    /// Without a barrier, peers always fence.
    pub fn new(has_barrier: bool) -> Self {
        Self { has_barrier, ticks_left: 0, barrier_failed: false }
    }

    /// Sets up the flags of a new connection.
    pub fn add(&self, flags: &SleepFlags) {
        if self.has_barrier && self.ticks_left == 0 {
            flags.mode.fetch_or(SLEEPER_ONLY_POLLS, Relaxed);
        }
    }

    /// Counts a few thousand polls without a sleep.
    pub fn tick<'a>(&mut self, connections: impl Iterator<Item = &'a SleepFlags>) {
        if self.ticks_left > 0 {
            self.ticks_left -= 1;
            connections.for_each(|flags| self.add(flags));
        }
    }

    /// Asks to be woken. Whatever a check of the rings after this does not find rings the doorbell.
    ///
    /// Returns false if that does not hold, because `barrier` has failed at some time. A peer may
    /// then have skipped both its fence and the doorbell, so the caller must keep checking.
    #[must_use]
    pub fn arm<'a>(
        &mut self,
        connections: impl Iterator<Item = (&'a SleepFlags, WakeFor)>,
        barrier: impl FnOnce() -> bool,
    ) -> bool {
        let was_polling = std::mem::replace(&mut self.ticks_left, TICKS_UNTIL_POLLING) == 0;
        let mut needs_barrier = false;
        for (flags, event) in connections {
            flags.asleep.fetch_max(event as u32, Relaxed);
            needs_barrier |=
                was_polling && flags.mode.fetch_and(!SLEEPER_ONLY_POLLS, Relaxed) == UNFENCED;
        }
        // Pairs with the fence in `SleepFlags::take_sleeper`.
        fence(SeqCst);
        if needs_barrier && !barrier() {
            (self.has_barrier, self.barrier_failed) = (false, true);
        }
        !self.barrier_failed
    }
}
