//! Opening a domain, and what can be opened from it.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use libfabric_sys::*;

use crate::boundary::{forbid_flags, given, status, unsupported};
use crate::domain::{CoreDomain, Domain};
use crate::fabric::Fabric;
use crate::info::{self, Attributes};
use crate::names::OPERATION_FLAGS;
use crate::object::{self, expect, fid_of, table};
use crate::opened::{self, Opened};
use crate::{av, cntr, cq, endpoint, mr, poll_set, settings, shared_tx};

static OPS: fi_ops_domain = fi_ops_domain {
    size: size_of::<fi_ops_domain>(),
    av_open: Some(av::open),
    cq_open: Some(cq::open),
    endpoint: Some(endpoint::open),
    scalable_ep: Some(endpoint::open_scalable),
    cntr_open: Some(cntr::open),
    poll_open: Some(poll_set::open),
    stx_ctx: Some(shared_tx::open),
    srx_ctx: Some(endpoint::open_shared_rx),
    query_atomic: Some(endpoint::query_atomic),
    query_collective: unsupported!(fi_query_collective: A B C D),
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
        let (Fabric { provider, name: fabric_name }, in_use) = expect(fabric)?;
        let (provider, api_version) = (*provider, (*fabric).api_version);
        let mut info = Attributes::read(given(info)?, api_version)?;
        let settings = info::domain_settings(provider, settings::read()?, &mut info)?;
        let (_, format) = info::check("fi_domain", provider, api_version, &settings, &info)?;
        let config = info.domain_config(format);

        let domain = Domain {
            core: Arc::new(CoreDomain::new(settings, config.automatic_progress)),
            provider,
            api_version,
            config: config.clone(),
            eq: Default::default(),
            triggers: Default::default(),
            control_work: endpoint::control_work,
            _fabric: in_use,
        };
        let head =
            fid_domain { fid: fid_of::<Domain>(context), ops: table(&OPS), mr: table(&mr::OPS) };
        object::open(out, head, domain)?;
        let domain = Some(((*out).expose_provenance(), config));
        let (fabric, fabric_name) = (fabric.expose_provenance(), fabric_name.clone());
        opened::add(Opened { provider, api_version, fabric, fabric_name, domain });
        Ok(())
    })
}

unsafe extern "C" fn open_endpoint_with_flags(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    match status(|| forbid_flags(flags, FI_ENOSYS, "fi_endpoint2", OPERATION_FLAGS)) {
        // SAFETY: by the contract.
        0 => unsafe { endpoint::open(domain, info, out, context) },
        refusal => refusal,
    }
}
