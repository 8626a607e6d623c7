//! An outgoing connection, from the first attempt until it is accepted or given up.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use socket2::SockRef;

use super::handshake::{ClientHandshake, HandshakeSocket, Outcome, Protocol};
use super::probe::Probe;
use super::socket;
use crate::auth::Identity;
use weft_fabric::Cause;
use weft_fabric::address::{Address, InstanceId};
use weft_fabric::transport::PeerId;
use weft_os::{Fd, Poller};

/// How long the peer's own connection is awaited before ours is tried again or declared failed.
const GRACE: Duration = Duration::from_millis(100);

/// A listener drops a connection that is too slow, or one too many. That is worth some more tries.
const ATTEMPTS: u32 = 10;

/// An attempt to connect to a peer.
pub struct Connector {
    /// The peer.
    pub peer: PeerId,
    protocol: Protocol,
    address: Address,
    token: u64,
    timeout: Duration,
    deadline: Instant,
    attempts: u32,
    /// The last one sent, if the handshake has outlasted the timeout.
    probe: Option<Probe>,
    stage: Stage,
}

enum Stage {
    Connecting(HandshakeSocket),
    Handshaking(HandshakeSocket, ClientHandshake),
    /// Until then. Afterwards the attempt fails for the cause, or without one starts over.
    Waiting(Instant, Option<Cause>),
}

impl Connector {
    /// An attempt whose socket will be watched under `token`. The first [`Self::advance`] starts it.
    pub fn new(
        protocol: Protocol,
        peer: PeerId,
        address: Address,
        token: u64,
        timeout: Duration,
    ) -> Self {
        let now = Instant::now();
        let stage = Stage::Waiting(now, None);
        Self {
            peer,
            protocol,
            address,
            token,
            timeout,
            deadline: now + timeout,
            attempts: 0,
            probe: None,
            stage,
        }
    }

    /// Whether the peer may yet accept this attempt.
    pub(super) fn awaits_reply(&self) -> bool {
        matches!(self.stage, Stage::Handshaking(..))
    }

    /// Call it when the token is ready, and at every alarm.
    pub fn advance(
        &mut self,
        poller: &mut Poller,
        identity: &Identity,
    ) -> Result<Option<(Fd, InstanceId)>, Cause> {
        let now = Instant::now();
        match self.stage {
            Stage::Waiting(until, Some(cause)) if now >= until => return Err(cause),
            Stage::Waiting(until, _) if now < until => {
                poller.set_alarm(until - now);
                return Ok(None);
            }
            _ => {}
        }
        let stage = std::mem::replace(&mut self.stage, Stage::Waiting(now + GRACE, None));
        match self.step(stage, poller, identity, now) {
            Ok(accepted @ Some(_)) => return Ok(accepted),
            Ok(None) => {}
            Err(Cause::Disconnected) if self.attempts < ATTEMPTS => {}
            Err(cause) => self.stage = Stage::Waiting(now + GRACE, Some(cause)),
        }
        poller.set_alarm(GRACE);
        Ok(None)
    }

    /// Whether what ignores our handshake has proved not to be Weft. If it is, it is only stopped.
    fn is_stranger(&mut self, identity: &Identity, now: Instant) -> bool {
        let is_refused = self.probe.as_ref().is_some_and(Probe::is_refused);
        if now >= self.deadline {
            self.deadline = now + socket::keepalive_period(self.timeout).max(GRACE);
            self.probe = Probe::send(self.destination(identity)).ok();
        }
        is_refused
    }

    fn destination(&self, identity: &Identity) -> SocketAddr {
        let source = identity.address().socket_addr();
        crate::interface::scoped_destination(self.address.socket_addr(), source)
    }

    /// Leaves the pause in place unless the attempt goes on.
    fn step(
        &mut self,
        stage: Stage,
        poller: &Poller,
        identity: &Identity,
        now: Instant,
    ) -> Result<Option<(Fd, InstanceId)>, Cause> {
        let failed = |error| Cause::of_io(&error);
        match stage {
            Stage::Waiting(..) => {
                (self.attempts, self.deadline) = (self.attempts + 1, now + self.timeout);
                self.probe = None;
                let socket = socket::connect(self.destination(identity)).map_err(failed)?;
                socket::configure(&socket, self.timeout).map_err(failed)?;
                poller.watch_setup(&socket, self.token, true).map_err(failed)?;
                socket::set_dscp(&socket, identity.dscp);
                return self.step(
                    Stage::Connecting(HandshakeSocket::new(socket, self.protocol)),
                    poller,
                    identity,
                    now,
                );
            }
            Stage::Connecting(stream) => {
                let socket = SockRef::from(&stream.socket);
                socket.take_error().and_then(|error| error.map_or(Ok(()), Err)).map_err(failed)?;
                if socket.peer_addr().is_ok() {
                    poller.watch_setup(&stream.socket, self.token, false).map_err(failed)?;
                    let handshake = ClientHandshake::begin(&stream, identity, &self.address)?;
                    self.stage = Stage::Handshaking(stream, handshake);
                } else if now < self.deadline {
                    self.stage = Stage::Connecting(stream);
                } else {
                    return Err(Cause::TimedOut);
                }
            }
            Stage::Handshaking(mut stream, mut handshake) => {
                match handshake.advance(&mut stream)? {
                    Some(Outcome::Accepted(instance_id)) => {
                        return Ok(Some((stream.socket, instance_id)));
                    }
                    Some(Outcome::LostTieBreak) => {}
                    None => {
                        if self.is_stranger(identity, now)
                            || socket::silence(&stream.socket) > self.timeout
                        {
                            return Err(Cause::TimedOut);
                        }
                        self.stage = Stage::Handshaking(stream, handshake);
                    }
                }
            }
        }
        Ok(None)
    }
}
