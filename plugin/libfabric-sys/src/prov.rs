//! `rdma/providers/fi_prov.h`: what a plugin hands to libfabric.

use core::ffi::{c_char, c_int, c_void};

use crate::{fi_context, fi_fabric_attr, fi_info, fi_param_type, fid_fabric};

/// The type of libfabric's function `fi_getinfo`, and of a provider's.
pub type fi_getinfo = unsafe extern "C" fn(
    version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    info: *mut *mut fi_info,
) -> c_int;

/// The type of libfabric's function `fi_fabric`, and of a provider's.
pub type fi_fabric = unsafe extern "C" fn(
    attr: *mut fi_fabric_attr,
    fabric: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int;

/// The type of libfabric's function `fi_param_define`. The help text is a `printf` format.
pub type fi_param_define = unsafe extern "C" fn(
    provider: *const fi_provider,
    name: *const c_char,
    type_: fi_param_type,
    help: *const c_char,
    ...
) -> c_int;

/// The type of libfabric's function `fi_param_get`.
pub type fi_param_get = unsafe extern "C" fn(
    provider: *mut fi_provider,
    name: *const c_char,
    value: *mut c_void,
) -> c_int;

structs! {
    /// A provider, as a plugin's `fi_prov_ini` returns it.
    struct fi_provider {
        version: u32, fi_version: u32,
        /// Written by libfabric, so a provider must lie in writable memory.
        context: fi_context,
        name: *const c_char,
        getinfo: Option<fi_getinfo>, fabric: Option<fi_fabric>,
        cleanup: Option<unsafe extern "C" fn()>,
    }
}
