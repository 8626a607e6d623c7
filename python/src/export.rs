//! Where an object's bytes are, by the buffer protocol or the CUDA array interface.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::mem::MaybeUninit;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMemoryView};

use crate::errors::exception;

/// `CU_STREAM_LEGACY`.
const DEFAULT_STREAM: usize = 1;

/// One run of bytes, which stays valid for as long as `owner` lives.
pub struct Export {
    pub address: usize,
    pub len: usize,
    pub is_read_only: bool,
    pub owner: Py<PyAny>,
}

fn not_contiguous() -> PyErr {
    exception(
        "NotContiguousError",
        "the buffer is not contiguous in C order; pass a contiguous copy, or use a list of blocks",
    )
}

/// The bytes in an array that must be C-contiguous. Its `strides` count `unit`s to an element.
pub fn contiguous_len(
    shape: &[i64],
    strides: Option<&[i64]>,
    unit: i64,
    item_size: usize,
) -> PyResult<usize> {
    let malformed = || PyValueError::new_err("the array's description is malformed");
    if strides.is_some_and(|strides| strides.len() != shape.len()) {
        return Err(malformed());
    } else if shape.contains(&0) {
        return Ok(0);
    }
    let mut elements = 1i64;
    for (axis, &extent) in shape.iter().enumerate().rev() {
        // No step is ever taken along an axis of one element.
        if extent > 1 && strides.is_some_and(|all| Some(all[axis]) != elements.checked_mul(unit)) {
            return Err(not_contiguous());
        }
        elements = elements.checked_mul(extent).filter(|_| extent > 0).ok_or_else(malformed)?;
    }
    (elements as usize).checked_mul(item_size).ok_or_else(malformed)
}

/// Whether the object's type has the buffer protocol.
#[inline]
pub fn has_buffer(object: &Bound<PyAny>) -> bool {
    // SAFETY: the object is live, and the GIL is held.
    unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) != 0 }
}

/// The view, which nobody else has, keeps the object from moving or resizing its bytes.
#[inline]
pub fn of_view(view: Bound<PyMemoryView>) -> PyResult<Export> {
    let mut buffer = MaybeUninit::<ffi::Py_buffer>::uninit();
    // SAFETY: the GIL is held, and the description is read only between filling and releasing it.
    let (address, len, is_read_only, is_contiguous, has_objects) = unsafe {
        if ffi::PyObject_GetBuffer(view.as_ptr(), buffer.as_mut_ptr(), ffi::PyBUF_FULL_RO) != 0 {
            return Err(PyErr::fetch(view.py()));
        }
        let buffer = buffer.assume_init_mut();
        // The names of a structure's fields stand between colons.
        let codes = CStr::from_ptr(buffer.format).to_bytes().split(|&byte| byte == b':');
        let has_objects = codes.step_by(2).any(|codes| codes.contains(&b'O'));
        let is_contiguous = ffi::PyBuffer_IsContiguous(buffer, b'C' as _) != 0;
        let (address, len) = (buffer.buf.expose_provenance(), buffer.len as usize);
        let is_read_only = buffer.readonly != 0;
        ffi::PyBuffer_Release(buffer);
        (address, len, is_read_only, is_contiguous, has_objects)
    };
    if has_objects {
        Err(PyTypeError::new_err("the buffer holds Python objects, not plain data"))
    } else if !is_contiguous {
        Err(not_contiguous())
    } else {
        Ok(Export { address, len, is_read_only, owner: view.into_any().unbind() })
    }
}

/// Reads an object's `__cuda_array_interface__`. Also returns the stream that may be using it.
pub fn of_cuda_array(
    object: &Bound<PyAny>,
    interface: &Bound<PyDict>,
) -> PyResult<(Export, Option<usize>)> {
    let optional = |key| Ok::<_, PyErr>(interface.get_item(key)?.filter(|value| !value.is_none()));
    let required = |key| interface.as_any().get_item(key);
    if optional("mask")?.is_some() {
        return Err(PyTypeError::new_err("a masked array cannot be moved"));
    }
    let typestr: String = required("typestr")?.extract()?;
    let item_size = typestr.get(2..).and_then(|rest| rest.split('[').next()?.parse::<u16>().ok());
    let item_size = item_size
        .filter(|_| !typestr.contains(['O', 'U']))
        .ok_or_else(|| PyTypeError::new_err(format!("the type '{typestr}' is not plain data")))?;
    let shape: Vec<i64> = required("shape")?.extract()?;
    let strides: Option<Vec<i64>> = optional("strides")?.map(|all| all.extract()).transpose()?;
    let len = contiguous_len(&shape, strides.as_deref(), item_size.into(), item_size.into())?;

    let (address, is_read_only): (usize, Bound<PyAny>) = required("data")?.extract()?;
    let stream = match optional("stream")? {
        Some(stream) => Some(stream.extract()?),
        // Before version 3 a producer could not name its stream.
        None => (required("version")?.extract::<u32>()? < 3).then_some(DEFAULT_STREAM),
    };
    let (is_read_only, owner) = (is_read_only.is_truthy()?, object.clone().unbind());
    Ok((Export { address, len, is_read_only, owner }, stream))
}
