//! What kind of CUDA memory lies at an address.

use std::os::fd::AsRawFd;

use cudarc::driver::sys::{self, CUpointer_attribute::*};

use super::call::cu;
use super::vmm::{Access, GRANULE, Location, POSIX_DESCRIPTOR, Physical};
use crate::driver::interface::{Allocation, Class, Driver, IpcMethod, Place};
use crate::error::{Error, Result};
use crate::kind::{Iface, Kind};
use crate::range::AddrRange;

const UNKNOWN: u32 = 0;
const DEVICE: u32 = sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u32;
const INVALID_VALUE: i32 = sys::CUresult::CUDA_ERROR_INVALID_VALUE as i32;
const NOT_INITIALIZED: i32 = sys::CUresult::CUDA_ERROR_NOT_INITIALIZED as i32;
const DEINITIALIZED: i32 = sys::CUresult::CUDA_ERROR_DEINITIALIZED as i32;

/// Reads several attributes of an address in one call, each into a zeroed variable.
macro_rules! attributes {
    ($address:expr; $($attribute:ident => $output:expr),*) => {{
        let mut names = [$($attribute),*];
        let mut outputs = [$((&raw mut $output).cast()),*];
        let (count, address) = (names.len() as u32, $address as u64);
        // SAFETY: each output is at least as wide as its attribute.
        unsafe { cu!(cuPointerGetAttributes(count, names.as_mut_ptr(), outputs.as_mut_ptr(), address)) }
    }};
}

pub fn classify(cuda: &dyn Driver, range: AddrRange) -> Result<Option<Class>> {
    let (mut memory_type, mut managed, mut ordinal, mut synchronous) = (0u32, 0u32, 0i32, 0u32);
    let (mut context, mut pool) = (0usize, 0usize);
    match attributes!(range.start;
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE => memory_type,
        CU_POINTER_ATTRIBUTE_IS_MANAGED => managed,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL => ordinal,
        CU_POINTER_ATTRIBUTE_SYNC_MEMOPS => synchronous,
        CU_POINTER_ATTRIBUTE_CONTEXT => context,
        CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE => pool
    ) {
        Err(Error::Call { code: INVALID_VALUE | NOT_INITIALIZED | DEINITIALIZED, .. }) => {
            return Ok(None);
        }
        other => other?,
    }
    let place = Place { iface: Iface::Cuda, device: ordinal.max(0) as u32, context };
    let class = |kind, is_host| Class { kind, place, is_host };
    Ok(Some(if memory_type == UNKNOWN {
        return Ok(None);
    } else if managed != 0 {
        class(Kind::Managed, false)
    } else if pool != 0 && memory_type == DEVICE {
        class(Kind::Pool, false)
    } else if pool != 0 {
        let home = Location { kind: Location::HOST_NUMA, id: ordinal.max(0) as u32 };
        off_device(cuda, Kind::Pool, range, home, |location| pool_grants(pool, location))?
    } else if memory_type == DEVICE && context != 0 {
        if synchronous == 0 {
            make_synchronous(cuda, place, range.start);
        }
        class(Kind::Device, false)
    } else {
        match Physical::under(range.start) {
            Ok(physical) => virtually_mapped(cuda, range, physical.properties()?.location)?,
            Err(_) if memory_type == DEVICE => class(Kind::Device, false),
            // Only pinned memory has a context. Guessing that of anything else risks a fault.
            Err(_) if context != 0 => class(Kind::Pinned, true),
            Err(error) => return Err(error),
        }
    }))
}

fn virtually_mapped(cuda: &dyn Driver, range: AddrRange, home: Location) -> Result<Class> {
    if home.kind == Location::DEVICE {
        return Ok(Class { kind: Kind::VmmDevice, place: on_device(home.id), is_host: false });
    }
    off_device(cuda, Kind::VmmHost, range, home, |location| {
        probes(range).all(|address| mapping_grants(address, location))
    })
}

/// An address in each allocation that `range` may cross, since each has access of its own.
fn probes(range: AddrRange) -> impl Iterator<Item = usize> {
    let last = range.start.max(range.end() - 1);
    (range.start..last).step_by(GRANULE).chain([last])
}

/// Asks the kernel, which answers with an error where a load would fault.
fn cpu_can_read(address: usize) -> bool {
    std::io::pipe().is_ok_and(|(_reader, writer)| {
        // SAFETY: the kernel checks the address.
        unsafe { libc::write(writer.as_raw_fd(), address as *const _, 1) == 1 }
    })
}

/// Classifies memory that calls itself "host", yet faults under a CPU that was not granted access.
fn off_device(
    cuda: &dyn Driver,
    kind: Kind,
    range: AddrRange,
    home: Location,
    grants: impl Fn(Location) -> bool,
) -> Result<Class> {
    // Asked about the plain "host" location, the driver reports access that the CPU does not have.
    let is_host = home.is_host() && grants(home) && probes(range).all(cpu_can_read);
    let current = cuda.current_place().map(|place| place.device);
    let mut devices = current.into_iter().chain(0..cuda.uuids().len() as u32);
    match devices.find(|&device| grants(Location::device(device))) {
        None if !is_host => {
            Err(Error::Unsupported("neither the CPU nor a GPU may use this memory"))
        }
        device => Ok(Class { kind, place: on_device(device.or(current).unwrap_or(0)), is_host }),
    }
}

fn on_device(device: u32) -> Place {
    Place { iface: Iface::Cuda, device, context: 0 }
}

fn mapping_grants(address: usize, location: Location) -> bool {
    let mut flags = 0;
    let location = (&raw const location).cast();
    // SAFETY: the output is a local, and `Location` has the C layout.
    let answer = unsafe { cu!(cuMemGetAccess(&mut flags, location, address as u64)) };
    answer.is_ok() && flags == u64::from(Access::READ_WRITE)
}

fn pool_grants(pool: usize, mut location: Location) -> bool {
    let mut flags = 0u32;
    let (output, location) = ((&raw mut flags).cast(), (&raw mut location).cast());
    // SAFETY: the pool holds a live allocation, and both pointers are to locals of the C layout.
    let answer = unsafe { cu!(cuMemPoolGetAccess(output, pool as _, location)) };
    answer.is_ok() && flags == Access::READ_WRITE
}

/// Makes the application's own `cudaMemcpy` into this allocation finish before it returns.
/// Otherwise our streams, gdrcopy and peers, which do not wait for it, could read old bytes.
fn make_synchronous(cuda: &dyn Driver, place: Place, address: usize) {
    let result = cuda.enter(place).and_then(|previous| {
        let enable = 1u32;
        let (value, attribute) = ((&raw const enable).cast(), CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
        // SAFETY: the attribute is a 32-bit flag.
        let result = unsafe { cu!(cuPointerSetAttribute(value, attribute, address as u64)) };
        cuda.leave(previous).and(result)
    });
    if let Err(error) = result {
        log::debug!("synchronous copies to {address:#x} may return early: {error}");
    }
}

pub fn allocation(address: usize) -> Result<Allocation> {
    let (mut id, mut legacy, mut handle_types, mut pool) = (0u64, 0u32, 0u64, 0usize);
    attributes!(address;
        CU_POINTER_ATTRIBUTE_BUFFER_ID => id,
        CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE => legacy,
        CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES => handle_types,
        CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE => pool
    )?;
    let method = match (legacy != 0, handle_types & POSIX_DESCRIPTOR.0 as u64 != 0) {
        (true, _) => IpcMethod::Legacy,
        (false, true) if pool != 0 => IpcMethod::Pool,
        (false, true) => IpcMethod::Vmm,
        (false, false) => IpcMethod::Pointer,
    };
    Ok(Allocation { id, range: extent(address)?, method })
}

/// The allocation under `address`, if a kernel in the current context may read and write it. A
/// kernel that touched anything else would ruin the context, for the application too.
pub fn reachable(address: usize) -> Option<AddrRange> {
    let (mut seen_at, mut access, mut managed) = (0usize, 0u32, 0u32);
    attributes!(address;
        CU_POINTER_ATTRIBUTE_DEVICE_POINTER => seen_at,
        CU_POINTER_ATTRIBUTE_ACCESS_FLAGS => access,
        CU_POINTER_ATTRIBUTE_IS_MANAGED => managed
    )
    .ok()?;
    // A kernel would pull managed pages to its GPU.
    if seen_at != address || access != Access::READ_WRITE || managed != 0 {
        return None;
    }
    extent(address).ok()
}

/// The whole of the allocation under `address`.
pub fn extent(address: usize) -> Result<AddrRange> {
    let (mut base, mut len) = (0, 0);
    // SAFETY: the outputs are locals.
    unsafe { cu!(cuMemGetAddressRange_v2(&mut base, &mut len, address as u64)) }?;
    Ok(AddrRange::new(base as usize, len))
}

/// The pool that `address` was allocated from.
pub fn pool(address: usize) -> Result<sys::CUmemoryPool> {
    let mut pool = 0usize;
    attributes!(address; CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE => pool)?;
    if pool == 0 { Err(Error::OutOfBounds) } else { Ok(pool as _) }
}
