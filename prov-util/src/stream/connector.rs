//! An outgoing connection, from the first attempt until it is accepted or given up.

use std::time::{Duration, Instant};

use socket2::SockRef;

use super::handshake::{ClientHandshake, HandshakeSocket, Outcome, Protocol};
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
                let socket = socket::connect(self.address.socket_addr()).map_err(failed)?;
                socket::configure(&socket, self.timeout).map_err(failed)?;
                poller.watch_setup(&socket, self.token, true).map_err(failed)?;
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
                        // A known instance that does not answer is stopped, which is not dead. Behind
                        // a plain address it may as well be some other service.
                        let is_late = self.address.instance_id().is_none() && now >= self.deadline;
                        if is_late || socket::silence(&stream.socket) > self.timeout {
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
