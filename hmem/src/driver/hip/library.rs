//! Finding the HIP runtime and its functions.

use libloading::Library;

use crate::error::{Error, Result};

const LIBRARIES: [&str; 3] = ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"];

/// Declares the functions. Opaque pointers are `usize`; outputs are references.
macro_rules! api {
    ($(fn $name:ident($($type:ty),*);)*) => {
        #[allow(non_snake_case)]
        struct Api {
            $($name: unsafe extern "C" fn($($type),*) -> c_int,)*
        }

        impl Api {
            fn resolve(library: &libloading::Library) -> Result<Api, libloading::Error> {
                // SAFETY: each type has the ABI of the C declaration.
                unsafe { Ok(Api { $($name: *library.get(stringify!($name))?,)* }) }
            }
        }
    };
}
pub(crate) use api;

/// Prefers the runtime that the application has loaded: another would not know its memory.
pub fn open_library() -> Result<(&'static str, Library)> {
    use libloading::os::unix;
    let open = |flags| {
        LIBRARIES.into_iter().find_map(|name| {
            // SAFETY: the library's initialisers have no preconditions.
            let library = unsafe { unix::Library::open(Some(name), unix::RTLD_LAZY | flags) };
            Some((name, library.ok()?.into()))
        })
    };
    let found = open(libc::RTLD_NOLOAD).or_else(|| open(0));
    found.ok_or_else(|| Error::Unavailable("cannot load libamdhip64.so.7, .6 or .5".to_owned()))
}
