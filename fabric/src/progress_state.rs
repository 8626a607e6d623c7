//! What an endpoint and the progress thread tell each other without a lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::*};

use weft_os::{Descriptors, Waker};

/// Whether the progress thread must poll an endpoint.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Need {
    /// Not unless a descriptor says so.
    None,
    /// After two ticks, unless the application polls first.
    Scheduled,
    /// At the next tick, unless the application polls first.
    Overdue,
    /// Now and then, because a poll could not send all that peers are waiting for.
    Blocked,
    /// At once: the thread has taken over from the application, and there is more to do.
    Busy,
}

/// The progress thread's view of one endpoint.
pub struct ProgressState {
    need: AtomicU8,
    /// Whether the thread was woken for this endpoint since the last tick.
    pub was_announced: AtomicBool,
    /// Whether the thread takes over when the application makes no calls.
    pub is_automatic: bool,
    pub descriptors: Descriptors,
    waker: Arc<Waker>,
}

impl ProgressState {
    pub fn new(descriptors: Descriptors, is_automatic: bool, waker: Arc<Waker>) -> Self {
        let (need, was_announced) = (AtomicU8::new(Need::Scheduled as u8), AtomicBool::new(true));
        Self { need, was_announced, is_automatic, descriptors, waker }
    }

    #[inline]
    pub fn need(&self) -> Need {
        // SeqCst: the thread arms its waker and then loads, and `announce` does the opposite.
        match self.need.load(SeqCst) {
            0 => Need::None,
            1 => Need::Scheduled,
            2 => Need::Overdue,
            3 => Need::Blocked,
            _ => Need::Busy,
        }
    }

    #[inline]
    pub fn set_need(&self, need: Need) {
        self.need.store(need as u8, Relaxed);
    }

    /// Counts a tick of the progress thread. True if a poll is due.
    pub fn tick(&self) -> bool {
        let (scheduled, overdue) = (Need::Scheduled as u8, Need::Overdue as u8);
        let aged = self.need.compare_exchange(scheduled, overdue, Relaxed, Relaxed);
        aged.is_err_and(|need| need == overdue || need == Need::Blocked as u8)
    }

    /// Asks for a poll within about a millisecond.
    #[inline]
    pub fn schedule_progress(&self) {
        if !matches!(self.need(), Need::Scheduled | Need::Overdue) {
            self.announce(Need::Scheduled);
        }
    }

    /// A poll has left something unsent.
    pub fn note_tx_pending(&self) {
        if self.need() == Need::None {
            self.announce(Need::Blocked);
        }
    }

    /// The application has polled.
    #[inline]
    pub fn note_poll(&self, tx_pending: bool) {
        let next = if tx_pending || self.is_automatic { Need::Scheduled } else { Need::None };
        match self.need() {
            need if need == next => {}
            Need::None | Need::Blocked if next == Need::Scheduled => self.announce(next),
            _ => self.set_need(next),
        }
    }

    /// The application has posted something that needs progress.
    #[inline]
    pub fn notify(&self) {
        if self.is_automatic {
            self.schedule_progress();
        }
    }

    fn announce(&self, need: Need) {
        self.was_announced.store(true, Relaxed);
        self.need.store(need as u8, SeqCst);
        self.waker.wake();
    }
}
