//! A provider's entry points, and Weft's names.

use std::ffi::CString;
use std::fmt;

use libfabric_sys::*;

/// How a [`Provider`] displays when no libfabric is in between.
pub const BUILT_IN: &str = "the built-in Weft";

const NEWEST_API: u32 = FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION);

/// The names that Weft goes by, `weft` first.
pub fn weft_names() -> impl Iterator<Item = &'static str> {
    weft::Provider::ALL.iter().map(|provider| provider.name())
}

/// Whether `name` is one of Weft's.
pub fn is_weft(name: &str) -> bool {
    weft_names().any(|known| known == name)
}

/// The entry points that lead to one provider. It displays as where they came from.
#[derive(Clone)]
pub struct Provider {
    pub(super) name: CString,
    pub(super) getinfo: fi_getinfo,
    pub(super) free_info: unsafe extern "C" fn(*mut fi_info),
    pub(super) fabric: fi_fabric,
    /// The version of the libfabric in between, if there is one.
    pub(super) libfabric: Option<u32>,
}

impl Provider {
    /// The newest API version that can be asked for.
    pub fn api_version(&self) -> u32 {
        self.libfabric.map_or(NEWEST_API, |version| version.min(NEWEST_API))
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.libfabric {
            Some(version) => write!(f, "libfabric {}.{}", FI_MAJOR(version), FI_MINOR(version)),
            None => f.write_str(BUILT_IN),
        }
    }
}
