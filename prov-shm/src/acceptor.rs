//! An endpoint's listeners, and the connections whose handshake is not over yet.

use std::io;
use std::time::{Duration, Instant};

use weft_fabric::Cause;
use weft_fabric::address::Address;
use weft_fabric::settings::Settings;
use weft_fabric::transport::Core;
use weft_os::{Fd, Listener, Poller};

use crate::folder::SocketFile;
use crate::handshake::{self, Established, Handshake, HandshakeError, Reply};

/// The poller's token for all of the acceptor's sockets. It is above every connection's index.
pub const ACCEPTOR: u64 = 1 << 32;

/// A peer sends its hello straight after connecting.
const HELLO_TIMEOUT: Duration = Duration::from_secs(5);

/// A peer's name, and the connection that it has opened. It awaits its reply.
pub type Accepted = (Address, Fd, Established);

pub struct Acceptor {
    pub handshake: Handshake,
    /// Before the listeners, so that no name is removed once another socket could have it.
    pub files: Vec<SocketFile>,
    listeners: Vec<Listener>,
    /// Accepted sockets, with the time by which their hello must come.
    pending: Vec<(Fd, Instant)>,
    /// Sockets whose hello has come, but for whose segment there is no descriptor or memory.
    delayed: Vec<Fd>,
    /// The descriptor with which callers are turned away when there is no other.
    spare: Option<Fd>,
    /// Since when callers have had to wait for descriptors or memory.
    starved_since: Option<Instant>,
    timeout: Duration,
}

impl Acceptor {
    pub fn new(handshake: Handshake, settings: &Settings, poller: &Poller) -> io::Result<Self> {
        let identity = &handshake.identity;
        let plain = identity.is_public().then(|| Address::plain(identity.address().socket_addr()));
        let (mut listeners, mut files) = (Vec::new(), Vec::new());
        for name in [*identity.address()].into_iter().chain(plain) {
            listeners.push(Listener::new(handshake.bind(&name)?, poller, ACCEPTOR)?);
            if let Some((socket, file)) = handshake.bind_in_folder(&name)? {
                files.push(file);
                listeners.push(Listener::new(socket, poller, ACCEPTOR)?);
            }
        }
        let (spare, timeout) = (Some(Fd::new(handshake::socket()?)), settings.timeout);
        let (pending, delayed, starved_since) = Default::default();
        Ok(Self { handshake, files, listeners, pending, delayed, spare, starved_since, timeout })
    }

    /// Completes every handshake that can be completed now.
    pub fn accept(&mut self, core: &mut Core, poller: &mut Poller) -> Vec<Accepted> {
        let mut accepted = Vec::new();
        let now = Instant::now();
        let delayed = std::mem::take(&mut self.delayed).into_iter().map(|socket| (socket, now));
        for (socket, deadline) in delayed.chain(std::mem::take(&mut self.pending)) {
            accepted.extend(self.read_hello(core, poller, socket, deadline));
        }
        // One at a time, since a handshake needs a descriptor that further sockets would use up.
        for position in 0..self.listeners.len() {
            while let Some(socket) = self.listeners[position].accept(poller) {
                let deadline = Instant::now() + HELLO_TIMEOUT.min(self.timeout);
                accepted.extend(self.read_hello(core, poller, socket, deadline));
            }
        }
        let is_starved =
            !self.delayed.is_empty() || self.listeners.iter().any(Listener::is_resting);
        // While any caller gets in, the others have a chance.
        let since = self.starved_since.filter(|_| accepted.is_empty());
        self.starved_since = is_starved.then(|| since.unwrap_or(now));
        if self.starved_since.take_if(|since| now - *since > self.timeout).is_some() {
            self.refuse_waiting(poller);
        }
        accepted
    }

    /// Turns away the callers that have waited for a descriptor, so that their operations fail.
    fn refuse_waiting(&mut self, poller: &mut Poller) {
        let refuse = |socket: Fd| _ = Reply::Refused(Cause::Resources).send(&socket);
        self.spare = None;
        self.delayed.drain(..).for_each(refuse);
        for listener in &mut self.listeners {
            std::iter::from_fn(|| listener.accept(poller)).for_each(refuse);
        }
        self.spare = handshake::socket().ok().map(Fd::new);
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
                Reply::TryAgain.send(&socket);
            }
            Err(HandshakeError::NoResources) => {
                core.fell_back("delayed_connections", "out of descriptors or memory");
                poller.ignore(&socket);
                poller.set_alarm(Listener::REST);
                self.delayed.push(socket);
            }
            Err(HandshakeError::Failed(Cause::Disconnected)) => {}
            Err(HandshakeError::Failed(cause)) => {
                log::warn!("dropped a local caller: {cause}");
                Reply::Refused(cause).send(&socket);
            }
        }
        None
    }
}
