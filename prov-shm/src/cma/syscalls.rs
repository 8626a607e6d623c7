//! The system calls that reach into another process.
//!
//! They name it by its PID, which may have gone to another process by the time of the call. So each
//! call first touches something that only the peer has.
#![allow(unsafe_code)]

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::Ordering::{Relaxed, Release};

use smallvec::SmallVec;
use weft_fabric::{Buffer, Iov};

use crate::segment::CmaControl;

const WORD: usize = size_of::<u64>();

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

/// Fails unless the call moved `expected` bytes. It ends early at an address that faults.
fn require_all(result: isize, expected: usize) -> io::Result<()> {
    if count(result)? == expected { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

/// Parts of another process's memory, and where they go, to be read by one system call.
#[derive(Default)]
pub struct Reads<'a> {
    local: SmallVec<[libc::iovec; 9]>,
    remote: SmallVec<[libc::iovec; 9]>,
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

    /// The iovecs so far, on each side.
    pub fn iovecs(&self) -> usize {
        self.local.len()
    }

    /// The bytes so far.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Reads them all from process `pid`, or fails. It fails too unless the process has the
    /// cookie of `source` in its memory.
    pub fn run(mut self, pid: i32, source: &CmaControl) -> io::Result<()> {
        let mut cookie = 0u64;
        self.local.insert(0, iovec((&raw mut cookie).expose_provenance(), WORD));
        self.remote.insert(0, iovec(source.cookie_address(), WORD));
        let (local, remote, iovs) = (self.local.as_ptr(), self.remote.as_ptr(), self.local.len());
        // SAFETY: only `cookie` and host memory that is on loan for this are written. The kernel
        // checks the rest.
        let read = unsafe { libc::process_vm_readv(pid, local, iovs as _, remote, iovs as _, 0) };
        require_all(read, WORD + self.len)?;
        if cookie != source.cookie.load(Relaxed) {
            return Err(io::Error::from_raw_os_error(libc::ESRCH));
        }
        Ok(())
    }
}

/// Writes `bytes` to the address `to` in process `pid`, through the gate of `sink`. `number` is
/// higher than that of every earlier put to that sink. The `gate` module explains the steps.
pub fn put(pid: i32, sink: &CmaControl, number: u64, bytes: &[u8], to: usize) -> io::Result<()> {
    let marker = iovec((&raw const number).expose_provenance(), WORD);
    let local = [marker, marker, iovec(bytes.as_ptr().expose_provenance(), bytes.len()), marker];
    let gate = iovec(sink.gate.load(Relaxed), WORD);
    let remote = [gate, gate, iovec(to, bytes.len()), iovec(sink.finished_address(), WORD)];
    // SAFETY: no memory of ours is written, except what a sink in this very process has named.
    let written = unsafe { libc::process_vm_writev(pid, local.as_ptr(), 4, remote.as_ptr(), 4, 0) };
    let result = require_all(written, bytes.len() + 3 * WORD);
    // For a call that ended early. Release: pairs with the acquire in `Gate::close`.
    sink.finished.store(number, Release);
    result
}
