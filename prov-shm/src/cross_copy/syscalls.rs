//! The system calls that reach into another process.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::AtomicUsize;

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

/// Fills `into` from `from` in process `pid`, or the start of it.
pub fn read(pid: i32, from: usize, into: &mut [u8]) -> io::Result<usize> {
    let local = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
    // SAFETY: only `into` is written. The kernel checks the remote range.
    count(unsafe { libc::process_vm_readv(pid, &local, 1, &iovec(from, into.len()), 1, 0) })
}

/// Writes `bytes`, or the start of them, to the address and length that `target` holds when the
/// kernel looks.
pub fn write(pid: i32, bytes: &[u8], target: &[AtomicUsize; 2]) -> io::Result<usize> {
    let local = iovec(bytes.as_ptr().expose_provenance(), bytes.len());
    // SAFETY: `target` has the layout of an `iovec`, and no memory of ours is written.
    count(unsafe { libc::process_vm_writev(pid, &local, 1, target.as_ptr().cast(), 1, 0) })
}
