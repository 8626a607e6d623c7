//! cudarc slices: allocating one that peers can map, and waiting for the work queued on one.

use std::ptr::null_mut;

use std::sync::Arc;

use cudarc::driver::{
    CudaSlice, CudaStream, DevicePtrMut, DeviceRepr, DriverError, ValidAsZeroBits, result,
};

use crate::driver;
use crate::driver::cuda::call::{cu, relaxed};
use crate::error::{Error, Result};
use crate::kind::Iface;

/// Allocates `len` zeros that other processes on this host can copy from directly.
///
/// cudarc's own slices come from the device's default pool, which cannot be shared, so their bytes
/// pass through host memory on the way to a peer. Like cudarc's calls, this one makes the stream's
/// context current.
pub fn alloc_shareable<T: DeviceRepr + ValidAsZeroBits>(
    stream: &Arc<CudaStream>,
    len: usize,
) -> Result<CudaSlice<T>, DriverError> {
    stream.context().bind_to_thread()?;
    let bytes = len.saturating_mul(size_of::<T>()).max(1);
    // SAFETY: the slice owns the new allocation, which is long enough and is zeroed before any use.
    let mut slice = unsafe { stream.upgrade_device_ptr(result::malloc_sync(bytes)?, len) };
    stream.memset_zeros(&mut slice)?;
    Ok(slice)
}

/// Waits until no stream has work queued on `slice`, and returns its address.
/// It is an error if the slice's own stream is capturing a graph.
pub fn settle<T>(slice: &mut CudaSlice<T>) -> Result<usize> {
    // Without the driver the slice would be taken for host memory.
    driver::load(Iface::Cuda).map_err(Error::clone)?;
    let context = slice.context().cu_ctx();
    let _relaxed = relaxed();
    // cudarc would make the slice's context current, and leave it so.
    // SAFETY: the slice keeps its context alive.
    unsafe { cu!(cuCtxPushCurrent_v2(context)) }?;
    let address = synchronize(slice);
    // SAFETY: the output is a temporary.
    unsafe { cu!(cuCtxPopCurrent_v2(&mut null_mut())) }.and(address)
}

fn synchronize<T>(slice: &mut CudaSlice<T>) -> Result<usize> {
    let (stream, mut status) = (slice.stream().clone(), 0u32);
    // SAFETY: the stream is live, and the output is a local as wide as the C enum.
    unsafe { cu!(cuStreamIsCapturing(stream.cu_stream(), (&raw mut status).cast())) }?;
    if status != 0 {
        return Err(Error::Unsupported("the buffer's stream is capturing a graph"));
    }
    // Asking for the address makes the slice's own stream wait for its uses on all others.
    let (address, _use) = slice.device_ptr_mut(&stream);
    // SAFETY: the stream is live.
    unsafe { cu!(cuStreamSynchronize(stream.cu_stream())) }.map(|()| address as usize)
}
