//! The sending half of a connection: many small frames in one system call, large ones uncopied.
//!
//! It never borrows a buffer past a call. What the socket does not take of a frame is copied, so a
//! transfer can end at any moment without leaving the stream torn.

use std::io::IoSlice;

use rustix::io::Errno;
use rustix::net::{self, SendAncillaryBuffer, SendFlags};
use weft_fabric::{Cause, CompletionLevel};
use weft_os::Fd;
use weft_prov_util::channel::{Frame, Kind, Limits, Pipe};
use weft_prov_util::stream::linger::TxBuffer;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A payload longer than this is sent from where it lies.
pub const COPY_LIMIT: usize = 32 << 10;

/// A batch is sent once it is this long.
const BATCH: usize = 60 << 10;

/// While the socket is full, small frames are still taken up to this much.
const OVERFLOW: usize = 64 << 10;

/// What precedes each payload in the stream.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct WireFrame {
    descriptor: U32,
    words: [U64; 2],
}

impl From<WireFrame> for Frame {
    fn from(wire: WireFrame) -> Self {
        Self { descriptor: wire.descriptor.get(), words: wire.words.map(U64::get) }
    }
}

pub struct TxHalf {
    pub socket: Fd,
    pending: Vec<u8>,
    /// How much of `pending` the socket has taken.
    sent: usize,
    /// While the socket is full: how long `pending` may grow.
    blocked: Option<usize>,
    /// A count of the system calls, which wraps.
    pub sends: u32,
    /// Why nothing more can be sent.
    pub failure: Option<Cause>,
}

impl TxBuffer for TxHalf {
    fn socket(&self) -> &Fd {
        &self.socket
    }

    fn try_flush(&mut self) -> bool {
        self.flush();
        self.failure.is_none()
    }

    fn has_pending(&self) -> bool {
        TxHalf::has_pending(self)
    }
}

impl TxHalf {
    pub fn new(socket: Fd) -> Self {
        Self { socket, pending: Vec::new(), sent: 0, blocked: None, sends: 0, failure: None }
    }

    #[inline]
    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn is_blocked(&self) -> bool {
        self.blocked.is_some()
    }

    /// Sends what is pending. True if the socket took any of it.
    pub fn flush(&mut self) -> bool {
        self.has_pending() && self.send([&[]; 3])
    }

    /// Sends what is pending and then `parts`, and keeps what the socket does not get.
    fn send(&mut self, parts: [&[u8]; 3]) -> bool {
        self.sends = self.sends.wrapping_add(1);
        let pending = &self.pending[self.sent..];
        let result = if parts[0].is_empty() {
            net::send(&self.socket, pending, SendFlags::NOSIGNAL)
        } else {
            let slices = [pending, parts[0], parts[1], parts[2]].map(IoSlice::new);
            net::sendmsg(
                &self.socket,
                &slices,
                &mut SendAncillaryBuffer::default(),
                SendFlags::NOSIGNAL,
            )
        };
        let taken = match result {
            Ok(taken) => taken,
            Err(Errno::AGAIN | Errno::INTR) => 0,
            Err(errno) => {
                self.failure.get_or_insert(Cause::of_io(&errno.into()));
                // After an error such as ENOBUFS the socket lives on, and no read would fail.
                let _ = net::shutdown(&self.socket, net::Shutdown::Both);
                usize::MAX
            }
        };

        let mut beyond = taken.saturating_sub(pending.len());
        self.sent += taken - beyond;
        if self.sent == self.pending.len() {
            self.pending.clear();
            (self.sent, self.blocked) = (0, None);
        }
        for part in parts {
            self.pending.extend_from_slice(&part[beyond.min(part.len())..]);
            beyond = beyond.saturating_sub(part.len());
        }
        if self.has_pending() {
            self.blocked.get_or_insert(self.pending.len() + OVERFLOW);
        }
        taken > 0
    }

    /// Frees the memory of a burst that is over.
    pub fn trim(&mut self) {
        self.pending.shrink_to(4096);
    }
}

impl Pipe for TxHalf {
    const LIMITS: Limits = Limits {
        eager: 16 << 10,
        chunk: 1 << 20,
        eager_len: 1 << 20,
        window: 4 << 20,
        receipt_from: CompletionLevel::Transmit,
    };

    #[inline]
    fn write(&mut self, frame: Frame, parts: [&[u8]; 2]) -> bool {
        let is_bulk = frame.is(Kind::Data) && frame.payload_len() > COPY_LIMIT;
        let is_full = self.blocked.is_some_and(|limit| is_bulk || self.pending.len() > limit);
        if is_full || self.failure.is_some() {
            return false;
        }
        let wire =
            WireFrame { descriptor: frame.descriptor.into(), words: frame.words.map(U64::new) };
        let parts = [wire.as_bytes(), parts[0], parts[1]];
        if is_bulk {
            self.send(parts);
        } else {
            parts.into_iter().for_each(|part| self.pending.extend_from_slice(part));
            if self.pending.len() >= BATCH && !self.is_blocked() {
                self.flush();
            }
        }
        true
    }
}
