//! The table of providers.

use std::ffi::{CString, c_char, c_int};
use std::sync::{Once, OnceLock};

use libfabric_sys::*;
use weft::Provider;

use super::fabric;
use crate::boundary::{Errno, status};
use crate::fabric::API_VERSION;
use crate::provider_name::ProviderName;
use crate::{host, info};

/// Weft's own names, then the alias if this process has one.
fn names() -> impl Iterator<Item = ProviderName> {
    Provider::ALL.iter().copied().map(ProviderName::own).chain(ProviderName::alias())
}

/// One entry for each name, then one with no name. libfabric writes its own state into them.
fn table() -> *mut fi_provider {
    static TABLE: OnceLock<usize> = OnceLock::new();
    let address = TABLE.get_or_init(|| {
        let slots: [fi_getinfo; Provider::ALL.len() + 1] =
            [getinfo::<0>, getinfo::<1>, getinfo::<2>, getinfo::<3>, getinfo::<4>];
        let entries = names().zip(slots).map(|(name, getinfo)| fi_provider {
            version: name.version(),
            fi_version: API_VERSION,
            name: CString::new(name.text()).unwrap_or_default().into_raw(),
            getinfo: Some(getinfo),
            fabric: Some(fabric::open),
            ..Default::default()
        });
        entries
            .chain([fi_provider::default()])
            .collect::<Vec<_>>()
            .leak()
            .as_mut_ptr()
            .expose_provenance()
    });
    std::ptr::with_exposed_provenance_mut(*address)
}

/// What `fi_prov_ini` returns: the provider `weft`, which the others follow in memory.
/// It declares the settings, and does nothing else.
pub fn load() -> *mut fi_provider {
    static INTRODUCED: Once = Once::new();
    let loaded = std::panic::catch_unwind(|| {
        INTRODUCED.call_once(|| host::introduce(table()));
        table()
    });
    loaded.unwrap_or(std::ptr::null_mut())
}

/// The provider with this name, for a program that calls it without libfabric.
pub fn provider(name: &str) -> Option<&'static fi_provider> {
    host::log_to_standard_error();
    let index =
        Provider::ALL.iter().position(|&provider| Some(provider) == Provider::named(name))?;
    // SAFETY: the table has that entry, is never freed, and without libfabric is never changed.
    Some(unsafe { &*table().add(index) })
}

unsafe extern "C" fn getinfo<const INDEX: usize>(
    version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    out: *mut *mut fi_info,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        weft_os::fill_reserve()?;
        let name = names().nth(INDEX).ok_or(Errno(FI_ENODATA))?;
        info::get(name, version, [node, service], flags, hints, out)
    })
}
