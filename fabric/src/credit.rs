//! Flow control that bounds the memory of unexpected messages.
//!
//! A sender pays for each message what it would cost the receiver to hold. The receiver pays that
//! back freely while its endpoint has room. Past half the limit it is *tight*, and payloads wait
//! at the sender. Near the limit it pays back only for messages that have left its memory.

use crate::Cause;
use crate::transport::{Core, PeerId};

/// What a peer may always have outstanding. Both sides start with this.
pub const LEAST_WINDOW: usize = 64 << 10;

/// What a receiver tells a sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    /// What the sender may spend besides what it has.
    pub bytes: usize,
    /// The most that it will have to spend at once.
    pub window: usize,
    /// Whether payloads are to wait at the sender.
    pub tight: bool,
}

/// The sender's side.
pub struct Allowance {
    available: usize,
    window: usize,
    tight: bool,
}

impl Default for Allowance {
    fn default() -> Self {
        Self { available: LEAST_WINDOW, window: LEAST_WINDOW, tight: false }
    }
}

impl Allowance {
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
    pub fn is_tight(&self) -> bool {
        self.tight
    }

    /// The most bytes that one message may send unasked and be sure to get the credit in time.
    pub fn most_pushed(&self) -> usize {
        if self.tight { 0 } else { self.window / 2 }
    }

    /// Takes what the receiver has granted.
    pub fn top_up(&mut self, grant: Grant) {
        self.available = self.available.saturating_add(grant.bytes);
        self.window = LEAST_WINDOW.max(grant.window);
        self.tight = grant.tight;
    }
}

/// The receiver's side.
#[derive(Clone, Copy)]
pub struct Ledger {
    owed: usize,
    window: usize,
    told_tight: bool,
    /// What must be owed before it is time to settle.
    due: usize,
    /// Near the limit: the peer's share of unexpected memory that has been paid back.
    forgiven: Option<usize>,
}

impl Default for Ledger {
    fn default() -> Self {
        Self {
            owed: 0,
            window: LEAST_WINDOW,
            told_tight: false,
            due: LEAST_WINDOW / 4,
            forgiven: None,
        }
    }
}

impl Ledger {
    /// Books a message. Fails if the sender had no credit for it.
    #[inline]
    pub fn charge(&mut self, cost: usize) -> Result<(), Cause> {
        self.owed = self.owed.saturating_add(cost);
        if self.owed <= self.window { Ok(()) } else { Err(Cause::Protocol) }
    }

    /// Whether it is time to [settle](Self::settle).
    #[inline]
    pub fn is_due(&self) -> bool {
        self.owed >= self.due
    }

    /// Grants what can be granted, if `send` takes the grant.
    pub fn settle(
        &mut self,
        core: &Core,
        peer: PeerId,
        widest_window: usize,
        send: impl FnOnce(Grant) -> bool,
    ) {
        let (used, limit) = core.unexpected_usage();
        let tight = used > limit / 2;
        if tight == self.told_tight && self.owed < self.window / 4 {
            return;
        }
        let held = core.unexpected_from(peer);
        let forgiven = self.forgiven.unwrap_or(held.saturating_sub(self.owed)).min(held);
        // The last eighth is shared out as windows.
        self.forgiven = (used > limit - limit / 8).then_some(forgiven);
        let withheld = self.forgiven.map_or(0, |forgiven| self.owed.min(held - forgiven));

        let share = (limit / 8 / core.link_count().max(1)).clamp(LEAST_WINDOW, widest_window);
        let wanted = if tight { self.window.min(share) } else { share };
        let granted = (self.owed - withheld + wanted).saturating_sub(self.window);
        let window = self.window + granted - (self.owed - withheld);
        let is_news = granted > 0 || window != self.window || tight != self.told_tight;
        if is_news && send(Grant { bytes: granted, window, tight }) {
            (self.owed, self.window, self.told_tight) = (withheld, window, tight);
            // A sender that holds payloads back must hear when to stop, however little it sends.
            self.due = if tight { 0 } else { window / 4 };
        }
    }
}
