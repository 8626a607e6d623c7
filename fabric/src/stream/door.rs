//! Incoming connections, until they have proved that they belong. They get a few hundred bytes
//! and a deadline, and nothing on their own word.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use slab::Slab;

use super::Dial;
use super::handshake::{Answer, Line, Protocol};
use super::socket;
use crate::Cause;
use crate::auth::Identity;
use crate::os::{Fd, Listener, Poller};
use crate::transport::{Core, Link, PeerId, Reach};

/// The listener's token. Callers have the ones above it.
pub const DOOR: u64 = 1 << 32;

/// The longest that a caller may take over its handshake.
const PATIENCE: Duration = Duration::from_secs(5);

/// Beyond this many unproven callers the oldest is dropped, so that they cannot use up our descriptors.
const MOST_CALLERS: usize = 256;

struct Caller {
    line: Line,
    answer: Answer,
    deadline: Instant,
}

/// A caller that has been let in.
pub struct Admitted {
    /// Its link: that of our own call to it, which this replaces, or else the vacant one.
    pub index: u32,
    /// Who it is.
    pub peer: PeerId,
    /// Its connection.
    pub socket: Fd,
}

/// A listener, and the callers that it has not let in yet.
pub struct Door {
    listener: Listener,
    protocol: Protocol,
    callers: Slab<Caller>,
    timeout: Duration,
}

impl Door {
    /// Listens at `place`. Returns the port too.
    pub fn open(
        protocol: Protocol,
        place: SocketAddr,
        poller: &Poller,
        timeout: Duration,
    ) -> io::Result<(Self, u16)> {
        let (socket, port) = socket::bind(place)?;
        let listener = Listener::new(socket, poller, DOOR)?;
        Ok((Self { listener, protocol, callers: Slab::new(), timeout }, port))
    }

    /// Acts on a ready token.
    pub fn serve(&mut self, token: u64, poller: &mut Poller, identity: &Identity) {
        match (token - DOOR).checked_sub(1) {
            Some(index) => self.advance(index as usize, identity),
            None => self.accept(poller, identity),
        }
    }

    /// Call it at every alarm.
    pub fn expire(&mut self, poller: &mut Poller, identity: &Identity) {
        let now = Instant::now();
        let keys: Vec<usize> = self.callers.iter().map(|(key, _)| key).collect();
        for key in keys {
            // It is not the caller's fault if we were the one that was stopped.
            self.advance(key, identity);
            match self.callers.get(key) {
                Some(caller) if caller.answer.caller.is_some() => {}
                Some(caller) if now < caller.deadline => poller.set_alarm(caller.deadline - now),
                Some(_) => self.dismiss(key, Cause::TimedOut),
                None => {}
            }
        }
        self.accept(poller, identity);
    }

    /// Whether anyone is waiting to be let in.
    pub fn has_callers(&self) -> bool {
        !self.callers.is_empty()
    }

    /// Gives proven callers their verdict, until one is let in. `dial_at` finds our own calls by
    /// their link, and `vacant` is the link for a new peer.
    ///
    /// If we are calling it too, the call of the lower incarnation is kept. The other side waits
    /// for that one's verdict before it gives its own.
    pub fn admit<'a>(
        &mut self,
        core: &mut Core,
        identity: &Identity,
        dial_at: impl Fn(u32) -> Option<&'a Dial>,
        vacant: u32,
    ) -> Option<Admitted> {
        let callers = self.callers.iter();
        let proven: Vec<_> = callers.filter_map(|(key, c)| Some((key, c.answer.caller?))).collect();
        for (key, name) in proven {
            let ours = Some(identity.incarnation());
            let route = core.peer_named(&name).and_then(|peer| core.route(peer));
            let dial = route
                .filter(|route| route.reach == Reach::Network && ours != name.incarnation())
                .and_then(|route| Some((route.index, dial_at(route.index)?)));
            let both_call = dial.is_some_and(|(_, dial)| dial.awaits_verdict());
            if both_call && ours > name.incarnation() {
                continue;
            }
            let caller = self.callers.remove(key);
            if caller.answer.conclude(&caller.line, identity, !both_call).is_err() || both_call {
                continue;
            }
            let (index, peer) = match (dial, name.incarnation()) {
                (Some((index, dial)), Some(incarnation)) => {
                    core.identify(dial.peer, incarnation);
                    (index, dial.peer)
                }
                _ => (vacant, core.link_opened(name, Link::network(vacant))),
            };
            return Some(Admitted { index, peer, socket: caller.line.socket });
        }
        None
    }

    fn accept(&mut self, poller: &mut Poller, identity: &Identity) {
        let patience = PATIENCE.min(self.timeout);
        // A few at a time, so that a crowd of genuine callers drains as fast as it is let in.
        for _ in 0..16 {
            let Some(socket) = self.listener.accept(poller) else { return };
            let unproven = self.callers.iter().filter(|(_, caller)| caller.answer.caller.is_none());
            if self.callers.len() >= MOST_CALLERS
                && let Some((oldest, _)) = unproven.min_by_key(|(_, caller)| caller.deadline)
            {
                self.dismiss(oldest, Cause::Resources);
            }
            let token = DOOR + 1 + self.callers.vacant_key() as u64;
            if socket::configure(&socket, self.timeout)
                .and(poller.watch_setup(&socket, token, false))
                .is_ok()
            {
                let (line, deadline) =
                    (Line::new(socket, self.protocol), Instant::now() + patience);
                let key = self.callers.insert(Caller { line, answer: Answer::default(), deadline });
                poller.set_alarm(patience);
                self.advance(key, identity);
            }
        }
    }

    fn advance(&mut self, key: usize, identity: &Identity) {
        if let Some(caller) = self.callers.get_mut(key)
            && let Err(cause) = caller.answer.advance(&mut caller.line, identity)
        {
            self.dismiss(key, cause);
        }
    }

    fn dismiss(&mut self, key: usize, cause: Cause) {
        let caller = self.callers.remove(key);
        let from = socket2::SockRef::from(&caller.line.socket).peer_addr().ok();
        if let Some(from) =
            from.and_then(|from| from.as_socket()).filter(|_| cause != Cause::Disconnected)
        {
            log::warn!("dropped a caller from {from}: {cause}");
        }
    }
}
