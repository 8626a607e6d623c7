//! Where a tensor's bytes are, by DLPack.
//!
//! The capsule is held and never consumed, so its own destructor gives the tensor back.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::{ptr, slice};

use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3::{ffi, intern};
use weft::Iface;

use crate::export::{Export, contiguous_len};

const MAJOR_VERSION: u32 = 1;
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 1 << 1;

// The values of `DLDeviceType`.
const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const ROCM: i32 = 10;
const ROCM_HOST: i32 = 11;
const CUDA_MANAGED: i32 = 13;

/// A `DLTensor`, with which a `DLManagedTensor` begins.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: [i32; 2],
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// A `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    manager: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

/// A `DLPackExchangeAPI`, which a producer's type may offer from version 1.2 on.
#[repr(C)]
struct ExchangeApi {
    major: u32,
    minor: u32,
    previous: *const c_void,
    allocate_and_convert: [*const c_void; 4],
    current_work_stream: Option<unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int>,
}

/// What a producer is to do about the work that is queued on a GPU tensor.
pub enum Handover {
    /// The tensor is in host memory.
    Host,
    /// Nothing, since the consumer waits for the producer's own stream.
    Unsynchronized,
    /// It makes this stream wait for its current one.
    To(usize),
}

/// The GPU whose streams may be using the tensor, if there is one.
pub fn gpu_of(object: &Bound<PyAny>) -> PyResult<Option<(Iface, u32)>> {
    match object.call_method0(intern!(object.py(), "__dlpack_device__"))?.extract::<(i32, i32)>()? {
        (CPU | CUDA_HOST | ROCM_HOST, _) => Ok(None),
        (CUDA | CUDA_MANAGED, ordinal) => Ok(Some((Iface::Cuda, ordinal as u32))),
        (ROCM, ordinal) => Ok(Some((Iface::Rocr, ordinal as u32))),
        (other, _) => Err(PyBufferError::new_err(format!(
            "the tensor is on a device of DLPack type {other}; Weft knows the CPU, CUDA and ROCm"
        ))),
    }
}

/// The producer's current stream on that GPU, if it tells. PyTorch does.
pub fn current_stream(
    object: &Bound<PyAny>,
    iface: Iface,
    ordinal: u32,
) -> PyResult<Option<usize>> {
    let py = object.py();
    let offered = object.get_type().getattr_opt(intern!(py, "__dlpack_c_exchange_api__"))?;
    let Some(api) = offered.and_then(|capsule| content(&capsule, c"dlpack_exchange_api")) else {
        return Ok(None);
    };
    let (device_type, mut stream) =
        (if iface == Iface::Cuda { CUDA } else { ROCM }, ptr::null_mut());
    // SAFETY: the table lives as long as the process, and its version comes first in every version.
    // The GIL is held, as its functions require.
    let status = unsafe {
        if *api.cast::<u32>() != MAJOR_VERSION {
            return Ok(None);
        }
        let Some(ask) = (*api.cast::<ExchangeApi>()).current_work_stream else { return Ok(None) };
        ask(device_type, ordinal as i32, &mut stream)
    };
    if status == 0 { Ok(Some(stream.expose_provenance())) } else { Err(PyErr::fetch(py)) }
}

/// Borrows the tensor's memory.
pub fn export(object: &Bound<PyAny>, handover: Handover) -> PyResult<Export> {
    let py = object.py();
    let (method, arguments) = (intern!(py, "__dlpack__"), PyDict::new(py));
    match handover {
        Handover::Host => {}
        Handover::Unsynchronized => arguments.set_item(intern!(py, "stream"), -1)?,
        Handover::To(stream) => arguments.set_item(intern!(py, "stream"), stream)?,
    }
    let versioned = arguments.copy()?;
    versioned.set_item(intern!(py, "max_version"), (MAJOR_VERSION, 0))?;
    let capsule = match object.call_method(method, (), Some(&versioned)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            object.call_method(method, (), Some(&arguments))?
        }
        other => other?,
    };

    let (tensor, flags) = open(&capsule)?;
    let bits = usize::from(tensor.bits) * usize::from(tensor.lanes);
    if flags & IS_COPIED != 0 {
        return Err(PyBufferError::new_err("the tensor can be exported only as a copy"));
    } else if !bits.is_multiple_of(8) {
        return Err(PyBufferError::new_err("the tensor's elements are not whole bytes"));
    }
    let axes = |first: *const i64| {
        // SAFETY: an array that is there has an entry for each axis, and lives with the capsule.
        (!first.is_null()).then(|| unsafe { slice::from_raw_parts(first, tensor.ndim.max(0) as _) })
    };
    let shape = axes(tensor.shape).unwrap_or_default();
    let len = contiguous_len(shape, axes(tensor.strides), 1, bits / 8)?;
    let address = tensor.data.expose_provenance().wrapping_add(tensor.byte_offset as usize);
    Ok(Export { address, len, is_read_only: flags & READ_ONLY != 0, owner: capsule.unbind() })
}

/// The tensor in a capsule, and its flags.
fn open<'a>(capsule: &'a Bound<PyAny>) -> PyResult<(&'a Tensor, u64)> {
    // SAFETY: a capsule with either name points to that structure while it lives. The version comes
    // first in every version.
    unsafe {
        if let Some(pointer) = content(capsule, c"dltensor") {
            return Ok((&*pointer.cast::<Tensor>(), 0));
        }
        match content(capsule, c"dltensor_versioned") {
            Some(pointer) if *pointer.cast::<u32>() == MAJOR_VERSION => {
                let versioned = &*pointer.cast::<Versioned>();
                Ok((&versioned.tensor, versioned.flags))
            }
            _ => Err(PyBufferError::new_err("__dlpack__ returned no capsule of version 0 or 1")),
        }
    }
}

/// What a capsule with this name points to. `None` for any other object.
fn content(capsule: &Bound<PyAny>, name: &CStr) -> Option<*mut c_void> {
    // SAFETY: the object is live, and the GIL is held.
    unsafe {
        let is_it = ffi::PyCapsule_IsValid(capsule.as_ptr(), name.as_ptr()) != 0;
        is_it.then(|| ffi::PyCapsule_GetPointer(capsule.as_ptr(), name.as_ptr()))
    }
}
