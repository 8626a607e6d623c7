//! Ownership of one libfabric object.

use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::{Arc, Mutex};

use libfabric_sys::*;

use super::error::{Result, check};

/// An open `fid_*` object, which closes on drop.
pub(super) struct Handle<T> {
    raw: *mut T,
    /// Whatever must outlive the object.
    kept: Mutex<Vec<Box<dyn Send + Sync>>>,
}

// SAFETY: no libfabric object is tied to a thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: callers keep to the threading model that they asked for.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes the object that `open` stores. `T` must start with a `fid`.
    pub fn open(
        call: &'static str,
        parent: impl Send + Sync + 'static,
        open: impl FnOnce(*mut *mut T) -> c_int,
    ) -> Result<Arc<Self>> {
        let mut raw = ptr::null_mut();
        check(call, open(&mut raw))?;
        assert!(!raw.is_null(), "{call} succeeded and returned no object");
        Ok(Arc::new(Handle { raw, kept: Mutex::new(vec![Box::new(parent)]) }))
    }

    pub fn raw(&self) -> *mut T {
        self.raw
    }

    pub fn fid(&self) -> fid_t {
        self.raw.cast()
    }

    /// Holds `value` until the object has closed.
    pub fn keep(&self, value: impl Send + Sync + 'static) {
        self.kept.lock().unwrap().push(Box::new(value));
    }

    /// Binds the object `other`, which `owner` keeps open.
    pub fn bind(&self, other: fid_t, owner: impl Send + Sync + 'static, flags: u64) -> Result<()> {
        // SAFETY: both objects are open, and `other` stays so for as long as this one.
        check("fi_bind", unsafe { call!(self.fid(), ops.bind(self.fid(), other, flags)) })?;
        self.keep(owner);
        Ok(())
    }

    /// # Safety
    /// `arg` must point to what `command` takes.
    pub unsafe fn control(&self, command: c_int, arg: *mut c_void) -> Result<()> {
        // SAFETY: the object is open, and the caller vouches for `arg`.
        check("fi_control", unsafe { call!(self.fid(), ops.control(self.fid(), command, arg)) })
            .map(drop)
    }

    /// The descriptor of an object that was opened with `FI_WAIT_FD`.
    pub fn wait_fd(&self) -> Result<BorrowedFd<'_>> {
        // Room for the largest wait object, in case this one is not a descriptor.
        let mut object: [c_int; 8] = [-1; 8];
        // SAFETY: any wait object fits.
        unsafe { self.control(FI_GETWAIT, object.as_mut_ptr().cast()) }?;
        assert!(object[0] >= 0, "FI_GETWAIT gave no descriptor");
        // SAFETY: the object owns the descriptor until it closes.
        Ok(unsafe { BorrowedFd::borrow_raw(object[0]) })
    }

    /// Fails unless `fi_close` refuses, as it must while another object depends on this one.
    #[track_caller]
    pub fn assert_busy(&self) {
        // SAFETY: if this does close the object, the failure below ends the process.
        let returned = unsafe { call!(self.fid(), ops.close(self.fid())) };
        assert_eq!(returned, -FI_EBUSY, "fi_close of an object in use");
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: the object is open, and everything that depended on it has closed.
        let returned = unsafe { call!(self.fid(), ops.close(self.fid())) };
        if let Err(error) = check("fi_close", returned) {
            panic!("closing a {}: {error}", std::any::type_name::<T>());
        }
    }
}
