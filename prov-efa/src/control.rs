//! The TCP connection beside a link. It authenticates the peer, introduces the devices, and shows that
//! the peer's host lives. When an endpoint closes, it carries the packets that are unacknowledged.

use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, sockopt};
use socket2::SockRef;
use weft_fabric::Cause;
use weft_os::Fd;
use weft_prov_util::stream::linger::TxBuffer;
use weft_prov_util::stream::{Protocol, bytes_read};

use crate::device::Route;

/// Names the layout of every control message.
pub const PROTOCOL: Protocol = *b"weft efa v2\0";

/// A control message is its kind, its length in two bytes, and that many more.
const HEADER: usize = 3;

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
}

pub struct ControlConnection {
    socket: Fd,
    pub route: Route,
    /// What this end puts in its packets.
    pub connid: u32,
    /// Whether the peer's introduction has come.
    pub is_introduced: bool,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
    is_broken: bool,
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

impl ControlConnection {
    pub fn new(socket: Fd, connid: u32) -> Result<Self, Cause> {
        let peer = SockRef::from(&socket).peer_addr().ok().and_then(|peer| peer.as_socket());
        let peer = peer.ok_or(Cause::Disconnected)?;
        let mtu =
            if peer.is_ipv4() { sockopt::ip_mtu(&socket) } else { sockopt::ipv6_mtu(&socket) };
        let route = Route { peer, mtu: mtu.unwrap_or(1280) as usize };
        let (incoming, outgoing) = Default::default();
        Ok(Self {
            socket,
            route,
            connid,
            is_introduced: false,
            incoming,
            outgoing,
            is_broken: false,
            awaits_pong: false,
            pongs: None,
        })
    }

    /// Queues a message, to leave at the next [`TxBuffer::try_flush`].
    pub fn queue(&mut self, message: ControlMessage, body: &[u8]) {
        self.outgoing.push(message as u8);
        self.outgoing.extend((body.len() as u16).to_le_bytes());
        self.outgoing.extend_from_slice(body);
    }

    pub fn send(&mut self, message: ControlMessage, body: &[u8]) {
        self.queue(message, body);
        self.try_flush();
    }

    /// The next message and its body, if all of it is here.
    pub fn receive(&mut self) -> Result<Option<(ControlMessage, Vec<u8>)>, Cause> {
        loop {
            let have = self.incoming.len();
            let wanted = match self.incoming[..] {
                [_, low, high, ..] => HEADER + usize::from(u16::from_le_bytes([low, high])),
                _ => HEADER,
            };
            if have == wanted {
                let kinds = [
                    ControlMessage::Introduction,
                    ControlMessage::Ready,
                    ControlMessage::Ping,
                    ControlMessage::Pong,
                    ControlMessage::Forwarded,
                    ControlMessage::Release,
                    ControlMessage::Closing,
                ];
                let message = *kinds.get(usize::from(self.incoming[0])).ok_or(Cause::Protocol)?;
                return Ok(Some((message, std::mem::take(&mut self.incoming).split_off(HEADER))));
            }
            self.incoming.resize(wanted, 0);
            let read = net::recv(&self.socket, &mut self.incoming[have..], RecvFlags::empty());
            let read = read.map(|(len, _)| len);
            self.incoming.truncate(have + read.unwrap_or(0));
            if bytes_read(read)?.is_none() {
                return Ok(None);
            }
        }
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

impl TxBuffer for ControlConnection {
    fn socket(&self) -> &Fd {
        &self.socket
    }

    fn try_flush(&mut self) -> bool {
        if self.has_pending() {
            match net::send(&self.socket, &self.outgoing, SendFlags::NOSIGNAL) {
                Ok(len) => drop(self.outgoing.drain(..len)),
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(_) => {
                    // The socket may outlive the error, and then no read would report it.
                    let _ = net::shutdown(&self.socket, net::Shutdown::Both);
                    (self.is_broken, self.outgoing) = (true, Vec::new());
                }
            }
        }
        !self.is_broken
    }

    fn has_pending(&self) -> bool {
        !self.outgoing.is_empty()
    }
}
