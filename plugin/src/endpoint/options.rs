//! `fi_getopt`, `fi_setopt` and `fi_cancel`.

use std::ffi::{c_int, c_void};

use libfabric_sys::*;
use weft::Provider;
use weft_fabric::atomic::ATOMIC_LIMIT;
use weft_fabric::hmem::{self, Iface};
use weft_fabric::{CONNECTION_DATA_LIMIT, INJECT_LIMIT};

use super::counters::{self, OPT_COUNTERS, OPT_PEER_COUNTERS};
use super::state::{Endpoint, Role};
use super::{contexts, limited};
use crate::boundary::{
    Errno, Result, array, posted, put_bytes, refuse, require, status, unsupported,
};

use crate::names::{self, OPTIONS};
use crate::object::body;

pub static OPS: fi_ops_ep = fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel: Some(cancel),
    getopt: Some(getopt),
    setopt: Some(setopt),
    tx_ctx: Some(contexts::open_transmit),
    rx_ctx: Some(contexts::open_receive),
    rx_size_left: unsupported!(fi_rx_size_left: A),
    tx_size_left: unsupported!(fi_tx_size_left: A),
};

fn refuse_option(errno: c_int, option: c_int, reason: impl std::fmt::Display) -> Errno {
    refuse(errno, format!("option {} {reason}", names::of_value(option, OPTIONS)))
}

fn require_level(level: c_int) -> Result {
    require(level == FI_OPT_ENDPOINT, FI_ENOPROTOOPT, "an option's level must be FI_OPT_ENDPOINT")
}

/// The greatest value of a size option. Any other option is refused.
fn size_limit(endpoint: &Endpoint, option: c_int) -> Result<usize> {
    match option {
        FI_OPT_MAX_MSG_SIZE | FI_OPT_MAX_TAGGED_SIZE | FI_OPT_MAX_RMA_SIZE => {
            Ok(endpoint.setup()?.message_limit())
        }
        FI_OPT_MAX_ATOMIC_SIZE | FI_OPT_INJECT_ATOMIC_SIZE => Ok(ATOMIC_LIMIT),
        FI_OPT_INJECT_MSG_SIZE | FI_OPT_INJECT_TAGGED_SIZE | FI_OPT_INJECT_RMA_SIZE => {
            Ok(INJECT_LIMIT)
        }
        _ => Err(refuse_option(FI_ENOPROTOOPT, option, "is not supported")),
    }
}

unsafe extern "C" fn cancel(endpoint: fid_t, context: *mut c_void) -> isize {
    posted(|| {
        // SAFETY: by the contract.
        let endpoint: &Endpoint = unsafe { body(endpoint) };
        let shared =
            if let Role::SharedReceive(shared) = &endpoint.role { Some(shared) } else { None };
        if shared.is_none() {
            endpoint.enabled()?;
        }
        // fi_endpoint(3): an operation that was posted without a context cannot be cancelled.
        require(!context.is_null(), FI_ENOENT, "fi_cancel needs an operation's context")?;
        // With nothing to cancel this is `FI_ENOENT`: after a 0, Open MPI 4.1 waits for the entry.
        Ok(match shared {
            Some(shared) => shared.cancel(context.expose_provenance()),
            None => endpoint.enabled()?.cancel(context.expose_provenance()),
        }?)
    })
}

unsafe extern "C" fn getopt(
    endpoint: fid_t,
    level: c_int,
    option: c_int,
    out: *mut c_void,
    len: *mut usize,
) -> c_int {
    status(|| {
        // SAFETY: by the contract.
        let endpoint: &Endpoint = unsafe { body(endpoint) };
        require_level(level)?;
        let value = match option {
            FI_OPT_FI_HMEM_P2P if endpoint.parent.core.settings().peer_to_peer => {
                endpoint.owner().setup()?.p2p.to_ne_bytes().to_vec()
            }
            FI_OPT_FI_HMEM_P2P => FI_HMEM_P2P_DISABLED.to_ne_bytes().to_vec(),
            FI_OPT_MIN_MULTI_RECV => {
                endpoint.setup()?.spec.min_multi_receive.to_ne_bytes().to_vec()
            }
            FI_OPT_CUDA_API_PERMITTED => vec![endpoint.owner().setup()?.spec.gpu_calls.into()],
            FI_OPT_CM_DATA_SIZE if matches!(endpoint.owner().role, Role::Connected) => {
                CONNECTION_DATA_LIMIT.to_ne_bytes().to_vec()
            }
            FI_OPT_SHARED_MEMORY_PERMITTED => {
                vec![endpoint.owner().setup()?.naming()?.bind_config.shared_memory.into()]
            }
            OPT_COUNTERS => counters::of_endpoint(&endpoint.enabled()?.counters()?),
            OPT_PEER_COUNTERS => counters::of_peers(&endpoint.enabled()?.peer_counters()?),
            _ => {
                let limit = size_limit(endpoint, option)?;
                endpoint.setup()?.limits.get(&option).unwrap_or(&limit).to_ne_bytes().to_vec()
            }
        };
        // SAFETY: by the contract.
        unsafe { put_bytes(&value, out, len) }
    })
}

unsafe extern "C" fn setopt(
    handle: fid_t,
    level: c_int,
    option: c_int,
    value: *const c_void,
    len: usize,
) -> c_int {
    fn sized<const N: usize>(option: c_int, value: &[u8]) -> Result<[u8; N]> {
        value.try_into().map_err(|_| refuse_option(FI_EINVAL, option, format!("has {N} bytes")))
    }
    status(|| {
        // SAFETY: by the contract.
        let (endpoint, value): (&Endpoint, _) =
            unsafe { (body(handle), array(value.cast(), len)?) };
        require_level(level)?;
        let size = || sized(option, value).map(usize::from_ne_bytes);
        let switch = || sized(option, value).map(|[byte]| byte != 0);
        match option {
            FI_OPT_MIN_MULTI_RECV => endpoint.set_min_multi_receive(size()?),
            FI_OPT_CUDA_API_PERMITTED => endpoint.owner().permit_gpu_calls(switch()?),
            FI_OPT_SHARED_MEMORY_PERMITTED => endpoint.owner().permit_shared_memory(switch()?),
            FI_OPT_FI_HMEM_P2P => {
                endpoint.owner().set_p2p(c_int::from_ne_bytes(sized(option, value)?))
            }
            _ => {
                let (limit, size) = (size_limit(endpoint, option)?, size()?);
                if size > limit {
                    return Err(refuse_option(FI_EINVAL, option, format!("is at most {limit}")));
                }
                let mut setup = endpoint.setup()?;
                setup.limits.insert(option, size);
                if size < limit {
                    // SAFETY: by fi_endpoint(3), options are set before there are data calls.
                    unsafe { limited::install(handle.cast()) };
                }
                Ok(())
            }
        }
    })
}

impl Endpoint {
    fn set_p2p(&self, mode: c_int) -> Result {
        let staged = "FI_HMEM_P2P_REQUIRED is not supported, since short GPU transfers are staged";
        require(mode != FI_HMEM_P2P_REQUIRED, FI_EOPNOTSUPP, staged)?;
        let is_known =
            matches!(mode, FI_HMEM_P2P_ENABLED | FI_HMEM_P2P_PREFERRED | FI_HMEM_P2P_DISABLED);
        require(is_known, FI_EOPNOTSUPP, "no such value of FI_OPT_FI_HMEM_P2P")?;
        let (mut setup, peer_to_peer) = (self.setup()?, mode != FI_HMEM_P2P_DISABLED);
        let is_in_time = !setup.has_started() || peer_to_peer == setup.spec.peer_to_peer;
        require(is_in_time, FI_EOPBADSTATE, "set FI_OPT_FI_HMEM_P2P before fi_enable")?;
        (setup.p2p, setup.spec.peer_to_peer) = (mode, peer_to_peer);
        Ok(())
    }
    fn set_min_multi_receive(&self, len: usize) -> Result {
        let mut setup = self.setup()?;
        setup.spec.min_multi_receive = len;
        if let Role::SharedReceive(shared) = &self.role {
            shared.set_min_multi_receive(len)?;
        }
        let cores = setup.pairs.iter().filter_map(|pair| pair.core.as_ref());
        Ok(cores.chain(self.core.get()).try_for_each(|core| core.set_min_multi_receive(len))?)
    }

    fn permit_gpu_calls(&self, permitted: bool) -> Result {
        let mut setup = self.setup()?;
        require(
            !setup.has_started(),
            FI_EOPBADSTATE,
            "set FI_OPT_CUDA_API_PERMITTED before fi_enable",
        )?;
        if !permitted && self.memory.has_devices() {
            let has_gdrcopy = hmem::available(Iface::Cuda) && hmem::gdrcopy_available();
            let can_do_without =
                self.parent.core.settings().gdrcopy && has_gdrcopy && self.memory.is_described();
            require(
                can_do_without,
                FI_EOPNOTSUPP,
                "doing without CUDA calls needs gdrcopy and FI_MR_HMEM",
            )?;
        }
        setup.spec.gpu_calls = permitted;
        Ok(())
    }

    fn permit_shared_memory(&self, permitted: bool) -> Result {
        let mut setup = self.setup()?;
        let is_possible = permitted || self.parent.domain.provider != Provider::Shm;
        require(is_possible, FI_EOPNOTSUPP, "weft_shm has nothing but shared memory")?;
        let naming = setup.naming()?;
        if permitted == naming.bind_config.shared_memory {
            return Ok(());
        }
        require(
            !naming.is_announced && !naming.is_in_use(),
            FI_EOPBADSTATE,
            "set FI_OPT_SHARED_MEMORY_PERMITTED before fi_getname and fi_enable",
        )?;
        naming.bind_config.shared_memory = permitted;
        // `fi_setname` may have opened its transports.
        if naming.release().is_some() {
            naming.address(self.parent.core.settings())?;
        }
        Ok(())
    }
}
