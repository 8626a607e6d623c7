//! The objects of libibverbs, and what a forked child must not keep of them.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::{fs, io, ptr};

use rustix::mm::{Advice, madvise};
use weft_os::Fd;

/// An object of the library, which is destroyed on drop. A forked child leaves it to its parent.
pub struct Owned<T> {
    pub pointer: *mut T,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    forks: u32,
}

// SAFETY: verbs objects may be used from any thread, and by several at once.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes the result of a call that sets `errno` when it fails.
    pub fn new(
        pointer: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        if pointer.is_null() {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { pointer, destroy, forks: weft_os::watch_forks() })
    }

    /// Whether this process made it.
    fn is_own(&self) -> bool {
        self.forks == weft_os::watch_forks()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.is_own() {
            // SAFETY: the object is not used again, and what depends on it has been dropped.
            unsafe { (self.destroy)(self.pointer) };
        }
    }
}

/// The result of a call that returns an error number.
pub fn check(status: c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(status.abs())) }
}

/// A descriptor of the library's, which a forked child closes.
pub type NotInherited = Fd<BorrowedFd<'static>>;

/// # Safety
///
/// The result must be dropped before the library closes `descriptor`.
pub unsafe fn not_inherited(descriptor: c_int) -> NotInherited {
    // SAFETY: the caller vouches for it.
    Fd::new(unsafe { BorrowedFd::borrow_raw(descriptor) })
}

/// Keeps the library's mappings of a device from forked children. Each would hold the device open,
/// and a dead parent's queue pair would go on taking packets. Only the kernel says where they are.
pub fn keep_mappings_from_children(device_file: &Path) {
    let (maps, name) =
        (fs::read("/proc/self/maps").unwrap_or_default(), device_file.to_string_lossy());
    for line in String::from_utf8_lossy(&maps).lines().filter(|line| line.ends_with(&*name)) {
        let mut bounds = line.split(['-', ' ']).map(|hex| usize::from_str_radix(hex, 16));
        if let (Some(Ok(start)), Some(Ok(end))) = (bounds.next(), bounds.next()) {
            // SAFETY: the advice leaves this process's view as it is.
            let _ = unsafe {
                madvise(ptr::without_provenance_mut(start), end - start, Advice::LinuxDontFork)
            };
        }
    }
}
