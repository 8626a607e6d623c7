//! Rarer conditions: fork handlers, lost datagrams, descriptors in flight, and what a call leaves on
//! its stack and on standard error.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixDatagram;
use std::{hint, ptr};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{self, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, ipproto, sockopt};

/// Has `handler` run at every later `fork`: before it, and after it in both processes.
pub fn on_fork(handler: extern "C" fn()) {
    // SAFETY: the handler is a function of this program.
    unsafe { libc::pthread_atfork(Some(handler), Some(handler), Some(handler)) };
}

/// Has the UDP sockets of this process drop all that arrives during `work`.
pub fn losing_datagrams(work: impl FnOnce()) {
    let numbers = fs::read_dir("/proc/self/fd").unwrap();
    let numbers = numbers.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let is_udp = |&fd: &RawFd| {
        // SAFETY: the number was listed as open, and is only asked for its protocol.
        let socket = unsafe { BorrowedFd::borrow_raw(fd) };
        sockopt::socket_protocol(socket) == Ok(Some(ipproto::UDP))
    };
    let sockets: Vec<RawFd> = numbers.filter(is_udp).collect();
    let mut keep_nothing = libc::sock_filter { code: libc::BPF_RET as u16, jt: 0, jf: 0, k: 0 };
    let filter = libc::sock_fprog { len: 1, filter: &mut keep_nothing };
    let set = |option| {
        for &fd in &sockets {
            let (value, len) = (ptr::from_ref(&filter).cast(), size_of_val(&filter) as _);
            // SAFETY: the value has the size given, and its one instruction outlives the call.
            assert_eq!(unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, option, value, len) }, 0);
        }
    };
    set(libc::SO_ATTACH_FILTER);
    work();
    set(libc::SO_DETACH_FILTER);
}

/// Puts more descriptors in flight than this process may have, until the result is dropped. The
/// limit does not hold for root.
pub fn exhaust_descriptors_in_flight() -> [UnixDatagram; 2] {
    let (sender, receiver) = UnixDatagram::pair().unwrap();
    let file = File::open("/dev/null").unwrap();
    let files = [file.as_fd(); 250];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(250))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    net::sendmsg(&sender, &[IoSlice::new(&[0])], &mut control, SendFlags::empty()).unwrap();
    assert!(super::process::limit(rustix::process::Resource::Nofile, 200));
    [sender, receiver]
}

/// What this process writes to standard error from now on.
pub struct StandardError(File);

impl StandardError {
    /// Begins to keep it.
    pub fn capture() -> Self {
        let file = memfd_create("stderr", MemfdFlags::CLOEXEC).unwrap();
        rustix::stdio::dup2_stderr(&file).unwrap();
        Self(file.into())
    }

    /// How many lines have `text` in them.
    pub fn count(&self, text: &str) -> usize {
        let mut bytes = vec![0; self.0.metadata().unwrap().len() as usize];
        std::os::unix::fs::FileExt::read_exact_at(&self.0, &mut bytes, 0).unwrap();
        String::from_utf8_lossy(&bytes).lines().filter(|line| line.contains(text)).count()
    }
}

/// Runs `work`, and returns its value with the bytes of stack that it has used.
pub fn stack_depth<T>(work: impl FnOnce() -> T) -> (T, usize) {
    const ROOM: usize = 256 << 10;
    const PAINT: u8 = 0xa5;

    #[inline(never)]
    fn paint() -> usize {
        hint::black_box(&mut [PAINT; ROOM]).as_ptr().expose_provenance()
    }

    #[inline(never)]
    fn run<T>(work: impl FnOnce() -> T) -> T {
        work()
    }

    let (bottom, value) = (paint(), run(work));
    // SAFETY: the stack has been mapped this far. Nothing else rests on what is read.
    let byte = |at| unsafe { ptr::with_exposed_provenance::<u8>(bottom + at).read_volatile() };
    (value, ROOM - (0..ROOM).take_while(|&at| byte(at) == PAINT).count())
}
