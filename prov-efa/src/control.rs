//! The TCP session beside a link. It authenticates the peer, introduces the devices, and shows that
//! the peer's host lives. When an endpoint closes, it carries the packets that are unacknowledged.
//!
//! Each connection of the session begins with the position in the stream from which it carries it.

use std::io::{IoSlice, IoSliceMut};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::sockopt;
use socket2::SockRef;
use weft_fabric::Cause;
use weft_prov_util::session::linger::Linger;
use weft_prov_util::session::{Replay, Session};
use weft_prov_util::stream::{Config, Established, Loss, Protocol, Refusals, Wire, bytes_read};

use crate::device::Route;

/// Names the layout of every control message.
pub const PROTOCOL: Protocol = *b"weft efa v2\0";

/// A control message is its kind, its length in two bytes, and that many more.
const HEADER: usize = 3;

/// The stream is acknowledged after this many bytes.
const ACK_AFTER: u64 = 1 << 10;

/// A peer that leaves this much unacknowledged is not reading.
const BACKLOG_LIMIT: usize = 64 << 10;

/// The most bytes that one read takes.
const READ_LEN: usize = 4 << 10;

/// A peer is given up only after it has answered this many pings, and still no datagram.
const LEAST_PONGS: u32 = 3;

/// The kind of a control message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum ControlMessage {
    /// A connection id, and what the sender's device says of itself.
    Introduction,
    /// The sender has read the introduction, and can receive.
    Ready,
    /// Asks the peer to look at its device, even if its application does not poll.
    Ping,
    Pong,
    /// Something that the sender's device has not seen arrive.
    Forwarded,
    /// A step towards closing the link, in one byte.
    Release,
    /// The sender's endpoint is closing.
    Closing,
    /// The position up to which the sender has the stream.
    Ack,
}

impl ControlMessage {
    const ALL: [Self; 8] = [
        Self::Introduction,
        Self::Ready,
        Self::Ping,
        Self::Pong,
        Self::Forwarded,
        Self::Release,
        Self::Closing,
        Self::Ack,
    ];
}

pub struct ControlConnection {
    pub session: Session,
    pub route: Route,
    /// What this end puts in its packets.
    pub connid: u32,
    /// Whether the peer's introduction has come.
    pub is_introduced: bool,
    incoming: Incoming,
    outgoing: Replay,
    /// What the connection has yet to take of the position with which it begins.
    preamble: Vec<u8>,
    pub refusals: Refusals,
    has_peer_closed: bool,
    /// Why it has ended while it lingered.
    failure: Option<Cause>,
    awaits_pong: bool,
    pongs: Option<Pongs>,
}

/// The pongs that have come while the peer's device has acknowledged nothing.
#[derive(Clone, Copy)]
struct Pongs {
    unanswered_since: Instant,
    first: Instant,
    count: u32,
}

/// The peer's stream, put together from its connections.
#[derive(Default)]
struct Incoming {
    /// What has come and is not handed out yet.
    bytes: Vec<u8>,
    /// The positions up to which the stream has come, and up to which the peer has been told so.
    received: u64,
    acknowledged: u64,
    /// The start of the present connection, until that is a whole position.
    preamble: Vec<u8>,
    /// How many of its next bytes an earlier connection has brought.
    repeated: u64,
}

impl Incoming {
    /// Takes the next bytes of the present connection.
    fn add(&mut self, mut bytes: &[u8]) -> Result<(), Cause> {
        if let missing @ 1.. = size_of::<u64>() - self.preamble.len() {
            self.preamble.extend(bytes.split_off(..missing.min(bytes.len())).unwrap_or_default());
            if let Ok(position) = self.preamble[..].try_into().map(u64::from_le_bytes) {
                self.repeated = self.received.checked_sub(position).ok_or(Cause::Protocol)?;
            }
        }
        let skipped = self.repeated.min(bytes.len() as u64);
        self.repeated -= skipped;
        self.received += bytes.len() as u64 - skipped;
        self.bytes.extend(&bytes[skipped as usize..]);
        Ok(())
    }

    /// The next message and its body, if all of it is here.
    fn take(&mut self) -> Result<Option<(ControlMessage, Vec<u8>)>, Cause> {
        let [kind, low, high, ref rest @ ..] = self.bytes[..] else { return Ok(None) };
        let message = *ControlMessage::ALL.get(usize::from(kind)).ok_or(Cause::Protocol)?;
        let Some(body) = rest.get(..u16::from_le_bytes([low, high]).into()) else {
            return Ok(None);
        };
        let body = body.to_vec();
        self.bytes.drain(..HEADER + body.len());
        Ok(Some((message, body)))
    }
}

impl ControlConnection {
    /// The session of `first`, which it is to [adopt](Self::adopt). It connects again under `token`.
    pub fn new(first: &Established, config: &Config, token: u64, connid: u32) -> Self {
        let socket = first.stream.socket();
        // A connection that has been reset already no longer says where it led.
        let peer = SockRef::from(socket).peer_addr().ok().and_then(|peer| peer.as_socket());
        let peer = peer.unwrap_or(first.peer.socket_addr());
        let mtu = if peer.is_ipv4() { sockopt::ip_mtu(socket) } else { sockopt::ipv6_mtu(socket) };
        Self {
            session: Session::new(first, config, token),
            route: Route { peer, mtu: mtu.unwrap_or(1280) as usize },
            connid,
            is_introduced: false,
            incoming: Incoming::default(),
            outgoing: Replay::default(),
            preamble: Vec::new(),
            refusals: Refusals::default(),
            has_peer_closed: false,
            failure: None,
            awaits_pong: false,
            pongs: None,
        }
    }

    /// Goes on over a new connection.
    pub fn adopt(&mut self, established: Established) {
        self.session.adopt(established);
        self.incoming.preamble.clear();
        self.preamble = self.outgoing.rewind().to_le_bytes().into();
        self.flush();
    }

    /// Queues a message, to leave at the next [`Self::flush`].
    pub fn queue(&mut self, message: ControlMessage, body: &[u8]) {
        let [low, high] = (body.len() as u16).to_le_bytes();
        self.outgoing.append(&[message as u8, low, high]);
        self.outgoing.append(body);
    }

    pub fn send(&mut self, message: ControlMessage, body: &[u8]) {
        self.queue(message, body);
        self.flush();
    }

    /// Sends what the connection takes.
    pub fn flush(&mut self) {
        let Some(stream) = self.session.stream().filter(|_| self.outgoing.waiting() > 0) else {
            return;
        };
        let [front, back] = self.outgoing.unsent(self.outgoing.end());
        let sent = stream.send(&[&self.preamble, front, back].map(IoSlice::new));
        self.refusals.record(sent);
        match sent {
            Ok(len) => {
                let of_preamble = self.preamble.drain(..len.min(self.preamble.len())).len();
                self.outgoing.advance(len - of_preamble);
            }
            Err(Errno::AGAIN | Errno::INTR | Errno::NOBUFS | Errno::NOMEM) => {}
            Err(_) => stream.shut_down(),
        }
    }

    /// Whether the peer is not reading, so that answers to it would pile up.
    pub fn is_backed_up(&self) -> bool {
        self.outgoing.kept() > BACKLOG_LIMIT
    }

    /// The next message and its body, if all of it is here, or comes when it `may_read`. If the
    /// connection has ended, the session is left [interrupted](Session::is_interrupted).
    pub fn receive(&mut self, may_read: bool) -> Result<Option<(ControlMessage, Vec<u8>)>, Cause> {
        loop {
            match self.incoming.take()? {
                Some((ControlMessage::Ack, body)) => {
                    let position = body.try_into().map_err(|_| Cause::Protocol)?;
                    self.outgoing.acknowledge(u64::from_le_bytes(position))?;
                }
                Some(message) => {
                    self.has_peer_closed |= message.0 == ControlMessage::Closing;
                    return Ok(Some(message));
                }
                None if may_read && self.read()? => {}
                None => return Ok(None),
            }
        }
    }

    /// False if nothing has come.
    fn read(&mut self) -> Result<bool, Cause> {
        let (Some(stream), mut bytes) = (self.session.stream(), vec![0; READ_LEN]) else {
            return Ok(false);
        };
        match bytes_read(stream.receive(&mut [IoSliceMut::new(&mut bytes)])) {
            Ok(Some(len)) => self.incoming.add(&bytes[..len])?,
            Ok(None) => return Ok(false),
            Err(_) if self.has_peer_closed => return Err(Cause::Disconnected),
            Err(loss) => {
                self.session.lose(loss);
                return Ok(false);
            }
        }
        let Incoming { received, acknowledged, .. } = self.incoming;
        if received - acknowledged >= ACK_AFTER && !self.is_backed_up() {
            self.incoming.acknowledged = received;
            self.send(ControlMessage::Ack, &received.to_le_bytes());
        }
        Ok(true)
    }

    /// Asks whether a peer that acknowledges nothing is running.
    pub fn ping(&mut self) {
        if !std::mem::replace(&mut self.awaits_pong, true) {
            self.send(ControlMessage::Ping, &[]);
        }
    }

    /// Records a pong. Fails if the peer has been running for `timeout`, and yet has acknowledged
    /// nothing `since`: something on the way drops datagrams.
    pub fn pong(&mut self, since: Option<Instant>, timeout: Duration) -> Result<(), Cause> {
        let now = Instant::now();
        self.awaits_pong = false;
        self.pongs = since.map(|since| match self.pongs {
            Some(pongs) if pongs.unanswered_since == since => {
                Pongs { count: pongs.count + 1, ..pongs }
            }
            _ => Pongs { unanswered_since: since, first: now, count: 1 },
        });
        match self.pongs {
            Some(Pongs { first, count: LEAST_PONGS.., .. }) if now - first > timeout => {
                log::warn!(
                    "{} answers over TCP but not over UDP; check the firewall and the MTU",
                    self.route.peer
                );
                Err(Cause::TimedOut)
            }
            _ => Ok(()),
        }
    }
}

impl Linger for ControlConnection {
    fn deliver(&mut self, config: &Config) -> bool {
        self.flush();
        let stream = self.session.stream();
        let is_delivered =
            self.outgoing.waiting() == 0 && stream.is_some_and(|it| it.is_delivered());
        if is_delivered || self.has_peer_closed || self.failure.is_some() {
            return true;
        }
        if stream.is_some_and(|stream| stream.is_broken()) {
            self.session.lose(Loss::Broken);
        }
        self.session.check(config);
        self.session.stop_receiving();
        match self.session.advance(None, config) {
            Ok(established) => established.into_iter().for_each(|it| self.adopt(*it)),
            Err(cause) => self.failure = Some(cause),
        }
        self.failure.is_some()
    }

    fn discard_input(&mut self) {
        if let Some(Err(loss)) = self.session.stream().map(|stream| stream.discard_input()) {
            self.session.lose(loss);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_message_comes_once_wherever_a_connection_is_cut() {
        let stream = b"\x00\x03\x00abc\x02\x00\x00\x05\x01\x00z";
        let connection = |from: usize| [&(from as u64).to_le_bytes()[..], &stream[from..]].concat();
        for cut in 0..=connection(0).len() {
            for acknowledged in 0..=cut.saturating_sub(8) {
                let mut incoming = Incoming::default();
                incoming.add(&connection(0)[..cut]).unwrap();
                incoming.preamble.clear();
                connection(acknowledged).chunks(3).for_each(|part| incoming.add(part).unwrap());
                let messages: Vec<_> = std::iter::from_fn(|| incoming.take().unwrap()).collect();
                let expected = [
                    (ControlMessage::Introduction, b"abc".into()),
                    (ControlMessage::Ping, Vec::new()),
                    (ControlMessage::Release, b"z".into()),
                ];
                assert_eq!(messages, expected, "cut at {cut}");
            }
        }
    }

    #[test]
    fn a_connection_may_not_skip_bytes() {
        assert_eq!(Incoming::default().add(&1u64.to_le_bytes()), Err(Cause::Protocol));
    }
}
