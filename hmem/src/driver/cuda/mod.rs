//! CUDA, through its driver API.

mod byte_table;
pub mod call;
pub mod classify;
mod copy;
mod idle;
pub mod kernel;
pub mod module;
mod share;
pub mod vmm;

use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::LazyLock;
use std::thread::JoinHandle;

use call::cu;
use cudarc::driver::sys;

use super::interface::{
    Allocation, Class, Driver, Event, Handle, IpcMethod, Mapped, Place, Stream, Transfer,
    pci_address_from,
};
use super::loaded;
use crate::error::{Error, Result};
use crate::kind::{GpuUuid, Iface};
use crate::range::AddrRange;

const STUB_LIBRARY: i32 = sys::CUresult::CUDA_ERROR_STUB_LIBRARY as i32;
const NO_DEVICE: i32 = sys::CUresult::CUDA_ERROR_NO_DEVICE as i32;
const NOT_READY: i32 = sys::CUresult::CUDA_ERROR_NOT_READY as i32;

pub(super) struct Cuda {
    version: i32,
    uuids: Vec<GpuUuid>,
    batch: Option<copy::BatchCall>,
}

/// Whether the process has loaded the driver and started it. Asking does neither.
pub(super) fn is_started() -> bool {
    static LIBRARY: loaded::Watch = loaded::Watch::new("libcuda.so");
    // SAFETY: the library is loaded already, so its initialisers have run.
    static IS_PRESENT: LazyLock<bool> = LazyLock::new(|| unsafe { sys::is_culib_present() });
    // SAFETY: the output is a temporary.
    LIBRARY.is_loaded() && *IS_PRESENT && unsafe { cu!(cuDeviceGetCount(&mut 0)) }.is_ok()
}

impl Cuda {
    pub fn load() -> Result<Cuda> {
        let unavailable = |reason: &str| Error::Unavailable(reason.to_owned());
        // SAFETY: the library's initialisers have no preconditions.
        if !unsafe { sys::is_culib_present() } {
            return Err(unavailable("cannot load libcuda.so or libcuda.so.1"));
        }
        Cuda::initialise().map_err(|error| match error {
            Error::Call { code: NO_DEVICE, .. } => unavailable("CUDA finds no device"),
            Error::Call { code: STUB_LIBRARY, .. } => {
                let reason =
                    "libcuda.so is the toolkit's stub: take its folder off the library path";
                log::warn!("{reason}");
                unavailable(reason)
            }
            other => unavailable(&other.to_string()),
        })
    }

    fn initialise() -> Result<Cuda> {
        let (mut version, mut count) = (0, 0);
        // SAFETY: the outputs are locals.
        unsafe {
            cu!(cuInit(0))?;
            cu!(cuDriverGetVersion(&mut version))?;
            cu!(cuDeviceGetCount(&mut count))?;
        }
        if count <= 0 {
            return Err(Error::Call { call: "cuDeviceGetCount", code: NO_DEVICE });
        }
        let uuid = |device| {
            let mut uuid = GpuUuid::default();
            // SAFETY: a `CUuuid` is 16 bytes.
            unsafe { cu!(cuDeviceGetUuid_v2((&raw mut uuid).cast(), device)) }.map(|()| uuid)
        };
        let uuids = (0..count).map(uuid).collect::<Result<_>>()?;
        Ok(Cuda { version, uuids, batch: copy::BatchCall::find() })
    }
}

impl Driver for Cuda {
    fn version(&self) -> String {
        format!("{}.{}", self.version / 1000, self.version % 1000 / 10)
    }

    fn uuids(&self) -> &[GpuUuid] {
        &self.uuids
    }

    fn pci_address(&self, device: u32) -> Result<String> {
        let mut text = [0u8; 32];
        let (output, len) = (text.as_mut_ptr().cast(), text.len() as i32);
        // SAFETY: the output is a local of that length.
        unsafe { cu!(cuDeviceGetPCIBusId(output, len, device as i32)) }?;
        Ok(pci_address_from(&text))
    }

    fn classify(&self, range: AddrRange) -> Result<Option<Class>> {
        classify::classify(self, range)
    }

    fn current_place(&self) -> Option<Place> {
        let (mut context, mut device) = (null_mut(), 0);
        // SAFETY: the outputs are locals. The second call fails if there is no context.
        unsafe {
            cu!(cuCtxGetCurrent(&mut context)).ok()?;
            cu!(cuCtxGetDevice(&mut device)).ok()?;
        }
        Some(Place { iface: Iface::Cuda, device: device as u32, context: context as usize })
    }

    fn retain(&self, place: Place) -> Result<(Place, bool)> {
        let device = place.device as i32;
        let (mut flags, mut active, mut primary) = (0, 0, null_mut());
        // SAFETY: the outputs are locals.
        unsafe { cu!(cuDevicePrimaryCtxGetState(device, &mut flags, &mut active)) }?;
        // An application that keeps to contexts of its own must not be given a primary one.
        if place.context != 0 && active == 0 {
            return Ok((place, false));
        }
        // SAFETY: the output is a local.
        unsafe { cu!(cuDevicePrimaryCtxRetain(&mut primary, device)) }?;
        if place.context == 0 || place.context == primary as usize {
            return Ok((Place { context: primary as usize, ..place }, true));
        }
        self.release(place).map(|()| (place, false))
    }

    fn release(&self, place: Place) -> Result<()> {
        // SAFETY: no pointer is passed.
        unsafe { cu!(cuDevicePrimaryCtxRelease_v2(place.device as i32)) }
    }

    fn enter(&self, place: Place) -> Result<usize> {
        // SAFETY: the context is retained, or is the application's and owns memory in use.
        unsafe { cu!(cuCtxPushCurrent_v2(place.context as _)) }.map(|()| 0)
    }

    fn leave(&self, _previous: usize) -> Result<()> {
        // SAFETY: the output is a temporary.
        unsafe { cu!(cuCtxPopCurrent_v2(&mut null_mut())) }
    }

    fn create_stream(&self) -> Result<Stream> {
        let mut stream = null_mut();
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the output is a local.
        unsafe { cu!(cuStreamCreate(&mut stream, flags)) }.map(|()| Stream::new(stream as usize))
    }

    fn destroy_stream(&self, stream: Stream) -> Result<()> {
        if let Some(Some(table)) = stream.byte_table.get() {
            // SAFETY: a stream is waited for before it is destroyed.
            unsafe { byte_table::destroy(table) };
        }
        // SAFETY: the stream is live.
        unsafe { cu!(cuStreamDestroy_v2(stream.raw as _)) }
    }

    fn synchronize(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { cu!(cuStreamSynchronize(stream.raw as _)) }
    }

    fn is_capturing(&self, stream: &Stream) -> Result<bool> {
        let mut status = 0u32;
        // SAFETY: the stream is live, and the output is a local as wide as the C enum.
        unsafe { cu!(cuStreamIsCapturing(stream.raw as _, (&raw mut status).cast())) }?;
        Ok(status != 0)
    }

    fn is_drained(&self, stream: &Stream) -> Result<bool> {
        // SAFETY: the stream is live.
        match unsafe { cu!(cuStreamQuery(stream.raw as _)) } {
            Err(Error::Call { code: NOT_READY, .. }) => Ok(false),
            other => other.map(|()| true),
        }
    }

    fn create_event(&self) -> Result<Event> {
        let mut event = null_mut();
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the output is a local.
        unsafe { cu!(cuEventCreate(&mut event, flags)) }.map(|()| Event(event as usize))
    }

    fn destroy_event(&self, event: Event) -> Result<()> {
        // SAFETY: the event is live.
        unsafe { cu!(cuEventDestroy_v2(event.0 as _)) }
    }

    fn record(&self, event: &Event, stream: &Stream) -> Result<()> {
        // SAFETY: both are live.
        unsafe { cu!(cuEventRecord(event.0 as _, stream.raw as _)) }
    }

    fn query(&self, event: &Event) -> Result<bool> {
        // SAFETY: the event is live.
        match unsafe { cu!(cuEventQuery(event.0 as _)) } {
            Err(Error::Call { code: NOT_READY, .. }) => Ok(false),
            other => other.map(|()| true),
        }
    }

    fn prepare(&self) -> Result<()> {
        idle::prepare()
    }

    fn is_busy(&self, probe: &mut Option<JoinHandle<()>>) -> Result<bool> {
        idle::is_busy(probe)
    }

    fn allocate_host(&self, len: usize) -> Result<Mapped> {
        let mut start = null_mut();
        // SAFETY: the output is a local.
        unsafe { cu!(cuMemHostAlloc(&mut start, len, sys::CU_MEMHOSTALLOC_DEVICEMAP)) }?;
        Ok(Mapped::new(start as usize, len))
    }

    unsafe fn free_host(&self, memory: Mapped) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { cu!(cuMemFreeHost(memory.range.start as _)) }
    }

    unsafe fn signal(&self, stream: &Stream, word: usize, value: u32) -> Result<()> {
        // SAFETY: the caller's promise. Without flags, the write follows a fence.
        unsafe { cu!(cuStreamWriteValue32_v2(stream.raw as _, word as u64, value, 0)) }
    }

    unsafe fn copy(&self, stream: &Stream, transfer: &Transfer) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { copy::single(self.batch, stream, transfer) }
    }

    unsafe fn copy_between(
        &self,
        stream: &Stream,
        transfer: &Transfer,
        [target, source]: [Place; 2],
    ) -> Result<()> {
        let Transfer { to, from, len, .. } = *transfer;
        let (target, source) = (target.context as _, source.context as _);
        // A plain copy would need access to the other GPU's pool or VMM memory.
        // SAFETY: the caller's promise.
        unsafe {
            cu!(cuMemcpyPeerAsync(to as u64, target, from as u64, source, len, stream.raw as _))
        }
    }

    unsafe fn copy_batch(&self, stream: &Stream, transfers: &[Transfer]) -> bool {
        // SAFETY: the caller's promise.
        unsafe { copy::several(self.batch, stream, transfers) }
    }

    unsafe fn pin(&self, host: AddrRange) -> Result<()> {
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE;
        // SAFETY: the caller's promise.
        unsafe { cu!(cuMemHostRegister_v2(host.start as _, host.len, flags)) }
    }

    fn unpin(&self, host: AddrRange) -> Result<()> {
        // SAFETY: the driver only looks the address up.
        unsafe { cu!(cuMemHostUnregister(host.start as _)) }
    }

    fn allocation(&self, address: usize) -> Result<Allocation> {
        classify::allocation(address)
    }

    fn handle(&self, allocation: &Allocation) -> Result<Handle> {
        share::handle(allocation)
    }

    fn descriptor(&self, allocation: &Allocation) -> Result<OwnedFd> {
        share::descriptor(allocation)
    }

    fn dma_buf(&self, pages: AddrRange) -> Result<OwnedFd> {
        share::dma_buf(pages)
    }

    fn open(
        &self,
        method: IpcMethod,
        handle: &Handle,
        descriptor: Option<BorrowedFd>,
        len: usize,
        device: u32,
    ) -> Result<Mapped> {
        share::open(method, handle, descriptor, len, device)
    }

    unsafe fn close(&self, method: IpcMethod, mapped: Mapped) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { share::close(method, mapped) }
    }
}
