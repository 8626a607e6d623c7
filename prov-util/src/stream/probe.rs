//! Asking by UDP whether an endpoint lives, where TCP cannot tell.
//!
//! A firewall's reset looks like that of a host at which nothing listens, and a stopped endpoint like
//! another program that has got its port. So an endpoint also holds the UDP port of the same number.
//! It answers there while it runs, and its host says "port unreachable" only once it is gone.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};
use socket2::{SockRef, Type};
use weft_fabric::address::InstanceId;
use weft_os::Fd;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::socket;

const MAGIC: [u8; 4] = *b"weft";

/// Whether the endpoint is open.
const IS_OPEN: u8 = 1;
/// Whether it is open, or has closed and still delivers what it sent.
const IS_SENDING: u8 = 2;
const YES: u8 = 3;
const NO: u8 = 4;

/// The most datagrams that are read at a time.
const BATCH: usize = 64;

/// A question or its answer. They have one length, so a forged question gains its sender nothing.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Datagram {
    magic: [u8; 4],
    kind: u8,
    /// The instance that is meant, or zero for any.
    instance_id: U64,
}

/// Holds an endpoint's UDP port, and answers there.
pub struct Responder {
    socket: Fd,
    instance_id: InstanceId,
}

impl Responder {
    pub(super) fn new(socket: OwnedFd, instance_id: InstanceId) -> Self {
        Self { socket: Fd::new(socket), instance_id }
    }

    pub(super) fn socket(&self) -> &Fd {
        &self.socket
    }

    /// Answers the questions that have come.
    pub fn answer(&self, is_open: bool) {
        for _ in 0..BATCH {
            let mut datagram = Datagram::new_zeroed();
            let received = net::recvfrom(&self.socket, datagram.as_mut_bytes(), RecvFlags::empty());
            let Ok((len, _, Some(from))) = received else { return };
            if let Datagram { magic: MAGIC, kind: kind @ (IS_OPEN | IS_SENDING), .. } = datagram
                && len == size_of::<Datagram>()
            {
                let is_meant = [0, self.instance_id.get()].contains(&datagram.instance_id.get());
                datagram.kind = if is_meant && (is_open || kind == IS_SENDING) { YES } else { NO };
                let _ = net::sendto(&self.socket, datagram.as_bytes(), SendFlags::empty(), &from);
            }
        }
    }
}

/// What has been learned of a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    Alive,
    Gone,
}

/// The socket from which one peer is asked. It is not connected, because a host with several
/// addresses may answer from another.
pub struct Probe {
    socket: Fd,
    destination: SocketAddr,
    instance_id: u64,
}

impl Probe {
    pub fn open(
        source: Option<SocketAddr>,
        destination: SocketAddr,
        instance_id: Option<InstanceId>,
    ) -> io::Result<Self> {
        let socket = Fd::new(OwnedFd::from(socket::open(destination, Type::DGRAM)?));
        if let Some(source) = source {
            SockRef::from(&socket).bind(&source.into())?;
        }
        socket::list_icmp_errors(&socket, destination, true);
        Ok(Self { socket, destination, instance_id: instance_id.map_or(0, InstanceId::get) })
    }

    /// Asks. Only one that still `receives` from the peer needs to hear of an endpoint that has closed.
    pub fn ask(&self, receives: bool) {
        let kind = if receives { IS_SENDING } else { IS_OPEN };
        let question = Datagram { magic: MAGIC, kind, instance_id: self.instance_id.into() };
        let _ =
            net::sendto(&self.socket, question.as_bytes(), SendFlags::empty(), &self.destination);
    }

    /// The latest answer since the last call.
    pub fn answer(&self) -> Option<Answer> {
        let mut latest = None;
        for _ in 0..BATCH {
            let mut datagram = Datagram::new_zeroed();
            let received = net::recv(&self.socket, datagram.as_mut_bytes(), RecvFlags::empty());
            let is_ours = datagram.magic == MAGIC && datagram.instance_id == self.instance_id;
            match received {
                Ok(_) if is_ours && datagram.kind == YES => latest = Some(Answer::Alive),
                Ok(_) if is_ours && datagram.kind == NO => return Some(Answer::Gone),
                Err(Errno::CONNREFUSED) => return Some(Answer::Gone),
                Err(Errno::AGAIN) => break,
                _ => {}
            }
        }
        latest
    }
}
