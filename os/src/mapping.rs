//! Mapped memory that is unmapped on drop and that a forked child does not inherit.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::AsFd;
use std::{io, ptr};

use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};
use rustix::param::page_size;

/// A readable and writable mapping.
#[derive(Debug)]
pub struct Mapping {
    address: usize,
    len: usize,
    forks: u32,
    is_permanent: bool,
}

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

impl Mapping {
    /// Zeroed memory for this process alone.
    pub fn private(len: usize) -> io::Result<Self> {
        Self::private_at(0, len)
    }

    /// The same, at `address` if that is free, and otherwise where the kernel chooses.
    pub fn private_at(address: usize, len: usize) -> io::Result<Self> {
        let hint = ptr::without_provenance_mut(address);
        // SAFETY: the address is only a hint, so nothing is replaced.
        let start = unsafe { mm::mmap_anonymous(hint, len, READ_WRITE, MapFlags::PRIVATE) }?;
        Ok(Self::adopt(start, len))
    }

    /// The first `len` bytes of `file`, shared with whoever else maps it.
    pub fn shared(file: impl AsFd, len: usize) -> io::Result<Self> {
        // SAFETY: the kernel chooses the place, so nothing is replaced.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), len, READ_WRITE, MapFlags::SHARED, file, 0) }?;
        Ok(Self::adopt(start, len))
    }

    fn adopt(start: *mut std::ffi::c_void, len: usize) -> Self {
        // SAFETY: the advice leaves this process's view as it is. Where it is refused, a child
        // merely keeps the pages alive.
        let _ = unsafe { mm::madvise(start, len, Advice::LinuxDontFork) };
        let (address, forks) = (start.expose_provenance(), crate::fork::watch_forks());
        Self { address, len, forks, is_permanent: false }
    }

    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.len
    }

    /// The first byte, aligned to a page.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address)
    }

    /// Backs these addresses with pages now, when that can fail with an error and not with SIGBUS.
    pub fn populate(&self, addresses: Range<usize>) -> io::Result<()> {
        let start = addresses.start - addresses.start % page_size();
        // SAFETY: the advice changes no byte.
        match unsafe { self.advise(start..addresses.end, Advice::LinuxPopulateWrite) } {
            // Linux before 5.14. No file system's size limits a memfd, so faulting in works there.
            Ok(()) | Err(Errno::INVAL) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Frees the pages of a shared mapping that lie wholly within these addresses. Every process
    /// then reads zeros there.
    ///
    /// # Safety
    ///
    /// Nothing may rely on those bytes staying as they are.
    pub unsafe fn discard(&self, addresses: Range<usize>) {
        let start = addresses.start.next_multiple_of(page_size());
        let end = addresses.end - addresses.end % page_size();
        if start < end {
            // SAFETY: the caller gives the bytes up. If the kernel refuses, the pages merely stay.
            let _ = unsafe { self.advise(start..end, Advice::LinuxRemove) };
        }
    }

    /// Has every later write fault, even one from another process.
    ///
    /// # Safety
    ///
    /// This process must not write to the mapping again.
    pub unsafe fn make_read_only(&self) -> io::Result<()> {
        // SAFETY: the range is ours, and the caller only reads it from now on.
        Ok(unsafe { mm::mprotect(self.as_ptr().cast(), self.len, MprotectFlags::READ) }?)
    }

    /// Has the drop free the pages but keep the addresses, so that nothing else ever gets them.
    pub fn never_unmap(&mut self) {
        self.is_permanent = true;
    }

    unsafe fn advise(&self, addresses: Range<usize>, advice: Advice) -> Result<(), Errno> {
        assert!(self.address <= addresses.start && addresses.end <= self.address + self.len);
        let start = ptr::with_exposed_provenance_mut(addresses.start);
        // SAFETY: the range is within the mapping, and the caller answers for the advice.
        unsafe { mm::madvise(start, addresses.len(), advice) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.forks != crate::forks() {
            return;
        }
        // SAFETY: the range is ours, and nothing borrowed from it outlives `self`.
        let _ = unsafe {
            if self.is_permanent {
                self.advise(self.address..self.address + self.len, Advice::LinuxDontNeed)
            } else {
                mm::munmap(self.as_ptr().cast(), self.len)
            }
        };
    }
}
