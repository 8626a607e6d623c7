//! Closing a link whose peer's address has been removed, without losing what the peer still sends.
//!
//! One side asks, and from then on starts nothing on the link. The other agrees if it has no use for
//! the link either, and then starts nothing on it too. The asker closes once it has read that, and
//! with it all that came before. Whoever has more to send connects afresh, after the close.

use std::time::{Duration, Instant};

use weft_fabric::Cause;
use weft_fabric::transport::{Core, Link, PeerId};
use weft_os::Poller;

/// How often the links of removed addresses are looked at.
const PERIOD: Duration = Duration::from_millis(100);
/// A peer that declines is asked again after twice as many periods each time, up to this many.
const LONGEST_PAUSE: u32 = 256;

/// What the two sides say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Step {
    /// The sender wants to close the link.
    Ask,
    /// The asker may close it.
    Agree,
    /// The link stays open.
    Decline,
}

impl Step {
    /// The step with this number.
    pub fn from_number(number: u64) -> Option<Self> {
        [Self::Ask, Self::Agree, Self::Decline].into_iter().find(|&step| step as u64 == number)
    }
}

/// One side of one link. It is *idle* if nothing on it awaits an answer or owes one.
pub struct Release {
    peer: PeerId,
    link: Link,
    is_asking: bool,
    is_agreed: bool,
    pause: u32,
    periods_left: u32,
}

impl Release {
    /// For a link that has just opened.
    pub fn new(peer: PeerId, link: Link) -> Self {
        Self { peer, link, is_asking: false, is_agreed: false, pause: 0, periods_left: 0 }
    }

    /// Call it whenever the [`Timer`] is due. True if [`Step::Ask`] is to be sent.
    pub fn on_timer(
        &mut self,
        core: &mut Core,
        timer: &mut Timer,
        poller: &mut Poller,
        is_idle: bool,
    ) -> bool {
        if !core.is_removed(self.peer) {
            return false;
        }
        timer.start(poller);
        self.periods_left = self.periods_left.saturating_sub(1);
        let is_due = self.periods_left == 0 && core.has_stayed_removed(self.peer);
        let asks = is_due
            && is_idle
            && !self.is_asking
            && !self.is_agreed
            && core.suspend_route(self.peer, self.link);
        self.is_asking |= asks;
        asks
    }

    /// Acts on the peer's step, and returns the answer. After an error the link must be closed.
    pub fn receive(
        &mut self,
        core: &mut Core,
        step: Step,
        is_idle: bool,
    ) -> Result<Option<Step>, Cause> {
        match step {
            Step::Ask if !self.is_agreed => {
                self.is_agreed = is_idle && core.suspend_route(self.peer, self.link);
                Ok(Some(if self.is_agreed { Step::Agree } else { Step::Decline }))
            }
            Step::Agree if self.is_asking => {
                self.is_agreed = true;
                Err(Cause::Disconnected)
            }
            Step::Decline if self.is_asking => {
                self.pause = (2 * self.pause).clamp(1, LONGEST_PAUSE);
                (self.is_asking, self.periods_left) = (false, self.pause);
                if !self.is_agreed {
                    core.resume_route(self.peer, self.link);
                }
                Ok(None)
            }
            _ => Err(Cause::Protocol),
        }
    }

    /// Tells the core that the link is gone, which after an agreement fails nothing.
    pub fn closed(&self, core: &mut Core, cause: Cause) {
        match self.is_agreed && cause == Cause::Disconnected {
            true => core.link_released(self.peer, self.link),
            false => core.link_closed(self.peer, self.link, cause),
        }
    }
}

/// Runs while a transport has a link whose peer's address has been removed.
#[derive(Default)]
pub struct Timer(Option<Instant>);

impl Timer {
    /// Sets the alarm, unless the timer runs already.
    pub fn start(&mut self, poller: &mut Poller) {
        if self.0.is_none() {
            self.0 = Some(Instant::now() + PERIOD);
            poller.set_alarm(PERIOD);
        }
    }

    /// Call it at every alarm. If it is due, it has stopped.
    pub fn is_due(&mut self, poller: &mut Poller) -> bool {
        let now = Instant::now();
        let is_due = self.0.take_if(|due| *due <= now).is_some();
        self.0.inspect(|&due| poller.set_alarm(due - now));
        is_due
    }
}
