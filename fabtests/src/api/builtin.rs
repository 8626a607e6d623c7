//! The Weft that is linked into this program.

use libfabric_sys::{fi_info, fi_provider};

/// The built-in provider of that name.
pub fn provider(_name: &str) -> Option<&'static fi_provider> {
    None
}

/// # Safety
/// `info` must be an answer of a built-in provider's `getinfo`.
pub unsafe extern "C" fn free_info(_info: *mut fi_info) {}
