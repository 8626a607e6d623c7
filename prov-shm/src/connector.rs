//! An endpoint's connections that the peer has not accepted yet.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use weft_fabric::Cause;
use weft_fabric::transport::{Core, PeerId};
use weft_os::{Fd, Poller};

use crate::handshake::{ConnectError, Established, Handshake, Reply};

/// The poller's token for an attempt is this plus the index of its peer.
pub const CONNECTOR: u64 = 2 << 32;

/// The pauses after a hello that could not be sent. They double until one can.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(128);

/// A peer, and a connection to it.
pub type Connected = (PeerId, Fd, Established);

/// Its tables are indexed by peer.
pub struct Connector {
    /// The hellos that await their reply.
    attempts: BTreeMap<usize, Connected>,
    /// Since when a hello could not be sent.
    held_back: BTreeMap<usize, Instant>,
    last_sent: Instant,
    retry_at: Instant,
    pause: Duration,
    timeout: Duration,
}

impl Connector {
    pub fn new(timeout: Duration) -> Self {
        let (now, (attempts, held_back)) = (Instant::now(), Default::default());
        Self { attempts, held_back, last_sent: now, retry_at: now, pause: FIRST_PAUSE, timeout }
    }

    pub fn awaits_reply(&self, peer: PeerId) -> bool {
        self.attempts.contains_key(&peer.index())
    }

    /// Whether [`Self::connect`] has nothing to do for `peer` now.
    pub fn must_wait(&self, peer: PeerId, poller: &mut Poller) -> bool {
        let pause = self.retry_at.checked_duration_since(Instant::now());
        let pause = pause.filter(|_| self.held_back.contains_key(&peer.index()));
        pause.inspect(|&pause| poller.set_alarm(pause)).is_some() || self.awaits_reply(peer)
    }

    /// Sends `peer` a hello, or sets the alarm for another try.
    pub fn connect(
        &mut self,
        core: &mut Core,
        peer: PeerId,
        handshake: &Handshake,
        poller: &mut Poller,
    ) -> Result<(), Cause> {
        let now = Instant::now();
        let since = self.held_back.remove(&peer.index()).unwrap_or(now);
        match handshake.connect(&core.address(peer)) {
            Ok((socket, established)) => {
                let token = CONNECTOR + peer.index() as u64;
                poller.watch_setup(&socket, token, false).map_err(|_| Cause::Resources)?;
                core.hold_peer(peer);
                self.attempts.insert(peer.index(), (peer, socket, established));
                (self.last_sent, self.pause) = (now, FIRST_PAUSE);
            }
            Err(ConnectError::Failed(cause)) => return Err(cause),
            Err(ConnectError::Congested) if now - since.max(self.last_sent) > self.timeout => {
                return Err(Cause::Resources);
            }
            Err(ConnectError::Congested) => {
                self.held_back.insert(peer.index(), since);
                if now >= self.retry_at {
                    self.retry_at = now + self.pause;
                    self.pause = LONGEST_PAUSE.min(2 * self.pause);
                }
                poller.set_alarm(self.retry_at - now);
            }
        }
        Ok(())
    }

    /// `peer` has connected to us, so no hello needs to go to it.
    pub fn forget(&mut self, peer: PeerId) {
        self.held_back.remove(&peer.index());
    }

    /// Acts on a ready token. The caller must release the peer of a connection that is accepted.
    pub fn read_reply(
        &mut self,
        core: &mut Core,
        token: u64,
        poller: &Poller,
    ) -> Option<Connected> {
        let index = (token - CONNECTOR) as usize;
        let reply = Reply::receive(&self.attempts.get(&index)?.1)?;
        let (peer, socket, established) = self.attempts.remove(&index)?;
        match reply {
            Reply::Accepted => return Some((peer, socket, established)),
            // The core asks again, unless the peer's own connection has become the route.
            Reply::TryAgain => {}
            Reply::Refused(cause) => core.connect_failed(peer, cause),
        }
        poller.ignore(&socket);
        core.release_peer(peer);
        None
    }
}
