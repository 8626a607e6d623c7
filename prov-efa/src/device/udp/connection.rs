//! One link: its two halves, and the datagrams that they make and take.

use std::io::IoSlice;
use std::time::Instant;

use arrayvec::ArrayVec;
use foldhash::HashMap;
use socket2::SockAddr;
use weft_fabric::Cause;
use weft_fabric::transport::{Core, Progress};
use zerocopy::IntoBytes;

use super::read::Reads;
use super::rx_window::RxWindow;
use super::socket::Socket;
use super::tx_window::{Entry, Payload, Transmission, TxWindow};
use super::wire::{ACK_REQUEST, Fragment, Header, Introduction, Kind, NOT_READY, SPAN, VERSION};
use crate::device::Outgoing;

/// The longest packet that is cut into fragments. It is what a card carries.
pub const LONGEST_FRAGMENTED: usize = 8928;

/// The longest datagram, and the most bytes of one send.
pub const LONGEST: usize = 65_487;

/// The most datagrams in one send.
const RUN: usize = 64;

/// A datagram this short is put together here, which is cheaper than having the kernel gather it.
const SHORT: usize = 256;

pub struct Connection {
    /// What the peer must put in its datagrams.
    pub secret: u64,
    pub tx: TxWindow,
    pub rx: RxWindow,
    pub reads: Reads,
    /// Whether it is on the device's list of those to flush.
    pub is_active: bool,
    /// The longest datagram.
    datagram: usize,
    pub to: SockAddr,
    /// The fields that are the same in every header.
    template: Header,
    /// Whether runs of datagrams get through in one send.
    segments: bool,
    /// Packets that have come in part, by their last sequence number, with the bytes missing.
    partial: HashMap<u32, (Vec<u8>, usize)>,
}

impl Connection {
    pub fn new(
        secret: u64,
        to: SockAddr,
        peer: &Introduction,
        datagram: usize,
        room: usize,
    ) -> Self {
        Self {
            secret,
            tx: TxWindow::new(datagram, room),
            rx: RxWindow::default(),
            reads: Reads::default(),
            is_active: false,
            datagram,
            to,
            template: Header {
                version: VERSION,
                link: peer.link,
                secret: peer.secret,
                ..Header::default()
            },
            segments: true,
            partial: HashMap::default(),
        }
    }

    #[inline]
    pub fn queue(&mut self, packet: Outgoing) {
        let len = packet.bytes.len();
        self.reads.is_due = true;
        if Header::LEN + packet.len() <= self.datagram {
            let payload = Payload::Part { bytes: 0..len, following: 0 };
            return self.tx.push(Entry::new(Kind::Packet, &(), payload, Some(packet)));
        }
        let each = self.datagram - Header::LEN - size_of::<Fragment>();
        let mut packet = Some(packet);
        for (following, offset) in (0..len.div_ceil(each)).rev().zip((0..).step_by(each)) {
            let [at, total, more] = [offset, len, following].map(|field| (field as u16).into());
            let fragment = Fragment { offset: at, total, following: more };
            let payload = Payload::Part { bytes: offset..len.min(offset + each), following };
            let packet = packet.take_if(|_| following == 0);
            self.tx.push(Entry::new(Kind::Fragment, &fragment, payload, packet));
        }
    }

    /// Adds a fragment to its packet, and returns that if it is whole.
    pub fn assemble(
        &mut self,
        sequence: u32,
        fragment: Fragment,
        bytes: &[u8],
    ) -> Result<Option<Vec<u8>>, Cause> {
        let (last, total) =
            (sequence.wrapping_add(fragment.following.get().into()), fragment.total.get().into());
        if total > LONGEST_FRAGMENTED || self.partial.len() > SPAN {
            return Err(Cause::Protocol);
        }
        let (packet, missing) = self.partial.entry(last).or_insert_with(|| (vec![0; total], total));
        *missing = missing
            .checked_sub(bytes.len())
            .filter(|_| packet.len() == total)
            .ok_or(Cause::Protocol)?;
        packet[fragment.offset.get().into()..][..bytes.len()].copy_from_slice(bytes);
        Ok(if *missing == 0 { self.partial.remove(&last).map(|(packet, _)| packet) } else { None })
    }

    #[inline]
    fn header(
        &self,
        kind: Kind,
        Transmission { sequence, stamp, requests_ack }: Transmission,
    ) -> Header {
        let (ack, echo) = (self.rx.next.into(), self.rx.echo.into());
        let flags = if requests_ack { ACK_REQUEST } else { 0 };
        Header {
            kind: kind as u8,
            flags,
            sequence: sequence.into(),
            stamp: stamp.into(),
            ack,
            echo,
            ..self.template
        }
    }

    /// An acknowledgement. With a stamp it is a probe, and asks for one in turn.
    fn acknowledgement(&mut self, probe: Option<u32>) -> ArrayVec<u8, SHORT> {
        let transmission =
            Transmission { sequence: 0, stamp: probe.unwrap_or(0), requests_ack: probe.is_some() };
        let mut header = self.header(Kind::Ack, transmission);
        header.flags |= if self.rx.was_not_ready { NOT_READY } else { 0 };
        (self.rx.ack_pending, self.rx.was_not_ready) = (false, false);
        join(&[header.as_bytes(), &self.rx.bitmap()])
    }

    /// Sends a probe out of turn. It has no new stamp, and so says nothing of losses.
    pub fn probe(&mut self, socket: &Socket) {
        self.acknowledge(socket, Some(0));
    }

    /// One that fails to leave is made up for by the next probe.
    fn acknowledge(&mut self, socket: &Socket, probe: Option<u32>) {
        let datagram = self.acknowledgement(probe);
        let _ = socket.send(&self.to, &datagram);
    }

    #[inline]
    fn parts<'a>(&'a self, core: &'a Core, header: &'a Header) -> [&'a [u8]; 4] {
        let entry = self.tx.entry(header.sequence.get());
        let zero_copy = entry.zero_copy().map_or(&[][..], |zero_copy| zero_copy.bytes(core));
        [header.as_bytes(), &entry.prefix, self.tx.bytes(header.sequence.get()), zero_copy]
    }

    pub fn has_work(&self) -> bool {
        !self.tx.is_empty() || self.reads.is_serving()
    }

    /// Sends what may go, and an acknowledgement if one is pending and nothing else has carried it.
    #[inline]
    pub fn flush(&mut self, core: &Core, socket: &Socket, now: Instant) -> Progress {
        let probe = self.tx.tick(now);
        let mut progress = Progress::empty();
        if probe.is_some() {
            self.acknowledge(socket, probe);
        }
        self.reads.serve(core, &mut self.tx, self.datagram);
        while self.tx.has_waiting() && self.send_run(core, socket, now) {
            progress = Progress::WORKED;
            self.rx.ack_pending &= !self.rx.is_cumulative();
        }
        if self.rx.ack_pending {
            self.acknowledge(socket, None);
        }
        progress.set(Progress::TX_PENDING, self.tx.has_waiting());
        progress
    }

    /// Sends the next datagrams of one length, and perhaps a shorter one. False if none left.
    #[inline]
    fn send_run(&mut self, core: &Core, socket: &Socket, now: Instant) -> bool {
        let most = if self.segments && socket.segments { RUN } else { 1 };
        let mut headers = ArrayVec::<Header, RUN>::new();
        let (mut stride, mut total) = (0, 0);
        while let Some(sequence) = self.tx.peek() {
            let &Entry { kind, len, .. } = self.tx.entry(sequence);
            stride = if headers.is_empty() { len } else { stride };
            if len > stride || total + len > LONGEST {
                break;
            }
            total += len;
            let transmission = self.tx.transmit(sequence, now);
            headers.push(self.header(kind, transmission));
            if len < stride || headers.len() == most {
                break;
            }
        }
        let sent = match &headers[..] {
            [] => return false,
            [header] if total <= SHORT => socket.send(&self.to, &join(&self.parts(core, header))),
            _ => {
                // Filled in place, since a copy of it would not fit a small stack.
                let mut parts = ArrayVec::<_, { 4 * RUN }>::new();
                for part in headers.iter().flat_map(|header| self.parts(core, header)) {
                    if !part.is_empty() {
                        parts.push(IoSlice::new(part));
                    }
                }
                let stride = (headers.len() > 1).then_some(stride as u16);
                match socket.send_run(&self.to, &parts, stride) {
                    // A buffer that cannot be read is not the link's fault. This copy faults on it, as that
                    // of a small message does.
                    Err(error) if error.raw_os_error() == Some(libc::EFAULT) => {
                        let copy: Vec<u8> = parts.iter().flat_map(|part| part.to_vec()).collect();
                        socket.send_run(&self.to, &[IoSlice::new(&copy)], stride)
                    }
                    sent => sent,
                }
            }
        };
        let Err(error) = sent else { return true };
        let cannot_segment = headers.len() > 1
            && matches!(error.raw_os_error(), Some(libc::EIO | libc::EINVAL | libc::EMSGSIZE));
        if cannot_segment {
            log::info!("datagrams will be sent one by one, because a run of them failed: {error}");
            self.segments = false;
        }
        // What the kernel has refused is not on its way, and its send must not complete.
        headers.iter().for_each(|header| self.tx.requeue(header.sequence.get()));
        cannot_segment
    }

    /// See [`Device::unacknowledged`](crate::device::Device::unacknowledged).
    pub fn unacknowledged(&mut self, forward: &mut dyn FnMut(&[u8])) {
        for sequence in self.tx.unacknowledged() {
            let entry = self.tx.entry(sequence);
            let header =
                |kind| self.header(kind, Transmission { sequence, stamp: 0, requests_ack: false });
            match entry.zero_copy() {
                Some(_) => forward(header(Kind::Void).as_bytes()),
                None => forward(
                    &[header(entry.kind).as_bytes(), &entry.prefix, self.tx.bytes(sequence)]
                        .concat(),
                ),
            }
        }
        forward(&self.acknowledgement(None));
    }
}

#[inline]
fn join(parts: &[&[u8]]) -> ArrayVec<u8, SHORT> {
    let mut joined = ArrayVec::new();
    parts
        .iter()
        .for_each(|part| joined.try_extend_from_slice(part).expect("the datagram is short"));
    joined
}
