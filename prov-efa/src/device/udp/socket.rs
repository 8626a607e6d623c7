//! The socket: many datagrams to a call in both directions, where the kernel can.
#![allow(unsafe_code)]

use std::io::{self, IoSlice};
use std::mem::{self, MaybeUninit};
use std::net::{SocketAddr, SocketAddrV6};
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr;

use arrayvec::ArrayVec;
use socket2::{Domain, MsgHdr, SockAddr, SockRef, Type};
use weft_os::Fd;

/// The room that one read needs, which may bring a run of datagrams of one length.
pub const SLOT: usize = 64 << 10;

/// The most reads in one call.
pub const SLOTS: usize = 4;

/// The buffer to ask the kernel for, in each direction.
const BUFFER: usize = 4 << 20;

/// A control message with one integer.
#[repr(C)]
struct Control<T> {
    header: libc::cmsghdr,
    value: T,
}

/// Datagrams that lie back to back. All but the last are `stride` bytes long.
pub struct Run {
    pub bytes: Range<usize>,
    pub stride: usize,
    /// The slot that they were read into, by which [`Socket::source`] tells who sent them.
    pub slot: usize,
}

pub struct Socket {
    pub fd: Fd,
    pub socket_addr: SocketAddr,
    /// How many bytes it holds for us, counting the kernel's overhead.
    pub room: usize,
    /// Whether the kernel cuts one send into datagrams.
    pub segments: bool,
    /// The sender of what was last read into each slot. It has room for either family.
    sources: [libc::sockaddr_in6; SLOTS],
}

impl Socket {
    /// A socket at `socket_addr` or, if that port is taken, at another.
    pub fn bind(socket_addr: SocketAddr) -> io::Result<Self> {
        let socket = socket2::Socket::new(
            Domain::for_address(socket_addr),
            Type::DGRAM.nonblocking(),
            None,
        )?;
        let mut any_port = socket_addr;
        any_port.set_port(0);
        weft_prov_util::interface::allow_early_bind(&socket, socket_addr.ip());
        socket.bind(&socket_addr.into()).or_else(|_| socket.bind(&any_port.into()))?;
        socket.set_recv_buffer_size(BUFFER)?;
        socket.set_send_buffer_size(BUFFER)?;
        let (socket_addr, room) =
            (socket.local_addr()?.as_socket().unwrap_or(socket_addr), socket.recv_buffer_size()?);
        let set = |option, value: libc::c_int| {
            // SAFETY: the value has the size given.
            unsafe {
                libc::setsockopt(
                    socket.as_raw_fd(),
                    libc::SOL_UDP,
                    option,
                    (&raw const value).cast(),
                    4,
                ) == 0
            }
        };
        set(libc::UDP_GRO, 1);
        let segments = set(libc::UDP_SEGMENT, 0);
        // SAFETY: socket addresses are plain data.
        let sources = unsafe { mem::zeroed() };
        Ok(Self { fd: Fd::new(OwnedFd::from(socket)), socket_addr, room, segments, sources })
    }

    /// Who sent what was last read into `slot`.
    pub fn source(&self, slot: usize) -> SocketAddr {
        let source = &self.sources[slot];
        let port = u16::from_be(source.sin6_port);
        match self.socket_addr {
            // An IPv4 address lies where the other family has its flow label.
            SocketAddr::V4(_) => (source.sin6_flowinfo.to_ne_bytes(), port).into(),
            SocketAddr::V6(_) => {
                SocketAddrV6::new(source.sin6_addr.s6_addr.into(), port, 0, source.sin6_scope_id)
                    .into()
            }
        }
    }

    #[inline]
    pub fn send(&self, to: &SockAddr, datagram: &[u8]) -> io::Result<()> {
        SockRef::from(&self.fd).send_to(datagram, to).map(drop)
    }

    /// Sends `parts` as one datagram or, with a `stride`, as datagrams of that length.
    pub fn send_run(
        &self,
        to: &SockAddr,
        parts: &[IoSlice],
        stride: Option<u16>,
    ) -> io::Result<()> {
        let mut control = MaybeUninit::<Control<u16>>::zeroed();
        // SAFETY: zeros are a valid message, and make its padding readable. Setting fields keeps it so.
        let control = unsafe {
            let Control { header, value } = control.assume_init_mut();
            (header.cmsg_level, header.cmsg_type) = (libc::SOL_UDP, libc::UDP_SEGMENT);
            (header.cmsg_len, *value) = (libc::CMSG_LEN(2) as _, stride.unwrap_or(0));
            std::slice::from_raw_parts(
                control.as_ptr().cast(),
                stride.map_or(0, |_| size_of_val(&control)),
            )
        };
        let message = MsgHdr::new().with_addr(to).with_buffers(parts).with_control(control);
        SockRef::from(&self.fd).sendmsg(&message, 0).map(drop)
    }

    /// Reads into the first `slots` slots of `inbox`, and lists what came, the last first.
    #[inline]
    pub fn receive(&mut self, inbox: &mut [u8], slots: usize, runs: &mut ArrayVec<Run, SLOTS>) {
        // SAFETY: all three are plain data.
        let (mut messages, mut vectors, mut controls): (
            [libc::mmsghdr; SLOTS],
            [libc::iovec; SLOTS],
            [Control<libc::c_int>; SLOTS],
        ) = unsafe { mem::zeroed() };
        let parts =
            vectors.iter_mut().zip(&mut controls).zip(inbox[..slots * SLOT].chunks_exact_mut(SLOT));
        let targets = messages.iter_mut().zip(&mut self.sources);
        for ((message, source), ((vector, control), slot)) in targets.zip(parts) {
            *vector = libc::iovec { iov_base: slot.as_mut_ptr().cast(), iov_len: SLOT };
            let header = &mut message.msg_hdr;
            (header.msg_iov, header.msg_iovlen) = (vector, 1);
            (header.msg_namelen, header.msg_name) =
                (size_of_val(source) as _, ptr::from_mut(source).cast());
            (header.msg_controllen, header.msg_control) =
                (size_of_val(control) as _, ptr::from_mut(control).cast());
        }
        let fd = self.fd.as_raw_fd();
        // SAFETY: each of the first `slots` messages points to memory of the length that it gives.
        let count = unsafe {
            libc::recvmmsg(fd, messages.as_mut_ptr(), slots.min(SLOTS) as _, 0, ptr::null_mut())
        };
        for index in (0..count.max(0) as usize).rev() {
            let (len, Control { header, value }) =
                (messages[index].msg_len as usize, &controls[index]);
            let is_run = (header.cmsg_level, header.cmsg_type) == (libc::SOL_UDP, libc::UDP_GRO)
                && *value > 0;
            let stride = if is_run { *value as usize } else { len };
            runs.push(Run { bytes: index * SLOT..index * SLOT + len, stride, slot: index });
        }
    }
}
