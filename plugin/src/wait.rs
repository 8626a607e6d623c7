//! What queues and counters have in common: a wait object and a timeout.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use libfabric_sys::*;
use weft_fabric::handle::WaitObject;

use crate::boundary::{Errno, Result, given, put, refuse};
use crate::names::{self, names};
use crate::object::unknown_command;

pub fn timeout(milliseconds: c_int) -> Option<Duration> {
    u64::try_from(milliseconds).ok().map(Duration::from_millis)
}

/// What an object has found on getting ready for a sleeper.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Readiness {
    /// Its descriptor will tell of anything new.
    Quiet,
    /// There has been work, and it must be asked again.
    Busy,
    /// There is something for the application to read.
    News,
}

/// What `fi_trywait` takes.
pub trait Waitable {
    fn prepare_sleep(&self) -> Result<Readiness>;
}

impl Readiness {
    pub fn new(may_sleep: bool, has_news: bool) -> Self {
        match (may_sleep, has_news) {
            (_, true) => Self::News,
            (true, false) => Self::Quiet,
            (false, false) => Self::Busy,
        }
    }
}

/// Whether the application gets a descriptor to sleep on.
pub fn has_descriptor(kind: fi_wait_obj) -> bool {
    matches!(kind, FI_WAIT_FD | FI_WAIT_POLLFD)
}

pub fn require_supported(kind: fi_wait_obj) -> Result {
    if kind <= FI_WAIT_POLLFD && kind != FI_WAIT_MUTEX_COND {
        return Ok(());
    }
    let name = names::of_value(kind, names!(FI_WAIT_MUTEX_COND));
    Err(refuse(FI_ENOSYS, format!("wait_obj {name} is not supported; FI_WAIT_FD is")))
}

/// Answers `FI_GETWAIT` and `FI_GETWAITOBJ`.
///
/// # Safety
///
/// `argument` must be what fi_control(3) prescribes for `command`.
pub unsafe fn control(
    kind: fi_wait_obj,
    fd: Option<impl AsFd>,
    command: c_int,
    argument: *mut c_void,
) -> Result {
    // SAFETY: the caller vouches for it.
    unsafe {
        match command {
            FI_GETWAIT => {
                let fd = fd.filter(|_| has_descriptor(kind));
                let no_fd = || refuse(FI_ENODATA, "FI_GETWAIT needs FI_WAIT_FD or FI_WAIT_POLLFD");
                let fd = fd.ok_or_else(no_fd)?.as_fd().as_raw_fd();
                if kind == FI_WAIT_FD {
                    put(argument.cast(), fd)
                } else {
                    list(argument.cast(), fd)
                }
            }
            FI_GETWAITOBJ => put(argument.cast(), kind),
            _ => Err(unknown_command(command)),
        }
    }
}

/// Fills in a list of one descriptor, which never changes.
///
/// # Safety
///
/// `out` must be null, or valid as fi_poll(3) says.
unsafe fn list(out: *mut fi_wait_pollfd, fd: c_int) -> Result {
    // SAFETY: the caller vouches for it.
    unsafe {
        let room = *given(out)?;
        put(out, fi_wait_pollfd { change_index: 1, nfds: 1, ..room })?;
        if room.nfds == 0 {
            return Err(Errno(FI_ETOOSMALL));
        }
        put(room.fd, libc::pollfd { fd, events: libc::POLLIN, revents: 0 })
    }
}

/// The wait object of a queue or counter. Blocking calls work without one.
pub struct Wait {
    kind: fi_wait_obj,
    object: Option<WaitObject>,
}

impl Wait {
    pub fn new(kind: fi_wait_obj) -> Result<Self> {
        require_supported(kind)?;
        let needs_object = has_descriptor(kind) || kind == FI_WAIT_SET;
        Ok(Self { kind, object: needs_object.then(WaitObject::new).transpose()? })
    }

    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.object.as_ref().map(AsFd::as_fd)
    }

    /// # Safety
    ///
    /// As for [`control`].
    pub unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        // SAFETY: the caller vouches for it.
        unsafe { control(self.kind, self.object.as_ref(), command, argument) }
    }

    /// What `fi_trywait` arms.
    pub fn object(&self) -> Result<&WaitObject> {
        self.object.as_ref().ok_or_else(|| refuse(FI_EINVAL, "fi_trywait needs FI_WAIT_FD"))
    }
}
