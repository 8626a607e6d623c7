//! Telling a forked child from its parent, and closing Weft's descriptors in the child.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeSet;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

type DescriptorSet = Mutex<BTreeSet<RawFd>>;
type OpenDescriptors = MutexGuard<'static, BTreeSet<RawFd>>;

static FORKS: AtomicU32 = AtomicU32::new(0);
/// [`FORKS`], in the bits that no address has.
static mut THREAD_ID_SALT: usize = 0;
static FIRST_SET: DescriptorSet = Mutex::new(BTreeSet::new());
static OPEN: AtomicPtr<DescriptorSet> = AtomicPtr::new((&raw const FIRST_SET).cast_mut());

thread_local! {
    /// While this thread is inside `fork`: the process that called it.
    static FORKING: Cell<Option<u32>> = const { Cell::new(None) };
    /// The lock is held across `fork`, so that the child sees the set as it really is.
    static HELD: Cell<Option<OpenDescriptors>> = const { Cell::new(None) };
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

fn descriptor_set() -> &'static DescriptorSet {
    // SAFETY: it points to a static, or to a set that was leaked.
    unsafe { &*OPEN.load(Relaxed) }
}

/// The descriptors that a child closes. Call [`watch_forks`] first.
pub(crate) fn open_descriptors() -> OpenDescriptors {
    descriptor_set().lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts to count forks, and returns [`forks`]. Call it when making or closing something that a
/// child must not use: unlike `forks`, it is right inside the program's own fork handlers too.
pub fn watch_forks() -> u32 {
    extern "C" fn before_fork() {
        FORKING.set(Some(std::process::id()));
        let _ = HELD.try_with(|held| held.set(Some(open_descriptors())));
    }

    extern "C" fn in_parent() {
        FORKING.set(None);
        release_descriptors();
    }

    extern "C" fn in_child() {
        if FORKING.get().is_some() {
            become_child();
        }
    }

    static REGISTERED: Once = Once::new();
    // SAFETY: the handlers do not unwind, and the library is never unloaded.
    REGISTERED.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
    });
    // Handlers that were registered before ours run between them.
    match FORKING.get() {
        Some(parent) if parent != std::process::id() => become_child(),
        // Such a handler may wait for a thread that needs the lock.
        Some(_) => release_descriptors(),
        None => {}
    }
    forks()
}

fn release_descriptors() {
    let _ = HELD.try_with(Cell::take);
}

fn become_child() {
    FORKING.set(None);
    FORKS.fetch_add(1, Relaxed);
    // SAFETY: no other thread exists, since starting one of Weft's begins with `watch_forks`.
    unsafe { THREAD_ID_SALT = THREAD_ID_SALT.wrapping_add(1 << (usize::BITS - 12)) };
    release_descriptors();
    let Ok(mut open) = descriptor_set().try_lock() else {
        // The lock was released early, and a thread that has not come along was changing the set.
        return OPEN.store(Box::leak(Box::default()), Relaxed);
    };
    for fd in std::mem::take(&mut *open) {
        // SAFETY: the number is ours, and its owner will see that it has been closed.
        unsafe { libc::close(fd) };
    }
}
