//! For tests and benchmarks: GPU buffers of every kind, which do not go through a [`Copier`].

use std::sync::Arc;

use crate::context::Context;
use crate::driver::{self, Mapped, Place};
use crate::error::log_failure;
use crate::range::AddrRange;
use crate::{Copier, Error, Iface, Result};

/// How many bytes of peers' memory the import cache of `copier` holds.
pub fn cached_import_bytes(copier: &Copier) -> usize {
    copier.ipc.cached_bytes()
}

/// How to allocate a [`Buffer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BufferKind {
    /// As `cudaMalloc` or `hipMalloc` does.
    Device,
    /// Managed memory.
    Managed,
    /// Page-locked host memory.
    Pinned,
    /// One shareable VMM allocation on the device.
    Vmm,
    /// Shareable VMM allocations of 2 MiB side by side, like PyTorch's expandable segments.
    VmmSpanning,
    /// One VMM allocation on the device that cannot be shared.
    VmmPrivate,
    /// From a shareable pool.
    Pool,
    /// VMM memory on a host NUMA node, open to the CPU.
    VmmHost,
    /// VMM memory on a host NUMA node that faults under the CPU.
    VmmHostClosed,
}

impl BufferKind {
    /// The kinds that `iface` has.
    pub fn all(iface: Iface) -> &'static [BufferKind] {
        use BufferKind::*;
        match iface {
            Iface::System => &[],
            Iface::Cuda => &[
                Device,
                Managed,
                Pinned,
                Vmm,
                VmmSpanning,
                VmmPrivate,
                Pool,
                VmmHost,
                VmmHostClosed,
            ],
            Iface::Rocr => &[Device, Managed, Pinned],
        }
    }

    /// A name for command lines and reports.
    pub fn name(self) -> &'static str {
        match self {
            BufferKind::Device => "device",
            BufferKind::Managed => "managed",
            BufferKind::Pinned => "pinned",
            BufferKind::Vmm => "vmm",
            BufferKind::VmmSpanning => "vmm-spanning",
            BufferKind::VmmPrivate => "vmm-private",
            BufferKind::Pool => "pool",
            BufferKind::VmmHost => "vmm-host",
            BufferKind::VmmHostClosed => "vmm-host-closed",
        }
    }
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
        self.0.with(|_| Ok(work()))
    }

    /// The device's free memory, in bytes.
    pub fn free_bytes(&self) -> Result<usize> {
        self.0.with(|driver| driver.free_bytes())
    }

    /// Allocates `len` bytes, of no particular value.
    pub fn allocate(&self, kind: BufferKind, len: usize) -> Result<Buffer> {
        let device = self.0.place().device;
        let mapped = self.0.with(|driver| driver.allocate(kind, len.max(1), device))?;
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
        unsafe { self.context.copy_once(address, bytes.as_ptr() as usize, bytes.len()) }
    }

    /// The `len` bytes at `offset`.
    pub fn read(&self, offset: usize, len: usize) -> Result<Vec<u8>> {
        let Some(address) = self.locate(offset, len)? else { return Ok(Vec::new()) };
        let mut bytes = vec![0; len];
        // SAFETY: the range is within the buffer.
        unsafe { self.context.copy_once(bytes.as_mut_ptr() as usize, address, len) }?;
        Ok(bytes)
    }

    /// Runs `meanwhile` beside a kernel that spins while the byte at `offset` is `value`, and then
    /// waits for that kernel. CUDA only.
    pub fn spin(&self, offset: usize, value: u8, mut meanwhile: impl FnMut()) -> Result<()> {
        let address = self.locate(offset, 1)?.ok_or(Error::OutOfBounds)?;
        // SAFETY: the byte is within the buffer.
        self.context.with(|driver| unsafe { driver.spin(address, value, &mut meanwhile) })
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
        log_failure(self.context.with(|driver| unsafe { driver.free(self.kind, self.mapped) }));
    }
}
