//! Finding a port that is free for both TCP and UDP, at each of an endpoint's addresses.

use std::io;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;

use socket2::Type;
use weft_fabric::address::InstanceId;
use weft_fabric::{Error, Result};
use weft_os::{Listener, Poller};

use super::probe::Responder;
use super::socket;

/// How many ports of the kernel's choice are tried.
const ATTEMPTS: usize = 64;

const PRIVILEGED: &str = "ports below 1024 usually need root or CAP_NET_BIND_SERVICE";

/// The sockets at one address.
pub struct Port {
    pub socket_addr: SocketAddr,
    pub listener: Listener,
    /// Absent while another socket has the UDP port.
    pub responder: Option<Responder>,
}

/// Opens sockets that `poller` watches under `token`.
pub struct Opener<'a> {
    pub poller: &'a Poller,
    pub token: u64,
    pub instance_id: InstanceId,
}

fn bind(socket_addr: SocketAddr, kind: Type) -> io::Result<(OwnedFd, u16)> {
    let socket = socket::open(socket_addr, kind)?;
    socket.set_reuse_address(kind == Type::STREAM)?;
    crate::interface::allow_early_bind(&socket, socket_addr.ip());
    socket.bind(&socket_addr.into())?;
    let port = socket.local_addr()?.as_socket().map_or(0, |bound| bound.port());
    Ok((socket.into(), port))
}

fn is_in_use(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::AddrInUse
}

impl Opener<'_> {
    /// Listens at each of `hosts`: on the port of the first, or if that is zero on one in `range`.
    pub fn open(
        &self,
        hosts: &[SocketAddr],
        range: Option<&RangeInclusive<u16>>,
    ) -> Result<Vec<Port>> {
        let mut candidates: Vec<u16> = match (hosts[0].port(), range) {
            (0, Some(range)) => range.clone().collect(),
            (0, None) => vec![0; ATTEMPTS],
            (port, _) => return Ok(self.open_all(hosts, port, false)?),
        };
        // The ranks of a host start together, and would all try the same ports.
        let start = (self.instance_id.get() >> 1) as usize % candidates.len();
        candidates.rotate_left(start);
        let mut forbidden = 0;
        for &port in &candidates {
            match self.open_all(hosts, port, true) {
                Err(error) if is_in_use(&error) => {}
                Err(error) if port != 0 && error.kind() == io::ErrorKind::PermissionDenied => {
                    forbidden += 1;
                }
                result => return Ok(result?),
            }
        }
        let Some((first, last)) = range.map(|range| (range.start(), range.end())) else {
            return Err(io::Error::from_raw_os_error(libc::EADDRINUSE).into());
        };
        let why = match candidates.len() - forbidden {
            _ if forbidden == 0 => "all of those are in use; each endpoint needs one".into(),
            0 => format!("this process may not bind any of those; {PRIVILEGED}"),
            _ => format!(
                "this process may not bind {forbidden} of those, and the rest are in use; {PRIVILEGED}"
            ),
        };
        Err(Error::Setting(format!("FI_WEFT_PORTS is \"{first}-{last}\", but {why}")))
    }

    fn open_all(
        &self,
        hosts: &[SocketAddr],
        mut port: u16,
        needs_udp: bool,
    ) -> io::Result<Vec<Port>> {
        let mut ports = Vec::new();
        for mut socket_addr in hosts.iter().copied() {
            socket_addr.set_port(port);
            let socket;
            (socket, port) = bind(socket_addr, Type::STREAM)?;
            socket_addr.set_port(port);
            let responder = match self.respond_at(socket_addr) {
                Err(error) if is_in_use(&error) && !needs_udp => None,
                result => Some(result?),
            };
            let listener = Listener::new(socket, self.poller, self.token)?;
            ports.push(Port { socket_addr, listener, responder });
        }
        Ok(ports)
    }

    pub fn respond_at(&self, socket_addr: SocketAddr) -> io::Result<Responder> {
        let responder = Responder::new(bind(socket_addr, Type::DGRAM)?.0, self.instance_id);
        self.poller.watch_setup(responder.socket(), self.token, false)?;
        Ok(responder)
    }
}
