//! The sending half of a connection: many small frames in one system call, large ones uncopied.
//!
//! It never borrows a buffer past a call. What the socket does not take of a frame is copied, so a
//! transfer can end at any moment without leaving the stream torn.

use std::io::{self, IoSlice};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, SendAncillaryBuffer, SendFlags};
use weft_fabric::transport::{Core, TransferId};
use weft_fabric::{Cause, CompletionLevel};
use weft_os::Fd;
use weft_prov_util::batch::{HeldSend, HeldSends};
use weft_prov_util::channel::{Frame, Kind, Limits, Pipe};
use weft_prov_util::stream::{self, linger::TxBuffer};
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
    /// How many bytes the socket has ever taken.
    taken: u64,
    held: HeldSends,
    /// Whether the socket is set to count as writable only once it has sent everything.
    is_writable_when_sent: bool,
    /// While the socket is full: how long `pending` may grow.
    blocked: Option<usize>,
    /// Since when the kernel has refused every send for lack of memory.
    refused_since: Option<Instant>,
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
        Self {
            socket,
            pending: Vec::new(),
            sent: 0,
            taken: 0,
            held: HeldSends::default(),
            is_writable_when_sent: false,
            blocked: None,
            refused_since: None,
            sends: 0,
            failure: None,
        }
    }

    #[inline]
    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn is_blocked(&self) -> bool {
        self.blocked.is_some()
    }

    /// Whether anything waits for the socket to take or to send bytes.
    #[inline]
    pub fn awaits_socket(&self) -> bool {
        self.is_blocked() || !self.held.is_empty()
    }

    /// For how long the kernel has had no memory for a send. The socket stays writable meanwhile,
    /// so only trying again shows when that is over.
    pub fn refused_for(&self) -> Option<Duration> {
        self.refused_since.map(|since| since.elapsed())
    }

    /// Prepares for a sleep that ends when the socket is writable.
    pub fn arm(&mut self) -> io::Result<()> {
        self.is_writable_when_sent = !self.is_blocked();
        stream::set_writable_when_sent(&self.socket, self.is_writable_when_sent)
    }

    /// Has `send` complete once all that has been written is on its way.
    #[inline]
    pub fn hold(&mut self, send: HeldSend) {
        self.held.push(self.end(), send);
    }

    /// Completes the sends whose bytes are on their way. True if there were any.
    #[inline]
    pub fn complete_sent(&mut self, core: &mut Core) -> bool {
        self.held.may_complete(self.taken) && self.held.complete(core, self.transmitted())
    }

    /// Ends every send that is held.
    pub fn close(&mut self, core: &mut Core, cause: Cause) {
        self.held.close(core, self.transmitted(), cause);
    }

    /// The position in the stream up to which the kernel has sent it.
    fn transmitted(&self) -> u64 {
        self.taken.saturating_sub(stream::unsent_bytes(&self.socket))
    }

    /// The position in the stream at which all that has been written ends.
    #[inline]
    fn end(&self) -> u64 {
        // What a failed socket has dropped is never taken.
        if self.failure.is_some() {
            u64::MAX
        } else {
            self.taken + (self.pending.len() - self.sent) as u64
        }
    }

    /// Sends what is pending. True if the socket took any of it.
    pub fn flush(&mut self) -> bool {
        self.has_pending() && self.send([&[]; 3])
    }

    /// Sends what is pending and then `parts`, and keeps what the socket does not get.
    fn send(&mut self, parts: [&[u8]; 3]) -> bool {
        self.sends = self.sends.wrapping_add(1);
        if std::mem::take(&mut self.is_writable_when_sent) {
            // The setting would also keep the socket from taking more.
            let _ = stream::set_writable_when_sent(&self.socket, false);
        }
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
        self.refused_since = matches!(result, Err(Errno::NOBUFS | Errno::NOMEM))
            .then(|| self.refused_since.unwrap_or_else(Instant::now));
        let taken = match result {
            Ok(taken) => {
                self.taken += taken as u64;
                taken
            }
            // A buffer that cannot be read is not the link's fault. The copy below faults on it, as
            // that of a small message does.
            Err(Errno::FAULT) => 0,
            Err(Errno::AGAIN | Errno::INTR | Errno::NOBUFS | Errno::NOMEM) => 0,
            Err(errno) => {
                self.failure.get_or_insert(Cause::of_io(&errno.into()));
                // After an error such as EPERM the socket lives on, and no read would fail.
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

    #[inline]
    fn finish_send(&mut self, _core: &mut Core, send: TransferId) {
        self.hold(HeldSend::Transfer(send));
    }
}
