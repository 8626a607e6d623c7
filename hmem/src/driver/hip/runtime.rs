//! One copy of the HIP runtime.

use std::ffi::{c_int, c_uint};
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};
use std::thread;

use libloading::Library;

use super::library::api;
use crate::driver::capture::{ExchangeMode, Relaxed};
use crate::driver::interface::{
    Allocation, Class, Driver, Event, Handle, IpcMethod, Mapped, Place, Stream, Transfer,
    pci_address_from,
};
use crate::error::{Error, Result, check, log_failure};
use crate::kind::{GpuUuid, Iface, Kind};
use crate::range::AddrRange;

const INVALID_VALUE: c_int = 1;
const NOT_READY: c_int = 600;
const STREAM_NON_BLOCKING: c_uint = 1;
const HIGH_PRIORITY: c_int = -1;
const EVENT_DISABLE_TIMING: c_uint = 2;
const HOST_REGISTER_PORTABLE: c_uint = 1;
const INFER_DIRECTION: c_int = 4;
const ATTRIBUTE_BUFFER_ID: c_int = 7;
const HANDLE_DMA_BUF: c_int = 1;

/// `hipMemGetHandleForAddressRange`.
type GetHandle = unsafe extern "C" fn(&mut c_int, usize, usize, c_int, u64) -> c_int;

/// A `hipPointerAttribute_t`.
#[repr(C)]
#[derive(Default)]
struct Attributes {
    memory_type: c_int,
    device: c_int,
    device_pointer: usize,
    host_pointer: usize,
    is_managed: c_int,
    allocation_flags: c_uint,
}

/// A `hipIpcMemHandle_t`, which is passed by value.
#[repr(C)]
struct IpcHandle(Handle);

api! {
    fn hipRuntimeGetVersion(&mut c_int);
    fn hipGetLastError();
    fn hipPeekAtLastError();
    fn hipGetDeviceCount(&mut c_int);
    fn hipDeviceGetUuid(&mut GpuUuid, c_int);
    fn hipDeviceGetPCIBusId(&mut [u8; 32], c_int, c_int);
    fn hipGetDevice(&mut c_int);
    fn hipSetDevice(c_int);
    fn hipPointerGetAttributes(&mut Attributes, usize);
    fn hipPointerGetAttribute(&mut u64, c_int, usize);
    fn hipMemGetAddressRange(&mut usize, &mut usize, usize);
    fn hipStreamCreateWithPriority(&mut usize, c_uint, c_int);
    fn hipStreamDestroy(usize);
    fn hipStreamSynchronize(usize);
    fn hipStreamIsCapturing(usize, &mut c_int);
    fn hipEventCreateWithFlags(&mut usize, c_uint);
    fn hipEventDestroy(usize);
    fn hipEventRecord(usize, usize);
    fn hipEventQuery(usize);
    fn hipMemcpyAsync(usize, usize, usize, c_int, usize);
    fn hipHostRegister(usize, usize, c_uint);
    fn hipHostUnregister(usize);
    fn hipIpcGetMemHandle(&mut IpcHandle, usize);
    fn hipIpcOpenMemHandle(&mut usize, IpcHandle, c_uint);
    fn hipIpcCloseMemHandle(usize);
}

/// Calls a function, and leaves the application's graph captures and last error as they were.
/// See [`Hip::isolate`] for an error that the application has yet to read.
macro_rules! hip {
    ($hip:expr, $name:ident($($argument:expr),*)) => {
        hip!($hip, $name = $hip.api.$name, ($($argument),*))
    };
    ($hip:expr, $name:ident = $function:expr, ($($argument:expr),*)) => {{
        let had_error = ($hip.api.hipPeekAtLastError)() != 0;
        let relaxed = Relaxed::enter($hip.exchange_mode);
        let code = ($function)($($argument),*);
        drop(relaxed);
        if code != 0 && !had_error {
            ($hip.api.hipGetLastError)();
        }
        check(stringify!($name), code)
    }};
}

pub(in crate::driver) struct Hip {
    api: Api,
    /// From HIP 5.2 on.
    exchange_mode: Option<ExchangeMode>,
    /// From HIP 7 on.
    get_handle: Option<GetHandle>,
    version: c_int,
    uuids: Vec<GpuUuid>,
}

impl Hip {
    pub fn new(library: Library) -> Result<Hip> {
        let api = Api::resolve(&library)?;
        // SAFETY: the type is that of the C declaration, and the library is never unloaded.
        let exchange_mode = unsafe { library.get("hipThreadExchangeStreamCaptureMode") };
        let exchange_mode = exchange_mode.ok().map(|function| *function);
        // SAFETY: likewise.
        let get_handle = unsafe { library.get("hipMemGetHandleForAddressRange") };
        let get_handle = get_handle.ok().map(|function| *function);
        std::mem::forget(library);
        let mut hip = Hip { api, exchange_mode, get_handle, version: 0, uuids: Vec::new() };
        (hip.version, hip.uuids) = (&hip as &dyn Driver).isolated(|| hip.describe())?;
        Ok(hip)
    }

    /// The version, and the devices' UUIDs.
    fn describe(&self) -> Result<(c_int, Vec<GpuUuid>)> {
        let (mut version, mut count, mut uuids) = (0, 0, Vec::new());
        // SAFETY: only references are passed.
        unsafe {
            hip!(self, hipRuntimeGetVersion(&mut version))?;
            if hip!(self, hipGetDeviceCount(&mut count)).is_err() || count <= 0 {
                return Err(Error::Unavailable("HIP finds no device".to_owned()));
            }
            for device in 0..count {
                let mut uuid = GpuUuid::default();
                hip!(self, hipDeviceGetUuid(&mut uuid, device))?;
                uuids.push(uuid);
            }
        }
        Ok((version, uuids))
    }

    /// Tells this runtime from the others, as the context of its places.
    pub fn id(&self) -> usize {
        self.api.hipGetDevice as usize
    }

    fn on_device(&self, device: c_int) -> Place {
        Place { iface: Iface::Rocr, device: device.max(0) as u32, context: self.id() }
    }

    /// Whether any call on this thread would erase an error that the application has yet to read.
    /// From HIP 7 on, a call that succeeds leaves it.
    fn would_erase_error(&self) -> bool {
        // SAFETY: no pointer is passed.
        self.major() < 7 && unsafe { (self.api.hipPeekAtLastError)() } != 0
    }

    fn major(&self) -> c_int {
        self.version / 10_000_000
    }

    fn device(&self) -> Result<c_int> {
        let mut device = 0;
        // SAFETY: only a reference is passed.
        unsafe { hip!(self, hipGetDevice(&mut device)) }.map(|()| device)
    }

    fn extent(&self, address: usize) -> Result<AddrRange> {
        let mut range = AddrRange::default();
        // SAFETY: the runtime only looks the address up.
        unsafe { hip!(self, hipMemGetAddressRange(&mut range.start, &mut range.len, address)) }?;
        Ok(range)
    }
}

impl Driver for Hip {
    fn isolate(&self, calls: &mut dyn FnMut()) {
        struct Borrowed<'a>(&'a mut dyn FnMut());
        // SAFETY: the caller is blocked while the other thread runs, and GPU calls use no state of
        // this crate that is tied to a thread.
        unsafe impl Send for Borrowed<'_> {}
        impl Borrowed<'_> {
            fn run(self) {
                (self.0)()
            }
        }
        if !self.would_erase_error() {
            return calls();
        }
        // HIP has no call that puts an error back, but each thread has its own.
        let borrowed = Borrowed(calls);
        let spawned = thread::scope(|scope| {
            thread::Builder::new().spawn_scoped(scope, move || borrowed.run()).is_ok()
        });
        if !spawned {
            calls();
        }
    }

    fn version(&self) -> String {
        format!("{}.{}", self.major(), self.version / 100_000 % 100)
    }

    fn uuids(&self) -> &[GpuUuid] {
        &self.uuids
    }

    fn pci_address(&self, device: u32) -> Result<String> {
        let mut text = [0; 32];
        let len = text.len() as c_int;
        // SAFETY: the output has that length.
        unsafe { hip!(self, hipDeviceGetPCIBusId(&mut text, len, device as c_int)) }?;
        Ok(pci_address_from(&text))
    }

    fn classify(&self, range: AddrRange) -> Result<Option<Class>> {
        let mut attributes = Attributes::default();
        // SAFETY: the runtime only looks the address up.
        match unsafe { hip!(self, hipPointerGetAttributes(&mut attributes, range.start)) } {
            Err(Error::Call { code: INVALID_VALUE, .. }) => return Ok(None),
            other => other?,
        }
        // HIP 6 put "unregistered" in front of "host" and "device".
        let kind = match attributes.memory_type + c_int::from(self.major() < 6) {
            _ if attributes.is_managed != 0 => Kind::Managed,
            0 => return Ok(None),
            1 => Kind::Pinned,
            2 => Kind::Device,
            _ => return Err(Error::Unsupported("HIP reports an unknown type of memory")),
        };
        Ok(Some(Class {
            kind,
            place: self.on_device(attributes.device),
            is_host: kind == Kind::Pinned,
        }))
    }

    fn current_place(&self) -> Option<Place> {
        if self.would_erase_error() {
            return None;
        }
        self.device().ok().map(|device| self.on_device(device))
    }

    fn retain(&self, place: Place) -> Result<(Place, bool)> {
        Ok((Place { context: self.id(), ..place }, false))
    }

    fn release(&self, _place: Place) -> Result<()> {
        Ok(())
    }

    fn enter(&self, place: Place) -> Result<usize> {
        let previous = self.device()?;
        // SAFETY: no pointer is passed.
        unsafe { hip!(self, hipSetDevice(place.device as c_int)) }.map(|()| previous as usize)
    }

    fn leave(&self, previous: usize) -> Result<()> {
        // SAFETY: no pointer is passed.
        unsafe { hip!(self, hipSetDevice(previous as c_int)) }
    }

    fn create_stream(&self) -> Result<Stream> {
        let mut stream = 0;
        // Streams of one priority share a few hardware queues. At the normal priority, a copy
        // could queue behind a kernel that waits for it.
        let (flags, priority) = (STREAM_NON_BLOCKING, HIGH_PRIORITY);
        // SAFETY: only a reference is passed.
        unsafe { hip!(self, hipStreamCreateWithPriority(&mut stream, flags, priority)) }?;
        Ok(Stream::new(stream))
    }

    fn destroy_stream(&self, stream: Stream) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { hip!(self, hipStreamDestroy(stream.raw)) }
    }

    fn synchronize(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { hip!(self, hipStreamSynchronize(stream.raw)) }
    }

    fn is_capturing(&self, stream: &Stream) -> Result<bool> {
        let mut status = 0;
        // SAFETY: the stream is live.
        unsafe { hip!(self, hipStreamIsCapturing(stream.raw, &mut status)) }.map(|()| status != 0)
    }

    fn create_event(&self) -> Result<Event> {
        let mut event = 0;
        // SAFETY: only a reference is passed.
        unsafe { hip!(self, hipEventCreateWithFlags(&mut event, EVENT_DISABLE_TIMING)) }?;
        Ok(Event(event))
    }

    fn destroy_event(&self, event: Event) -> Result<()> {
        // SAFETY: the event is live.
        unsafe { hip!(self, hipEventDestroy(event.0)) }
    }

    fn record(&self, event: &Event, stream: &Stream) -> Result<()> {
        // SAFETY: both are live.
        unsafe { hip!(self, hipEventRecord(event.0, stream.raw)) }
    }

    fn query(&self, event: &Event) -> Result<bool> {
        // SAFETY: the event is live.
        match unsafe { hip!(self, hipEventQuery(event.0)) } {
            Err(Error::Call { code: NOT_READY, .. }) => Ok(false),
            other => other.map(|()| true),
        }
    }

    unsafe fn copy(&self, stream: &Stream, transfer: &Transfer) -> Result<()> {
        let Transfer { to, from, len, .. } = *transfer;
        // SAFETY: the caller's promise.
        unsafe { hip!(self, hipMemcpyAsync(to, from, len, INFER_DIRECTION, stream.raw)) }
    }

    unsafe fn pin(&self, host: AddrRange) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { hip!(self, hipHostRegister(host.start, host.len, HOST_REGISTER_PORTABLE)) }
    }

    fn unpin(&self, host: AddrRange) -> Result<()> {
        // SAFETY: the runtime only looks the address up.
        unsafe { hip!(self, hipHostUnregister(host.start)) }
    }

    fn allocation(&self, address: usize) -> Result<Allocation> {
        // Some releases write only 4 bytes of the id.
        let mut id = 0;
        // SAFETY: the runtime only looks the address up.
        unsafe { hip!(self, hipPointerGetAttribute(&mut id, ATTRIBUTE_BUFFER_ID, address)) }?;
        let method = match self.classify(AddrRange::new(address, 1))? {
            Some(Class { kind: Kind::Device, .. }) => IpcMethod::Legacy,
            _ => IpcMethod::Pointer,
        };
        Ok(Allocation { id, range: self.extent(address)?, method })
    }

    fn handle(&self, allocation: &Allocation) -> Result<Handle> {
        let mut handle = IpcHandle([0; _]);
        // SAFETY: the runtime only looks the address up.
        unsafe { hip!(self, hipIpcGetMemHandle(&mut handle, allocation.range.start)) }?;
        Ok(handle.0)
    }

    fn dma_buf(&self, pages: AddrRange) -> Result<OwnedFd> {
        let get_handle = self.get_handle.ok_or(Error::Unsupported("a dma-buf needs HIP 7"))?;
        let mut descriptor = -1;
        // SAFETY: the output for this type is an `int`, which the runtime opens for us.
        unsafe {
            hip!(
                self,
                hipMemGetHandleForAddressRange = get_handle,
                (&mut descriptor, pages.start, pages.len, HANDLE_DMA_BUF, 0)
            )?;
            Ok(OwnedFd::from_raw_fd(descriptor))
        }
    }

    fn open(
        &self,
        method: IpcMethod,
        handle: &Handle,
        _descriptor: Option<BorrowedFd>,
        _len: usize,
        _device: u32,
    ) -> Result<Mapped> {
        if method != IpcMethod::Legacy {
            return Err(Error::Malformed("a method that ROCm does not have"));
        }
        // Each release accepts exactly one value of the "lazy peer access" flag.
        let flags = c_uint::from(self.major() >= 6);
        let mut base = 0;
        // SAFETY: a mapping is closed only before anybody else has seen it.
        unsafe {
            hip!(self, hipIpcOpenMemHandle(&mut base, IpcHandle(*handle), flags))?;
            let whole = self.extent(base);
            let whole =
                whole.inspect_err(|_| log_failure(hip!(self, hipIpcCloseMemHandle(base))))?;
            Ok(Mapped::new(base, whole.end() - base))
        }
    }

    unsafe fn close(&self, _route: IpcMethod, mapped: Mapped) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { hip!(self, hipIpcCloseMemHandle(mapped.range.start)) }
    }
}
