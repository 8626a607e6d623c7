//! Seeing off the last bytes of a connection.
//!
//! Closing a socket on which anything more arrives resets it, and what the peer has not
//! acknowledged by then is lost. So a socket stays open until that is nothing.

use std::thread;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, Shutdown};

use super::socket;
use crate::os::{self, ExitDelay, Fd};

const PAUSE: Duration = Duration::from_micros(500);

/// The longest that `exit` waits for the connections of one endpoint that was never closed.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);

/// A connection, and what it has yet to send.
pub trait Outflow: Send + 'static {
    /// The connection.
    fn socket(&self) -> &Fd;

    /// Sends what the socket takes. False if nothing more can be sent.
    fn push(&mut self) -> bool;

    /// Whether anything is left that the socket has not taken.
    fn has_pending(&self) -> bool;
}

/// Closes `outlets`, in the background if need be, giving their peers `patience` to take the rest.
pub fn close(mut outlets: Vec<impl Outflow>, patience: Duration) {
    outlets.retain_mut(|outlet| !is_settled(outlet) && end_stream(outlet));
    if outlets.is_empty() {
        return;
    }
    let (delay, deadline) = (ExitDelay::begin(), Instant::now() + patience);
    let spawned = os::spawn("weft-linger", move || {
        while !outlets.is_empty() && Instant::now() < deadline {
            thread::sleep(PAUSE);
            outlets.retain_mut(|outlet| !is_settled(outlet) && end_stream(outlet));
        }
        drop(delay);
    });
    if let Err(error) = spawned {
        log::warn!(
            "the last bytes sent may be lost, because no thread could see them off: {error}"
        );
    }
}

/// Waits until the peers' hosts have all that was sent. The connections stay usable.
pub fn wait_for_delivery(mut outlets: Vec<&mut impl Outflow>) {
    let deadline = Instant::now() + EXIT_PATIENCE;
    while Instant::now() < deadline {
        outlets.retain_mut(|outlet| !is_settled(*outlet) && !socket::is_over(outlet.socket()));
        if outlets.is_empty() {
            break;
        }
        thread::sleep(PAUSE);
    }
}

fn is_settled(outlet: &mut impl Outflow) -> bool {
    !outlet.push() || (!outlet.has_pending() && socket::is_delivered(outlet.socket()))
}

/// Tells the peer that nothing follows, and drops what it sends. False once it has closed too.
fn end_stream(outlet: &impl Outflow) -> bool {
    if !outlet.has_pending() {
        let _ = net::shutdown(outlet.socket(), Shutdown::Write);
    }
    let dropped = net::recv(outlet.socket(), &mut [0; 16 << 10], RecvFlags::empty());
    matches!(dropped, Ok((1.., _)) | Err(Errno::AGAIN | Errno::INTR))
}
