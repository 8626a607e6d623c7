//! What is known about one buffer.

use std::ffi::c_void;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};

use crate::config::Config;
use crate::context::Context;
use crate::driver::{self, Class, Driver, Place};
use crate::error::{Error, Result};
use crate::gdrcopy;
use crate::kind::{GpuUuid, Iface, Kind};
use crate::range::AddrRange;

/// Whether some endpoint of this process forbids GPU calls. Registrations belong to no endpoint.
pub(crate) static GPU_CALLS_FORBIDDEN: AtomicBool = AtomicBool::new(false);

const SYSTEM: Class = Class {
    kind: Kind::System,
    place: Place { iface: Iface::System, device: 0, context: 0 },
    is_host: true,
};

/// A classified buffer. Drop it before freeing the memory.
#[derive(Clone, Debug)]
pub struct Registration {
    range: AddrRange,
    class: Class,
    gdrcopy: Option<Arc<gdrcopy::Mapping>>,
    /// The application's own dma-buf for the memory, and the address of its first byte.
    dma_buf: Option<Arc<(OwnedFd, usize)>>,
}

impl Registration {
    /// In [`flags`](Self::flags): the memory is host memory from a GPU library (`FI_HMEM_HOST_ALLOC`).
    pub const HOST_ALLOC: u64 = 1 << 45;
    /// In [`flags`](Self::flags): the memory never leaves its GPU (`FI_HMEM_DEVICE_ONLY`).
    pub const DEVICE_ONLY: u64 = 1 << 46;
    /// In [`flags`](Self::flags): [`hmem_data`](Self::hmem_data) is a gdrcopy mapping.
    pub const GDRCOPY: u64 = 1 << 60;

    /// An explicit registration. The drivers decide what the memory is, whatever `claimed` says,
    /// though claiming an unavailable library is an error. Maps it with gdrcopy if that works.
    pub fn new(
        address: usize,
        len: usize,
        claimed: Iface,
        config: &Config,
    ) -> Result<Registration> {
        if claimed != Iface::System {
            driver::load(claimed).map_err(Error::clone)?;
        }
        let mut memory = Registration::classify(address, len, driver::all())?;
        if config.gdrcopy && len > 0 && memory.iface() == Iface::Cuda && memory.is_resident() {
            memory.gdrcopy = memory.map_with_gdrcopy();
        }
        // Programs register their buffers before they launch kernels that wait for messages.
        if !memory.is_host()
            && !GPU_CALLS_FORBIDDEN.load(Ordering::Relaxed)
            && let Ok(context) = Context::open(memory.place())
        {
            context.prepare();
        }
        Ok(memory)
    }

    /// Classifies a buffer that came with no descriptor: `None` if the CPU may simply copy it.
    /// Cheap enough for each transfer, and never maps with gdrcopy.
    pub fn detect(address: usize, len: usize) -> Result<Option<Registration>> {
        if len == 0 {
            return Ok(None);
        }
        let memory = Registration::classify(address, len, driver::all())?;
        Ok(Some(memory).filter(|memory| !memory.is_host()))
    }

    /// Whether the CPU would fault on the memory at `address`, because it is a GPU's. Only the
    /// libraries that the process already uses are asked.
    pub fn is_closed_to_cpu(address: usize) -> bool {
        let memory = Registration::classify(address, 1, driver::in_use());
        memory.is_ok_and(|memory| !memory.is_host() && memory.kind() != Kind::Managed)
    }

    /// Keeps the application's dma-buf for the memory, whose first byte has the address `base`.
    pub fn with_dma_buf(self, descriptor: OwnedFd, base: usize) -> Registration {
        Registration { dma_buf: Some(Arc::new((descriptor, base))), ..self }
    }

    /// A new descriptor of a dma-buf that holds a range of GPU memory, for a network card, and the
    /// offset of the range in it.
    pub fn dma_buf(&self, address: usize, len: usize) -> Result<(OwnedFd, u64)> {
        self.check(address, len)?;
        if let Some((descriptor, base)) = self.dma_buf.as_deref() {
            let copy =
                descriptor.try_clone().map_err(|error| Error::Unavailable(error.to_string()));
            return Ok((copy?, (address - base) as u64));
        }
        if !self.is_resident() {
            return Err(Error::Unsupported("only a GPU's own memory has a dma-buf"));
        }
        let pages = AddrRange::new(address, len).pages(rustix::param::page_size());
        let descriptor = Context::open(self.place())?.with(|driver| driver.dma_buf(pages))?;
        Ok((descriptor, (address - pages.start) as u64))
    }

    fn classify(
        address: usize,
        len: usize,
        drivers: impl Iterator<Item = &'static dyn Driver>,
    ) -> Result<Registration> {
        let range = AddrRange::new(address, len);
        let mut memory = Registration { range, class: SYSTEM, gdrcopy: None, dma_buf: None };
        for driver in drivers {
            if let Some(class) = driver.isolated(|| driver.classify(memory.range))? {
                address.checked_add(len).ok_or(Error::OutOfBounds)?;
                memory.class = class;
                break;
            }
        }
        Ok(memory)
    }

    fn map_with_gdrcopy(&self) -> Option<Arc<gdrcopy::Mapping>> {
        static LOGGED: Once = Once::new();
        let library = gdrcopy::load().map_err(Error::clone);
        let mapping = library.and_then(|library| library.map(self.place(), self.range));
        let log = |error: &Error| log::info!("short GPU copies use CUDA, not gdrcopy: {error}");
        mapping.inspect_err(|error| LOGGED.call_once(|| log(error))).ok()
    }

    /// The library that owns the memory.
    #[inline]
    pub fn iface(&self) -> Iface {
        self.class.place.iface
    }

    /// The ordinal of the memory's GPU, and never anything else; 0 for system memory.
    #[inline]
    pub fn device(&self) -> u32 {
        self.class.place.device
    }

    /// The UUID of the memory's GPU.
    pub fn gpu_uuid(&self) -> Option<GpuUuid> {
        driver::of(self.place()).ok()?.uuids().get(self.device() as usize).copied()
    }

    /// [`HOST_ALLOC`](Self::HOST_ALLOC), [`DEVICE_ONLY`](Self::DEVICE_ONLY) and
    /// [`GDRCOPY`](Self::GDRCOPY), as they apply.
    pub fn flags(&self) -> u64 {
        let flag = |applies, bit| if applies { bit } else { 0 };
        flag(self.is_host() && self.kind() != Kind::System, Self::HOST_ALLOC)
            | flag(self.is_resident(), Self::DEVICE_ONLY)
            | flag(self.gdrcopy.is_some(), Self::GDRCOPY)
    }

    /// The gdrcopy mapping as an opaque pointer, or null.
    pub fn hmem_data(&self) -> *mut c_void {
        self.gdrcopy.as_ref().map_or(std::ptr::null_mut(), |mapping| Arc::as_ptr(mapping) as _)
    }

    /// How the memory was allocated.
    #[inline]
    pub fn kind(&self) -> Kind {
        self.class.kind
    }

    /// Whether a plain `memcpy` is right: system, pinned, or host VMM memory open to the CPU.
    #[inline]
    pub fn is_host(&self) -> bool {
        self.class.is_host
    }

    /// Whether the range lies within the registration.
    #[inline]
    pub fn covers(&self, address: usize, len: usize) -> bool {
        self.range.covers(AddrRange::new(address, len))
    }

    pub(crate) fn check(&self, address: usize, len: usize) -> Result<()> {
        if self.covers(address, len) { Ok(()) } else { Err(Error::OutOfBounds) }
    }

    /// Whether the bytes stay in a GPU's own memory.
    pub fn is_resident(&self) -> bool {
        matches!(self.kind(), Kind::Device | Kind::VmmDevice | Kind::Pool) && !self.is_host()
    }

    pub(crate) fn place(&self) -> Place {
        self.class.place
    }

    pub(crate) fn gdrcopy(&self) -> Option<&gdrcopy::Mapping> {
        self.gdrcopy.as_deref()
    }
}
