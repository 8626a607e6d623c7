//! Flow control that bounds the memory of unexpected messages.
//!
//! A sender pays for each message what it would cost the receiver to hold. The receiver returns that
//! credit freely while its endpoint has room. Past half the limit it is *congested*, and payloads wait
//! at the sender. Near the limit it returns credit only for messages that have left its memory,
//! unless the core finds that a receive is [stalled](Core::on_stall) behind them.

use std::time::Instant;

use weft_fabric::transport::{Core, Envelope, PeerId, Progress, Stall};
use weft_fabric::{Cause, INJECT_LIMIT, SMALL_MESSAGE};

/// What a peer may always have outstanding. Both sides start with this.
pub const LEAST_WINDOW: usize = 88 << 10;

// Credit is returned once a quarter of the window is used, or on the inline path one small message
// later. So a sender can count on the rest only.
const _: () = assert!(
    Envelope::BUFFERED_LIMIT + Envelope::RTS_OVERHEAD + Envelope::EAGER_OVERHEAD + SMALL_MESSAGE
        <= LEAST_WINDOW / 4 * 3
);

/// The most credit that one message to a congested receiver takes.
const LARGEST_CONGESTED_COST: usize = Envelope::RTS_OVERHEAD + INJECT_LIMIT;

/// What a receiver tells a sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    /// What the sender may spend besides what it has.
    pub bytes: usize,
    /// The most that it will have to spend at once.
    pub window: usize,
    /// Whether payloads are to wait at the sender.
    pub congested: bool,
}

/// The sender's side.
pub struct TxCredits {
    available: usize,
    window: usize,
    congested: bool,
}

impl Default for TxCredits {
    fn default() -> Self {
        Self { available: LEAST_WINDOW, window: LEAST_WINDOW, congested: false }
    }
}

impl TxCredits {
    /// Whether there is enough left.
    #[inline]
    pub fn covers(&self, cost: usize) -> bool {
        cost <= self.available
    }

    /// Pays a cost that is [covered](Self::covers).
    #[inline]
    pub fn spend(&mut self, cost: usize) {
        self.available -= cost;
    }

    /// Whether payloads are to wait here.
    #[inline]
    pub fn is_congested(&self) -> bool {
        self.congested
    }

    /// The most bytes that one message may send eagerly and be sure to get the credit in time.
    pub fn eager_limit(&self) -> usize {
        if self.congested { 0 } else { Envelope::BUFFERED_LIMIT.max(self.window / 2) }
    }

    /// Takes what the receiver has granted.
    pub fn top_up(&mut self, grant: Grant) {
        self.available = self.available.saturating_add(grant.bytes);
        self.window = LEAST_WINDOW.max(grant.window);
        self.congested = grant.congested;
    }
}

/// The receiver's side.
#[derive(Clone, Copy)]
pub struct RxCredits {
    consumed: usize,
    window: usize,
    sent_congested: bool,
    /// How much must be consumed before the next grant.
    grant_at: usize,
    /// Near the limit: the peer's share of unexpected memory that has been returned as credit.
    returned: Option<usize>,
    /// Near the limit: since when none of the peer's messages has left, and how much they take up.
    stall: Option<(Instant, usize)>,
}

impl Default for RxCredits {
    fn default() -> Self {
        Self {
            consumed: 0,
            window: LEAST_WINDOW,
            sent_congested: false,
            grant_at: LEAST_WINDOW / 4,
            returned: None,
            stall: None,
        }
    }
}

impl RxCredits {
    /// Counts a message. Fails if the sender had no credit for it.
    #[inline]
    pub fn charge(&mut self, cost: usize) -> Result<(), Cause> {
        self.consumed = self.consumed.saturating_add(cost);
        if self.consumed <= self.window { Ok(()) } else { Err(Cause::Protocol) }
    }

    /// Whether a message can be [charged](Self::charge) without a grant falling due.
    #[inline]
    pub fn can_defer(&self, cost: usize) -> bool {
        self.consumed + cost < self.grant_at
    }

    /// Counts a message that is known to be within the window.
    #[inline]
    pub fn charge_deferred(&mut self, cost: usize) {
        self.consumed += cost;
    }

    /// Whether it is time to [grant](Self::grant) more.
    #[inline]
    pub fn is_due(&self) -> bool {
        self.consumed >= self.grant_at
    }

    /// Grants what can be granted, if `send` takes the grant. Says whether to come back even if the
    /// application makes no call.
    pub fn grant(
        &mut self,
        core: &mut Core,
        peer: PeerId,
        widest_window: usize,
        now: impl FnOnce() -> Instant,
        send: impl FnOnce(Grant) -> bool,
    ) -> Progress {
        let (used, limit) = core.unexpected_usage();
        let congested = used > limit / 2;
        if congested == self.sent_congested && self.consumed < self.window / 4 {
            return Progress::empty();
        }
        // The last eighth is shared out as windows.
        let (withheld, progress) = if used > limit - limit / 8 {
            self.withhold(core, peer, now)
        } else {
            (self.returned, self.stall) = (None, None);
            (0, Progress::empty())
        };

        let share = (limit / 8 / core.link_count().max(1)).clamp(LEAST_WINDOW, widest_window);
        let wanted = if congested { self.window.min(share) } else { share };
        let granted = (self.consumed - withheld + wanted).saturating_sub(self.window);
        let window = self.window + granted - (self.consumed - withheld);
        let has_changed = granted > 0 || window != self.window || congested != self.sent_congested;
        if has_changed && send(Grant { bytes: granted, window, congested }) {
            (self.consumed, self.window, self.sent_congested) = (withheld, window, congested);
            // A sender that holds payloads back must hear when to stop, however little it sends.
            self.grant_at = if congested { 0 } else { window / 4 };
        }
        progress
    }

    /// Near the limit: how much of what is consumed is not to be returned.
    fn withhold(
        &mut self,
        core: &mut Core,
        peer: PeerId,
        now: impl FnOnce() -> Instant,
    ) -> (usize, Progress) {
        let held = core.unexpected_from(peer);
        let returned = self.returned.unwrap_or(held.saturating_sub(self.consumed)).min(held);
        let withheld = self.consumed.min(held - returned);
        self.returned = Some(returned);
        self.stall =
            self.stall.filter(|&(_, before)| before <= held).map(|(since, _)| (since, held));
        if withheld + LARGEST_CONGESTED_COST <= self.window {
            return (withheld, Progress::empty());
        }
        let now = now();
        let (since, _) = *self.stall.get_or_insert((now, held));
        match core.on_stall(peer, now - since) {
            Stall::Hold => (withheld, Progress::empty()),
            Stall::AskAgain => (withheld, Progress::TX_PENDING),
            Stall::Grant => {
                self.returned = Some(held);
                (0, Progress::empty())
            }
        }
    }
}
