//! A page that takes as long to fault in as a test likes, as one in swap or in a network file can.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::mm::{self, Advice, UserfaultfdFlags};
use rustix::param::page_size;

/// From `linux/userfaultfd.h`.
const UFFD_API: u64 = 0xaa;
const UFFDIO_API: u32 = 0xc018_aa3f;
const UFFDIO_REGISTER: u32 = 0xc020_aa00;
const UFFDIO_REGISTER_MODE_MISSING: u64 = 1;

/// Whoever touches the page waits until this is dropped, and then reads zeros.
pub struct SlowPage(OwnedFd);

impl SlowPage {
    /// Takes out the last whole page below `end`.
    ///
    /// # Safety
    ///
    /// That page must be private memory whose contents nothing relies on.
    pub unsafe fn below(end: usize) -> io::Result<Self> {
        let page = end - end % page_size() - page_size();
        // SAFETY: the descriptor only ever delays faults.
        let faults = unsafe { mm::userfaultfd(UserfaultfdFlags::CLOEXEC) }?;
        let control = |request: u32, argument: &mut [u64]| {
            // SAFETY: each argument has the size and layout of its request's struct.
            let status =
                unsafe { libc::ioctl(faults.as_raw_fd(), request as _, argument.as_mut_ptr()) };
            if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
        };
        control(UFFDIO_API, &mut [UFFD_API, 0, 0])?;
        let (start, len) = (page as u64, page_size() as u64);
        control(UFFDIO_REGISTER, &mut [start, len, UFFDIO_REGISTER_MODE_MISSING, 0])?;
        let page = std::ptr::with_exposed_provenance_mut(page);
        // SAFETY: the caller gives the contents up.
        unsafe { mm::madvise(page, page_size(), Advice::LinuxDontNeed) }?;
        Ok(Self(faults))
    }

    /// Returns once a thread is waiting for the page.
    pub fn await_fault(&self) {
        rustix::io::read(&self.0, &mut [0; 32]).unwrap();
    }
}
