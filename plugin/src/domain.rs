//! `fid_domain`.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use libfabric_sys::*;
use weft::Provider;
use weft_fabric::domain::Threading;

use crate::boundary::{Errno, Result, given, require, status, unsupported};
use crate::eq::Eq;
use crate::fabric::Fabric;
use crate::format::Format;
use crate::info::Attributes;
use crate::object::{self, Class, Use, expect, fid_of, table};
use crate::{av, cntr, cq, endpoint, mr, provider};

pub struct Domain {
    pub core: Arc<weft_fabric::domain::Domain>,
    pub provider: Provider,
    /// The version that the application was written for, which fixes the size of its structs.
    pub api_version: u32,
    pub format: Format,
    pub mr_mode: c_int,
    pub has_hmem: bool,
    pub job_key: Option<Vec<u8>>,
    _fabric: Use,
}

/// What an object keeps of the domain it was opened from.
pub struct Parent {
    pub core: Arc<weft_fabric::domain::Domain>,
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
    pub fn close_with(
        &self,
        close: impl FnOnce(&weft_fabric::domain::Domain) -> weft_fabric::Result<()>,
    ) -> Result {
        if self.core.is_inherited() { Ok(()) } else { Ok(close(&self.core)?) }
    }
}

impl Class for Domain {
    type Head = fid_domain;
    const CLASS: usize = FI_CLASS_DOMAIN;

    unsafe fn bind(&mut self, other: fid_t, flags: u64) -> Result {
        // SAFETY: the caller vouches for it.
        unsafe { expect::<Eq, _>(other) }?;
        require(flags == 0, FI_ENOSYS, "registration is always synchronous")
    }

    unsafe fn control(_this: *mut Self, command: c_int, argument: *mut c_void) -> Result {
        // SAFETY: the caller vouches for it.
        unsafe { mr::control_raw_key(command, argument) }
    }
}

static OPS: fi_ops_domain = fi_ops_domain {
    size: size_of::<fi_ops_domain>(),
    av_open: Some(av::open),
    cq_open: Some(cq::open),
    endpoint: Some(endpoint::open),
    scalable_ep: unsupported!(A B C D),
    cntr_open: Some(cntr::open),
    poll_open: unsupported!(A B C),
    stx_ctx: unsupported!(A B C D),
    srx_ctx: unsupported!(A B C D),
    query_atomic: Some(endpoint::query_atomic),
    query_collective: unsupported!(A B C D),
    endpoint2: Some(open_endpoint_with_flags),
};

pub unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract, which under `FI_THREAD_DOMAIN` includes that calls do not overlap.
    status(|| unsafe {
        let (Fabric { provider }, in_use) = expect(fabric)?;
        let info = Attributes::read(given(info)?)?;
        let threading = match info.domain.threading {
            FI_THREAD_DOMAIN => Threading::serialized(),
            _ => Threading::SAFE,
        };
        let automatic = info.domain.data_progress == FI_PROGRESS_AUTO;
        let domain = Domain {
            core: Arc::new(weft_fabric::domain::Domain::new(
                provider::settings()?,
                threading,
                automatic,
            )),
            provider: *provider,
            api_version: (*fabric).api_version,
            format: Format::from_number(info.info.addr_format).ok_or(Errno(FI_EINVAL))?,
            mr_mode: match info.domain.mr_mode {
                FI_MR_BASIC => FI_MR_VIRT_ADDR | FI_MR_PROV_KEY,
                mode => mode,
            },
            has_hmem: info.info.caps & FI_HMEM != 0,
            job_key: info.domain_key,
            _fabric: in_use,
        };
        let head =
            fid_domain { fid: fid_of::<Domain>(context), ops: table(&OPS), mr: table(&mr::OPS) };
        object::open(out, head, domain)
    })
}

unsafe extern "C" fn open_endpoint_with_flags(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    if flags == 0 { unsafe { endpoint::open(domain, info, out, context) } } else { -FI_ENOSYS }
}
