//! What queues and counters have in common: a wait object and a timeout.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use libfabric_sys::*;
use weft_fabric::handle::WaitObject;

use crate::boundary::{Result, put, refuse};
use crate::names::{self, names};
use crate::object::unknown_command;

pub fn timeout(milliseconds: c_int) -> Option<Duration> {
    u64::try_from(milliseconds).ok().map(Duration::from_millis)
}

pub fn require_supported(kind: fi_wait_obj) -> Result {
    if matches!(kind, FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_FD | FI_WAIT_YIELD) {
        return Ok(());
    }
    let name = names::of_value(kind, names!(FI_WAIT_SET FI_WAIT_MUTEX_COND FI_WAIT_POLLFD));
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
                let fd = fd.ok_or_else(|| refuse(FI_ENODATA, "FI_GETWAIT needs FI_WAIT_FD"))?;
                put(argument.cast(), fd.as_fd().as_raw_fd())
            }
            FI_GETWAITOBJ => put(argument.cast(), if fd.is_some() { FI_WAIT_FD } else { kind }),
            _ => Err(unknown_command(command)),
        }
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
        Ok(Self { kind, object: (kind == FI_WAIT_FD).then(WaitObject::new).transpose()? })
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
