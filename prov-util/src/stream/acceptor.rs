//! Incoming connections, until they have proved that they belong. They get a little memory and a
//! deadline, and nothing on their own word.

use std::net::SocketAddr;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use slab::Slab;
use weft_fabric::settings::Settings;
use weft_fabric::transport::{Core, Link, PeerId, Reach};
use weft_fabric::{Cause, Result};
use weft_os::{Fd, Poller};

use super::config::{Config, Service};
use super::handshake::{
    Client, Established, HandshakeSocket, Purpose, ServerHandshake, Ticket, Verdict,
};
use super::ports::{Opener, Port};
use super::probe::Responder;
use super::{health, socket};
use crate::auth::Identity;

/// The token of the listeners. Pending connections have the ones above it.
pub const ACCEPTOR: u64 = 1 << 62;

/// The longest that a pending connection may take over its handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// Beyond this many unauthenticated connections the oldest is dropped, so that they cannot use up our descriptors.
const PENDING_LIMIT: usize = 256;

struct PendingConnection {
    socket: HandshakeSocket,
    handshake: ServerHandshake,
    deadline: Instant,
}

/// What the acceptor must know of one of the transport's links.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum LinkState {
    /// Our own first connection to `peer` is being made, and [may be accepted](super::Connector::may_be_accepted).
    Connecting { peer: PeerId, may_be_accepted: bool },
    /// Its session with `peer` is open. `rank` is the highest so far.
    Open { peer: PeerId, rank: u64, takes_lanes: bool },
}

/// A connection that has been authenticated and accepted.
pub struct Accepted {
    /// Its link: an open one, one whose own attempt to connect this replaces, or else the vacant one.
    pub index: u32,
    /// Who it is.
    pub peer: PeerId,
    /// The connection.
    pub established: Box<Established>,
}

/// An endpoint's listeners, the connections that they have not accepted yet, and its sessions.
pub struct Acceptor {
    /// What all of the endpoint's connections have in common.
    pub config: Arc<Config>,
    ports: Vec<Port>,
    /// Whether another socket of the endpoint has the UDP port.
    has_lent_udp_port: bool,
    /// Stands in for the UDP socket as the spare descriptor with which clients are turned away.
    spare: Option<Fd>,
    /// Since when no connection could be accepted.
    starved_since: Option<Instant>,
    pending: Slab<Box<PendingConnection>>,
    /// Each session and its link, by this end's number for it.
    sessions: HashMap<u64, (Ticket, u32)>,
}

impl Acceptor {
    /// Listens at `socket_addr` and on any further interfaces, and gives `identity` the port.
    #[inline(never)]
    pub fn open(
        service: Service,
        identity: &mut Identity,
        socket_addr: SocketAddr,
        settings: &Settings,
        poller: &Poller,
    ) -> Result<Self> {
        let mut config = Config::new(service, identity, settings)?;
        let further = config.rails[1..].iter().map(|rail| rail.source);
        let hosts: Vec<_> = [socket_addr].into_iter().chain(further).collect();
        let opener = Opener { poller, token: ACCEPTOR, instance_id: identity.instance_id() };
        let ports = opener.open(&hosts, settings.ports.as_ref())?;
        identity.set_port(ports[0].socket_addr.port());
        identity.set_alternates(hosts[1..].iter().map(SocketAddr::ip));
        config.identity.clone_from(identity);
        Ok(Self {
            config: Arc::new(config),
            ports,
            has_lent_udp_port: false,
            spare: None,
            starved_since: None,
            pending: Slab::new(),
            sessions: HashMap::default(),
        })
    }

    /// Leaves the UDP port to a socket that `open` makes.
    pub fn lend_udp_port<T>(&mut self, open: impl FnOnce() -> std::io::Result<T>) -> Result<T> {
        (self.ports[0].responder, self.has_lent_udp_port) = (None, true);
        let opened = open()?;
        self.spare = Some(self.open_spare()?);
        Ok(opened)
    }

    fn open_spare(&self) -> std::io::Result<Fd> {
        let socket = socket::open(self.ports[0].socket_addr, socket2::Type::DGRAM)?;
        Ok(Fd::new(socket.into()))
    }

    /// Gives up the UDP sockets, for an endpoint that is closing.
    pub fn take_responders(&mut self) -> Vec<Responder> {
        self.ports.iter_mut().filter_map(|port| port.responder.take()).collect()
    }

    /// Admits further connections of a session, for the link `index`.
    pub fn remember(&mut self, ticket: &Ticket, index: u32) {
        self.sessions.insert(ticket.key, (ticket.clone(), index));
    }

    /// Undoes [`Self::remember`]. The peer is told that the session is over if it calls.
    pub fn forget(&mut self, ticket: &Ticket) {
        self.sessions.remove(&ticket.key);
    }

    /// Acts on a ready token.
    pub fn serve(&mut self, token: u64, poller: &mut Poller) {
        match (token - ACCEPTOR).checked_sub(1) {
            Some(index) => self.advance(index as usize),
            None => {
                let responders = self.ports.iter().filter_map(|port| port.responder.as_ref());
                responders.for_each(|responder| responder.answer(true));
                self.accept(poller);
            }
        }
    }

    /// Call it at every alarm.
    pub fn expire(&mut self, poller: &mut Poller) {
        let now = Instant::now();
        let keys: Vec<usize> = self.pending.iter().map(|(key, _)| key).collect();
        for key in keys {
            // It is not the peer's fault if we were the one that was stopped.
            self.advance(key);
            match self.pending.get(key) {
                Some(pending) if pending.handshake.client.is_some() => {}
                Some(pending) if now < pending.deadline => poller.set_alarm(pending.deadline - now),
                Some(_) => self.reject(key, Cause::TimedOut),
                None => {}
            }
        }
        self.accept(poller);
        let is_starved = self.ports.iter().any(|port| port.listener.is_resting());
        self.starved_since = is_starved.then(|| self.starved_since.unwrap_or(now));
        if self.starved_since.is_some_and(|since| now - since > self.config.timeout) {
            self.refuse_waiting(poller);
        }
        self.regain_udp_ports(poller);
    }

    /// Turns away the clients that have waited for a descriptor, so that their operations fail.
    fn refuse_waiting(&mut self, poller: &mut Poller) {
        (self.ports[0].responder, self.spare, self.starved_since) = (None, None, None);
        for port in &mut self.ports {
            for socket in std::iter::from_fn(|| port.listener.accept(poller)).take(PENDING_LIMIT) {
                HandshakeSocket::new(socket, self.config.protocol).refuse_for_lack_of_descriptors();
            }
        }
    }

    /// An earlier endpoint at the same port may have kept them for a while.
    fn regain_udp_ports(&mut self, poller: &Poller) {
        if self.has_lent_udp_port {
            self.spare = self.spare.take().or_else(|| self.open_spare().ok());
            return;
        }
        let instance_id = self.config.identity.instance_id();
        for port in self.ports.iter_mut().filter(|port| port.responder.is_none()) {
            let opener = Opener { poller, token: ACCEPTOR, instance_id };
            port.responder = opener.respond_at(port.socket_addr).ok();
        }
    }

    /// Whether any connection is pending.
    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Replies to authenticated connections, until one is accepted. `state_of` describes the
    /// transport's links, and `vacant` is the link for a new peer.
    pub fn accept_authenticated(
        &mut self,
        core: &mut Core,
        state_of: impl Fn(u32) -> LinkState,
        vacant: u32,
    ) -> Option<Accepted> {
        let pending = self.pending.iter();
        let authenticated: Vec<_> =
            pending.filter_map(|(key, it)| Some((key, it.handshake.client?))).collect();
        authenticated.into_iter().find_map(|(key, client)| {
            // A client whose first connection broke before the reply opens the same session again.
            match self.sessions.get(&client.key) {
                Some(&(_, index)) => self.join_session(core, key, &client, index, state_of(index)),
                None if client.purpose == Purpose::Open => {
                    self.open_session(core, key, &client, &state_of, vacant)
                }
                None => {
                    self.pending.remove(key);
                    None
                }
            }
        })
    }

    fn join_session(
        &mut self,
        core: &mut Core,
        key: usize,
        client: &Client,
        index: u32,
        state: LinkState,
    ) -> Option<Accepted> {
        let (peer, rank, takes_lanes) = match state {
            LinkState::Connecting { peer, .. } => (peer, 0, false),
            LinkState::Open { peer, rank, takes_lanes } => (peer, rank, takes_lanes),
        };
        if matches!(client.purpose, Purpose::Lane(_)) && !takes_lanes {
            self.pending.remove(key);
            return None;
        }
        // The two ends never give the same rank, even if each accepts a connection at once.
        let rank = (rank.max(client.rank) | 1).saturating_add(1 + client.key % 2);
        let established = self.reply(key, Verdict::Accepted { rank })?;
        if let (LinkState::Connecting { .. }, Some(instance_id)) =
            (state, client.name.instance_id())
        {
            core.identify(peer, instance_id);
        }
        Some(Accepted { index, peer, established })
    }

    /// If both sides connect at once, the connection from the lower instance id is kept. The other
    /// side waits for the reply on that one before it sends its own.
    fn open_session(
        &mut self,
        core: &mut Core,
        key: usize,
        &Client { name, seen_at, .. }: &Client,
        state_of: impl Fn(u32) -> LinkState,
        vacant: u32,
    ) -> Option<Accepted> {
        let (ours, theirs) = (self.config.identity.instance_id(), name.instance_id()?);
        let peer = core.peer_named(&name).filter(|&peer| core.may_be(peer, &name, seen_at));
        let route = peer.and_then(|peer| core.route(peer));
        let route = route.filter(|route| route.reach == Reach::Network && ours != theirs);
        match route.map(|route| (route.index, state_of(route.index))) {
            Some((_, LinkState::Connecting { may_be_accepted: true, .. })) => {
                if ours < theirs {
                    self.reply(key, Verdict::LostTieBreak);
                }
                None
            }
            Some((index, LinkState::Connecting { peer, .. })) => {
                let established = self.reply(key, Verdict::Accepted { rank: 0 })?;
                core.identify_at(peer, theirs, seen_at);
                Some(Accepted { index, peer, established })
            }
            _ => {
                let established = self.reply(key, Verdict::Accepted { rank: 0 })?;
                let peer = core.link_opened_from(name, seen_at, Link::network(vacant));
                Some(Accepted { index: vacant, peer, established })
            }
        }
    }

    #[inline(never)]
    fn reply(&mut self, key: usize, verdict: Verdict) -> Option<Box<Established>> {
        let PendingConnection { socket, handshake, .. } = *self.pending.remove(key);
        socket::set_dscp(socket.stream.socket(), self.config.identity.dscp);
        socket::stop_pacing_within_host(socket.stream.socket());
        handshake.reply(socket, &self.config, verdict).map(Box::new)
    }

    fn accept(&mut self, poller: &mut Poller) {
        for port in 0..self.ports.len() {
            // A few at a time, so that genuine peers authenticate before the limit drops them.
            for _ in 0..16 {
                let Some(socket) = self.ports[port].listener.accept(poller) else { break };
                self.add_pending(socket, poller);
            }
        }
    }

    fn add_pending(&mut self, socket: Fd, poller: &mut Poller) {
        let unauthenticated = self.pending.iter().filter(|(_, it)| it.handshake.client.is_none());
        if self.pending.len() >= PENDING_LIMIT
            && let Some((oldest, _)) = unauthenticated.min_by_key(|(_, pending)| pending.deadline)
        {
            self.reject(oldest, Cause::Resources);
        }
        let token = ACCEPTOR + 1 + self.pending.vacant_key() as u64;
        let configured = socket::configure(&socket, health::probe_interval(self.config.timeout));
        if configured.and(poller.watch_setup(&socket, token, false)).is_ok() {
            let timeout = HANDSHAKE_TIMEOUT.min(self.config.timeout);
            let key = self.pending.insert(Box::new(PendingConnection {
                socket: HandshakeSocket::new(socket, self.config.protocol),
                handshake: ServerHandshake::default(),
                deadline: Instant::now() + timeout,
            }));
            poller.set_alarm(timeout);
            self.advance(key);
        }
    }

    fn advance(&mut self, key: usize) {
        let ticket_of = |key| self.sessions.get(&key).map(|(ticket, _)| ticket);
        if let Some(pending) = self.pending.get_mut(key)
            && let Err(cause) =
                pending.handshake.advance(&mut pending.socket, &self.config, ticket_of)
        {
            self.reject(key, cause);
        }
    }

    fn reject(&mut self, key: usize, cause: Cause) {
        let pending = self.pending.remove(key);
        let ends = socket::ends(pending.socket.stream.socket());
        let Some((_, from)) = ends.filter(|_| cause != Cause::Disconnected) else { return };
        log::warn!("dropped a caller from {from}: {cause}");
        // The job is set up wrongly, and no operation of this side's would say so.
        if matches!(cause, Cause::Version | Cause::Encryption) {
            static ONCE: Once = Once::new();
            ONCE.call_once(|| weft_os::announce(format_args!("refused {from}: {cause}")));
        }
    }
}
