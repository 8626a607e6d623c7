//! Socket options, and what the kernel knows of a connection.
#![allow(unsafe_code)]

use std::io::{self, IoSlice};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use libc::c_int;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendFlags};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use weft_os::Fd;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

/// Linux 6.15 and later.
const TCP_RTO_MAX_MS: c_int = 44;

/// The fields that matter here of the kernel's `tcp_info`. Times are in milliseconds, unless named.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct TcpInfo {
    _state: [u8; 2],
    pub retransmits: u8,
    pub probes: u8,
    _options: [u32; 5],
    pub unacked: u32,
    _losses: [u32; 4],
    pub last_data_sent: u32,
    _last_ack_sent: u32,
    pub last_data_received: u32,
    pub last_ack_received: u32,
    _metrics: [u32; 2],
    pub rtt_micros: u32,
    _congestion: [u32; 18],
    pub unsent_bytes: u32,
    _totals: [u32; 20],
    /// The room that the peer has offered. Always zero before Linux 5.4.
    pub send_window: u32,
}

pub fn open(socket_addr: SocketAddr, kind: Type) -> io::Result<Socket> {
    Socket::new(Domain::for_address(socket_addr), kind.nonblocking(), None)
}

/// Sets an option that only improves matters, and that an older kernel may refuse.
fn try_option(socket: impl AsFd, level: c_int, option: c_int, value: c_int) {
    let (fd, len) = (socket.as_fd().as_raw_fd(), size_of_val(&value) as _);
    // SAFETY: the value has the size given.
    unsafe { libc::setsockopt(fd, level, option, (&raw const value).cast(), len) };
}

/// Has the kernel list the ICMP errors of a socket that sends to `destination`, or stops that.
pub fn list_icmp_errors(socket: impl AsFd, destination: SocketAddr, is_on: bool) {
    match destination {
        SocketAddr::V4(_) => try_option(socket, libc::IPPROTO_IP, libc::IP_RECVERR, is_on.into()),
        SocketAddr::V6(_) => {
            try_option(socket, libc::IPPROTO_IPV6, libc::IPV6_RECVERR, is_on.into())
        }
    }
}

/// Whether an attempt to [`connect`] was ended by ICMP. A host at which nothing listens sends a reset
/// instead, so this comes from a router or a firewall.
pub fn has_icmp_error(socket: &Fd) -> bool {
    net::recv(socket, &mut [0; 1], RecvFlags::ERRQUEUE).is_ok()
}

/// A socket that has begun to connect, from `source` if there is one.
pub fn connect(source: Option<SocketAddr>, destination: SocketAddr, dscp: u8) -> io::Result<Fd> {
    let fd = Fd::new(OwnedFd::from(open(destination, Type::STREAM)?));
    let socket = SockRef::from(&fd);
    if let Some(source) = source {
        // Otherwise each connection would take a port that no other could share.
        try_option(&fd, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
        socket.bind(&source.into())?;
    }
    set_dscp(&fd, dscp);
    list_icmp_errors(&fd, destination, true);
    match socket.connect(&destination.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(fd),
    }
}

/// Sends some of `parts`, without raising `SIGPIPE`.
#[inline]
pub fn send(socket: &Fd, parts: &[IoSlice]) -> Result<usize, Errno> {
    let flags = SendFlags::NOSIGNAL;
    match parts {
        [] => Ok(0),
        [bytes] => net::send(socket, bytes, flags),
        _ => match net::sendmsg(socket, parts, &mut SendAncillaryBuffer::default(), flags) {
            // Gathering takes memory of its own.
            Err(Errno::NOBUFS | Errno::NOMEM) => {
                let first = parts.iter().find(|part| !part.is_empty());
                first.map_or(Ok(0), |bytes| net::send(socket, bytes, flags))
            }
            sent => sent,
        },
    }
}

/// Has the kernels check on each other at every `interval`, so that a stopped process still counts
/// as alive.
pub fn configure(socket: &Fd, interval: Duration) -> io::Result<()> {
    let keepalive =
        TcpKeepalive::new().with_time(interval).with_interval(interval).with_retries(100);
    SockRef::from(socket).set_tcp_nodelay(true)?;
    SockRef::from(socket).set_tcp_keepalive(&keepalive)?;
    try_option(socket, libc::IPPROTO_TCP, TCP_RTO_MAX_MS, interval.as_millis() as c_int);
    Ok(())
}

/// Whether a connection between these two stays within the host.
pub fn is_within_host(near: IpAddr, far: IpAddr) -> bool {
    near == far || far.is_loopback()
}

/// Within a host nothing is congested, and an algorithm that paces, as BBR does, only sets timers.
pub fn stop_pacing_within_host(socket: &Fd) {
    if ends(socket).is_some_and(|(near, far)| is_within_host(near.ip(), far.ip())) {
        let _ = SockRef::from(socket).set_tcp_congestion(b"reno");
    }
}

/// Marks the packets of a TCP or UDP socket. Networks are free to ignore that, so failing is no error.
pub fn set_dscp(socket: impl AsFd, dscp: u8) {
    if dscp != 0 {
        // An IPv6 socket needs the first for IPv4 peers, and an IPv4 socket refuses the second.
        let (socket, field) = (SockRef::from(&socket), u32::from(dscp) << 2);
        let _ = (socket.set_tos_v4(field), socket.set_tclass_v6(field));
    }
}

/// The near and the far end of a connection, unless it is broken.
pub fn ends(socket: &Fd) -> Option<(SocketAddr, SocketAddr)> {
    let socket = SockRef::from(socket);
    Some((socket.local_addr().ok()?.as_socket()?, socket.peer_addr().ok()?.as_socket()?))
}

pub fn tcp_info(socket: &Fd) -> TcpInfo {
    let (mut info, mut len) = (TcpInfo::new_zeroed(), size_of::<TcpInfo>() as _);
    let value = info.as_mut_bytes().as_mut_ptr().cast();
    // SAFETY: the kernel writes no more than `len` bytes, and any bytes make a `TcpInfo`.
    unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, value, &mut len)
    };
    info
}

/// How many of the bytes that the socket has taken the peer's host has not acknowledged.
pub fn unacknowledged_bytes(socket: &Fd) -> u64 {
    let mut outstanding: libc::c_uint = 0;
    // SAFETY: the request writes one `int`.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut outstanding) };
    outstanding.into()
}

/// How many of them are not on their way yet.
pub fn unsent_bytes(socket: &Fd) -> u64 {
    let mut unsent: libc::c_uint = 0;
    // SAFETY: the request writes one `int`.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCOUTQNSD as _, &mut unsent) };
    unsent.into()
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;

    #[test]
    fn fields_lie_where_the_kernel_puts_them() {
        assert_eq!(offset_of!(TcpInfo, unacked), offset_of!(libc::tcp_info, tcpi_unacked));
        assert_eq!(
            offset_of!(TcpInfo, last_data_sent),
            offset_of!(libc::tcp_info, tcpi_last_data_sent)
        );
        assert_eq!(offset_of!(TcpInfo, rtt_micros), offset_of!(libc::tcp_info, tcpi_rtt));
        assert_eq!(
            (offset_of!(TcpInfo, unsent_bytes), offset_of!(TcpInfo, send_window)),
            (144, 228)
        );
    }
}
