//! Accepting connections without spinning when descriptors or memory run out.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with, listen};

use crate::{Fd, Poller, require_memory};

/// A listening socket that a [`Poller`] watches.
pub struct Listener {
    socket: Fd,
    token: u64,
    resting: bool,
}

impl Listener {
    /// How long to wait for descriptors to come back before trying again.
    pub const REST: Duration = Duration::from_millis(50);

    /// Listens on a bound, non-blocking socket, which shows in `poller` under `token`.
    pub fn new(socket: OwnedFd, poller: &Poller, token: u64) -> io::Result<Self> {
        let socket = Fd::new(socket);
        listen(&socket, i32::MAX)?;
        poller.watch_setup(&socket, token, false)?;
        Ok(Self { socket, token, resting: false })
    }

    /// Whether connections wait because descriptors or memory have run out.
    pub fn is_resting(&self) -> bool {
        self.resting
    }

    /// The next connection. Call it when the token is ready, and at every alarm.
    pub fn accept(&mut self, poller: &mut Poller) -> Option<Fd> {
        let accepted = loop {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let room = require_memory().map_err(|_| Errno::NOMEM);
            match room.and_then(|()| accept_with(&self.socket, flags)) {
                Ok(socket) => break Ok(Some(Fd::new(socket))),
                Err(Errno::AGAIN) => break Ok(None),
                Err(Errno::INTR | Errno::CONNABORTED) => {}
                Err(errno) => break Err(errno),
            }
        };
        match accepted {
            Ok(_) if self.resting => {
                self.resting = poller.watch_setup(self.socket.as_fd(), self.token, false).is_err();
            }
            Err(errno) if !self.resting => {
                log::warn!("connections must wait, because accepting one failed: {errno}");
                poller.ignore(&self.socket);
                self.resting = true;
            }
            _ => {}
        }
        if self.resting {
            poller.set_alarm(Self::REST);
        }
        accepted.ok().flatten()
    }
}
