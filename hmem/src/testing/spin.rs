//! A kernel that spins until a byte changes, for tests.

use std::ffi::CStr;
use std::ptr::null_mut;

use crate::driver::Driver;
use crate::driver::cuda::call::cu;
use crate::error::{Result, log_failure};

const PROGRAM: &CStr = c"
.version 6.0
.target sm_70
.address_size 64
.visible .entry spin(.param .u64 address, .param .u32 value) {
    .reg .u64 %at;
    .reg .u32 %old, %now;
    .reg .pred %same;
    ld.param.u64 %at, [address];
    ld.param.u32 %old, [value];
again:
    ld.volatile.u8 %now, [%at];
    setp.eq.u32 %same, %now, %old;
    @%same bra again;
    ret;
}";

/// Runs `meanwhile` beside a kernel that spins while the byte at `address` is `value`. It has one
/// thread, unless it `fills_gpu`.
///
/// # Safety
/// The byte is GPU memory that stays allocated.
pub unsafe fn spin(
    cuda: &dyn Driver,
    address: usize,
    value: u8,
    fills_gpu: bool,
    meanwhile: &mut dyn FnMut(),
) -> Result<()> {
    let (mut module, mut function) = (null_mut(), null_mut());
    let (mut address, mut value) = (address as u64, u32::from(value));
    let mut arguments = [(&raw mut address).cast(), (&raw mut value).cast()];
    let (blocks, threads) = if fills_gpu { (4096, 1024) } else { (1, 1) };
    let stream = cuda.create_stream()?;
    // SAFETY: the outputs are locals, and the arguments are those that the program declares.
    let outcome = unsafe {
        cu!(cuModuleLoadData(&mut module, PROGRAM.as_ptr().cast())).and_then(|()| {
            let (raw, arguments) = (stream.raw as _, arguments.as_mut_ptr());
            let outcome = cu!(cuModuleGetFunction(&mut function, module, c"spin".as_ptr()))
                .and_then(|()| {
                    let extra = null_mut();
                    cu!(cuLaunchKernel(
                        function, blocks, 1, 1, threads, 1, 1, 0, raw, arguments, extra
                    ))
                })
                .map(|()| meanwhile())
                .and_then(|()| cuda.synchronize(&stream));
            outcome.and(cu!(cuModuleUnload(module)))
        })
    };
    log_failure(cuda.destroy_stream(stream));
    outcome
}
