//! Incoming connections, until they have proved that they belong. They get a few hundred bytes
//! and a deadline, and nothing on their own word.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use slab::Slab;

use super::Connector;
use super::handshake::{Answer, HandshakeSocket, Protocol};
use super::socket;
use crate::auth::Identity;
use weft_fabric::Cause;
use weft_fabric::transport::{Core, Link, PeerId, Reach};
use weft_os::{Fd, Listener, Poller};

/// The listener's token. Callers have the ones above it.
pub const ACCEPTOR: u64 = 1 << 32;

/// The longest that a caller may take over its handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// Beyond this many unproven callers the oldest is dropped, so that they cannot use up our descriptors.
const MOST_PENDING: usize = 256;

struct PendingConnection {
    stream: HandshakeSocket,
    answer: Answer,
    deadline: Instant,
}

/// A caller that has been let in.
pub struct Accepted {
    /// Its link: that of our own call to it, which this replaces, or else the vacant one.
    pub index: u32,
    /// Who it is.
    pub peer: PeerId,
    /// Its connection.
    pub socket: Fd,
}

/// A listener, and the callers that it has not let in yet.
pub struct Acceptor {
    listener: Listener,
    protocol: Protocol,
    pending: Slab<PendingConnection>,
    timeout: Duration,
}

impl Acceptor {
    /// Listens at `socket_addr`. Returns the port too.
    pub fn open(
        protocol: Protocol,
        socket_addr: SocketAddr,
        poller: &Poller,
        timeout: Duration,
    ) -> io::Result<(Self, u16)> {
        let (socket, port) = socket::bind(socket_addr)?;
        let listener = Listener::new(socket, poller, ACCEPTOR)?;
        Ok((Self { listener, protocol, pending: Slab::new(), timeout }, port))
    }

    /// Acts on a ready token.
    pub fn serve(&mut self, token: u64, poller: &mut Poller, identity: &Identity) {
        match (token - ACCEPTOR).checked_sub(1) {
            Some(index) => self.advance(index as usize, identity),
            None => self.accept(poller, identity),
        }
    }

    /// Call it at every alarm.
    pub fn expire(&mut self, poller: &mut Poller, identity: &Identity) {
        let now = Instant::now();
        let keys: Vec<usize> = self.pending.iter().map(|(key, _)| key).collect();
        for key in keys {
            // It is not the caller's fault if we were the one that was stopped.
            self.advance(key, identity);
            match self.pending.get(key) {
                Some(caller) if caller.answer.caller.is_some() => {}
                Some(caller) if now < caller.deadline => poller.set_alarm(caller.deadline - now),
                Some(_) => self.reject(key, Cause::TimedOut),
                None => {}
            }
        }
        self.accept(poller, identity);
    }

    /// Whether anyone is waiting to be let in.
    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Gives proven callers their verdict, until one is let in. `connector_at` finds our own calls by
    /// their link, and `vacant` is the link for a new peer.
    ///
    /// If we are calling it too, the call of the lower instance is kept. The other side waits
    /// for that one's verdict before it gives its own.
    pub fn accept_authenticated<'a>(
        &mut self,
        core: &mut Core,
        identity: &Identity,
        connector_at: impl Fn(u32) -> Option<&'a Connector>,
        vacant: u32,
    ) -> Option<Accepted> {
        let pending = self.pending.iter();
        let proven: Vec<_> = pending.filter_map(|(key, c)| Some((key, c.answer.caller?))).collect();
        for (key, name) in proven {
            let ours = Some(identity.instance_id());
            let route = core.peer_named(&name).and_then(|peer| core.route(peer));
            let connector = route
                .filter(|route| route.reach == Reach::Network && ours != name.instance_id())
                .and_then(|route| Some((route.index, connector_at(route.index)?)));
            let both_call = connector.is_some_and(|(_, connector)| connector.awaits_verdict());
            if both_call && ours > name.instance_id() {
                continue;
            }
            let caller = self.pending.remove(key);
            if caller.answer.conclude(&caller.stream, identity, !both_call).is_err() || both_call {
                continue;
            }
            let (index, peer) = match (connector, name.instance_id()) {
                (Some((index, connector)), Some(instance_id)) => {
                    core.identify(connector.peer, instance_id);
                    (index, connector.peer)
                }
                _ => (vacant, core.link_opened(name, Link::network(vacant))),
            };
            return Some(Accepted { index, peer, socket: caller.stream.socket });
        }
        None
    }

    fn accept(&mut self, poller: &mut Poller, identity: &Identity) {
        let timeout = HANDSHAKE_TIMEOUT.min(self.timeout);
        // A few at a time, so that a crowd of genuine callers drains as fast as it is let in.
        for _ in 0..16 {
            let Some(socket) = self.listener.accept(poller) else { return };
            let unproven = self.pending.iter().filter(|(_, caller)| caller.answer.caller.is_none());
            if self.pending.len() >= MOST_PENDING
                && let Some((oldest, _)) = unproven.min_by_key(|(_, caller)| caller.deadline)
            {
                self.reject(oldest, Cause::Resources);
            }
            let token = ACCEPTOR + 1 + self.pending.vacant_key() as u64;
            if socket::configure(&socket, self.timeout)
                .and(poller.watch_setup(&socket, token, false))
                .is_ok()
            {
                let (stream, deadline) =
                    (HandshakeSocket::new(socket, self.protocol), Instant::now() + timeout);
                let key = self.pending.insert(PendingConnection {
                    stream,
                    answer: Answer::default(),
                    deadline,
                });
                poller.set_alarm(timeout);
                self.advance(key, identity);
            }
        }
    }

    fn advance(&mut self, key: usize, identity: &Identity) {
        if let Some(caller) = self.pending.get_mut(key)
            && let Err(cause) = caller.answer.advance(&mut caller.stream, identity)
        {
            self.reject(key, cause);
        }
    }

    fn reject(&mut self, key: usize, cause: Cause) {
        let caller = self.pending.remove(key);
        let from = socket2::SockRef::from(&caller.stream.socket).peer_addr().ok();
        if let Some(from) =
            from.and_then(|from| from.as_socket()).filter(|_| cause != Cause::Disconnected)
        {
            log::warn!("dropped a caller from {from}: {cause}");
        }
    }
}
