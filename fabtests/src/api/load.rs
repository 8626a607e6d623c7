//! Finding a provider: through the installed libfabric, or built in.

use std::ffi::CString;

use libfabric_sys::*;
use libloading::Library;

use super::{Hints, Provider, is_weft};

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
