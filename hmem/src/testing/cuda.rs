//! Test buffers of every kind that CUDA has.

use std::ptr::null_mut;

use cudarc::driver::sys;

use super::kind::BufferKind;
use crate::driver::cuda::call::cu;
use crate::driver::cuda::vmm::{self, Access, GRANULE, Location, POSIX_DESCRIPTOR, Physical};
use crate::driver::{Driver, Mapped, Stream};
use crate::error::{Result, log_failure};

const PINNED: sys::CUmemAllocationType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;

pub fn allocate(cuda: &dyn Driver, kind: BufferKind, len: usize, device: u32) -> Result<Mapped> {
    let gpu = Location::device(device);
    let node = Location::FIRST_NODE;
    let whole = len.next_multiple_of(GRANULE);
    let (shared, private) = (POSIX_DESCRIPTOR.0, 0);
    let mut base = 0;
    // SAFETY: the output is a local as wide as a pointer.
    unsafe {
        match kind {
            BufferKind::Device => cu!(cuMemAlloc_v2(&mut base, len))?,
            BufferKind::Managed => {
                let flags = sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32;
                cu!(cuMemAllocManaged(&mut base, len, flags))?
            }
            BufferKind::Pinned => cu!(cuMemHostAlloc((&raw mut base).cast(), len, 0))?,
            BufferKind::Pool => return pooled(cuda, len, gpu),
            BufferKind::Vmm => return virtual_range(whole, whole, gpu, shared, &[gpu]),
            BufferKind::VmmSpanning => return virtual_range(whole, GRANULE, gpu, shared, &[gpu]),
            BufferKind::VmmPrivate => return virtual_range(whole, whole, gpu, private, &[gpu]),
            BufferKind::VmmHost => return virtual_range(whole, whole, node, private, &[gpu, node]),
            BufferKind::VmmHostClosed => return virtual_range(whole, whole, node, private, &[gpu]),
        }
    }
    Ok(Mapped::new(base as usize, len))
}

fn virtual_range(
    len: usize,
    piece_len: usize,
    location: Location,
    handle_types: u32,
    users: &[Location],
) -> Result<Mapped> {
    let create = |_| Physical::create(piece_len, location, handle_types);
    let pieces = (0..len / piece_len).map(create).collect::<Result<Vec<_>>>()?;
    let access: Vec<_> = users.iter().copied().map(Access::read_write).collect();
    vmm::map(&pieces, piece_len, &access).map(|range| Mapped::new(range.start, range.len))
}

fn pooled(cuda: &dyn Driver, len: usize, location: Location) -> Result<Mapped> {
    let (mut pool, mut base) = (null_mut(), 0);
    // SAFETY: zero is valid for every field, `Location` has the C layout, and the pool is ours.
    unsafe {
        let mut properties: sys::CUmemPoolProps = std::mem::zeroed();
        properties.allocType = PINNED;
        properties.handleTypes = POSIX_DESCRIPTOR;
        (&raw mut properties.location).cast::<Location>().write(location);
        cu!(cuMemPoolCreate(&mut pool, &properties))?;
        let allocated = cuda.create_stream().and_then(|stream| {
            let result = cu!(cuMemAllocFromPoolAsync(&mut base, len, pool, stream.raw as _));
            result.and(cuda.synchronize(&stream)).and(cuda.destroy_stream(stream))
        });
        allocated.inspect_err(|_| log_failure(cu!(cuMemPoolDestroy(pool))))?;
    }
    Ok(Mapped { pool: pool as usize, ..Mapped::new(base as usize, len) })
}

/// # Safety
/// `mapped` was allocated as this kind, and nothing uses it any more.
pub unsafe fn free(kind: BufferKind, mapped: Mapped) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        match kind {
            BufferKind::Device | BufferKind::Managed => {
                cu!(cuMemFree_v2(mapped.range.start as u64))
            }
            BufferKind::Pinned => cu!(cuMemFreeHost(mapped.range.start as _)),
            BufferKind::Pool => cu!(cuMemFree_v2(mapped.range.start as u64))
                .and(cu!(cuMemPoolDestroy(mapped.pool as _))),
            _ => vmm::unmap(mapped.range, mapped.range.len),
        }
    }
}

pub fn free_bytes() -> Result<usize> {
    let mut free = 0;
    // SAFETY: the outputs are a local and a temporary.
    unsafe { cu!(cuMemGetInfo_v2(&mut free, &mut 0)) }.map(|()| free)
}

pub fn capture(stream: &Stream, mode: u32, meanwhile: impl FnOnce()) -> Result<()> {
    use sys::CUstreamCaptureMode::*;
    let modes = [
        CU_STREAM_CAPTURE_MODE_GLOBAL,
        CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
        CU_STREAM_CAPTURE_MODE_RELAXED,
    ];
    let (stream, mut graph) = (stream.raw as _, null_mut());
    // SAFETY: the stream is live, and the graph is the capture's.
    unsafe {
        cu!(cuStreamBeginCapture_v2(stream, modes[mode as usize]))?;
        meanwhile();
        cu!(cuStreamEndCapture(stream, &mut graph))?;
        cu!(cuGraphDestroy(graph))
    }
}
