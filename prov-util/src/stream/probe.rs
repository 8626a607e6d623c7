//! Telling a stopped endpoint from another program that has got its port.
//!
//! Either accepts a TCP connection and then says nothing. But an endpoint also holds the UDP port
//! of the same number, so its host does not answer a datagram with "port unreachable".

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use socket2::{Domain, SockRef, Socket, Type};
use weft_os::Fd;

fn open(socket_addr: SocketAddr) -> io::Result<Fd> {
    let socket = Socket::new(Domain::for_address(socket_addr), Type::DGRAM.nonblocking(), None)?;
    Ok(Fd::new(OwnedFd::from(socket)))
}

/// A socket that holds the UDP port, unless another does already. Nothing is read from it.
pub fn hold_port(socket_addr: SocketAddr) -> io::Result<Fd> {
    let socket = open(socket_addr)?;
    SockRef::from(&socket).set_recv_buffer_size(0)?;
    crate::interface::allow_early_bind(&SockRef::from(&socket), socket_addr.ip());
    match SockRef::from(&socket).bind(&socket_addr.into()) {
        Err(error) if error.kind() != io::ErrorKind::AddrInUse => Err(error),
        _ => Ok(socket),
    }
}

/// A datagram on its way to a silent peer's port.
pub struct Probe(Fd);

impl Probe {
    pub fn send(socket_addr: SocketAddr) -> io::Result<Self> {
        let socket = open(socket_addr)?;
        SockRef::from(&socket).connect(&socket_addr.into())?;
        SockRef::from(&socket).send(&[0])?;
        Ok(Self(socket))
    }

    /// Whether the peer's host has said that nothing holds the port.
    pub fn is_refused(&self) -> bool {
        let error = SockRef::from(&self.0).take_error().ok().flatten();
        error.is_some_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    }
}
