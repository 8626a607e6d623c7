//! Waiting for the work that is queued on a cudarc slice.

use cudarc::driver::{CudaSlice, DevicePtrMut};

use crate::driver;
use crate::error::{Error, Result};
use crate::kind::Iface;

/// Waits until no stream has work queued on `slice`, and returns its address.
pub fn settle<T>(slice: &mut CudaSlice<T>) -> Result<usize> {
    // Without the driver the slice would be taken for host memory.
    driver::load(Iface::Cuda).map_err(Error::clone)?;
    let stream = slice.stream().clone();
    // Asking for the address makes the slice's own stream wait for its uses on all others.
    let (address, _use) = slice.device_ptr_mut(&stream);
    let failed = |code| Error::Call { call: "cuStreamSynchronize", code };
    stream.synchronize().map_err(|error| failed(error.0 as i32))?;
    Ok(address as usize)
}
