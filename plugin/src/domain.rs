//! `fid_domain`.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use libfabric_sys::*;
use weft::{Provider, Router};

use crate::boundary::{Errno, Result, array, given, put, require};
use crate::eq::Eq;
use crate::format::Format;
use crate::object::{Class, Use, expect};

pub type CoreDomain = weft_fabric::domain::Domain<Router>;

pub struct Domain {
    pub core: Arc<CoreDomain>,
    pub provider: Provider,
    /// The version that the application was written for, which fixes the size of its structs.
    pub api_version: u32,
    pub format: Format,
    pub mr_mode: c_int,
    pub has_hmem: bool,
    pub job_key: Option<Vec<u8>>,
    pub _fabric: Use,
}

/// What an object keeps of the domain it was opened from.
pub struct Parent {
    pub core: Arc<CoreDomain>,
    _domain: Use,
}

impl Parent {
    /// # Safety
    ///
    /// `handle` must be null or an open object.
    pub unsafe fn of<'a, H>(handle: *mut H) -> Result<(&'a Domain, Self)> {
        // SAFETY: the caller vouches for it.
        let (domain, in_use) = unsafe { expect::<Domain, _>(handle) }?;
        weft_os::require_memory()?;
        domain.core.require_own()?;
        Ok((domain, Self { core: domain.core.clone(), _domain: in_use }))
    }

    pub fn require_same(&self, other: &Self) -> Result {
        require(
            Arc::ptr_eq(&self.core, &other.core),
            FI_EDOMAIN,
            "the objects are of different domains",
        )
    }

    /// Runs the closing of an object, unless this is a forked child, which only forgets it.
    pub fn close_with(&self, close: impl FnOnce(&CoreDomain) -> weft_fabric::Result<()>) -> Result {
        if self.core.is_inherited() { Ok(()) } else { Ok(close(&self.core)?) }
    }
}

impl Class for Domain {
    type Head = fid_domain;
    const CLASS: usize = FI_CLASS_DOMAIN;

    unsafe fn bind(&self, other: fid_t, flags: u64) -> Result {
        // SAFETY: the caller vouches for it.
        unsafe { expect::<Eq, _>(other) }?;
        require(flags == 0, FI_ENOSYS, "registration is always synchronous")
    }

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        // SAFETY: the caller vouches for it.
        unsafe { control_raw_key(command, argument) }
    }
}

/// Answers `fi_mr_map_raw` and `fi_mr_unmap_key`, which are calls on the domain.
///
/// # Safety
///
/// `argument` must be what fi_control(3) prescribes for `command`.
unsafe fn control_raw_key(command: c_int, argument: *mut c_void) -> Result {
    match command {
        // SAFETY: the caller vouches for it.
        FI_MAP_RAW_MR => unsafe {
            let raw: &fi_mr_map_raw = given(argument.cast())?;
            let key = array(raw.raw_key, raw.key_size)?.try_into().map_err(|_| Errno(FI_EINVAL))?;
            put(raw.key, u64::from_le_bytes(key))
        },
        FI_UNMAP_KEY => Ok(()),
        _ => Err(Errno(FI_ENOSYS)),
    }
}
