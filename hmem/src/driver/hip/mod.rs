//! ROCm, through HIP 5, 6 or 7.

pub mod library;

use std::ffi::{c_int, c_uint};
use std::os::fd::BorrowedFd;

use library::{api, open_library};

use super::interface::{
    Allocation, Class, Driver, Event, Handle, IpcMethod, Mapped, Place, Stream, Transfer,
};
use crate::error::{Error, Result, check, log_failure, not_loaded};
use crate::kind::{GpuUuid, Iface, Kind};
use crate::range::AddrRange;

const INVALID_VALUE: c_int = 1;
const NOT_READY: c_int = 600;
const STREAM_NON_BLOCKING: c_uint = 1;
const EVENT_DISABLE_TIMING: c_uint = 2;
const HOST_REGISTER_PORTABLE: c_uint = 1;
const INFER_DIRECTION: c_int = 4;
const ATTRIBUTE_BUFFER_ID: c_int = 7;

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
    fn hipGetDeviceCount(&mut c_int);
    fn hipDeviceGetUuid(&mut GpuUuid, c_int);
    fn hipGetDevice(&mut c_int);
    fn hipSetDevice(c_int);
    fn hipPointerGetAttributes(&mut Attributes, usize);
    fn hipPointerGetAttribute(&mut u64, c_int, usize);
    fn hipMemGetAddressRange(&mut usize, &mut usize, usize);
    fn hipStreamCreateWithFlags(&mut usize, c_uint);
    fn hipStreamDestroy(usize);
    fn hipStreamSynchronize(usize);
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

/// Calls a function. A failure is cleared, or the application would find it as its last error.
macro_rules! hip {
    ($hip:expr, $name:ident($($argument:expr),*)) => {{
        let code = ($hip.api.$name)($($argument),*);
        if code != 0 && code != NOT_READY {
            ($hip.api.hipGetLastError)();
        }
        check(stringify!($name), code)
    }};
}

pub(super) struct Hip {
    api: Api,
    version: c_int,
    uuids: Vec<GpuUuid>,
}

impl Hip {
    pub fn load() -> Result<Hip> {
        let (name, library) = open_library()?;
        let api = Api::resolve(&library).map_err(|error| not_loaded(name, &error))?;
        std::mem::forget(library);
        let mut hip = Hip { api, version: 0, uuids: Vec::new() };
        let mut count = 0;
        // SAFETY: only references are passed.
        unsafe {
            hip!(hip, hipRuntimeGetVersion(&mut hip.version))?;
            if hip!(hip, hipGetDeviceCount(&mut count)).is_err() || count <= 0 {
                return Err(Error::Unavailable("HIP finds no device".to_owned()));
            }
            for device in 0..count {
                let mut uuid = GpuUuid::default();
                hip!(hip, hipDeviceGetUuid(&mut uuid, device))?;
                hip.uuids.push(uuid);
            }
        }
        Ok(hip)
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

fn on_device(device: c_int) -> Place {
    Place { iface: Iface::Rocr, device: device.max(0) as u32, context: 0 }
}

impl Driver for Hip {
    fn version(&self) -> String {
        format!("{}.{}", self.major(), self.version / 100_000 % 100)
    }

    fn uuids(&self) -> &[GpuUuid] {
        &self.uuids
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
        Ok(Some(Class { kind, place: on_device(attributes.device), is_host: kind == Kind::Pinned }))
    }

    fn current_place(&self) -> Option<Place> {
        self.device().ok().map(on_device)
    }

    fn retain(&self, place: Place) -> Result<(Place, bool)> {
        Ok((place, false))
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
        // SAFETY: only a reference is passed.
        unsafe { hip!(self, hipStreamCreateWithFlags(&mut stream, STREAM_NON_BLOCKING)) }?;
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
