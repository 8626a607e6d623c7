//! Test buffers of every kind that HIP has.

use std::ffi::{c_int, c_uint};

use super::kind::BufferKind;
use crate::driver::hip::library::{api, open_first};
use crate::driver::{Mapped, Stream};
use crate::error::{Error, Result, check};

const ATTACH_GLOBAL: c_uint = 1;

api! {
    fn hipMalloc(&mut usize, usize);
    fn hipMallocManaged(&mut usize, usize, c_uint);
    fn hipHostMalloc(&mut usize, usize, c_uint);
    fn hipFree(usize);
    fn hipHostFree(usize);
    fn hipMemGetInfo(&mut usize, &mut usize);
    fn hipStreamBeginCapture(usize, c_uint);
    fn hipStreamEndCapture(usize, &mut usize);
    fn hipGraphDestroy(usize);
}

/// The driver keeps the library loaded.
fn api() -> Result<Api> {
    Api::resolve(&open_first()?)
}

pub fn allocate(kind: BufferKind, len: usize) -> Result<Mapped> {
    let (api, mut base) = (api()?, 0);
    // SAFETY: only a reference is passed.
    unsafe {
        match kind {
            BufferKind::Device => check("hipMalloc", (api.hipMalloc)(&mut base, len)),
            BufferKind::Managed => {
                check("hipMallocManaged", (api.hipMallocManaged)(&mut base, len, ATTACH_GLOBAL))
            }
            BufferKind::Pinned => check("hipHostMalloc", (api.hipHostMalloc)(&mut base, len, 0)),
            _ => Err(Error::Unsupported("only CUDA has this kind of test buffer")),
        }
    }?;
    Ok(Mapped::new(base, len))
}

/// # Safety
/// `mapped` was allocated as this kind, and nothing uses it any more.
pub unsafe fn free(kind: BufferKind, mapped: Mapped) -> Result<()> {
    let (api, base) = (api()?, mapped.range.start);
    // SAFETY: the caller's promise.
    unsafe {
        match kind {
            BufferKind::Pinned => check("hipHostFree", (api.hipHostFree)(base)),
            _ => check("hipFree", (api.hipFree)(base)),
        }
    }
}

pub fn free_bytes() -> Result<usize> {
    let (api, mut free) = (api()?, 0);
    // SAFETY: only references are passed.
    check("hipMemGetInfo", unsafe { (api.hipMemGetInfo)(&mut free, &mut 0) }).map(|()| free)
}

pub fn capture(stream: &Stream, mode: u32, meanwhile: impl FnOnce()) -> Result<()> {
    let (api, mut graph) = (api()?, 0);
    // SAFETY: the stream is live, and the graph is the capture's.
    unsafe {
        check("hipStreamBeginCapture", (api.hipStreamBeginCapture)(stream.raw, mode))?;
        meanwhile();
        check("hipStreamEndCapture", (api.hipStreamEndCapture)(stream.raw, &mut graph))?;
        check("hipGraphDestroy", (api.hipGraphDestroy)(graph))
    }
}
