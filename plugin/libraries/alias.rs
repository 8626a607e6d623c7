//! A further name for `libweft_fi.so`, which must be in the same folder.
//!
//! libfabric takes one provider from each file. This file's name, less `_fi`, is the provider that
//! it picks from the table that the main library returns. `libweft_alias_fi.so` picks the entry that
//! has the name of one of libfabric's providers, and there is none unless `FI_WEFT_ALIAS` is set.

use std::ffi::{CStr, CString, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use libfabric_sys::fi_provider;

/// libfabric's entry point.
#[unsafe(no_mangle)]
pub extern "C" fn fi_prov_ini() -> *mut fi_provider {
    let name = env!("CARGO_CRATE_NAME").trim_end_matches("_fi").as_bytes();
    let Some(mut provider) = main_table() else {
        eprintln!("weft: {} needs libweft_fi.so beside it", env!("CARGO_CRATE_NAME"));
        return std::ptr::null_mut();
    };
    // SAFETY: the table ends with an entry that has no name.
    unsafe {
        while !(*provider).name.is_null() {
            let found = CStr::from_ptr((*provider).name).to_bytes();
            if found == name || (name == b"weft_alias" && !found.starts_with(b"weft")) {
                return provider;
            }
            provider = provider.add(1);
        }
    }
    std::ptr::null_mut()
}

fn main_table() -> Option<*mut fi_provider> {
    // SAFETY: `dladdr` fills `here` with a path that lives as long as this library, and the symbol
    // looked up is the entry point, whose type libfabric fixes.
    unsafe {
        let mut here = std::mem::zeroed();
        (libc::dladdr(main_table as *const c_void, &mut here) != 0).then_some(())?;
        let path = Path::new(OsStr::from_bytes(CStr::from_ptr(here.dli_fname).to_bytes()));
        let main =
            CString::new(path.with_file_name("libweft_fi.so").as_os_str().as_bytes()).ok()?;
        let library = libc::dlopen(main.as_ptr(), libc::RTLD_NOW);
        (!library.is_null()).then_some(())?;
        let entry: Option<extern "C" fn() -> *mut fi_provider> =
            std::mem::transmute(libc::dlsym(library, c"fi_prov_ini".as_ptr()));
        Some(entry?()).filter(|table| !table.is_null())
    }
}
