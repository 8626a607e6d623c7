//! Reliable, unordered datagrams over UDP.
//!
//! A datagram is taken only with the secret that its link's peer was given once authenticated.

mod congestion;
mod connection;
mod read;
mod rx_window;
mod socket;
#[cfg(test)]
mod tests;
mod tx_window;
pub mod wire;

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::ops::Range;
use std::time::Instant;

use arrayvec::ArrayVec;
use foldhash::HashMap;
use weft_fabric::transport::{Core, Progress, TransferId};
use weft_fabric::{Access, Cause, RmaIov, RmaIovs};
use weft_os::Fd;
use weft_prov_util::interface::scoped_destination;
use zerocopy::{FromBytes, IntoBytes};

use super::{Destination, Device, Event, Outgoing, Path, Profile, Route, RxMode, SendCounts, Via};
use crate::address::{RawAddress, in_ipv6};
use congestion::OVERHEAD;
use connection::{Connection, LONGEST, LONGEST_FRAGMENTED};
use socket::{Run, SLOT, SLOTS, Socket};
use wire::{ACK_REQUEST, Content, Header, Introduction, MAGIC, VERSION};

/// Where in the inbox a packet is put together from fragments.
const ASSEMBLED: usize = SLOTS * SLOT;

/// The shortest datagram that any path carries.
const SHORTEST: usize = 512;

/// The most bytes in flight to one peer.
const WIDEST_WINDOW: usize = 2 << 20;

/// A poll reads on until it has this much, counting [`OVERHEAD`]: a few long datagrams, or hundreds
/// of short ones. It must outpace the probes that a flush sends on every link, and their answers.
const READ_PER_POLL: usize = SLOTS * LONGEST;

/// A sink asks for this much at once. It is the congestion window that paces the source.
const CTS_WINDOW: usize = 1 << 30;

/// The UDP device of one endpoint.
pub struct Udp {
    socket: Socket,
    connections: Vec<Option<Box<Connection>>>,
    /// The secrets of links whose peers have not introduced themselves yet.
    introduced: HashMap<u32, u64>,
    /// The links that have something to send, or to wait for.
    active: Vec<u32>,
    events: VecDeque<Event>,
    /// What the last read brought and has not been looked at, the last first.
    runs: ArrayVec<Run, SLOTS>,
    /// The time of that read.
    read_at: Instant,
    /// How much more this poll may read.
    left_to_read: usize,
    /// Whether the last read brought anything. If so, more is likely to wait.
    is_busy: bool,
    /// Whether anything has come since the last flush.
    worked: bool,
    /// Whether datagrams that overtake others are refused.
    in_order_only: bool,
    random: fastrand::Rng,
    past_retransmissions: u64,
}

impl Udp {
    /// Opens a socket at `socket_addr` or, if that port is taken, at another.
    pub fn open(socket_addr: SocketAddr) -> io::Result<Self> {
        Ok(Self {
            socket: Socket::bind(socket_addr)?,
            connections: Vec::new(),
            introduced: HashMap::default(),
            active: Vec::new(),
            events: VecDeque::new(),
            runs: ArrayVec::new(),
            read_at: Instant::now(),
            left_to_read: READ_PER_POLL,
            is_busy: false,
            worked: false,
            in_order_only: false,
            random: fastrand::Rng::with_seed(u64::from_ne_bytes(weft_os::random()?)),
            past_retransmissions: 0,
        })
    }

    #[inline]
    fn connection(&self, link: u32) -> Option<&Connection> {
        self.connections.get(link as usize)?.as_deref()
    }

    fn connection_mut(&mut self, link: u32) -> Option<&mut Connection> {
        self.connections.get_mut(link as usize)?.as_deref_mut()
    }

    /// The connection of `link`, which the next flush will then visit.
    #[inline]
    fn activate(&mut self, link: u32) -> Option<&mut Connection> {
        let connection = self.connections.get_mut(link as usize)?.as_deref_mut()?;
        if !std::mem::replace(&mut connection.is_active, true) {
            self.active.push(link);
        }
        Some(connection)
    }

    /// Acts on the datagram at `bytes` of the inbox, which the socket may have read into `slot`.
    #[inline]
    fn accept(
        &mut self,
        core: &mut Core,
        inbox: &mut [u8],
        bytes: Range<usize>,
        slot: Option<usize>,
    ) -> Option<Event> {
        let (datagrams, assembled) = inbox.split_at_mut(ASSEMBLED);
        let (header, rest) = Header::split(&datagrams[bytes.clone()])?;
        let link = header.link.get();
        self.connection(link).filter(|connection| header.secret == connection.secret)?;
        self.worked = true;
        self.activate(link);
        let Self { connections, events, random, socket, .. } = self;
        let connection = connections[link as usize].as_deref_mut()?;
        let content = match header.content(rest) {
            Ok(content) => content,
            Err(cause) => return Some(Event::Failed { link, cause }),
        };
        let bitmap = if let Content::Ack(bitmap) = content { Some(bitmap) } else { None };
        // A peer probes when it hears nothing. Behind NAT, it is not where it says it is.
        if let (Some(_), Some(slot), 1..) = (bitmap, slot, header.flags & ACK_REQUEST) {
            connection.to = socket.source(slot).into();
        }
        let done = |packet| events.push_back(Event::Sent { link, packet });
        connection.tx.acknowledge(&header, bitmap, self.read_at, random, done);
        if header.stamp != 0 && (bitmap.is_none() || header.flags & ACK_REQUEST != 0) {
            connection.rx.on_header(&header);
        }
        if bitmap.is_some() || !connection.rx.take(header.sequence.get(), self.in_order_only) {
            return None;
        }

        let packet = |bytes| Event::Packet { via: Via::Link(link), bytes };
        let read =
            |id: wire::ReadId, outcome| Event::Read { link, flow_id: id.flow_id.get(), outcome };
        let event = match content {
            Content::Packet => Ok(Some(packet(bytes.start + Header::LEN..bytes.end))),
            Content::Fragment(fragment, part) => {
                connection.assemble(header.sequence.get(), fragment, part).map(|whole| {
                    let whole = whole?;
                    assembled[..whole.len()].copy_from_slice(&whole);
                    Some(packet(ASSEMBLED..ASSEMBLED + whole.len()))
                })
            }
            Content::ReadRequest(request) => match connection.reads.request(core, request) {
                Some(_) if connection.tx.backlog() > WIDEST_WINDOW => Err(Cause::Protocol),
                refusal => {
                    refusal.into_iter().for_each(|refusal| connection.tx.push(refusal));
                    Ok(None)
                }
            },
            Content::ReadData(data, part) => connection
                .reads
                .store(core, data, part)
                .map(|is_last| is_last.then(|| read(data.id, Ok(())))),
            Content::ReadRefusal(id) => {
                Ok(connection.reads.end(id).then(|| read(id, Err(Cause::Denied))))
            }
            Content::Ack(_) | Content::Void => Ok(None),
        };
        event.unwrap_or_else(|cause| Some(Event::Failed { link, cause }))
    }

    /// False if nothing has come. After silence it asks for one datagram and ends the poll, since
    /// looking for a second delays the first.
    #[inline]
    fn read_socket(&mut self, inbox: &mut [u8]) -> bool {
        self.socket.receive(inbox, if self.is_busy { SLOTS } else { 1 }, &mut self.runs);
        self.is_busy = !self.runs.is_empty();
        if self.is_busy {
            let cost = self.runs.iter().map(|run| run.bytes.len() + OVERHEAD).sum();
            self.left_to_read =
                if self.runs.is_full() { self.left_to_read.saturating_sub(cost) } else { 0 };
            self.read_at = Instant::now();
        }
        self.is_busy
    }

    #[inline]
    fn next_datagram(&mut self) -> Option<(Range<usize>, usize)> {
        let &mut Run { ref mut bytes, stride, slot } = self.runs.last_mut()?;
        let datagram = bytes.start..bytes.end.min(bytes.start + stride);
        bytes.start = datagram.end;
        if bytes.start == bytes.end {
            self.runs.pop();
        }
        Some((datagram, slot))
    }
}

fn longest_datagram(route: Route) -> usize {
    let headers = if route.peer.ip().to_canonical().is_ipv4() { 28 } else { 48 };
    route.mtu.saturating_sub(headers).clamp(SHORTEST, LONGEST)
}

impl Device for Udp {
    fn profile(&self) -> Profile {
        Profile {
            address: RawAddress::default(),
            version: 0,
            reads: true,
            inbox: ASSEMBLED + LONGEST_FRAGMENTED,
        }
    }

    fn attach(&mut self, _link: u32, _peer: RawAddress) -> Result<Path, Cause> {
        Err(Cause::Unreachable)
    }

    fn introduce(&mut self, link: u32, route: Route) -> Result<Vec<u8>, Cause> {
        let secret = u64::from_ne_bytes(weft_os::random().map_err(|_| Cause::Resources)?);
        self.introduced.insert(link, secret);
        let introduction = Introduction {
            magic: MAGIC,
            version: VERSION,
            link: link.into(),
            secret: secret.into(),
            ip: in_ipv6(self.socket.socket_addr.ip()).octets(),
            port: self.socket.socket_addr.port().into(),
            datagram: (longest_datagram(route) as u16).into(),
            room: (self.socket.room as u32).into(),
        };
        Ok(introduction.as_bytes().into())
    }

    fn connect(&mut self, link: u32, route: Route, introduction: &[u8]) -> Result<Path, Cause> {
        let peer = match Introduction::read_from_bytes(introduction) {
            Ok(peer @ Introduction { magic: MAGIC, version: VERSION, .. }) => peer,
            _ if introduction.len() == RawAddress::LEN => return Err(Cause::Unreachable),
            _ => return Err(Cause::Version),
        };
        let secret = self.introduced.remove(&link).ok_or(Cause::Protocol)?;
        let ip = Some(Ipv6Addr::from(peer.ip).to_canonical()).filter(|ip| !ip.is_unspecified());
        let ip = match (ip.unwrap_or(route.peer.ip().to_canonical()), self.socket.socket_addr) {
            (ip, SocketAddr::V6(_)) => in_ipv6(ip).into(),
            (ip @ IpAddr::V4(_), SocketAddr::V4(_)) => ip,
            (IpAddr::V6(_), SocketAddr::V4(_)) => return Err(Cause::Unreachable),
        };
        let mut to = SocketAddr::new(ip, peer.port.get());
        if let (SocketAddr::V6(to), SocketAddr::V6(control)) = (&mut to, route.peer) {
            to.set_scope_id(control.scope_id());
        }
        let to = scoped_destination(to, self.socket.socket_addr).into();
        let datagram = longest_datagram(route).min(peer.datagram.get().into()).max(SHORTEST);
        let room = WIDEST_WINDOW.min(peer.room.get() as usize / 2);
        self.connections.resize_with(self.connections.len().max(link as usize + 1), || None);
        self.connections[link as usize] =
            Some(Box::new(Connection::new(secret, to, &peer, datagram, room)));
        let segment = datagram - Header::LEN;
        Ok(Path { qp: None, mtu: segment.max(LONGEST_FRAGMENTED), segment, window: CTS_WINDOW })
    }

    fn detach(&mut self, link: u32) {
        self.introduced.remove(&link);
        self.active.retain(|&other| other != link);
        self.events.retain(|event| event.link() != Some(link));
        if let Some(connection) = self.connections.get_mut(link as usize).and_then(Option::take) {
            self.past_retransmissions += connection.tx.retransmissions;
        }
    }

    #[inline]
    fn send(&mut self, link: u32, packet: Outgoing) {
        if let Some(connection) = self.activate(link) {
            connection.queue(packet);
        }
    }

    fn backlog(&self, link: u32) -> usize {
        self.connection(link).map_or(usize::MAX, |connection| connection.tx.backlog())
    }

    #[inline]
    fn send_counts(&self, link: u32) -> SendCounts {
        self.connection(link).map(|connection| connection.tx.send_counts()).unwrap_or_default()
    }

    fn flush(&mut self, core: &mut Core) -> Progress {
        let mut progress = Progress::empty();
        progress.set(Progress::WORKED, std::mem::take(&mut self.worked));
        if !self.active.is_empty() {
            let now = Instant::now();
            self.active.retain(|&link| {
                let Some(connection) = &mut self.connections[link as usize] else { return false };
                progress |= connection.flush(core, &self.socket, now);
                connection.is_active = connection.has_work();
                connection.is_active
            });
        }
        progress
    }

    fn poll(&mut self, core: &mut Core, inbox: &mut [u8]) -> Option<Event> {
        loop {
            if let event @ Some(_) = self.events.pop_front() {
                return event;
            }
            if let Some((datagram, slot)) = self.next_datagram() {
                if let event @ Some(_) = self.accept(core, inbox, datagram, Some(slot)) {
                    return event;
                }
            } else if self.left_to_read == 0 || !self.read_socket(inbox) {
                self.left_to_read = READ_PER_POLL;
                return None;
            }
        }
    }

    fn set_rx_mode(&mut self, rx_mode: RxMode) {
        self.in_order_only = rx_mode != RxMode::All;
    }

    fn reaches(&mut self, core: &Core, transfer: TransferId, _: Access) -> bool {
        core.buffer(transfer).is_host()
    }

    fn expose(&mut self, core: &mut Core, link: u32, transfer: TransferId) -> Option<RmaIovs> {
        Some(
            [self.connection_mut(link)?.reads.expose(transfer, core.buffer(transfer).len())].into(),
        )
    }

    fn read(&mut self, _core: &mut Core, link: u32, sources: &[RmaIov], into: Destination) {
        match (self.activate(link), sources) {
            (Some(connection), &[source]) => {
                connection.tx.push(connection.reads.begin(source, into))
            }
            _ => self.events.push_back(Event::Failed { link, cause: Cause::Protocol }),
        }
    }

    fn release(&mut self, link: u32, transfer: TransferId) {
        if let Some(connection) = self.connection_mut(link) {
            connection.reads.release(transfer);
            connection.tx.invalidate(transfer);
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.active.iter().filter_map(|&link| self.connection(link)?.tx.deadline()).min()
    }

    fn descriptor(&self) -> Option<&Fd> {
        Some(&self.socket.fd)
    }

    fn arm(&mut self) -> bool {
        self.events.is_empty()
    }

    fn probe(&mut self, link: u32) {
        if let Some(Some(connection)) = self.connections.get_mut(link as usize) {
            connection.probe(&self.socket);
        }
    }

    fn unanswered_since(&self, link: u32) -> Option<Instant> {
        self.connection(link)?.tx.unanswered_since
    }

    fn unacknowledged(&mut self, link: u32, forward: &mut dyn FnMut(&[u8])) {
        if let Some(connection) = self.connection_mut(link) {
            connection.unacknowledged(forward);
        }
    }

    fn receive_forwarded(
        &mut self,
        core: &mut Core,
        _link: u32,
        inbox: &mut [u8],
        len: usize,
    ) -> Option<Event> {
        self.read_at = Instant::now();
        self.accept(core, inbox, 0..len, None)
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        let present =
            self.connections.iter().flatten().map(|connection| connection.tx.retransmissions);
        report("efa_udp_retransmissions", self.past_retransmissions + present.sum::<u64>());
    }
}
