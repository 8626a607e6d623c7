//! The bytes of one connection, encrypted or not.

use std::io::{self, IoSlice, IoSliceMut};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, Shutdown};
use socket2::SockRef;
use weft_fabric::Cause;
use weft_os::Fd;

use super::socket;
use super::tls::{self, Tls};

/// A connection as a protocol sees it, so that tests can simulate one. No call blocks, and each
/// answers as its system call does.
pub trait Wire: Send + Sync {
    /// Takes some of `parts`. With none, it only tries to send what it [holds back](Self::holds_back).
    fn send(&self, parts: &[IoSlice]) -> Result<usize, Errno>;

    /// Fills some of `parts`.
    fn receive(&self, parts: &mut [IoSliceMut]) -> Result<usize, Errno>;

    /// Whether bytes that it has taken are still in this process.
    fn holds_back(&self) -> bool {
        false
    }

    /// Whether bytes may have arrived that no descriptor announces.
    fn has_unread(&self) -> bool {
        false
    }

    /// At most this many of the bytes that it has taken would be lost if this process ended.
    fn unsent(&self) -> u64;

    /// At most this many of the bytes that it has taken have not reached the peer's host.
    fn undelivered(&self) -> u64;

    /// Whether the peer's host has every byte that it has taken.
    fn is_delivered(&self) -> bool {
        self.undelivered() == 0
    }

    /// Has reading end after what has arrived, since sending has failed.
    fn shut_down(&self);
}

/// How a connection has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// The other end has closed it, as happens when a process ends.
    Closed,
    /// It was reset or damaged, which says nothing about the peer.
    Broken,
}

/// Since when the kernel has refused every send for lack of memory. The socket stays writable
/// meanwhile, so only trying again shows when that is over.
#[derive(Default)]
pub struct Refusals(Option<Instant>);

impl Refusals {
    /// Takes the outcome of each send.
    #[inline]
    pub fn record(&mut self, sent: Result<usize, Errno>) {
        let is_refused = matches!(sent, Err(Errno::NOBUFS | Errno::NOMEM));
        self.0 = is_refused.then(|| self.0.unwrap_or_else(Instant::now));
    }

    /// Whether the last send was refused.
    pub fn are_ongoing(&self) -> bool {
        self.0.is_some()
    }

    /// Fails once they have lasted for `timeout`.
    pub fn check(&self, timeout: Duration) -> Result<(), Cause> {
        match self.0 {
            Some(since) if since.elapsed() > timeout => Err(Cause::Resources),
            _ => Ok(()),
        }
    }
}

/// The bytes that a read brought, or `None` if it would have had to wait.
#[inline]
pub fn bytes_read(read: Result<usize, Errno>) -> Result<Option<usize>, Loss> {
    match read {
        Ok(0) => Err(Loss::Closed),
        Ok(len) => Ok(Some(len)),
        Err(Errno::AGAIN | Errno::INTR) => Ok(None),
        Err(_) => Err(Loss::Broken),
    }
}

/// A TCP connection.
pub struct Stream {
    socket: Fd,
    tls: Option<Mutex<Box<Tls>>>,
    /// Copies of what `tls` says, for those who must not wait for its lock. A thread that has used the
    /// stream hands it back under a lock of its own, which orders them.
    held_back: AtomicUsize,
    has_unread: AtomicBool,
    /// Whether sending has failed in a way that reading can no longer report.
    is_broken: AtomicBool,
    is_writable_when_sent: AtomicBool,
}

impl Stream {
    /// A stream without encryption.
    pub fn new(socket: Fd) -> Self {
        let (held_back, has_unread, is_broken, is_writable_when_sent) = Default::default();
        Self { socket, tls: None, held_back, has_unread, is_broken, is_writable_when_sent }
    }

    /// Encrypts all that follows.
    pub(super) fn encrypt(&mut self, tls: Box<Tls>) {
        self.tls = Some(Mutex::new(tls));
    }

    /// See [`Tls::binding`]. Without encryption it is zeros.
    pub(super) fn binding(&self) -> Result<Option<[u8; 32]>, Errno> {
        self.tls.as_ref().map_or(Ok(Some([0; _])), |tls| tls.lock().binding(&self.socket))
    }

    /// Its socket.
    pub fn socket(&self) -> &Fd {
        &self.socket
    }

    /// Has the socket count as writable only once nothing is [unsent](Wire::unsent), or as usual.
    /// The next send undoes it.
    pub fn set_writable_when_sent(&self, when_sent: bool) -> io::Result<()> {
        self.is_writable_when_sent.store(when_sent, Relaxed);
        SockRef::from(&self.socket).set_tcp_notsent_lowat(when_sent.into())
    }

    /// Has closing reset the connection, so that the peer does not take it for this process's end.
    pub fn reset_on_close(&self) {
        let _ = SockRef::from(&self.socket).set_linger(Some(Duration::ZERO));
    }

    /// Whether the connection has been reset or has failed.
    pub fn is_broken(&self) -> bool {
        self.is_broken.load(Relaxed) || SockRef::from(&self.socket).peer_addr().is_err()
    }

    /// Drops some of what has arrived, and says if the connection has ended.
    pub fn discard_input(&self) -> Result<(), Loss> {
        let dropped = net::recv(&self.socket, &mut vec![0; 16 << 10][..], RecvFlags::empty());
        bytes_read(dropped.map(|(len, _)| len)).map(drop)
    }

    /// Frees the memory of a burst that is over.
    pub fn trim(&self) {
        self.tls.iter().filter_map(Mutex::try_lock).for_each(|mut tls| tls.trim());
    }

    /// At most this many of the bytes that it has taken depend on the socket's last `queued` bytes.
    #[inline]
    fn plain_bytes_behind(&self, queued: u64) -> u64 {
        match queued + self.held_back.load(Relaxed) as u64 {
            // A record is of no use until all of it has come.
            queued @ 1.. if self.tls.is_some() => queued + tls::RECORD as u64,
            queued => queued,
        }
    }

    #[inline(never)]
    fn with_tls<T>(&self, tls: &Mutex<Box<Tls>>, call: impl FnOnce(&mut Tls) -> T) -> T {
        let mut tls = tls.lock();
        let result = call(&mut tls);
        self.held_back.store(tls.held_back(), Relaxed);
        self.has_unread.store(tls.has_unread, Relaxed);
        result
    }
}

impl Wire for Stream {
    fn send(&self, parts: &[IoSlice]) -> Result<usize, Errno> {
        if self.is_writable_when_sent.load(Relaxed) {
            // The setting would also keep the socket from taking more.
            let _ = self.set_writable_when_sent(false);
        }
        let sent = match &self.tls {
            Some(tls) => self.with_tls(tls, |tls| tls.send(&self.socket, parts)),
            None => socket::send(&self.socket, parts),
        };
        match sent {
            Ok(_) | Err(Errno::AGAIN | Errno::INTR | Errno::NOBUFS | Errno::NOMEM) => {}
            // A broken pipe follows the peer's close, or a failure that has been seen already.
            Err(Errno::FAULT | Errno::PIPE) => {}
            Err(_) => self.is_broken.store(true, Relaxed),
        }
        sent
    }

    fn receive(&self, parts: &mut [IoSliceMut]) -> Result<usize, Errno> {
        let received = match (&self.tls, parts) {
            (Some(tls), parts) => self.with_tls(tls, |tls| tls.receive(&self.socket, parts)),
            (None, [room]) => {
                net::recv(&self.socket, &mut room[..], RecvFlags::empty()).map(|(len, _)| len)
            }
            (None, parts) => rustix::io::readv(&self.socket, parts),
        };
        if received == Ok(0) && self.is_broken.load(Relaxed) {
            Err(Errno::CONNRESET)
        } else {
            received
        }
    }

    fn holds_back(&self) -> bool {
        self.held_back.load(Relaxed) > 0
    }

    fn has_unread(&self) -> bool {
        self.has_unread.load(Relaxed)
    }

    fn unsent(&self) -> u64 {
        self.plain_bytes_behind(socket::unsent_bytes(&self.socket))
    }

    fn undelivered(&self) -> u64 {
        self.plain_bytes_behind(socket::unacknowledged_bytes(&self.socket))
    }

    fn shut_down(&self) {
        // After an error such as EPERM the socket lives on, and no read would fail.
        let _ = net::shutdown(&self.socket, Shutdown::Both);
    }
}
