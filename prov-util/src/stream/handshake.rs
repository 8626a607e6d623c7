//! Four messages of fixed size, by which each side proves a secret without sending it.
//!
//! ```text
//! client  -- Hello: from, to, session, purpose, a nonce -->  server
//!         <-- Challenge: a nonce -------------------------
//!         <== TLS's own handshake, if both encrypt =======>
//!         -- Proof: its hosts, proof --------------------->
//!         <-- Reply: instance id, rank, its hosts, proof --
//! ```
//!
//! The client proves first, so a stranger who connects learns nothing to guess a job key from. Each
//! proof covers all that was said before, so nobody in the middle can turn encryption off.

mod messages;
#[cfg(test)]
mod tests;

use std::io::{IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use rustix::io::Errno;
use weft_fabric::Cause;
use weft_fabric::address::{Address, InstanceId};
use weft_os::Fd;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::config::{Config, Protocol};
use super::socket;
use super::wire::{Stream, Wire, bytes_read};
use crate::auth::{Identity, Secret};
use messages::*;

const FAMILY_LEN: usize = 10;

/// What admits a connection to a session.
#[derive(Clone)]
pub struct Ticket {
    /// This end's number for the session: even if it opened that, and otherwise the next odd number.
    pub key: u64,
    secret: Secret,
}

impl Ticket {
    /// For a session that is about to be opened with `peer`.
    pub fn new(identity: &Identity, peer: &Address) -> Result<Self, Cause> {
        Ok(Self::derive(u64::from_ne_bytes(random()?) & !1, &identity.secret_for(peer)))
    }

    fn derive(key: u64, admission: &Secret) -> Self {
        Self { key, secret: admission.for_session(key & !1) }
    }

    /// Whether this end opened the session.
    pub fn is_opener(&self) -> bool {
        self.key.is_multiple_of(2)
    }
}

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// It is the first main connection of a session.
    Open,
    /// It is to replace the main connection.
    Resume,
    /// It is the lane with this number, which is not zero.
    Lane(u8),
}

/// What a client asks for.
#[derive(Clone)]
pub struct Call {
    pub to: Address,
    pub ticket: Ticket,
    pub purpose: Purpose,
    /// The highest rank that the client knows in the session.
    pub rank: u64,
}

/// A connection whose handshake is over.
pub struct Established {
    /// The connection.
    pub stream: Stream,
    /// Its session.
    pub ticket: Ticket,
    /// What it is for.
    pub purpose: Purpose,
    /// The peer's instance, and where that listens.
    pub peer: Address,
    /// Of two main connections, both sides keep the one with the higher rank.
    pub rank: u64,
    /// The peer's addresses.
    pub hosts: Vec<IpAddr>,
    /// How many lanes each path is to have.
    pub lanes: usize,
    /// Whether connections can be made to the peer. Behind NAT they cannot.
    pub is_callable: bool,
}

/// A connection, and the part of the next message that has come.
pub struct HandshakeSocket {
    pub stream: Stream,
    protocol: Protocol,
    bytes: Vec<u8>,
}

impl HandshakeSocket {
    pub fn new(socket: Fd, protocol: Protocol) -> Self {
        Self { stream: Stream::new(socket), protocol, bytes: Vec::new() }
    }

    /// Reads no further than `len` bytes in all, since frames may follow the message.
    fn fill(&mut self, len: usize) -> Result<(), Cause> {
        let have = self.bytes.len();
        self.bytes.resize(len, 0);
        let read = self.stream.receive(&mut [IoSliceMut::new(&mut self.bytes[have..])]);
        self.bytes.truncate(have + read.unwrap_or(0));
        bytes_read(read).map(drop).map_err(|_| Cause::Disconnected)
    }

    fn take<T: FromBytes>(&mut self) -> Option<T> {
        T::read_from_bytes(&self.bytes).ok().inspect(|_| self.bytes.clear())
    }

    fn receive<T: FromBytes>(&mut self) -> Result<Option<T>, Cause> {
        self.fill(size_of::<T>())?;
        Ok(self.take())
    }

    /// Like [`Self::receive`], for a message that starts with the protocol. Junk and other
    /// versions are told by that alone, as they may never reach the length.
    fn receive_first<T: FromBytes>(&mut self) -> Result<Option<T>, Cause> {
        self.fill(size_of::<T>())?;
        match &self.bytes[..self.bytes.len().min(self.protocol.len())] {
            start if self.protocol.starts_with(start) => Ok(self.take()),
            start if start.starts_with(&self.protocol[..FAMILY_LEN]) => Err(Cause::Version),
            _ => Err(Cause::Protocol),
        }
    }

    /// Tells a client that there is no descriptor for it, and closes.
    pub fn refuse_for_lack_of_descriptors(mut self) {
        // Closing with the hello unread would reset the connection.
        let _ = self.receive::<Hello>();
        let _ = self.challenge(OUT_OF_DESCRIPTORS, [0; _]);
    }

    fn challenge(&self, status: u8, nonce: Nonce) -> Result<(), Cause> {
        self.send(&Challenge { protocol: self.protocol, status, nonce })
    }

    /// A new socket has room for the whole handshake.
    fn send(&self, message: &(impl IntoBytes + Immutable)) -> Result<(), Cause> {
        match self.stream.send(&[IoSlice::new(message.as_bytes())]) {
            Ok(len) if len == size_of_val(message) && !self.stream.holds_back() => Ok(()),
            Ok(_) | Err(Errno::AGAIN | Errno::NOBUFS | Errno::NOMEM) => Err(Cause::Resources),
            Err(_) => Err(Cause::Disconnected),
        }
    }

    fn binding(&self) -> Result<Option<[u8; 32]>, Cause> {
        self.stream.binding().map_err(|_| Cause::Disconnected)
    }

    /// The hosts at its near and far end.
    fn hosts(&self) -> Option<(IpAddr, IpAddr)> {
        let (near, far) = socket::ends(self.stream.socket())?;
        Some((near.ip().to_canonical(), far.ip().to_canonical()))
    }

    fn offer(&self, config: &Config) -> Offer {
        let is_same_host =
            self.hosts().is_some_and(|(near, far)| socket::is_within_host(near, far));
        Offer::new(config.lanes(is_same_host), config.rails.iter().map(|rail| rail.source.ip()))
    }
}

/// What the proofs are about.
struct Transcript {
    secret: Secret,
    hello: Hello,
    challenge: Nonce,
    binding: [u8; 32],
    /// The client's.
    offer: Offer,
}

impl Transcript {
    fn new(secret: Secret, hello: Hello, challenge: Nonce) -> Box<Self> {
        Box::new(Self { secret, hello, challenge, binding: [0; _], offer: Offer::new_zeroed() })
    }

    fn of_client(&self) -> [&[u8]; 4] {
        [self.hello.as_bytes(), &self.challenge, &self.binding, self.offer.as_bytes()]
    }

    fn of_server<'a>(&'a self, terms: &'a ReplyTerms) -> [&'a [u8]; 5] {
        let [hello, challenge, binding, offer] = self.of_client();
        [hello, challenge, binding, offer, terms.as_bytes()]
    }
}

fn random<const N: usize>() -> Result<[u8; N], Cause> {
    weft_os::random().map_err(|_| Cause::Resources)
}

fn refusal(status: u8) -> Cause {
    match status {
        REJECTED => Cause::Rejected,
        STALE => Cause::Unreachable,
        OUT_OF_DESCRIPTORS => Cause::Resources,
        ENCRYPTION_DIFFERS => Cause::Encryption,
        _ => Cause::Protocol,
    }
}

/// The connecting side. It fails with [`Cause::Disconnected`] if only its connection has.
pub struct ClientHandshake {
    transcript: Box<Transcript>,
    stage: Stage,
}

#[derive(PartialEq, Eq)]
enum Stage {
    Greeted,
    Challenged,
    Proved,
}

/// How the server replied.
pub enum Outcome {
    Accepted(Admission),
    /// The server is connecting to us, and that connection is the one to use.
    LostTieBreak,
}

/// What a server says when it accepts.
pub struct Admission {
    pub instance_id: InstanceId,
    rank: u64,
    hosts: Vec<IpAddr>,
    lanes: usize,
}

impl Admission {
    pub fn establish(self, socket: HandshakeSocket, call: &Call) -> Established {
        socket::stop_pacing_within_host(socket.stream.socket());
        let Self { instance_id, rank, hosts, lanes } = self;
        let peer = Address::full(call.to.socket_addr(), instance_id, [0; _]);
        let (stream, ticket, purpose) = (socket.stream, call.ticket.clone(), call.purpose);
        Established { stream, ticket, purpose, peer, rank, hosts, lanes, is_callable: true }
    }
}

impl ClientHandshake {
    #[inline(never)]
    pub fn begin(socket: &HandshakeSocket, config: &Config, call: &Call) -> Result<Self, Cause> {
        let (purpose, lane, secret) = match call.purpose {
            Purpose::Open => (OPEN, 0, config.identity.secret_for(&call.to)),
            Purpose::Resume => (RESUME, 0, call.ticket.secret.clone()),
            Purpose::Lane(lane) => (LANE, lane, call.ticket.secret.clone()),
        };
        let hello = Hello {
            protocol: socket.protocol,
            from: config.identity.address().without_token().to_bytes(),
            to: call.to.instance_id().map_or(0, InstanceId::get).into(),
            nonce: random()?,
            session: (call.ticket.key ^ 1).into(),
            rank: call.rank.into(),
            source: socket.hosts().map_or([0; _], |(near, _)| octets(near)),
            purpose,
            lane,
            encrypts: config.tls.is_some().into(),
        };
        socket.send(&hello)?;
        Ok(Self { transcript: Transcript::new(secret, hello, [0; _]), stage: Stage::Greeted })
    }

    pub fn advance(
        &mut self,
        socket: &mut HandshakeSocket,
        config: &Config,
    ) -> Result<Option<Outcome>, Cause> {
        if self.stage == Stage::Greeted {
            let Some(Challenge { status, nonce, .. }) = socket.receive_first()? else {
                return Ok(None);
            };
            if status != ACCEPTED {
                return Err(refusal(status));
            }
            (self.transcript.challenge, self.stage) = (nonce, Stage::Challenged);
            if let Some(terms) = &config.tls {
                socket.stream.encrypt(terms.connect().map_err(|_| Cause::Resources)?);
            }
        }
        if self.stage == Stage::Challenged {
            let Some(binding) = socket.binding()? else { return Ok(None) };
            self.prove(socket, config, binding)?;
        }
        self.read_reply(socket)
    }

    #[inline(never)]
    fn prove(
        &mut self,
        socket: &HandshakeSocket,
        config: &Config,
        binding: [u8; 32],
    ) -> Result<(), Cause> {
        let transcript = &mut self.transcript;
        (transcript.binding, transcript.offer) = (binding, socket.offer(config));
        self.stage = Stage::Proved;
        let proof = transcript.secret.prove(&transcript.of_client());
        socket.send(&Proof { offer: transcript.offer, proof })
    }

    #[inline(never)]
    fn read_reply(&self, socket: &mut HandshakeSocket) -> Result<Option<Outcome>, Cause> {
        let Some(Reply { terms, proof }) = &socket.receive()? else { return Ok(None) };
        if !self.transcript.secret.verify(&self.transcript.of_server(terms), proof) {
            return Err(Cause::Rejected);
        }
        match (terms.status, InstanceId::new(terms.instance_id.get())) {
            (ACCEPTED, Some(instance_id)) => Ok(Some(Outcome::Accepted(Admission {
                instance_id,
                rank: terms.rank.get(),
                hosts: terms.offer.hosts(),
                lanes: terms.offer.lanes_with(&self.transcript.offer),
            }))),
            (LOST_TIE_BREAK, _) => Ok(Some(Outcome::LostTieBreak)),
            _ => Err(Cause::Protocol),
        }
    }
}

/// A client that has proved the secret.
#[derive(Clone, Copy)]
pub struct Client {
    pub name: Address,
    /// The server's number for the session.
    pub key: u64,
    pub purpose: Purpose,
    pub rank: u64,
    /// Where its connection comes from, if that is none of its own addresses.
    pub seen_at: Option<IpAddr>,
}

/// What the server tells an authenticated client.
#[derive(Clone, Copy)]
pub enum Verdict {
    Accepted { rank: u64 },
    LostTieBreak,
}

/// The accepting side.
#[derive(Default)]
pub struct ServerHandshake {
    transcript: Option<Box<Transcript>>,
    pub client: Option<Client>,
}

impl ServerHandshake {
    /// `ticket_of` finds the endpoint's sessions by its number for them.
    pub fn advance<'a>(
        &mut self,
        socket: &mut HandshakeSocket,
        config: &Config,
        ticket_of: impl Fn(u64) -> Option<&'a Ticket>,
    ) -> Result<(), Cause> {
        if self.transcript.is_none() {
            return self.challenge(socket, config, ticket_of);
        }
        match socket.binding()? {
            Some(binding) => self.read_proof(socket, binding),
            None => Ok(()),
        }
    }

    #[inline(never)]
    fn challenge<'a>(
        &mut self,
        socket: &mut HandshakeSocket,
        config: &Config,
        ticket_of: impl Fn(u64) -> Option<&'a Ticket>,
    ) -> Result<(), Cause> {
        let received = socket.receive_first::<Hello>();
        let refuse = |status, cause| socket.challenge(status, [0; _]).and(Err(cause));
        let hello = match received {
            Ok(Some(hello)) => hello,
            Ok(None) => return Ok(()),
            Err(Cause::Version) => return refuse(REJECTED, Cause::Version),
            Err(cause) => return Err(cause),
        };
        let target = InstanceId::new(hello.to.get());
        let Some(admission) = config.identity.required_secret(target) else {
            return refuse(if target.is_some() { STALE } else { REJECTED }, Cause::Rejected);
        };
        if hello.encrypts != u8::from(config.tls.is_some()) {
            return refuse(ENCRYPTION_DIFFERS, Cause::Encryption);
        }
        let secret = match (hello.purpose, ticket_of(hello.session.get())) {
            // Whoever is admitted on other terms must not get into a session by its number.
            (OPEN, Some(ticket))
                if Ticket::derive(ticket.key, &admission).secret != ticket.secret =>
            {
                return refuse(REJECTED, Cause::Rejected);
            }
            (OPEN, _) => admission,
            (_, Some(ticket)) => ticket.secret.clone(),
            (_, None) => return refuse(STALE, Cause::Disconnected),
        };
        let challenge = random()?;
        self.transcript = Some(Transcript::new(secret, hello, challenge));
        socket.challenge(ACCEPTED, challenge)?;
        if let Some(terms) = &config.tls {
            socket.stream.encrypt(terms.accept().map_err(|_| Cause::Resources)?);
        }
        Ok(())
    }

    #[inline(never)]
    fn read_proof(&mut self, socket: &mut HandshakeSocket, binding: [u8; 32]) -> Result<(), Cause> {
        let Some(Proof { offer, proof }) = &socket.receive()? else { return Ok(()) };
        let (Some(transcript), None) = (&mut self.transcript, self.client) else {
            return Err(Cause::Protocol);
        };
        (transcript.binding, transcript.offer) = (binding, *offer);
        if !transcript.secret.verify(&transcript.of_client(), proof) {
            let mut reply = Reply::new_zeroed();
            reply.terms.status = REJECTED;
            return socket.send(&reply).and(Err(Cause::Rejected));
        }

        let hello = &transcript.hello;
        let name = Address::from_bytes(&hello.from).ok().filter(|it| it.instance_id().is_some());
        let (name, key) = (name.ok_or(Cause::Protocol)?, hello.session.get());
        let purpose = match (hello.purpose, hello.lane) {
            (OPEN, 0) if key % 2 == 1 => Purpose::Open,
            (RESUME, 0) => Purpose::Resume,
            (LANE, lane @ 1..) if key % 2 == 1 => Purpose::Lane(lane),
            _ => return Err(Cause::Protocol),
        };
        let is_foreign =
            |far: &IpAddr| *far != name.socket_addr().ip() && !offer.hosts().contains(far);
        let seen_at = socket.hosts().map(|(_, far)| far).filter(is_foreign);
        self.client = Some(Client { name, key, purpose, rank: hello.rank.get(), seen_at });
        Ok(())
    }

    /// Answers an authenticated client. Returns the connection if it is accepted and still open.
    #[inline(never)]
    pub fn reply(
        self,
        socket: HandshakeSocket,
        config: &Config,
        verdict: Verdict,
    ) -> Option<Established> {
        let (transcript, Client { name, key, purpose, seen_at, .. }) =
            (self.transcript?, self.client?);
        let (status, rank) = match verdict {
            Verdict::Accepted { rank } => (ACCEPTED, rank),
            Verdict::LostTieBreak => (LOST_TIE_BREAK, 0),
        };
        let instance_id = config.identity.instance_id().get().into();
        let terms =
            ReplyTerms { status, instance_id, rank: rank.into(), offer: socket.offer(config) };
        let lanes = terms.offer.lanes_with(&transcript.offer);
        let proof = transcript.secret.prove(&transcript.of_server(&terms));
        socket.send(&Reply { terms, proof }).ok().filter(|()| status == ACCEPTED)?;

        let is_callable =
            seen_at.is_none_or(|far| is_callable(name.socket_addr(), far, &transcript.hello));
        let (hosts, secret) = (transcript.offer.hosts(), transcript.secret);
        let ticket = if purpose == Purpose::Open {
            Ticket::derive(key, &secret)
        } else {
            Ticket { key, secret }
        };
        let stream = socket.stream;
        Some(Established { stream, ticket, purpose, peer: name, rank, hosts, lanes, is_callable })
    }
}

/// Whether a client that listens at `claimed`, but calls from `far`, merely has a further address.
fn is_callable(claimed: SocketAddr, far: IpAddr, hello: &Hello) -> bool {
    let is_translated = Ipv6Addr::from(hello.source).to_canonical() != far;
    !is_translated && (far.is_loopback() || !claimed.ip().is_loopback())
}
