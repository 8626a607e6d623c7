//! For tests and benchmarks: GPU buffers of every kind, which do not go through a [`Copier`].
//!
//! This module needs the `testing` feature. The provider libraries are built without it.

mod cuda;
mod hip;
mod kind;
mod spin;

use std::sync::Arc;

pub use kind::{BufferKind, CaptureMode};

use crate::context::Context;
use crate::copier::Copier;
use crate::driver::{self, Mapped, Place, Transfer};
use crate::error::{Error, Result, log_failure};
use crate::kind::Iface;
use crate::range::AddrRange;

/// How many bytes of peers' memory the import cache of `copier` holds.
pub fn cached_import_bytes(copier: &Copier) -> usize {
    copier.importer.cache.bytes()
}

/// One device. Keep it between buffers: starting a GPU's context is slow.
#[derive(Clone, Debug)]
pub struct Gpu(Arc<Context>);

impl Gpu {
    /// Starts the device's context, without making it current.
    pub fn open(iface: Iface, device: u32) -> Result<Gpu> {
        if device >= Gpu::count(iface)? {
            return Err(Error::Unavailable(format!("there is no GPU {device}")));
        }
        Context::open(Place { iface, device, context: 0 }).map(Gpu)
    }

    /// How many devices `iface` has.
    pub fn count(iface: Iface) -> Result<u32> {
        Ok(driver::load(iface).map_err(Error::clone)?.uuids().len() as u32)
    }

    /// The device that is current on this thread.
    pub fn current(iface: Iface) -> Option<u32> {
        Some(driver::load(iface).ok()?.current_place()?.device)
    }

    /// Runs `work` with this device current, as an application that chose it would.
    pub fn as_current<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        self.0.on_this_thread(|_| Ok(work()))
    }

    /// Runs `meanwhile` during a graph capture. An error means that the capture did not survive.
    pub fn capture(&self, mode: CaptureMode, meanwhile: impl FnOnce()) -> Result<()> {
        self.0.on_this_thread(|driver| {
            let stream = driver.create_stream()?;
            let captured = match self.0.place().iface {
                Iface::Cuda => cuda::capture(&stream, mode as u32, meanwhile),
                _ => hip::capture(&stream, mode as u32, meanwhile),
            };
            captured.and(driver.destroy_stream(stream))
        })
    }

    /// The device's free memory, in bytes.
    pub fn free_bytes(&self) -> Result<usize> {
        self.0.with(|_| match self.0.place().iface {
            Iface::Cuda => cuda::free_bytes(),
            _ => hip::free_bytes(),
        })
    }

    /// Allocates `len` bytes, of no particular value.
    pub fn allocate(&self, kind: BufferKind, len: usize) -> Result<Buffer> {
        let Place { iface, device, .. } = self.0.place();
        let mapped = self.0.with(|driver| match iface {
            Iface::Cuda => cuda::allocate(driver, kind, len.max(1), device),
            _ => hip::allocate(kind, len.max(1)),
        })?;
        Ok(Buffer { context: self.0.clone(), kind, mapped, len })
    }
}

/// An allocation, freed on drop.
#[derive(Debug)]
pub struct Buffer {
    context: Arc<Context>,
    kind: BufferKind,
    mapped: Mapped,
    len: usize,
}

impl Buffer {
    /// The address of the first byte.
    pub fn address(&self) -> usize {
        self.mapped.range.start
    }

    /// The length that was asked for.
    pub fn size(&self) -> usize {
        self.len
    }

    /// Stores `bytes` at `offset`, and waits until they have completed.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let Some(address) = self.locate(offset, bytes.len())? else { return Ok(()) };
        // SAFETY: the range is within the buffer.
        unsafe { self.copy(address, bytes.as_ptr() as usize, bytes.len()) }
    }

    /// The `len` bytes at `offset`.
    pub fn read(&self, offset: usize, len: usize) -> Result<Vec<u8>> {
        let Some(address) = self.locate(offset, len)? else { return Ok(Vec::new()) };
        let mut bytes = vec![0; len];
        // SAFETY: the range is within the buffer.
        unsafe { self.copy(bytes.as_mut_ptr() as usize, address, len) }?;
        Ok(bytes)
    }

    /// Runs `meanwhile` beside a kernel that spins while the byte at `offset` is `value`, and then
    /// waits for that kernel. CUDA only.
    pub fn spin(&self, offset: usize, value: u8, meanwhile: impl FnMut()) -> Result<()> {
        self.spin_with(offset, value, false, meanwhile)
    }

    /// The same with a kernel that fills every SM, so that no other can start.
    pub fn spin_everywhere(&self, offset: usize, value: u8, meanwhile: impl FnMut()) -> Result<()> {
        self.spin_with(offset, value, true, meanwhile)
    }

    fn spin_with(
        &self,
        offset: usize,
        value: u8,
        fills_gpu: bool,
        mut meanwhile: impl FnMut(),
    ) -> Result<()> {
        let address = self.locate(offset, 1)?.ok_or(Error::OutOfBounds)?;
        if self.context.place().iface != Iface::Cuda {
            return Err(Error::Unsupported("there is no test kernel for this GPU library"));
        }
        // SAFETY: the byte is within the buffer.
        self.context
            .with(|driver| unsafe { spin::spin(driver, address, value, fills_gpu, &mut meanwhile) })
    }

    /// Copies on a stream made for the occasion, and waits.
    ///
    /// # Safety
    /// Both ranges are valid for `len` bytes.
    unsafe fn copy(&self, to: usize, from: usize, len: usize) -> Result<()> {
        let transfer = Transfer { to, from, len, is_upload: false };
        self.context.with(|driver| {
            let stream = driver.create_stream()?;
            // SAFETY: the caller's promise, and the stream is waited for.
            let queued = unsafe { driver.copy(&stream, &transfer) };
            queued.and(driver.synchronize(&stream)).and(driver.destroy_stream(stream))
        })
    }

    /// The address of a range, unless it is empty.
    fn locate(&self, offset: usize, len: usize) -> Result<Option<usize>> {
        if !AddrRange::new(0, self.len).covers(AddrRange::new(offset, len)) {
            return Err(Error::OutOfBounds);
        }
        Ok((len > 0).then(|| self.address() + offset))
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: whoever took the address for a copy promised not to outlive the buffer.
        log_failure(self.context.with(|_| unsafe {
            match self.context.place().iface {
                Iface::Cuda => cuda::free(self.kind, self.mapped),
                _ => hip::free(self.kind, self.mapped),
            }
        }));
    }
}
