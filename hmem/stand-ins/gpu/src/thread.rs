//! What the libraries keep for each thread.

use std::cell::Cell;
use std::ffi::CStr;
use std::sync::LazyLock;

use crate::status::NOT_READY;

pub const GLOBAL: u32 = 0;
pub const RELAXED: u32 = 2;

thread_local! {
    pub static CAPTURE_MODE: Cell<u32> = const { Cell::new(GLOBAL) };
    pub static HIP_ERROR: Cell<i32> = const { Cell::new(0) };
}

/// The HIP release, from the file name that the library was loaded by.
pub static HIP_MAJOR: LazyLock<u32> = LazyLock::new(|| {
    // SAFETY: the address is within this library, so the call fills in a file name.
    let file = unsafe {
        let mut info = std::mem::zeroed();
        libc::dladdr((&raw const HIP_MAJOR).cast(), &mut info);
        CStr::from_ptr(info.dli_fname).to_string_lossy()
    };
    file.rsplit('.').next().and_then(|suffix| suffix.parse().ok()).expect("a versioned file name")
});

/// Updates the last error. Before HIP 7 every call overwrites it, a successful one too.
pub fn note_result(call: &str, code: i32) {
    if call.starts_with("hip") && (*HIP_MAJOR < 7 || ![0, NOT_READY].contains(&code)) {
        HIP_ERROR.set(code);
    }
}
