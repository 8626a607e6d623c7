//! Socket options, and what the kernel knows of a connection's health.
#![allow(unsafe_code)]

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;
use std::{io, mem};

use rustix::io::Errno;
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

use weft_fabric::Cause;
use weft_os::Fd;

/// Linux 6.15 and later.
const TCP_RTO_MAX_MS: libc::c_int = 44;

fn open(socket_addr: SocketAddr) -> io::Result<Socket> {
    Socket::new(Domain::for_address(socket_addr), Type::STREAM.nonblocking(), None)
}

/// A socket bound to `socket_addr`, and the port that it got.
pub fn bind(socket_addr: SocketAddr) -> io::Result<(OwnedFd, u16)> {
    let socket = open(socket_addr)?;
    socket.set_reuse_address(true)?;
    crate::interface::allow_early_bind(&socket, socket_addr.ip());
    socket.bind(&socket_addr.into())?;
    let port = socket.local_addr()?.as_socket().map_or(0, |bound| bound.port());
    Ok((socket.into(), port))
}

/// A socket that has begun to connect.
pub fn connect(socket_addr: SocketAddr) -> io::Result<Fd> {
    let socket = Fd::new(OwnedFd::from(open(socket_addr)?));
    match SockRef::from(&socket).connect(&socket_addr.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

/// Has the kernels keep checking on each other, so that a stopped process still counts as alive.
pub fn configure(socket: &Fd, timeout: Duration) -> io::Result<()> {
    let interval = Duration::from_secs((timeout.as_secs() / 6).clamp(1, 120));
    let probes = (timeout.as_secs() / interval.as_secs()).saturating_sub(2).clamp(1, 100) as u32;
    let keepalive =
        TcpKeepalive::new().with_time(interval).with_interval(interval).with_retries(probes);
    SockRef::from(socket).set_tcp_nodelay(true)?;
    SockRef::from(socket).set_tcp_keepalive(&keepalive)?;
    let longest_backoff = interval.as_millis() as libc::c_int;
    // SAFETY: the value has the size given. Older kernels refuse, and then probe less often.
    unsafe {
        let value = (&raw const longest_backoff).cast();
        libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, TCP_RTO_MAX_MS, value, 4);
    }
    Ok(())
}

/// Marks the packets of a TCP or UDP socket. Networks are free to ignore that, so failing is no error.
pub fn set_dscp(socket: impl AsFd, dscp: u8) {
    if dscp != 0 {
        // An IPv6 socket needs the first for IPv4 peers, and an IPv4 socket refuses the second.
        let (socket, field) = (SockRef::from(&socket), u32::from(dscp) << 2);
        let _ = (socket.set_tos_v4(field), socket.set_tclass_v6(field));
    }
}

/// The bytes that a read brought, or `None` if it would have had to wait.
#[inline]
pub fn bytes_read(read: Result<usize, Errno>) -> Result<Option<usize>, Cause> {
    match read {
        Ok(0) => Err(Cause::Disconnected),
        Ok(len) => Ok(Some(len)),
        Err(Errno::AGAIN | Errno::INTR) => Ok(None),
        Err(errno) => Err(Cause::of_io(&errno.into())),
    }
}

/// How often to ask whether an open connection [has timed out](has_timed_out).
pub fn keepalive_period(timeout: Duration) -> Duration {
    Duration::from_secs(1).min(timeout / 8)
}

/// Whether the peer's host will have been silent for over `timeout` by the next keepalive check.
pub fn has_timed_out(socket: &Fd, timeout: Duration) -> bool {
    silence(socket) + keepalive_period(timeout) > timeout
}

/// How long the peer's host has ignored what we sent. `TCP_USER_TIMEOUT` would not do: it also
/// ends a connection whose peer answers but has stopped reading.
pub fn silence(socket: &Fd) -> Duration {
    // SAFETY: `tcp_info` is plain data, and the kernel writes no more than `len` bytes of it.
    let info = unsafe {
        let (mut info, mut len) =
            (mem::zeroed::<libc::tcp_info>(), size_of::<libc::tcp_info>() as _);
        let value = (&raw mut info).cast();
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, value, &mut len);
        info
    };
    let resent_in_vain =
        info.tcpi_retransmits > 0 && info.tcpi_last_data_sent < info.tcpi_last_ack_recv;
    // A retransmission that could not even leave this host counts only in the back-off.
    let stuck = info.tcpi_unacked > 0 && info.tcpi_backoff > 1 && info.tcpi_retransmits > 1;
    let is_ignored = resent_in_vain || stuck || info.tcpi_probes > 1;
    Duration::from_millis(if is_ignored { info.tcpi_last_ack_recv.into() } else { 0 })
}

/// Whether the peer's host has acknowledged every byte.
pub fn is_delivered(socket: impl AsFd) -> bool {
    let mut outstanding: libc::c_int = 0;
    // SAFETY: the request writes one `int`.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &mut outstanding) };
    outstanding == 0
}

/// How many of the bytes that the socket has taken are not on their way yet. If this process ends,
/// whatever the peer sends resets the connection, and those bytes are lost.
pub fn unsent_bytes(socket: &Fd) -> u64 {
    let mut unsent: libc::c_uint = 0;
    // SAFETY: the request writes one `int`.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCOUTQNSD as _, &mut unsent) };
    unsent.into()
}

/// Has the socket count as writable only once it has no [unsent bytes](unsent_bytes), or as usual.
pub fn set_writable_when_sent(socket: &Fd, when_sent: bool) -> io::Result<()> {
    SockRef::from(socket).set_tcp_notsent_lowat(when_sent.into())
}

/// Whether the connection has been reset or has failed.
pub fn is_broken(socket: &Fd) -> bool {
    SockRef::from(socket).peer_addr().is_err()
}
