//! The kinds of memory that an operation can own.
#![allow(unsafe_code)]

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use weft_fabric::hmem::cudarc::driver::{CudaSlice, DeviceSlice};
use weft_fabric::hmem::{self, Registration};
use weft_fabric::{Buffer as Memory, Error, IOV_LIMIT, Iov, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Memory that can be sent: [`Bytes`], [`BytesMut`], a [`Vec`] or [`CudaSlice`] of plain data, a
/// [`RawBuffer`](crate::RawBuffer), or `()` for none. A pair or a [`Vectored`] list of buffers is
/// one run of bytes.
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

    /// Does ahead of time the waiting that `lend` would do.
    #[doc(hidden)]
    #[inline]
    fn settle(&mut self) -> Result<()> {
        Ok(())
    }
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
    fn settle(&mut self) -> Result<()> {
        Ok(hmem::settle(self).map(drop)?)
    }
    unsafe fn lend(&mut self) -> Result<Memory> {
        let (address, len) = (hmem::settle(self)?, DeviceSlice::num_bytes(self));
        let device = Registration::detect(address, len)?.map(Arc::new);
        // SAFETY: no stream is using the slice, and the caller lets none start.
        Ok(unsafe { Memory::from_iovs([Iov { address, len, device }]) })
    }
}

impl Buffer for () {}
impl BufferMut for () {}

impl Lend for () {
    unsafe fn lend(&mut self) -> Result<Memory> {
        Ok(Memory::default())
    }
}

/// Up to 64 buffers that an operation reads or fills in turn, as it would an array of iovecs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Vectored<B>(pub Vec<B>);

impl<B: Buffer> Buffer for Vectored<B> {}
impl<B: BufferMut> BufferMut for Vectored<B> {}

impl<B: Lend> Lend for Vectored<B> {
    fn settle(&mut self) -> Result<()> {
        self.0.iter_mut().try_for_each(B::settle)
    }
    unsafe fn lend(&mut self) -> Result<Memory> {
        // SAFETY: the caller's promise covers each part.
        unsafe { join(self.0.iter_mut().map(|part| part.lend())) }
    }
}

impl<A: Buffer, B: Buffer> Buffer for (A, B) {}
impl<A: BufferMut, B: BufferMut> BufferMut for (A, B) {}

impl<A: Lend, B: Lend> Lend for (A, B) {
    fn settle(&mut self) -> Result<()> {
        self.0.settle().and_then(|()| self.1.settle())
    }
    unsafe fn lend(&mut self) -> Result<Memory> {
        // SAFETY: the caller's promise covers each part.
        unsafe { join([self.0.lend(), self.1.lend()]) }
    }
}

/// # Safety
///
/// The parts must be on loan for as long as the result is.
unsafe fn join(parts: impl IntoIterator<Item = Result<Memory>>) -> Result<Memory> {
    let mut iovs = Vec::new();
    for part in parts {
        iovs.extend(part?.iovs(0, usize::MAX));
    }
    if iovs.len() > IOV_LIMIT {
        return Err(Error::Invalid("a buffer has at most 64 pieces; use a list of blocks"));
    }
    // SAFETY: the caller's promise. So few runs of real memory cannot overflow a length.
    Ok(unsafe { Memory::from_iovs(iovs) })
}
