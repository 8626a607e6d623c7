//! A page that holds up the thread that touches it, as a slow page fault would.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;
use std::{mem, ptr, thread};

use rustix::mm::{MprotectFlags, mprotect};
use rustix::param::page_size;

use crate::api::Buffer;

/// The address of the trapped page, or 0 once it is accessible again.
static PAGE: AtomicUsize = AtomicUsize::new(0);
static HAS_CAUGHT: AtomicBool = AtomicBool::new(false);

/// While it lives, a thread that touches the page waits in a signal handler. There is one at a time.
pub struct PageTrap(Buffer);

impl PageTrap {
    /// The first whole page of `buffer`, which is two pages of host memory.
    pub fn page_in(buffer: &Buffer) -> Buffer {
        buffer.slice(buffer.address().next_multiple_of(page_size()) - buffer.address(), page_size())
    }

    /// Traps a page from [`PageTrap::page_in`].
    pub fn set(page: &Buffer) -> PageTrap {
        assert!(page.len() == page_size() && PAGE.swap(page.address(), Ordering::SeqCst) == 0);
        HAS_CAUGHT.store(false, Ordering::SeqCst);
        // SAFETY: the struct is plain data, and the handler only uses atomics and sleeps.
        unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            action.sa_sigaction = wait_for_release as extern "C" fn(_, _, _) as usize;
            // Any later fault is a real one, and ends the process.
            action.sa_flags = libc::SA_SIGINFO | libc::SA_RESETHAND;
            libc::sigaction(libc::SIGSEGV, &action, ptr::null_mut());
        }
        let trap = PageTrap(page.clone());
        trap.protect(MprotectFlags::empty());
        trap
    }

    /// Whether a thread is waiting for the page.
    pub fn has_caught(&self) -> bool {
        HAS_CAUGHT.load(Ordering::SeqCst)
    }

    fn protect(&self, access: MprotectFlags) {
        let start = ptr::with_exposed_provenance_mut(self.0.address());
        // SAFETY: the page belongs to the buffer, which outlives the trap, and to nothing else.
        unsafe { mprotect(start, page_size(), access) }.unwrap();
    }
}

impl Drop for PageTrap {
    fn drop(&mut self) {
        self.protect(MprotectFlags::READ | MprotectFlags::WRITE);
        PAGE.store(0, Ordering::SeqCst);
    }
}

extern "C" fn wait_for_release(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes the details of the fault.
    let page = unsafe { (*info).si_addr() }.addr() / page_size() * page_size();
    while page != 0 && PAGE.load(Ordering::SeqCst) == page {
        HAS_CAUGHT.store(true, Ordering::SeqCst);
        thread::sleep(Duration::from_micros(100));
    }
}
