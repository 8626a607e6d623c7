//! What an endpoint and the progress thread tell each other without a lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::*};
use std::time::{Duration, Instant};

use weft_os::{Descriptors, Waker, Watchdog};

use crate::Result;

/// Whether the progress thread must poll an endpoint.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Need {
    /// Not unless a descriptor says so.
    None,
    /// After two ticks or when the watchdog expires, unless the application polls first.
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
    pub was_notified: AtomicBool,
    /// Whether the thread takes over when the application makes no calls.
    pub is_automatic: bool,
    /// Whether a connection is being made, during which the thread answers all traffic.
    is_connecting: AtomicBool,
    /// With automatic progress it replaces the ticks. Ticks that short would cost a busy host a
    /// third of a core.
    pub watchdog: Option<Watchdog>,
    pub descriptors: Descriptors,
    waker: Arc<Waker>,
}

impl ProgressState {
    /// Progress is automatic if there is a `takeover`: the longest that the thread waits after a poll.
    pub fn new(
        descriptors: Descriptors,
        takeover: Option<Duration>,
        waker: Arc<Waker>,
    ) -> Result<Self> {
        let (need, was_notified) = (AtomicU8::new(Need::None as u8), AtomicBool::new(false));
        let watchdog = takeover.map(Watchdog::new).transpose()?;
        let (is_automatic, is_connecting) = (takeover.is_some(), AtomicBool::new(false));
        let state =
            Self { need, was_notified, is_automatic, is_connecting, watchdog, descriptors, waker };
        state.schedule_progress();
        Ok(state)
    }

    #[inline]
    pub fn need(&self) -> Need {
        // SeqCst: the thread arms its waker and then loads, and `notify_thread` does the opposite.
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

    /// Whether the thread sleeps on all traffic while the application makes no calls.
    pub fn is_served(&self) -> bool {
        self.is_automatic || self.is_connecting.load(Relaxed)
    }

    /// Call it under the worker's lock.
    pub fn set_connecting(&self, is_connecting: bool) {
        if !self.is_connecting.swap(is_connecting, Relaxed) && is_connecting {
            self.notify_thread(Need::Busy);
        }
    }

    /// Whether the progress thread must count ticks for it.
    pub fn needs_ticks(&self) -> bool {
        !self.is_automatic && matches!(self.need(), Need::Scheduled | Need::Overdue)
    }

    /// Counts a tick of the progress thread. True if a poll is due.
    pub fn tick(&self) -> bool {
        let need = if self.is_automatic { self.need() as u8 } else { self.age() };
        need == Need::Overdue as u8 || need == Need::Blocked as u8
    }

    /// Call it when the watchdog is readable. True if a poll is due.
    pub fn has_expired(&self) -> bool {
        self.watchdog.as_ref().is_some_and(Watchdog::take_expiry)
            && self.age() == Need::Scheduled as u8
    }

    /// Makes a scheduled poll overdue, and returns the need before that.
    fn age(&self) -> u8 {
        let (scheduled, overdue) = (Need::Scheduled as u8, Need::Overdue as u8);
        let (Ok(need) | Err(need)) =
            self.need.compare_exchange(scheduled, overdue, Relaxed, Relaxed);
        need
    }

    /// Asks for a poll within about a millisecond.
    #[inline]
    pub fn schedule_progress(&self) {
        if !matches!(self.need(), Need::Scheduled | Need::Overdue) {
            match &self.watchdog {
                Some(watchdog) => self.watch(watchdog, Instant::now()),
                None => self.notify_thread(Need::Scheduled),
            }
        }
    }

    /// A poll has left something unsent.
    pub fn note_tx_pending(&self) {
        if self.need() == Need::None {
            self.notify_thread(Need::Blocked);
        }
    }

    /// The application has polled.
    #[inline]
    pub fn note_poll(&self, tx_pending: bool) {
        if let Some(watchdog) = &self.watchdog {
            return self.watch(watchdog, Instant::now());
        }
        let next = if tx_pending { Need::Scheduled } else { Need::None };
        match self.need() {
            need if need == next => {}
            Need::None | Need::Blocked if next == Need::Scheduled => self.notify_thread(next),
            _ => self.set_need(next),
        }
    }

    /// Under automatic progress: the application has made an inline poll at the time `now`.
    #[inline]
    pub fn note_poll_at(&self, now: Instant) {
        if let Some(watchdog) = &self.watchdog {
            self.watch(watchdog, now);
        }
    }

    /// The application has posted something that needs progress.
    #[inline]
    pub fn notify(&self) {
        if self.is_automatic {
            self.schedule_progress();
        }
    }

    #[inline]
    fn watch(&self, watchdog: &Watchdog, now: Instant) {
        // First, or an expiry in between could find nothing scheduled and be the last.
        self.set_need(Need::Scheduled);
        watchdog.reset(now);
    }

    fn notify_thread(&self, need: Need) {
        self.was_notified.store(true, Relaxed);
        self.need.store(need as u8, SeqCst);
        self.waker.wake();
    }
}
