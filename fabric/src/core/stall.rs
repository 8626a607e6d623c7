//! What happens when the unexpected limit holds a sender back, and nothing is received to make room.
//!
//! The message that a receive waits for may be queued behind the ones that are held back. Then only
//! taking those too can end the wait.

use std::time::{Duration, Instant};

use weft_os as os;

use super::Core;
use crate::Cause;
use crate::link::{PeerId, Progress};
use crate::matcher::Pattern;

/// A receiver that takes none of a sender's messages for this long is not merely slower than it.
const STALLED_AFTER: Duration = Duration::from_millis(100);

/// How long a receive waits at the hard limit before it fails.
const FAILS_AFTER: Duration = Duration::from_secs(2);

const LIMIT: &str = "FI_WEFT_UNEXPECTED_LIMIT";
const HARD_LIMIT: &str = "FI_WEFT_UNEXPECTED_HARD_LIMIT";

/// What to do about a sender that is out of credit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stall {
    /// It stays held back until memory is back.
    Hold,
    /// It stays held back for now. Ask again soon, even if the application makes no call.
    AskAgain,
    /// Grant it more in spite of the limit.
    Grant,
}

impl Core<'_> {
    /// Decides about `peer`, which is out of credit, and none of whose messages has been received
    /// for `time`.
    #[cold]
    pub fn on_stall(&mut self, peer: PeerId, time: Duration) -> Stall {
        if os::require_memory().is_err() {
            return Stall::Hold;
        }
        if !self.awaits(peer) {
            self.warn_if_long(peer, time, LIMIT);
            // A receiver that sleeps would otherwise see neither the time pass, nor a receive that
            // another thread posts.
            return Stall::AskAgain;
        }
        let rx = &mut self.endpoint.rx;
        if rx.unexpected_bytes < rx.unexpected_hard_limit {
            if time < STALLED_AFTER {
                return Stall::AskAgain;
            }
            rx.has_missed_probe = false;
            return Stall::Grant;
        }
        self.warn_if_long(peer, time, HARD_LIMIT);
        if time < FAILS_AFTER {
            return Stall::AskAgain;
        }
        let sender = self.posted_sender(peer);
        self.fail_posted(Cause::UnexpectedLimit, |pattern| allows(pattern, sender));
        Stall::AskAgain
    }

    /// Times the sends that have credit, but wait because there is no room to fetch them.
    pub(crate) fn watch_fetches(&mut self) -> Progress {
        let Some(peer) = self.sender_without_room() else {
            self.endpoint.rx.fetch_held_since = None;
            return Progress::empty();
        };
        let time = self.endpoint.rx.fetch_held_since.get_or_insert_with(Instant::now).elapsed();
        self.warn_if_long(peer, time, LIMIT);
        let may_warn = self.endpoint.rx.stall_warning_after.is_some();
        if may_warn { Progress::TX_PENDING } else { Progress::empty() }
    }

    /// Whether a receive or a probe may be waiting for a message from `peer`.
    fn awaits(&mut self, peer: PeerId) -> bool {
        let sender = self.posted_sender(peer);
        self.endpoint.rx.has_missed_probe
            || [false, true].into_iter().any(|is_tagged| {
                let queue = &self.posted(is_tagged).queue;
                queue.position(|(pattern, _)| allows(pattern, sender)).is_some()
            })
    }

    /// Says once that `setting` has held a sender back for longer than the timeout.
    fn warn_if_long(&mut self, peer: PeerId, time: Duration, setting: &str) {
        if self.endpoint.rx.stall_warning_after.take_if(|after| time > *after).is_some() {
            os::announce(format_args!(
                "{} has been held back for {time:.0?}, because messages without a receive have \
                 reached {setting}",
                self.address(peer)
            ));
        }
    }
}

fn allows(pattern: &Pattern, peer: PeerId) -> bool {
    pattern.peer.is_none_or(|from| from == peer)
}
