//! The rest of `libcuda` that a program needs to use cudarc's safe API on a stream of its own.

use crate::cuda::{array, current};
use crate::status::{DEVICES, require};

exports! { gpu;
    fn cuDeviceGet(device: &mut u32, ordinal: u32) { *device = require(ordinal < DEVICES).map(|()| ordinal)? }
    // No optional feature is present.
    fn cuDeviceGetAttribute(value: &mut i32, name: u32, device: u32) { *value = 0 }
    fn cuCtxSynchronize() { gpu.synchronize_all(current()?)? }
    fn cuStreamWaitEvent(stream: usize, event: usize, flags: u32) { gpu.pass(event, current()?)? }

    // The driver takes pageable bytes at once, though they reach the GPU later.
    fn cuMemcpyHtoDAsync_v2(to: usize, from: *const u8, len: usize, stream: usize) {
        let taken = array(from, len).to_vec().leak();
        gpu.queue_copy(to, taken.as_ptr() as usize, len, stream, current()?)?;
    }
    fn cuMemsetD8Async(to: usize, value: u8, len: usize, stream: usize) {
        gpu.queue_copy(to, vec![value; len].leak().as_ptr() as usize, len, stream, current()?)?;
    }
    fn cuMemcpyDtoHAsync_v2(to: usize, from: usize, len: usize, stream: usize) {
        gpu.queue_copy(to, from, len, stream, current()?)?;
    }
}
