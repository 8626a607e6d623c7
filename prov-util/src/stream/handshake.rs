//! Four messages of fixed size, by which each side proves the secret without sending it.
//!
//! ```text
//! client  -- Hello: from, to, a nonce ------>  server
//!         <-- Challenge: a nonce ------------
//!         -- proof ------------------------->
//!         <-- Reply: instance id, proof -----
//! ```
//!
//! The client proves first, so a stranger who connects learns nothing to guess a job key from.

#[cfg(test)]
mod tests;

use std::io;

use rustix::net::{self, RecvFlags, SendFlags};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::socket::bytes_read;
use crate::auth::{Identity, Secret};
use weft_fabric::Cause;
use weft_fabric::address::{Address, InstanceId};
use weft_os::Fd;

/// Names what a connection carries, as in `weft tcp v2\0`. The last two bytes are the version.
pub type Protocol = [u8; 12];
const FAMILY_LEN: usize = 10;

const ACCEPTED: u8 = 0;
/// Both sides are connecting, and the server's own connection is the one to keep.
const LOST_TIE_BREAK: u8 = 1;
const REJECTED: u8 = 2;
/// The instance that was asked for is not here any more.
const STALE: u8 = 3;
/// The server has had no descriptor for the connection for as long as its timeout.
const OUT_OF_DESCRIPTORS: u8 = 4;

type Nonce = [u8; 16];
type Proof = [u8; 32];

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Hello {
    protocol: Protocol,
    from: [u8; Address::LEN],
    /// The instance asked for, or zeros for a plain address.
    to: [u8; 8],
    nonce: Nonce,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Challenge {
    protocol: Protocol,
    status: u8,
    nonce: Nonce,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Reply {
    status: u8,
    instance_id: [u8; 8],
    proof: Proof,
}

/// A socket, and the part of the next message that has come.
pub struct HandshakeSocket {
    pub socket: Fd,
    protocol: Protocol,
    bytes: [u8; size_of::<Hello>()],
    len: usize,
}

impl HandshakeSocket {
    pub fn new(socket: Fd, protocol: Protocol) -> Self {
        Self { socket, protocol, bytes: [0; _], len: 0 }
    }

    /// Reads no further than the message, since frames may follow it.
    fn receive<T: FromBytes>(&mut self) -> Result<Option<T>, Cause> {
        let room = &mut self.bytes[self.len..size_of::<T>()];
        let read = net::recv(&self.socket, room, RecvFlags::empty());
        self.len += bytes_read(read.map(|(len, _)| len))?.unwrap_or(0);
        let message = T::read_from_bytes(&self.bytes[..self.len]).ok();
        Ok(message.inspect(|_| self.len = 0))
    }

    /// Like [`Self::receive`], for a message that starts with the protocol. Junk and other
    /// versions are told by that alone, as they may never reach the length.
    fn receive_first<T: FromBytes>(&mut self) -> Result<Option<T>, Cause> {
        let message = self.receive()?;
        let len = self.protocol.len();
        let start = &self.bytes[..if message.is_some() { len } else { self.len.min(len) }];
        match start {
            _ if self.protocol.starts_with(start) => Ok(message),
            _ if start.starts_with(&self.protocol[..FAMILY_LEN]) => Err(Cause::Version),
            _ => Err(Cause::Protocol),
        }
    }

    /// Tells a client that there is no descriptor for it, and closes.
    pub fn refuse_for_lack_of_descriptors(mut self) {
        // Closing with the hello unread would reset the connection.
        let _ = self.receive::<Hello>();
        let status = OUT_OF_DESCRIPTORS;
        let _ = self.send(&Challenge { protocol: self.protocol, status, nonce: [0; _] });
    }

    /// A new socket has room for the whole handshake.
    fn send(&self, message: &(impl IntoBytes + Immutable)) -> Result<(), Cause> {
        match net::send(&self.socket, message.as_bytes(), SendFlags::NOSIGNAL) {
            Ok(len) if len == size_of_val(message) => Ok(()),
            Ok(_) => Err(Cause::Resources),
            Err(errno) => Err(Cause::of_io(&io::Error::from(errno))),
        }
    }
}

/// What both proofs are about.
struct Transcript {
    secret: Secret,
    hello: Hello,
    challenge: Nonce,
}

impl Transcript {
    fn of_client(&self) -> [&[u8]; 2] {
        [self.hello.as_bytes(), &self.challenge]
    }

    fn of_server<'a>(&'a self, status: &'a [u8; 1], instance_id: &'a [u8; 8]) -> [&'a [u8]; 4] {
        [self.hello.as_bytes(), &self.challenge, status, instance_id]
    }
}

fn nonce() -> Result<Nonce, Cause> {
    weft_os::random().map_err(|_| Cause::Resources)
}

fn refusal(status: u8) -> Cause {
    match status {
        REJECTED => Cause::Rejected,
        STALE => Cause::Unreachable,
        OUT_OF_DESCRIPTORS => Cause::Resources,
        _ => Cause::Protocol,
    }
}

/// The connecting side.
pub struct ClientHandshake {
    transcript: Transcript,
    challenged: bool,
}

/// How the server replied.
pub enum Outcome {
    Accepted(InstanceId),
    /// The server is connecting to us, and that connection is the one to use.
    LostTieBreak,
}

impl ClientHandshake {
    pub fn begin(
        stream: &HandshakeSocket,
        identity: &Identity,
        to: &Address,
    ) -> Result<Self, Cause> {
        let hello = Hello {
            protocol: stream.protocol,
            from: identity.address().without_token().to_bytes(),
            to: to.instance_id().map_or(0, InstanceId::get).to_le_bytes(),
            nonce: nonce()?,
        };
        stream.send(&hello)?;
        let transcript = Transcript { secret: identity.secret_for(to), hello, challenge: [0; _] };
        Ok(Self { transcript, challenged: false })
    }

    pub fn advance(&mut self, stream: &mut HandshakeSocket) -> Result<Option<Outcome>, Cause> {
        let transcript = &mut self.transcript;
        if !self.challenged {
            let Some(Challenge { status, nonce, .. }) = stream.receive_first()? else {
                return Ok(None);
            };
            (status == ACCEPTED).then_some(()).ok_or(refusal(status))?;
            (transcript.challenge, self.challenged) = (nonce, true);
            stream.send(&transcript.secret.prove(&transcript.of_client()))?;
        }
        let Some(Reply { status, instance_id, proof }) = stream.receive()? else {
            return Ok(None);
        };
        let is_genuine =
            transcript.secret.verify(&transcript.of_server(&[status], &instance_id), &proof);
        match (status, InstanceId::new(u64::from_le_bytes(instance_id))) {
            _ if !is_genuine => Err(Cause::Rejected),
            (ACCEPTED, Some(instance_id)) => Ok(Some(Outcome::Accepted(instance_id))),
            (LOST_TIE_BREAK, _) => Ok(Some(Outcome::LostTieBreak)),
            _ => Err(Cause::Protocol),
        }
    }
}

/// The accepting side.
#[derive(Default)]
pub struct ServerHandshake {
    transcript: Option<Transcript>,
    /// The client's name, once it has proved the secret.
    pub peer_name: Option<Address>,
}

impl ServerHandshake {
    pub fn advance(
        &mut self,
        stream: &mut HandshakeSocket,
        identity: &Identity,
    ) -> Result<(), Cause> {
        let Some(transcript) = &self.transcript else { return self.challenge(stream, identity) };
        let Some(proof) = stream.receive::<Proof>()? else { return Ok(()) };
        if self.peer_name.is_some() {
            return Err(Cause::Protocol);
        }
        if !transcript.secret.verify(&transcript.of_client(), &proof) {
            stream.send(&Reply { status: REJECTED, instance_id: [0; _], proof: [0; _] })?;
            return Err(Cause::Rejected);
        }
        let name = Address::from_bytes(&transcript.hello.from).ok();
        self.peer_name =
            Some(name.filter(|name| name.instance_id().is_some()).ok_or(Cause::Protocol)?);
        Ok(())
    }

    fn challenge(
        &mut self,
        stream: &mut HandshakeSocket,
        identity: &Identity,
    ) -> Result<(), Cause> {
        let reply = |stream: &HandshakeSocket, status, nonce| {
            stream.send(&Challenge { protocol: stream.protocol, status, nonce })
        };
        let hello: Hello = match stream.receive_first() {
            Ok(Some(hello)) => hello,
            Ok(None) => return Ok(()),
            Err(Cause::Version) => return reply(stream, REJECTED, [0; _]).and(Err(Cause::Version)),
            Err(cause) => return Err(cause),
        };
        let target = InstanceId::new(u64::from_le_bytes(hello.to));
        let Some(secret) = identity.required_secret(target) else {
            let status = if target.is_some() { STALE } else { REJECTED };
            return reply(stream, status, [0; _]).and(Err(Cause::Rejected));
        };
        let challenge = nonce()?;
        self.transcript = Some(Transcript { secret, hello, challenge });
        reply(stream, ACCEPTED, challenge)
    }

    /// Tells an authenticated client that it is accepted or, with `keep` false, lost the tie-break.
    pub fn reply(
        &self,
        stream: &HandshakeSocket,
        identity: &Identity,
        keep: bool,
    ) -> Result<(), Cause> {
        let transcript = self.transcript.as_ref().ok_or(Cause::Protocol)?;
        let status = if keep { ACCEPTED } else { LOST_TIE_BREAK };
        let instance_id = identity.instance_id().get().to_le_bytes();
        let proof = transcript.secret.prove(&transcript.of_server(&[status], &instance_id));
        stream.send(&Reply { status, instance_id, proof })
    }
}
