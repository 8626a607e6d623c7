//! Opening a fabric, and what can be opened from it.

use std::ffi::{c_int, c_void};

use libfabric_sys::*;

use super::domain;
use crate::boundary::{Errno, Result, array, forbid_flags, given, refuse, require, status, string};
use crate::cntr::Cntr;
use crate::cq::Cq;
use crate::eq::{self, Eq};
use crate::fabric::Fabric;
use crate::names::CAPABILITIES;
use crate::object::{self, downcast, fid_of, table};
use crate::opened::{self, Opened};
use crate::passive;
use crate::provider_name::ProviderName;
use crate::wait::{Readiness, Waitable};
use crate::wait_set::{self, WaitSet};

static OPS: fi_ops_fabric = fi_ops_fabric {
    size: size_of::<fi_ops_fabric>(),
    domain: Some(domain::open),
    passive_ep: Some(passive::open),
    eq_open: Some(eq::open),
    wait_open: Some(wait_set::open),
    trywait: Some(trywait),
    domain2: Some(open_domain_with_flags),
};

pub unsafe extern "C" fn open(
    attr: *mut fi_fabric_attr,
    out: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        weft_os::fill_reserve()?;
        let attr = given(attr)?;
        let name = string(attr.name).unwrap_or_default();
        let provider = ProviderName::of_fabric(&name.to_string_lossy());
        let ProviderName { provider, .. } =
            provider.ok_or_else(|| refuse(FI_ENODATA, "fabric_attr->name is not Weft's"))?;
        let api_version = attr.api_version;
        let head = fid_fabric { fid: fid_of::<Fabric>(context), ops: table(&OPS), api_version };
        object::open(out, head, Fabric { provider, name: name.into() })?;
        let fabric = (*out).expose_provenance();
        opened::add(Opened {
            provider,
            api_version,
            fabric,
            fabric_name: name.into(),
            domain: None,
        });
        Ok(())
    })
}

unsafe extern "C" fn open_domain_with_flags(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_domain,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    match status(|| forbid_flags(flags, FI_ENOSYS, "fi_domain2", CAPABILITIES)) {
        // SAFETY: by the contract.
        0 => unsafe { domain::open(fabric, info, out, context) },
        refusal => refusal,
    }
}

unsafe extern "C" fn trywait(_fabric: *mut fid_fabric, fids: *mut fid_t, count: c_int) -> c_int {
    // SAFETY: by the contract.
    let prepare_sleep = |fid: fid_t| unsafe {
        if let Some((cq, _)) = downcast::<Cq>(fid) {
            cq.prepare_sleep()
        } else if let Some((cntr, _)) = downcast::<Cntr>(fid) {
            cntr.prepare_sleep()
        } else if let Some((set, _)) = downcast::<WaitSet>(fid) {
            set.prepare_sleep()
        } else {
            object::expect::<Eq, _>(fid)?.0.prepare_sleep()
        }
    };
    status(|| -> Result {
        require(count >= 0, FI_EINVAL, "the count is negative")?;
        // SAFETY: by the contract.
        for &fid in unsafe { array(fids, count as usize) }? {
            if prepare_sleep(fid)? != Readiness::Quiet {
                return Err(Errno(FI_EAGAIN));
            }
        }
        Ok(())
    })
}
