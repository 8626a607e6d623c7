//! `fid_wait`: one descriptor for several queues and counters.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use libfabric_sys::*;
use parking_lot::Mutex;
use weft_fabric::handle::WaitObject;
use weft_os::wait_readable;

use crate::boundary::{Errno, Result, forbid_flags, given, require, status};
use crate::fabric::Fabric;
use crate::object::{self, Class, Held, body, fid_of, table};
use crate::wait::{self, Readiness, Waitable};

pub struct WaitSet {
    kind: fi_wait_obj,
    /// It holds the descriptors of the members, and wakes a sleeper when there is a new one.
    object: WaitObject,
    /// Each leaves before it is freed.
    members: Mutex<Vec<*const dyn Waitable>>,
    forks: u32,
    _fabric: Held<Fabric>,
}

impl Class for WaitSet {
    type Head = fid_wait;
    const CLASS: usize = FI_CLASS_WAIT;

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        let fd = wait::has_descriptor(self.kind).then_some(&self.object);
        // SAFETY: the caller vouches for it.
        unsafe { wait::control(self.kind, fd, command, argument) }
    }
}

impl Waitable for WaitSet {
    fn prepare_sleep(&self) -> Result<Readiness> {
        require(
            self.forks == weft_os::forks(),
            FI_EOPBADSTATE,
            "the wait set is the parent process's",
        )?;
        let members = self.members.lock();
        self.object.waker().arm();
        let mut readiness = Readiness::Quiet;
        for &member in &*members {
            // SAFETY: it cannot leave while the list is locked.
            readiness = readiness.max(unsafe { &*member }.prepare_sleep()?);
        }
        Ok(readiness)
    }
}

/// The wait set that a queue or a counter was opened with, if any.
pub struct Membership(Option<Held<WaitSet>>);

impl Membership {
    /// # Safety
    ///
    /// Under `FI_WAIT_SET`, `set` must be null or an open object.
    pub unsafe fn new(kind: fi_wait_obj, set: *mut fid_wait) -> Result<Self> {
        // SAFETY: the caller vouches for it.
        Ok(Self((kind == FI_WAIT_SET).then(|| unsafe { Held::expect(set) }).transpose()?))
    }

    /// Call it once `member` is where it will stay. It must [leave](Self::leave) before it closes.
    pub fn join(&self, member: &(impl Waitable + 'static), fd: Option<BorrowedFd>) -> Result {
        if let (Some(set), Some(fd)) = (&self.0, fd) {
            let mut members = set.members.lock();
            set.object.add(fd)?;
            members.push(member);
            set.object.waker().wake();
        }
        Ok(())
    }

    /// Closing the member's descriptor takes that out of the set.
    pub fn leave(&self, member: &impl Waitable) {
        if let Some(set) = self.0.as_ref().filter(|set| set.forks == weft_os::forks()) {
            set.members.lock().retain(|&other| !std::ptr::addr_eq(other, member));
        }
    }
}

static OPS: fi_ops_wait = fi_ops_wait { size: size_of::<fi_ops_wait>(), wait: Some(wait) };

pub unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    attr: *mut fi_wait_attr,
    out: *mut *mut fid_wait,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let (_fabric, &fi_wait_attr { wait_obj: kind, flags }) =
            (Held::expect(fabric)?, given(attr)?);
        forbid_flags(flags, FI_EBADFLAGS, "fi_wait_open", &[])?;
        let is_own = !matches!(kind, FI_WAIT_NONE | FI_WAIT_SET);
        require(is_own, FI_EINVAL, "a wait set needs a wait object of its own")?;
        wait::require_supported(kind)?;
        let set = WaitSet {
            kind,
            object: WaitObject::new()?,
            members: Mutex::default(),
            forks: weft_os::watch_forks(),
            _fabric,
        };
        let head = fid_wait { fid: fid_of::<WaitSet>(std::ptr::null_mut()), ops: table(&OPS) };
        object::open(out, head, set)
    })
}

unsafe extern "C" fn wait(set: *mut fid_wait, timeout: c_int) -> c_int {
    status(|| {
        // SAFETY: by the contract.
        let set: &WaitSet = unsafe { body(set) };
        let deadline = wait::timeout(timeout).map(|timeout| Instant::now() + timeout);
        loop {
            let readiness = set.prepare_sleep()?;
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            match readiness {
                Readiness::News => return Ok(()),
                _ if left.is_some_and(|left| left.is_zero()) => return Err(Errno(FI_ETIMEDOUT)),
                Readiness::Busy => {}
                Readiness::Quiet => {
                    let woken = wait_readable([set.object.as_fd()].into_iter(), left);
                    woken.map(drop).ok_or(Errno(FI_EINTR))?
                }
            }
        }
    })
}
