//! Letting a blocking call notice every signal, even one that comes while it is not asleep.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;
use std::{io, mem, ptr};

/// The kernel ends a process that causes one of these while it is blocked.
const FAULTS: [libc::c_int; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGSYS, libc::SIGTRAP];

/// While it lives, the calling thread takes signals only inside [`Self::sleep`].
pub struct DeferredSignals {
    previous: libc::sigset_t,
    _not_send: PhantomData<*mut ()>,
}

impl DeferredSignals {
    /// Begins to defer them.
    pub fn begin() -> Self {
        // SAFETY: both sets are plain data.
        unsafe {
            let (mut deferred, mut previous) = (mem::zeroed(), mem::zeroed());
            libc::sigfillset(&mut deferred);
            FAULTS.into_iter().for_each(|fault| _ = libc::sigdelset(&mut deferred, fault));
            libc::pthread_sigmask(libc::SIG_BLOCK, &deferred, &mut previous);
            Self { previous, _not_send: PhantomData }
        }
    }

    /// Sleeps until a descriptor is readable or the time is up. True if a signal handler has run,
    /// which it does only if no descriptor is readable.
    pub fn sleep<'a>(
        &self,
        fds: impl IntoIterator<Item = BorrowedFd<'a>>,
        timeout: Option<Duration>,
    ) -> bool {
        let entry =
            |fd: BorrowedFd| libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        let mut fds: Vec<_> = fds.into_iter().map(entry).collect();
        let mut timeout =
            timeout.and_then(|timeout| rustix::time::Timespec::try_from(timeout).ok());
        let timeout = timeout.as_mut().map_or(ptr::null_mut(), ptr::from_mut);
        // SAFETY: the pointers are valid for the call, and the kernel's set is the first 8 bytes
        // of libc's. libc's own `ppoll` would let `pthread_cancel` unwind through Rust.
        let result = unsafe {
            libc::syscall(
                libc::SYS_ppoll,
                fds.as_mut_ptr(),
                fds.len(),
                timeout,
                &raw const self.previous,
                8usize,
            )
        };
        result < 0 && io::Error::last_os_error().kind() == io::ErrorKind::Interrupted
    }

    /// Runs the handlers of the signals that have come. True if there were any.
    pub fn deliver(&self) -> bool {
        self.sleep([], Some(Duration::ZERO))
    }
}

impl Drop for DeferredSignals {
    fn drop(&mut self) {
        // SAFETY: the set came from this thread.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.previous, ptr::null_mut()) };
    }
}
