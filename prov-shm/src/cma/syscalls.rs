//! The system calls that reach into another process.
#![allow(unsafe_code)]

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::AtomicUsize;

use smallvec::SmallVec;
use weft_fabric::{Buffer, Iov};

/// Who is at the other end of a Unix socket.
#[derive(Clone, Copy)]
pub struct Credentials {
    pub user: u32,
    /// Its number in our PID namespace, or 0 if it has none there.
    pub pid: i32,
}

impl Credentials {
    pub fn of_peer(socket: impl AsFd) -> io::Result<Self> {
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let mut len = size_of::<libc::ucred>() as libc::socklen_t;
        let fd = socket.as_fd().as_raw_fd();
        // SAFETY: `peer` has the size given. (The wrapper in rustix cannot express PID 0.)
        let status = unsafe {
            libc::getsockopt(
                fd,
                libc::SOL_SOCKET,
                libc::SO_PEERCRED,
                (&raw mut peer).cast(),
                &mut len,
            )
        };
        count(status as isize).map(|_| Self { user: peer.uid, pid: peer.pid })
    }
}

fn count(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

fn iovec(address: usize, len: usize) -> libc::iovec {
    libc::iovec { iov_base: std::ptr::with_exposed_provenance_mut(address), iov_len: len }
}

/// Runs of another process's memory, and where they go, to be read by one system call.
#[derive(Default)]
pub struct Reads<'a> {
    local: SmallVec<[libc::iovec; 8]>,
    remote: SmallVec<[libc::iovec; 8]>,
    len: usize,
    sinks: PhantomData<&'a Buffer>,
}

impl<'a> Reads<'a> {
    /// Adds up to `len` bytes at `from`, for `offset` of a buffer that is being filled. Returns how many.
    pub fn add(&mut self, from: usize, sink: &'a Buffer, offset: usize, len: usize) -> usize {
        let Some(iov @ Iov { device: None, .. }) = sink.iov_at(offset) else { return 0 };
        let len = len.min(iov.len);
        self.local.push(iovec(iov.address, len));
        self.remote.push(iovec(from, len));
        self.len += len;
        len
    }

    /// The bytes so far.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Reads them all from process `pid`, or fails.
    pub fn run(self, pid: i32) -> io::Result<()> {
        let (local, remote, runs) = (self.local.as_ptr(), self.remote.as_ptr(), self.local.len());
        // SAFETY: only host memory is written that is on loan for that. The kernel checks the rest.
        let read = unsafe { libc::process_vm_readv(pid, local, runs as _, remote, runs as _, 0) };
        (count(read)? == self.len).then_some(()).ok_or(io::ErrorKind::UnexpectedEof.into())
    }
}

/// Writes `bytes`, or the start of them, to the address and length that `target` holds when the
/// kernel looks.
pub fn write(pid: i32, bytes: &[u8], target: &[AtomicUsize; 2]) -> io::Result<usize> {
    let local = iovec(bytes.as_ptr().expose_provenance(), bytes.len());
    // SAFETY: `target` has the layout of an `iovec`, and no memory of ours is written.
    count(unsafe { libc::process_vm_writev(pid, &local, 1, target.as_ptr().cast(), 1, 0) })
}
