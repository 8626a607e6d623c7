//! Delivering the last bytes of a connection.
//!
//! Closing a socket on which anything more arrives resets it, and what the peer has not
//! acknowledged by then is lost. So a socket stays open until that is nothing.

use std::thread;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, Shutdown};

use super::socket;
use weft_os::{self as os, ExitDelay, Fd};

const PAUSE: Duration = Duration::from_micros(500);

/// The most bytes that are dropped from a closing connection at a time.
const DISCARD_LEN: usize = 16 << 10;

/// A connection, and what it has yet to send.
pub trait TxBuffer: Send + 'static {
    /// The connection.
    fn socket(&self) -> &Fd;

    /// Sends what the socket takes. False if nothing more can be sent.
    fn try_flush(&mut self) -> bool;

    /// Whether anything is left that the socket has not taken.
    fn has_pending(&self) -> bool;
}

/// Closes `buffers`, in the background if need be, giving their peers `timeout` to take the rest.
pub fn close(mut buffers: Vec<impl TxBuffer>, timeout: Duration) {
    buffers.retain_mut(|tx| !is_done(tx) && end_stream(tx));
    if buffers.is_empty() {
        return;
    }
    let (delay, deadline) = (ExitDelay::begin(), Instant::now() + timeout);
    let spawned = os::spawn("weft-linger", move || {
        while !buffers.is_empty() && Instant::now() < deadline {
            thread::sleep(PAUSE);
            buffers.retain_mut(|tx| !is_done(tx) && end_stream(tx));
        }
        drop(delay);
    });
    if let Err(error) = spawned {
        log::warn!(
            "the last bytes sent may be lost, because no thread could deliver them: {error}"
        );
    }
}

/// Sends what the sockets take. True once the peers' hosts have all that they can still get. The
/// connections stay usable.
pub fn flush<'a>(buffers: impl Iterator<Item = &'a mut (impl TxBuffer + 'a)>) -> bool {
    buffers.fold(true, |all, tx| (is_done(tx) || socket::is_broken(tx.socket())) & all)
}

fn is_done(tx: &mut impl TxBuffer) -> bool {
    !tx.try_flush() || (!tx.has_pending() && socket::is_delivered(tx.socket()))
}

/// Tells the peer that nothing follows, and drops what it sends. False once it has closed too.
fn end_stream(tx: &impl TxBuffer) -> bool {
    if !tx.has_pending() {
        let _ = net::shutdown(tx.socket(), Shutdown::Write);
    }
    let dropped = net::recv(tx.socket(), &mut vec![0; DISCARD_LEN][..], RecvFlags::empty());
    matches!(dropped, Ok((1.., _)) | Err(Errno::AGAIN | Errno::INTR))
}
