//! From pointers, iovecs and descriptors to a [`Buffer`].

use std::cell::Cell;
use std::ffi::c_void;

use arrayvec::ArrayVec;
use libfabric_sys::*;
use weft_fabric::hmem::Registration;
use weft_fabric::{Buffer, IOV_LIMIT, Iov};

use crate::boundary::{Result, array, require};
use crate::descriptor::{Descriptor, NEEDS_HMEM};
use crate::domain::Domain;
use crate::info::MESSAGE_LIMIT;

/// A longer buffer that is said to be host memory is checked, since that takes next to no time
/// beside its copy.
const UNCHECKED_LIMIT: usize = 64 << 10;

/// How an endpoint learns what memory a buffer is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Memory {
    /// Without `FI_HMEM` it is all host memory, and descriptors are ignored.
    Host,
    /// It is all host memory too, but a card reaches what comes with a descriptor.
    Pinned,
    /// Under `FI_MR_HMEM` device memory comes with a descriptor.
    Described,
    /// Otherwise the driver is asked about whatever comes without one.
    Detected,
}

impl Memory {
    pub fn of(domain: &Domain) -> Self {
        match domain.config.has_hmem {
            false if domain.pins_host_memory() => Self::Pinned,
            false => Self::Host,
            true if domain.config.mr_mode & FI_MR_HMEM != 0 => Self::Described,
            true => Self::Detected,
        }
    }

    pub fn has_devices(self) -> bool {
        matches!(self, Self::Described | Self::Detected)
    }

    pub fn reads_descriptors(self) -> bool {
        self != Self::Host
    }

    pub fn is_described(self) -> bool {
        self == Self::Described
    }

    /// Fails if the CPU would fault on what the program has passed as host memory.
    fn check_host(self, address: usize) -> Result {
        thread_local! {
            static LAST_CHECKED: Cell<usize> = const { Cell::new(0) };
        }
        if LAST_CHECKED.get() != address {
            let reason = match self {
                Self::Host | Self::Pinned => NEEDS_HMEM,
                _ => {
                    "the buffer is GPU memory, but did not come with the descriptor of its registration"
                }
            };
            require(!Registration::is_closed_to_cpu(address), FI_EINVAL, reason)?;
            LAST_CHECKED.set(address);
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The memory must be on loan as [`Buffer::host`] requires. `descriptors` must be null, or
    /// hold for each run null or its descriptor.
    #[inline(never)]
    pub unsafe fn gather(
        self,
        runs: impl ExactSizeIterator<Item = (*const c_void, usize)>,
        descriptors: *const *mut c_void,
    ) -> Result<Buffer> {
        require(runs.len() <= IOV_LIMIT, FI_EINVAL, "too many iovecs")?;
        let (mut iovs, mut total) = (ArrayVec::<Iov, IOV_LIMIT>::new(), 0usize);
        let mut pinnables = ArrayVec::<_, IOV_LIMIT>::new();
        for (index, (start, len)) in runs.enumerate() {
            total = total.saturating_add(len);
            require(total <= MESSAGE_LIMIT, FI_EMSGSIZE, "the buffer is too long")?;
            require(len == 0 || !start.is_null(), FI_EINVAL, "a buffer is NULL")?;
            let (address, mut device) = (start.expose_provenance(), None);
            let mut descriptor = std::ptr::null_mut();
            if self.reads_descriptors() && !descriptors.is_null() && len > 0 {
                // SAFETY: the caller vouches for the descriptors.
                let known = unsafe {
                    descriptor = *descriptors.add(index);
                    descriptor.cast::<Descriptor>().as_ref()
                };
                pinnables.extend(known.map(|known| &known.pinnables).filter(|all| !all.is_empty()));
            }
            if self.has_devices() {
                // SAFETY: as above.
                device = unsafe {
                    Descriptor::device_of(descriptor, address, len, self.is_described())
                }?;
            }
            // Of many short pieces, the one that takes the buffer over the limit stands for all.
            let is_due = total > UNCHECKED_LIMIT
                && (len > UNCHECKED_LIMIT || total - len <= UNCHECKED_LIMIT);
            if is_due && (!self.has_devices() || (self.is_described() && descriptor.is_null())) {
                self.check_host(address)?;
            }
            iovs.push(Iov { address, len, device });
        }
        // SAFETY: the caller vouches for the memory.
        let mut buffer = unsafe { Buffer::from_iovs(iovs) };
        pinnables.into_iter().for_each(|added| buffer.add_pinnables(added));
        Ok(buffer)
    }
}

/// The local memory of an operation, as a call gives it.
///
/// # Safety
///
/// For both methods, the pointers must be valid as fi_msg(3) says, and the memory on loan as
/// [`Buffer::host`] requires.
pub trait Local: Copy {
    /// Its start and length, if it is known at a glance to be one run of host memory, and has at
    /// most `limit` bytes.
    unsafe fn host(self, memory: Memory, limit: usize) -> Option<(*const u8, usize)>;

    /// Whether it is given as a single pointer, and that is null.
    fn is_null(self) -> bool {
        false
    }

    /// [`Self::buffer`] for the other cases.
    unsafe fn gather(self, memory: Memory) -> Result<Buffer>;

    #[inline(always)]
    unsafe fn buffer(self, memory: Memory) -> Result<Buffer> {
        // SAFETY: the caller vouches for it.
        unsafe {
            match self.host(memory, UNCHECKED_LIMIT) {
                Some((start, len)) => Ok(Buffer::host(start, len)),
                None => self.gather(memory),
            }
        }
    }
}

/// A start, a length and a descriptor.
#[derive(Clone, Copy)]
pub struct Contiguous(pub *const c_void, pub usize, pub *mut c_void);

/// Iovecs, their descriptors, and how many iovecs there are.
#[derive(Clone, Copy)]
pub struct Vectored(pub *const iovec, pub *const *mut c_void, pub usize);

impl Local for Contiguous {
    #[inline(always)]
    fn is_null(self) -> bool {
        self.0.is_null()
    }
    #[inline(always)]
    unsafe fn host(self, memory: Memory, limit: usize) -> Option<(*const u8, usize)> {
        let Self(start, len, descriptor) = self;
        // SAFETY: the caller vouches for it. For plain host memory it may be anything.
        let descriptor = || unsafe { descriptor.cast::<Descriptor>().as_ref() };
        let is_host = memory == Memory::Host
            || descriptor().map_or(memory != Memory::Detected, |known| known.is_plain);
        if is_host && !start.is_null() && len <= limit {
            return Some((start.cast(), len));
        }
        std::hint::cold_path();
        (len == 0 && start.is_null()).then_some((std::ptr::dangling(), 0))
    }

    #[inline(always)]
    unsafe fn gather(self, memory: Memory) -> Result<Buffer> {
        let Self(start, len, descriptor) = self;
        // SAFETY: the caller vouches for it.
        unsafe { memory.gather([(start, len)].into_iter(), &descriptor) }
    }
}

impl Local for Vectored {
    #[inline(always)]
    unsafe fn host(self, memory: Memory, limit: usize) -> Option<(*const u8, usize)> {
        let Self(iov, descriptors, 1) = self else { return None };
        // SAFETY: the caller vouches for it. For plain host memory the descriptors may be anything.
        unsafe {
            let &iovec { iov_base, iov_len } = iov.as_ref()?;
            let is_described = memory.reads_descriptors() && !descriptors.is_null();
            let descriptor = if is_described { *descriptors } else { std::ptr::null_mut() };
            Contiguous(iov_base, iov_len, descriptor).host(memory, limit)
        }
    }

    #[inline(always)]
    unsafe fn gather(self, memory: Memory) -> Result<Buffer> {
        let Self(iov, descriptors, count) = self;
        // SAFETY: the caller vouches for it.
        unsafe {
            let runs =
                array(iov, count)?.iter().map(|iov| (iov.iov_base.cast_const(), iov.iov_len));
            memory.gather(runs, descriptors)
        }
    }
}
