//! Incoming connections, until they have proved that they belong. They get a few hundred bytes
//! and a deadline, and nothing on their own word.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use slab::Slab;

use super::connector::Connector;
use super::handshake::{HandshakeSocket, Protocol, ServerHandshake};
use super::{probe, socket};
use crate::auth::Identity;
use weft_fabric::Cause;
use weft_fabric::transport::{Core, Link, PeerId, Reach};
use weft_os::{Fd, Listener, Poller};

/// The listener's token. Pending connections have the ones above it.
pub const ACCEPTOR: u64 = 1 << 32;

/// The longest that a pending connection may take over its handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// Beyond this many unauthenticated connections the oldest is dropped, so that they cannot use up our descriptors.
const PENDING_LIMIT: usize = 256;

struct PendingConnection {
    stream: HandshakeSocket,
    handshake: ServerHandshake,
    deadline: Instant,
}

impl PendingConnection {
    fn remote_addr(&self) -> Option<SocketAddr> {
        socket2::SockRef::from(&self.stream.socket).peer_addr().ok()?.as_socket()
    }
}

/// A connection that has been authenticated and accepted.
pub struct Accepted {
    /// Its link: that of our own connection attempt, which this replaces, or else the vacant one.
    pub index: u32,
    /// Who it is.
    pub peer: PeerId,
    /// Its connection.
    pub socket: Fd,
}

/// A listener, and the connections that it has not accepted yet.
pub struct Acceptor {
    listener: Listener,
    protocol: Protocol,
    socket_addr: SocketAddr,
    /// Holds the UDP port. It is also the spare descriptor with which clients are turned away.
    udp_port: Option<Fd>,
    /// Since when no connection could be accepted.
    starved_since: Option<Instant>,
    pending: Slab<PendingConnection>,
    timeout: Duration,
}

impl Acceptor {
    /// Listens at `socket_addr`. Returns the port too.
    pub fn open(
        protocol: Protocol,
        mut socket_addr: SocketAddr,
        poller: &Poller,
        timeout: Duration,
    ) -> io::Result<(Self, u16)> {
        let (socket, port) = socket::bind(socket_addr)?;
        let listener = Listener::new(socket, poller, ACCEPTOR)?;
        socket_addr.set_port(port);
        let (udp_port, starved_since, pending) = Default::default();
        Ok((
            Self { listener, protocol, socket_addr, udp_port, starved_since, pending, timeout },
            port,
        ))
    }

    /// Holds the listener's port number for UDP too, by which peers tell that this process lives
    /// while it is stopped. Call it after opening any UDP socket that wants that port.
    pub fn hold_udp_port(&mut self) -> io::Result<()> {
        self.udp_port = Some(probe::hold_port(self.socket_addr)?);
        Ok(())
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
            // It is not the peer's fault if we were the one that was stopped.
            self.advance(key, identity);
            match self.pending.get(key) {
                Some(pending) if pending.handshake.peer_name.is_some() => {}
                Some(pending) if now < pending.deadline => poller.set_alarm(pending.deadline - now),
                Some(_) => self.reject(key, Cause::TimedOut),
                None => {}
            }
        }
        self.accept(poller, identity);
        self.starved_since = self.listener.is_resting().then(|| self.starved_since.unwrap_or(now));
        if self.starved_since.is_some_and(|since| now - since > self.timeout) {
            self.refuse_waiting(poller);
        }
    }

    /// Turns away the clients that have waited for a descriptor, so that their operations fail.
    fn refuse_waiting(&mut self, poller: &mut Poller) {
        self.udp_port = None;
        for _ in 0..PENDING_LIMIT {
            let Some(socket) = self.listener.accept(poller) else {
                self.starved_since = None;
                break;
            };
            HandshakeSocket::new(socket, self.protocol).refuse_for_lack_of_descriptors();
        }
        if let Err(error) = self.hold_udp_port() {
            log::warn!("the UDP port of the listener is lost: {error}");
        }
    }

    /// Whether any connection is pending.
    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Replies to authenticated connections, until one is accepted. `connector_at` finds our own
    /// connection attempts by their link, and `vacant` is the link for a new peer.
    ///
    /// If both sides connect at once, the connection from the lower instance id is kept. The other
    /// side waits for the reply on that one before it sends its own.
    pub fn accept_authenticated<'a>(
        &mut self,
        core: &mut Core,
        identity: &Identity,
        connector_at: impl Fn(u32) -> Option<&'a Connector>,
        vacant: u32,
    ) -> Option<Accepted> {
        let pending = self.pending.iter();
        let authenticated: Vec<_> =
            pending.filter_map(|(key, c)| Some((key, c.handshake.peer_name?))).collect();
        for (key, name) in authenticated {
            let ours = Some(identity.instance_id());
            let from = self.pending[key].remote_addr().map(|from| from.ip().to_canonical());
            let seen_at = from.filter(|&from| from != name.socket_addr().ip());
            let peer = core.peer_named(&name).filter(|&peer| core.may_be(peer, &name, seen_at));
            let route = peer.and_then(|peer| core.route(peer));
            let connector = route
                .filter(|route| route.reach == Reach::Network && ours != name.instance_id())
                .and_then(|route| Some((route.index, connector_at(route.index)?)));
            let is_simultaneous = connector.is_some_and(|(_, connector)| connector.awaits_reply());
            if is_simultaneous && ours > name.instance_id() {
                continue;
            }
            let pending = self.pending.remove(key);
            if pending.handshake.reply(&pending.stream, identity, !is_simultaneous).is_err()
                || is_simultaneous
            {
                continue;
            }
            let (index, peer) = match (connector, name.instance_id()) {
                (Some((index, connector)), Some(instance_id)) => {
                    core.identify_at(connector.peer, instance_id, seen_at);
                    (index, connector.peer)
                }
                _ => (vacant, core.link_opened_from(name, seen_at, Link::network(vacant))),
            };
            socket::set_dscp(&pending.stream.socket, identity.dscp);
            return Some(Accepted { index, peer, socket: pending.stream.socket });
        }
        None
    }

    fn accept(&mut self, poller: &mut Poller, identity: &Identity) {
        let timeout = HANDSHAKE_TIMEOUT.min(self.timeout);
        // A few at a time, so that genuine peers authenticate before the limit drops them.
        for _ in 0..16 {
            let Some(socket) = self.listener.accept(poller) else { return };
            let unauthenticated =
                self.pending.iter().filter(|(_, pending)| pending.handshake.peer_name.is_none());
            if self.pending.len() >= PENDING_LIMIT
                && let Some((oldest, _)) =
                    unauthenticated.min_by_key(|(_, pending)| pending.deadline)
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
                    handshake: ServerHandshake::default(),
                    deadline,
                });
                poller.set_alarm(timeout);
                self.advance(key, identity);
            }
        }
    }

    fn advance(&mut self, key: usize, identity: &Identity) {
        if let Some(pending) = self.pending.get_mut(key)
            && let Err(cause) = pending.handshake.advance(&mut pending.stream, identity)
        {
            self.reject(key, cause);
        }
    }

    fn reject(&mut self, key: usize, cause: Cause) {
        let from = self.pending.remove(key).remote_addr();
        if let Some(from) = from.filter(|_| cause != Cause::Disconnected) {
            log::warn!("dropped a caller from {from}: {cause}");
        }
    }
}
