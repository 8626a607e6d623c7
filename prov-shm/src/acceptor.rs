//! An endpoint's listeners, and the connections whose handshake is not over yet.

use std::io;
use std::time::{Duration, Instant};

use weft_fabric::address::Address;
use weft_fabric::settings::Settings;
use weft_fabric::transport::Core;
use weft_os::{Fd, Listener, Poller};

use crate::handshake::{self, Established, Handshake, HandshakeError};

/// The poller's token for all of the acceptor's sockets. It is above every connection's index.
pub const ACCEPTOR: u64 = 1 << 32;

/// A peer sends its hello straight after connecting.
const HELLO_TIMEOUT: Duration = Duration::from_secs(5);

/// A peer's name, and the connection that it has opened.
pub type Accepted = (Address, Fd, Established);

pub struct Acceptor {
    pub handshake: Handshake,
    listeners: Vec<Listener>,
    /// Accepted sockets, with the time by which their hello must come.
    pending: Vec<(Fd, Instant)>,
    hello_timeout: Duration,
}

impl Acceptor {
    pub fn new(handshake: Handshake, settings: &Settings, poller: &Poller) -> io::Result<Self> {
        let identity = &handshake.identity;
        let plain = identity.is_public().then(|| Address::plain(identity.address().socket_addr()));
        let names = [*identity.address()].into_iter().chain(plain);
        let listeners = names.map(|name| Listener::new(handshake.bind(&name)?, poller, ACCEPTOR));
        let listeners = listeners.collect::<io::Result<_>>()?;
        let hello_timeout = HELLO_TIMEOUT.min(settings.timeout);
        Ok(Self { handshake, listeners, pending: Vec::new(), hello_timeout })
    }

    /// Completes every handshake that can be completed now.
    pub fn accept(&mut self, core: &mut Core, poller: &mut Poller) -> Vec<Accepted> {
        let mut accepted = Vec::new();
        for (socket, deadline) in std::mem::take(&mut self.pending) {
            accepted.extend(self.read_hello(core, poller, socket, deadline));
        }
        // One at a time, since a handshake needs a descriptor that further sockets would use up.
        for position in 0..self.listeners.len() {
            while let Some(socket) = self.listeners[position].accept(poller) {
                let deadline = Instant::now() + self.hello_timeout;
                accepted.extend(self.read_hello(core, poller, socket, deadline));
            }
        }
        accepted
    }

    fn read_hello(
        &mut self,
        core: &mut Core,
        poller: &mut Poller,
        socket: Fd,
        deadline: Instant,
    ) -> Option<Accepted> {
        let now = Instant::now();
        match self.handshake.accept(&socket) {
            Ok((name, established)) => return Some((name, socket, established)),
            Err(HandshakeError::NoHelloYet) if now < deadline => {
                let _ = poller.watch_setup(&socket, ACCEPTOR, false);
                poller.set_alarm(deadline - now);
                self.pending.push((socket, deadline));
            }
            Err(HandshakeError::NoHelloYet) => {
                log::warn!("dropped a local caller that said nothing");
            }
            Err(HandshakeError::NoResources) => {
                core.fell_back("delayed_connections", "out of descriptors or memory");
                poller.ignore(&socket);
                poller.set_alarm(Listener::REST);
                self.pending.push((socket, deadline));
            }
            Err(HandshakeError::Failed(cause)) => {
                log::warn!("dropped a local caller: {cause}");
                handshake::refuse(&socket, cause);
            }
        }
        None
    }
}
