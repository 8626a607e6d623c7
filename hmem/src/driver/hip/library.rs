//! Finding the HIP runtimes of this process, and their functions.
//!
//! A framework may bring its own copy of the runtime, and load it at any time. Each copy knows
//! only the memory that it allocated itself.

use libloading::Library;
use libloading::os::unix;

use crate::driver::loaded;
use crate::error::{Error, Result, not_loaded};

/// How the file name of every runtime begins.
pub const PREFIX: &str = "libamdhip64";

const NAMES: [&str; 3] = ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"];

/// Declares the functions. Opaque pointers are `usize`; outputs are references.
macro_rules! api {
    ($(fn $name:ident($($type:ty),*);)*) => {
        #[allow(non_snake_case)]
        struct Api {
            $($name: unsafe extern "C" fn($($type),*) -> c_int,)*
        }

        impl Api {
            fn resolve(library: &libloading::Library) -> Result<Api> {
                let missing = |error| $crate::error::not_loaded("libamdhip64", &error);
                // SAFETY: each type has the ABI of the C declaration.
                unsafe { Ok(Api { $($name: *library.get(stringify!($name)).map_err(missing)?,)* }) }
            }
        }
    };
}
pub(crate) use api;

/// Opens the library at `path`, or with that name.
pub fn open(path: &str) -> Result<Library> {
    // SAFETY: the runtime's initialisers have no preconditions.
    let library = unsafe { unix::Library::open(Some(path), unix::RTLD_LAZY) };
    library.map(Library::from).map_err(|error| not_loaded(path, &error))
}

/// Opens the first runtime that the application has loaded, or else the newest one installed.
pub fn open_first() -> Result<Library> {
    let loaded = loaded::paths(PREFIX);
    let found = loaded.iter().map(String::as_str).chain(NAMES).find_map(|path| open(path).ok());
    found.ok_or_else(|| Error::Unavailable("cannot load libamdhip64.so.7, .6 or .5".to_owned()))
}
