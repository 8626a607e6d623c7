//! From pointers, iovecs and descriptors to a [`Buffer`].

use std::ffi::c_void;

use arrayvec::ArrayVec;
use libfabric_sys::*;
use weft_fabric::{Buffer, IOV_LIMIT, Iov};

use crate::boundary::{Result, array, require};
use crate::domain::Domain;
use crate::info::MESSAGE_LIMIT;
use crate::mr::Descriptor;

/// How an endpoint learns what memory a buffer is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Memory {
    /// Without `FI_HMEM` it is all host memory, and descriptors are ignored.
    Host,
    /// Under `FI_MR_HMEM` device memory comes with a descriptor.
    Described,
    /// Otherwise the driver is asked about whatever comes without one.
    Detected,
}

impl Memory {
    pub fn of(domain: &Domain) -> Self {
        match domain.has_hmem {
            false => Self::Host,
            true if domain.mr_mode & FI_MR_HMEM != 0 => Self::Described,
            true => Self::Detected,
        }
    }

    pub fn has_devices(self) -> bool {
        self != Self::Host
    }

    pub fn is_described(self) -> bool {
        self == Self::Described
    }

    /// # Safety
    ///
    /// The memory must be on loan as [`Buffer::host`] requires, and `descriptor` null or its own.
    #[inline(always)]
    pub unsafe fn one(
        self,
        start: *const c_void,
        len: usize,
        descriptor: *mut c_void,
    ) -> Result<Buffer> {
        // SAFETY: the caller vouches for both.
        unsafe {
            match self.is_plain_host(start, len, descriptor) {
                true => Ok(Buffer::host(start.cast(), len)),
                false => self.gather([(start, len)].into_iter(), &descriptor),
            }
        }
    }

    /// Whether these are known at a glance to describe host memory.
    #[inline(always)]
    pub fn is_plain_host(self, start: *const c_void, len: usize, descriptor: *mut c_void) -> bool {
        let is_host = self == Self::Host || (self == Self::Described && descriptor.is_null());
        is_host && !start.is_null() && len <= MESSAGE_LIMIT
    }

    /// # Safety
    ///
    /// As for [`Self::one`], for `count` iovecs and, unless that is null, as many descriptors.
    #[inline(always)]
    pub unsafe fn vector(
        self,
        iov: *const iovec,
        count: usize,
        descriptors: *const *mut c_void,
    ) -> Result<Buffer> {
        // SAFETY: the caller vouches for all.
        unsafe {
            match array(iov, count)? {
                [one] if self == Self::Host => {
                    self.one(one.iov_base, one.iov_len, std::ptr::null_mut())
                }
                all => self.gather(
                    all.iter().map(|iov| (iov.iov_base.cast_const(), iov.iov_len)),
                    descriptors,
                ),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Self::vector`].
    #[inline(never)]
    pub unsafe fn gather(
        self,
        runs: impl ExactSizeIterator<Item = (*const c_void, usize)>,
        descriptors: *const *mut c_void,
    ) -> Result<Buffer> {
        require(runs.len() <= IOV_LIMIT, FI_EINVAL, "too many iovecs")?;
        let (mut iovs, mut total) = (ArrayVec::<Iov, IOV_LIMIT>::new(), 0usize);
        for (index, (start, len)) in runs.enumerate() {
            total = total.saturating_add(len);
            require(total <= MESSAGE_LIMIT, FI_EMSGSIZE, "the buffer is too long")?;
            require(len == 0 || !start.is_null(), FI_EINVAL, "a buffer is NULL")?;
            let (address, mut device) = (start.expose_provenance(), None);
            if self.has_devices() {
                // SAFETY: the caller vouches for the descriptors.
                device = unsafe {
                    let descriptor = if descriptors.is_null() {
                        std::ptr::null()
                    } else {
                        *descriptors.add(index)
                    };
                    Descriptor::device_of(descriptor, address, len, self.is_described())?
                };
            }
            iovs.push(Iov { address, len, device });
        }
        // SAFETY: the caller vouches for the memory.
        Ok(unsafe { Buffer::from_iovs(iovs) })
    }
}
