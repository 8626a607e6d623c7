//! The kinds of memory that an operation can own.
#![allow(unsafe_code)]

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use weft_fabric::hmem::cudarc::driver::{CudaSlice, DeviceSlice};
use weft_fabric::hmem::{self, Registration};
use weft_fabric::{Buffer as Memory, Iov, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Memory that can be sent: [`Bytes`], [`BytesMut`], or a [`Vec`] or [`CudaSlice`] of plain data.
///
/// An operation uses the buffer's length, never its spare capacity.
///
/// Handing over a `CudaSlice` first waits for the work that is queued on it and on its stream.
/// When it comes back, any stream may use it at once.
pub trait Buffer: Lend + Send + 'static {}

/// Memory that can be filled as well: any [`Buffer`] but `Bytes` whose elements accept any bits.
pub trait BufferMut: Buffer {}

/// Keeps other crates from implementing [`Buffer`]. Every implementor's memory stays where it is
/// when its owner moves, and for good if its owner is forgotten.
pub trait Lend {
    /// # Safety
    ///
    /// `self` must be neither used nor dropped while the core has the memory, and the core may
    /// write to it only if `Self` is a [`BufferMut`].
    #[doc(hidden)]
    unsafe fn lend(&mut self) -> Result<Memory>;
}

impl<T: IntoBytes + Immutable + Send + 'static> Buffer for Vec<T> {}
impl<T: IntoBytes + Immutable + FromBytes + Send + 'static> BufferMut for Vec<T> {}

impl<T> Lend for Vec<T> {
    #[inline]
    unsafe fn lend(&mut self) -> Result<Memory> {
        let len = size_of_val(self.as_slice());
        // SAFETY: the caller leaves the allocation alone.
        Ok(unsafe { Memory::host(self.as_mut_ptr().cast(), len) })
    }
}

impl Buffer for Bytes {}

impl Lend for Bytes {
    #[inline]
    unsafe fn lend(&mut self) -> Result<Memory> {
        // SAFETY: the caller keeps this reference, and those that share it only read.
        Ok(unsafe { Memory::host(self.as_ptr(), self.len()) })
    }
}

impl Buffer for BytesMut {}
impl BufferMut for BytesMut {}

impl Lend for BytesMut {
    #[inline]
    unsafe fn lend(&mut self) -> Result<Memory> {
        let len = self.len();
        // SAFETY: the caller leaves the allocation alone.
        Ok(unsafe { Memory::host(self.as_mut_ptr(), len) })
    }
}

impl<T: IntoBytes + Immutable + 'static> Buffer for CudaSlice<T> {}
impl<T: IntoBytes + Immutable + FromBytes + 'static> BufferMut for CudaSlice<T> {}

impl<T> Lend for CudaSlice<T> {
    unsafe fn lend(&mut self) -> Result<Memory> {
        let (address, len) = (hmem::settle(self)?, DeviceSlice::num_bytes(self));
        let device = Registration::detect(address, len)?.map(Arc::new);
        // SAFETY: no stream is using the slice, and the caller lets none start.
        Ok(unsafe { Memory::from_iovs([Iov { address, len, device }]) })
    }
}
