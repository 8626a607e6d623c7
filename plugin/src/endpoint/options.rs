//! `fi_getopt`, `fi_setopt` and `fi_cancel`.

use std::ffi::{c_int, c_void};

use libfabric_sys::*;
use weft::Provider;
use weft_fabric::INJECT_LIMIT;
use weft_fabric::atomic::ATOMIC_LIMIT;
use weft_fabric::hmem::{self, Iface};

use super::state::Endpoint;
use crate::boundary::{Errno, Result, array, posted, put_bytes, require, status, unsupported};
use crate::info::MESSAGE_LIMIT;
use crate::object::body;

/// Weft's own option for `fi_getopt`: the endpoint's counters as a C string of `name=value` pairs.
pub const OPT_COUNTERS: c_int = 0x5745_4654;

pub static OPS: fi_ops_ep = fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel: Some(cancel),
    getopt: Some(getopt),
    setopt: Some(setopt),
    tx_ctx: unsupported!(A B C D E),
    rx_ctx: unsupported!(A B C D E),
    rx_size_left: unsupported!(A),
    tx_size_left: unsupported!(A),
};

fn size_limit(option: c_int) -> Option<usize> {
    match option {
        FI_OPT_MAX_MSG_SIZE | FI_OPT_MAX_TAGGED_SIZE | FI_OPT_MAX_RMA_SIZE => Some(MESSAGE_LIMIT),
        FI_OPT_MAX_ATOMIC_SIZE | FI_OPT_INJECT_ATOMIC_SIZE => Some(ATOMIC_LIMIT),
        FI_OPT_INJECT_MSG_SIZE | FI_OPT_INJECT_TAGGED_SIZE | FI_OPT_INJECT_RMA_SIZE => {
            Some(INJECT_LIMIT)
        }
        _ => None,
    }
}

unsafe extern "C" fn cancel(endpoint: fid_t, context: *mut c_void) -> isize {
    posted(|| {
        // SAFETY: by the contract.
        let endpoint: &Endpoint = unsafe { body(endpoint) };
        // With nothing to cancel this is `FI_ENOENT`: after a 0, Open MPI 4.1 waits for the entry.
        Ok(endpoint.enabled()?.cancel(context.expose_provenance())?)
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
        let value = match option {
            _ if level != FI_OPT_ENDPOINT => return Err(Errno(FI_ENOPROTOOPT)),
            FI_OPT_MIN_MULTI_RECV => {
                endpoint.setup()?.spec.min_multi_receive.to_ne_bytes().to_vec()
            }
            FI_OPT_CUDA_API_PERMITTED => vec![endpoint.setup()?.spec.gpu_calls.into()],
            FI_OPT_SHARED_MEMORY_PERMITTED => {
                vec![endpoint.setup()?.bind_config.shared_memory.into()]
            }
            OPT_COUNTERS => (endpoint.enabled()?.counters_text()? + "\0").into_bytes(),
            _ => size_limit(option).ok_or(Errno(FI_ENOPROTOOPT))?.to_ne_bytes().to_vec(),
        };
        // SAFETY: by the contract.
        unsafe { put_bytes(&value, out, len) }
    })
}

unsafe extern "C" fn setopt(
    endpoint: fid_t,
    level: c_int,
    option: c_int,
    value: *const c_void,
    len: usize,
) -> c_int {
    fn sized<const N: usize>(value: &[u8]) -> Result<[u8; N]> {
        value.try_into().map_err(|_| Errno(FI_EINVAL))
    }
    status(|| {
        // SAFETY: by the contract.
        let (endpoint, value): (&Endpoint, _) =
            unsafe { (body(endpoint), array(value.cast(), len)?) };
        match option {
            _ if level != FI_OPT_ENDPOINT => Err(Errno(FI_ENOPROTOOPT)),
            FI_OPT_MIN_MULTI_RECV => {
                endpoint.set_min_multi_receive(usize::from_ne_bytes(sized(value)?))
            }
            FI_OPT_CUDA_API_PERMITTED => endpoint.permit_gpu_calls(sized(value)? != [0]),
            FI_OPT_SHARED_MEMORY_PERMITTED => endpoint.permit_shared_memory(sized(value)? != [0]),
            FI_OPT_FI_HMEM_P2P => match c_int::from_ne_bytes(sized(value)?) {
                FI_HMEM_P2P_ENABLED | FI_HMEM_P2P_PREFERRED => Ok(()),
                _ => Err(Errno(FI_EOPNOTSUPP)),
            },
            // A promise to stay below a limit gains Weft nothing, so it is only checked.
            _ => {
                let limit = size_limit(option).ok_or(Errno(FI_ENOPROTOOPT))?;
                require(
                    usize::from_ne_bytes(sized(value)?) <= limit,
                    FI_EINVAL,
                    "a limit cannot be raised",
                )
            }
        }
    })
}

impl Endpoint {
    fn set_min_multi_receive(&self, len: usize) -> Result {
        let mut setup = self.setup()?;
        setup.spec.min_multi_receive = len;
        Ok(self.core.get().map_or(Ok(()), |core| core.set_min_multi_receive(len))?)
    }

    fn permit_gpu_calls(&self, permitted: bool) -> Result {
        let mut setup = self.setup()?;
        require(
            !self.is_enabled(),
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
        let is_possible = permitted || self.provider != Provider::Shm;
        require(is_possible, FI_EOPNOTSUPP, "weft_shm has nothing but shared memory")?;
        let is_in_time = setup.address.is_none() || permitted == setup.bind_config.shared_memory;
        require(
            is_in_time,
            FI_EOPBADSTATE,
            "set FI_OPT_SHARED_MEMORY_PERMITTED before fi_getname and fi_enable",
        )?;
        setup.bind_config.shared_memory = permitted;
        Ok(())
    }
}
