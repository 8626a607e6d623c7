//! Fabrics and domains.

use std::ptr::null_mut;
use std::sync::Arc;

use libfabric_sys::*;

use super::Info;
use super::error::{Result, check};
use super::handle::Handle;

/// An open fabric.
#[derive(Clone)]
pub struct Fabric(pub(super) Arc<Handle<fid_fabric>>);

impl Fabric {
    /// Opens the fabric that `info` describes.
    pub fn open(info: &Info) -> Result<Fabric> {
        let provider = info.provider();
        // SAFETY: the attributes are this provider's own.
        let handle = Handle::open("fi_fabric", info.clone(), |out| unsafe {
            (provider.fabric)(info.fabric_attr, out, null_mut())
        })?;
        if provider.libfabric.is_none() {
            // SAFETY: both are valid, and nobody else has seen the fabric yet.
            unsafe { (*handle.raw()).api_version = (*info.fabric_attr).api_version };
        }
        Ok(Fabric(handle))
    }

    /// Opens a domain.
    pub fn domain(&self, info: &Info) -> Result<Domain> {
        self.changed_domain(info, |_, _| {})
    }

    /// Opens a domain with attributes that `fi_getinfo` has not seen.
    pub fn changed_domain(
        &self,
        info: &Info,
        change: impl FnOnce(&mut fi_info, &mut fi_tx_attr),
    ) -> Result<Domain> {
        let fabric = self.0.raw();
        // SAFETY: the fabric is open and the info is valid.
        let handle = Handle::open("fi_domain", (self.clone(), info.clone()), |out| unsafe {
            info.with_changes(change, |info| {
                call!(fabric, ops.domain(fabric, info, out, null_mut()))
            })
        })?;
        Ok(Domain { handle, info: info.clone() })
    }

    /// Its handle, as hints and answers have it.
    pub fn as_ptr(&self) -> *mut fid_fabric {
        self.0.raw()
    }

    /// Fails unless `fi_close` answers `FI_EBUSY`.
    #[track_caller]
    pub fn assert_busy(&self) {
        self.0.assert_busy();
    }
}

/// An open domain.
#[derive(Clone)]
pub struct Domain {
    pub(super) handle: Arc<Handle<fid_domain>>,
    pub(super) info: Info,
}

impl Domain {
    /// Its handle, as hints and answers have it.
    pub fn as_ptr(&self) -> *mut fid_domain {
        self.handle.raw()
    }

    /// The most elements that one such atomic may have, and their size.
    pub fn query_atomic(
        &self,
        datatype: fi_datatype,
        op: fi_op,
        flags: u64,
    ) -> Result<fi_atomic_attr> {
        let (domain, mut attr) = (self.handle.raw(), fi_atomic_attr::default());
        // SAFETY: the domain is open.
        check("fi_query_atomic", unsafe {
            call!(domain, ops.query_atomic(domain, datatype, op, &mut attr, flags))
        })?;
        Ok(attr)
    }

    /// Asks whether it has barriers.
    pub fn query_barrier(&self) -> Result<()> {
        let (domain, mut attr) = (self.handle.raw(), Default::default());
        // SAFETY: the domain is open.
        let returned =
            unsafe { call!(domain, ops.query_collective(domain, FI_BARRIER, &mut attr, 0)) };
        check("fi_query_collective", returned).map(drop)
    }

    /// Fails unless `fi_close` answers `FI_EBUSY`.
    #[track_caller]
    pub fn assert_busy(&self) {
        self.handle.assert_busy();
    }
}
