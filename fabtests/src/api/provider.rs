//! Finding a provider: through the installed libfabric, or built in.

use std::ffi::CString;
use std::fmt;

use libfabric_sys::*;
use libloading::Library;

use super::Hints;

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
    /// Prefers libfabric where it offers `name`, unless `builtin` is set and the name is Weft's.
    pub fn load(name: &str, builtin: bool) -> Result<Provider, String> {
        let c_name = CString::new(name).map_err(|_| "the name holds a NUL")?;
        if !is_weft(name) {
            return Self::in_libfabric(c_name)?.offered();
        }
        if !builtin && let Ok(provider) = Self::in_libfabric(c_name.clone()).and_then(Self::offered)
        {
            return Ok(provider);
        }
        let Some(&fi_provider { getinfo: Some(getinfo), fabric: Some(fabric), .. }) =
            weft_plugin::provider(name)
        else {
            return Err("this build of Weft does not have it".into());
        };
        Provider {
            name: c_name,
            getinfo,
            free_info: weft_plugin::free_info,
            fabric,
            libfabric: None,
        }
        .offered()
    }

    /// The newest API version that can be asked for.
    pub fn api_version(&self) -> u32 {
        self.libfabric.map_or(NEWEST_API, |version| version.min(NEWEST_API))
    }

    /// The entry points of the installed libfabric, whether or not it offers `name`.
    pub(crate) fn in_libfabric(name: CString) -> Result<Provider, String> {
        // SAFETY: these are libfabric's own signatures, and the library is never unloaded.
        let load = || unsafe {
            let library: &Library = Box::leak(Box::new(Library::new("libfabric.so.1")?));
            Ok(Provider {
                name,
                getinfo: *library.get("fi_getinfo")?,
                free_info: *library.get("fi_freeinfo")?,
                fabric: *library.get("fi_fabric")?,
                libfabric: Some(library.get::<extern "C" fn() -> u32>("fi_version")?()),
            })
        };
        load().map_err(|error: libloading::Error| {
            format!("libfabric.so.1 does not load ({error}); install libfabric")
        })
    }

    pub(crate) fn offered(self) -> Result<Provider, String> {
        match self.getinfo(&Hints::undemanding(0)) {
            Ok(_) => Ok(self),
            Err(_) => Err(format!("{self} offers no RDM endpoint under that name here")),
        }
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
