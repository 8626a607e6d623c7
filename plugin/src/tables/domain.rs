//! Opening a domain, and what can be opened from it.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use libfabric_sys::*;

use crate::boundary::{Errno, given, status, unsupported};
use crate::domain::{CoreDomain, Domain};
use crate::fabric::Fabric;
use crate::format::Format;
use crate::info::Attributes;
use crate::object::{self, expect, fid_of, table};
use crate::{av, cntr, cq, endpoint, mr, settings};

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
    // SAFETY: by the contract.
    status(|| unsafe {
        let (Fabric { provider }, in_use) = expect(fabric)?;
        let info = Attributes::read(given(info)?)?;

        let automatic = info.domain.data_progress == FI_PROGRESS_AUTO;
        let domain = Domain {
            core: Arc::new(CoreDomain::new(settings::read()?, automatic)),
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
