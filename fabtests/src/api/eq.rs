//! Event queues.

use std::ptr::null_mut;
use std::sync::Arc;

use libfabric_sys::*;

use super::error::{Result, check};
use super::handle::Handle;
use super::{Domain, Fabric};

/// An event queue. An event is its kind and the `data` of its entry.
#[derive(Clone)]
pub struct Eq(pub(super) Arc<Handle<fid_eq>>);

const ENTRY: usize = size_of::<fi_eq_entry>();

impl Fabric {
    /// Opens an event queue that the application may write to.
    pub fn eq(&self, wait_obj: fi_wait_obj) -> Result<Eq> {
        self.eq_in(wait_obj, null_mut())
    }

    pub(super) fn eq_in(&self, wait_obj: fi_wait_obj, wait_set: *mut fid_wait) -> Result<Eq> {
        let fabric = self.0.raw();
        let mut attr =
            fi_eq_attr { size: 32, flags: FI_WRITE, wait_obj, wait_set, ..Default::default() };
        // SAFETY: the fabric is open.
        Handle::open("fi_eq_open", self.clone(), |out| unsafe {
            call!(fabric, ops.eq_open(fabric, &mut attr, out, null_mut()))
        })
        .map(Eq)
    }
}

impl Domain {
    /// Makes `eq` the event queue of its endpoints.
    pub fn bind_eq(&self, eq: &Eq) -> Result<()> {
        self.handle.bind(eq.0.fid(), eq.clone(), 0)
    }
}

impl Eq {
    /// Fails unless `fi_close` answers `FI_EBUSY`.
    #[track_caller]
    pub fn assert_busy(&self) {
        self.0.assert_busy();
    }
    /// Adds an event.
    pub fn write(&self, kind: u32, data: u64) -> Result<()> {
        let (eq, entry) = (self.0.raw(), fi_eq_entry { data, ..Default::default() });
        // SAFETY: the entry has that size.
        let returned =
            unsafe { call!(eq, ops.write(eq, kind, (&raw const entry).cast(), ENTRY, 0)) };
        assert_eq!(check("fi_eq_write", returned)?, ENTRY);
        Ok(())
    }

    /// Reads the oldest event, sleeping for it if there is a timeout.
    pub fn read(&self, flags: u64, timeout_ms: Option<i32>) -> Result<(u32, u64)> {
        let (eq, mut kind, mut entry) = (self.0.raw(), 0, fi_eq_entry::default());
        let buf = (&raw mut entry).cast();
        // SAFETY: the entry has that size.
        let returned = unsafe {
            match timeout_ms {
                Some(timeout) => call!(eq, ops.sread(eq, &mut kind, buf, ENTRY, timeout, flags)),
                None => call!(eq, ops.read(eq, &mut kind, buf, ENTRY, flags)),
            }
        };
        assert_eq!(check("fi_eq_read", returned)?, ENTRY);
        Ok((kind, entry.data))
    }
}
