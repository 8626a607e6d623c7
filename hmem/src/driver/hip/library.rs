//! Finding the HIP runtimes of this process, and their functions.
//!
//! A framework may bring its own copy of the runtime, and load it at any time. Each copy knows
//! only the memory that it allocated itself.

use std::ffi::{CStr, c_int, c_void};

use libloading::Library;
use libloading::os::unix;

use crate::error::{Error, Result, not_loaded};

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
    let loaded = loaded_paths();
    let found = loaded.iter().map(String::as_str).chain(NAMES).find_map(|path| open(path).ok());
    found.ok_or_else(|| Error::Unavailable("cannot load libamdhip64.so.7, .6 or .5".to_owned()))
}

/// The runtimes that are loaded, oldest first.
pub fn loaded_paths() -> Vec<String> {
    let mut paths = Vec::new();
    visit_libraries(&mut |library| {
        // SAFETY: the loader passes a C string.
        let path = unsafe { CStr::from_ptr(library.dlpi_name) }.to_string_lossy();
        if path.rsplit('/').next().is_some_and(|file| file.starts_with("libamdhip64")) {
            paths.push(path.into_owned());
        }
        true
    });
    paths
}

/// A number that grows whenever the process loads a library.
pub fn load_count() -> u64 {
    let mut count = 0;
    visit_libraries(&mut |library| {
        count = library.dlpi_adds;
        false
    });
    count
}

type Visitor<'a> = &'a mut dyn FnMut(&libc::dl_phdr_info) -> bool;

/// Shows `visitor` each loaded library, until it returns false.
fn visit_libraries(mut visitor: Visitor) {
    unsafe extern "C" fn visit(
        info: *mut libc::dl_phdr_info,
        _: usize,
        data: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid description, and the pointer that it was given below.
        c_int::from(!unsafe { (*data.cast::<Visitor>())(&*info) })
    }
    // SAFETY: the visitor outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut visitor).cast()) };
}
