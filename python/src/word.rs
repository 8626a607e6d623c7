//! The 64-bit numbers that calls take: tags, data and offsets.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyBool;

/// An integer from 0 to 2⁶⁴ − 1. `False` would pass for the tag 0, so a bool is refused.
#[derive(Clone, Copy)]
pub struct Word(pub u64);

impl FromPyObject<'_, '_> for Word {
    type Error = PyErr;

    #[inline]
    fn extract(object: Borrowed<PyAny>) -> PyResult<Self> {
        if object.is_exact_instance_of::<PyBool>() {
            return Err(PyTypeError::new_err("an integer is needed, not a bool"));
        }
        object.extract().map(Self).or_else(|_| {
            let number: i128 = object.extract()?;
            let text =
                format!("a tag, data, size or offset must be from 0 to 2**64 - 1, not {number}");
            Err(PyValueError::new_err(text))
        })
    }
}

/// Bits of a tag. It may be negative, as `~0xff` is.
#[derive(Clone, Copy)]
pub struct Mask(pub u64);

impl FromPyObject<'_, '_> for Mask {
    type Error = PyErr;

    #[inline]
    fn extract(object: Borrowed<PyAny>) -> PyResult<Self> {
        match object.extract::<i64>() {
            Ok(bits) => Ok(Self(bits as u64)),
            Err(_) => Word::extract(object).map(|Word(bits)| Self(bits)),
        }
    }
}
