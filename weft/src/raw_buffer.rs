//! Lending memory that neither Weft nor a Rust container owns.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use weft_fabric::hmem::Registration;
use weft_fabric::{Buffer as Memory, Iov};

use crate::buffer::Lend;
use crate::{Buffer, BufferMut, Error};

/// Memory of any kind that something else owns: a mapped file, a framework's tensor, or an
/// allocation of CUDA's or ROCm's.
///
/// Clones and [slices](Self::slice) share one registration, and keep the owner alive. So one clone
/// can be a region while others are sent from, and kernels may use the memory throughout.
///
/// Weft does not wait for kernels that use it; a [`StreamMarker`](crate::StreamMarker) tells when
/// they are done. Once an operation has ended, any stream may use its bytes.
#[derive(Clone)]
pub struct RawBuffer {
    address: usize,
    len: usize,
    shared: Arc<Shared<dyn Send + Sync>>,
}

struct Shared<O: ?Sized> {
    /// Before the owner, so that it is dropped while the memory exists.
    device: Option<Arc<Registration>>,
    _owner: O,
}

impl RawBuffer {
    /// Asks CUDA and ROCm what the `len` bytes at `address` are. `owner` is dropped, on any thread,
    /// once the last clone is gone and Weft has let go of the memory.
    ///
    /// # Safety
    ///
    /// The memory must stay valid for as long as `owner` lives. Bytes that an operation or a peer
    /// may be filling must not be used otherwise, nor may those that are being read be written.
    /// Read-only memory must not be given to a call that takes a [`BufferMut`].
    pub unsafe fn new(
        address: usize,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let device = Registration::detect(address, len)?.map(Arc::new);
        Ok(Self { address, len, shared: Arc::new(Shared { device, _owner: owner }) })
    }

    /// The same for memory that the CPU may use. It loads no GPU library.
    ///
    /// # Safety
    ///
    /// As for [`new`](Self::new).
    #[inline]
    pub unsafe fn host(address: usize, len: usize, owner: impl Send + Sync + 'static) -> Self {
        Self { address, len, shared: Arc::new(Shared { device: None, _owner: owner }) }
    }

    /// The bytes in `range`, if it lies within the buffer.
    pub fn slice(&self, range: Range<usize>) -> Option<Self> {
        let len = range.end.checked_sub(range.start).filter(|_| range.end <= self.len)?;
        Some(Self { address: self.address + range.start, len, shared: self.shared.clone() })
    }

    /// Where it starts.
    pub fn address(&self) -> usize {
        self.address
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its registration, unless it is host memory.
    pub fn registration(&self) -> Option<&Registration> {
        self.shared.device.as_deref()
    }
}

impl Buffer for RawBuffer {}
impl BufferMut for RawBuffer {}

impl Lend for RawBuffer {
    #[inline]
    unsafe fn lend(&mut self) -> weft_fabric::Result<Memory> {
        let (address, len, device) = (self.address, self.len, self.shared.device.clone());
        // SAFETY: the caller keeps the owner alive, and its maker has promised the rest.
        Ok(unsafe {
            match device {
                None => Memory::host(std::ptr::with_exposed_provenance(address), len),
                device => Memory::from_iovs([Iov { address, len, device }]),
            }
        })
    }
}

impl fmt::Debug for RawBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("RawBuffer");
        fields.field("address", &format_args!("{:#x}", self.address)).field("len", &self.len);
        fields.finish_non_exhaustive()
    }
}
