//! Telling a forked child from its parent, and closing Weft's descriptors in the child.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeSet;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

type OpenDescriptors = MutexGuard<'static, BTreeSet<RawFd>>;

static FORKS: AtomicU32 = AtomicU32::new(0);
/// [`FORKS`], in the bits that no address has.
static mut THREAD_ID_SALT: usize = 0;
static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    static FORKING: Cell<Option<OpenDescriptors>> = const { Cell::new(None) };
}

/// How many forks lie between the first process and this one. What was made under another
/// number belongs to an ancestor.
#[inline]
pub fn forks() -> u32 {
    FORKS.load(Relaxed)
}

/// An even number other than zero that no other running thread has, here or in an ancestor.
#[inline(always)]
pub(crate) fn thread_id() -> usize {
    // SAFETY: it changes only in a new child, while that has one thread.
    thread_pointer() ^ unsafe { THREAD_ID_SALT }
}

/// Rust's thread-locals cost a call in a shared library, and so does `pthread_self`.
#[inline(always)]
fn thread_pointer() -> usize {
    let pointer: usize;
    // SAFETY: the ABI keeps the address of the thread's control block there.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, preserves_flags, readonly, pure));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, preserves_flags, nomem, pure));
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        {
            pointer = libc::pthread_self() as usize;
        }
    }
    pointer
}

/// The descriptors that a child closes. The lock is held across `fork`, so that the child sees
/// the set as it really is.
pub(crate) fn open_descriptors() -> OpenDescriptors {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts to count forks, and returns [`forks`]. Call it when making something that a child must
/// not use.
pub fn watch_forks() -> u32 {
    extern "C" fn before_fork() {
        let _ = FORKING.try_with(|held| held.set(Some(open_descriptors())));
    }

    extern "C" fn in_parent() {
        let _ = FORKING.try_with(Cell::take);
    }

    extern "C" fn in_child() {
        FORKS.fetch_add(1, Relaxed);
        // SAFETY: no other thread exists.
        unsafe { THREAD_ID_SALT = THREAD_ID_SALT.wrapping_add(1 << (usize::BITS - 12)) };
        if let Ok(Some(mut open)) = FORKING.try_with(Cell::take) {
            for fd in std::mem::take(&mut *open) {
                // SAFETY: the number is ours, and its owner will see that it has been closed.
                unsafe { libc::close(fd) };
            }
        }
    }

    static REGISTERED: Once = Once::new();
    // SAFETY: the handlers do not unwind, and the library is never unloaded.
    REGISTERED.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
    });
    forks()
}
