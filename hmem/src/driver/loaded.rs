//! Which libraries the process has loaded.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

/// The loaded libraries whose file names begin with `prefix`, oldest first.
pub fn paths(prefix: &str) -> Vec<String> {
    let mut paths = Vec::new();
    visit_libraries(&mut |library| {
        // SAFETY: the loader passes a C string.
        let path = unsafe { CStr::from_ptr(library.dlpi_name) }.to_string_lossy();
        if path.rsplit('/').next().is_some_and(|file| file.starts_with(prefix)) {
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

/// Tells cheaply whether a library has been loaded.
pub struct Watch {
    prefix: &'static str,
    searched_at: AtomicU64,
    is_found: AtomicBool,
}

impl Watch {
    pub const fn new(prefix: &'static str) -> Watch {
        Watch { prefix, searched_at: AtomicU64::new(u64::MAX), is_found: AtomicBool::new(false) }
    }

    /// A thread that asks while another searches may get the older answer.
    pub fn is_loaded(&self) -> bool {
        if self.is_found.load(Ordering::Relaxed) {
            return true;
        }
        let count = load_count();
        let is_found = self.searched_at.swap(count, Ordering::Relaxed) != count
            && !paths(self.prefix).is_empty();
        self.is_found.fetch_or(is_found, Ordering::Relaxed) || is_found
    }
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
