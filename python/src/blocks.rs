//! Lists of blocks, made from arrays of integers.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyInt, PyMemoryView};
use weft::Block;

use crate::word::Word;

/// Equal blocks by their indices: block `local[i]` of a buffer pairs with `remote[i]` of a region.
///
/// `size` is the bytes in a block. The indices may be lists, or one-dimensional arrays or tensors of
/// integers. They are copied, and the result can be used any number of times.
#[pyclass(module = "weft", frozen)]
pub struct Blocks(pub Vec<Block>);

#[pymethods]
impl Blocks {
    #[new]
    fn new(local: &Bound<PyAny>, remote: &Bound<PyAny>, size: Word) -> PyResult<Self> {
        Self::pair(integers(local)?, integers(remote)?, size.0, |_| size.0)
    }

    /// Blocks by their offsets in bytes. `sizes` is one length for all, or one for each.
    #[staticmethod]
    fn at_offsets(
        local: &Bound<PyAny>,
        remote: &Bound<PyAny>,
        sizes: &Bound<PyAny>,
    ) -> PyResult<Self> {
        let (local, remote) = (integers(local)?, integers(remote)?);
        if sizes.is_instance_of::<PyInt>() || sizes.len().is_err() {
            let Word(size) = sizes.extract()?;
            return Self::pair(local, remote, 1, |_| size);
        }
        let sizes = integers(sizes)?;
        if sizes.len() != local.len() {
            let (sizes, blocks) = (sizes.len(), local.len());
            return Err(PyValueError::new_err(format!("{sizes} sizes for {blocks} blocks")));
        }
        Self::pair(local, remote, 1, |position| sizes[position])
    }

    /// The bytes in all the blocks together.
    #[getter]
    fn nbytes(&self) -> u128 {
        self.0.iter().map(|block| block.len as u128).sum()
    }

    fn __len__(&self) -> usize {
        self.0.len()
    }

    fn __repr__(&self) -> String {
        format!("<weft.Blocks: {} blocks, {} bytes>", self.0.len(), self.nbytes())
    }
}

impl Blocks {
    fn pair(
        local: Vec<u64>,
        remote: Vec<u64>,
        unit: u64,
        len: impl Fn(usize) -> u64,
    ) -> PyResult<Self> {
        if local.len() != remote.len() {
            let (local, remote) = (local.len(), remote.len());
            return Err(PyValueError::new_err(format!(
                "{local} local blocks, but {remote} remote ones"
            )));
        }
        // An offset that overflows is beyond any buffer or region, and is refused as such.
        let block = |(position, (local, remote)): (usize, (u64, u64))| Block {
            local: local.saturating_mul(unit) as usize,
            remote: remote.saturating_mul(unit),
            len: len(position) as usize,
        };
        Ok(Self(local.into_iter().zip(remote).enumerate().map(block).collect()))
    }
}

/// The elements of a list, array or tensor, with no Python call for each.
fn integers(array: &Bound<PyAny>) -> PyResult<Vec<u64>> {
    // A tensor on the CPU has no buffer, but NumPy can view it.
    let view = PyMemoryView::from(array)
        .or_else(|_| PyMemoryView::from(&array.call_method0("__array__")?));
    let values = match view {
        Ok(view) => decode(&view)?,
        Err(_) if array.hasattr("tolist")? => array.call_method0("tolist")?.extract()?,
        Err(_) => return Ok(array.extract::<Vec<Word>>()?.iter().map(|word| word.0).collect()),
    };
    match values.iter().find(|&&value| value < 0) {
        Some(value) => Err(PyValueError::new_err(format!("a list of blocks holds {value}"))),
        None => Ok(values.into_iter().map(|value| value as u64).collect()),
    }
}

fn decode(view: &Bound<PyMemoryView>) -> PyResult<Vec<i64>> {
    fn each<const N: usize>(bytes: &[u8], value: impl Fn([u8; N]) -> i64) -> Vec<i64> {
        bytes.as_chunks().0.iter().map(|&chunk| value(chunk)).collect()
    }
    if view.getattr("ndim")?.extract::<usize>()? != 1 {
        return Err(PyValueError::new_err("a list of blocks must have one dimension"));
    }
    let format: String = view.getattr("format")?.extract()?;
    let bytes = view.call_method0("tobytes")?.cast_into::<PyBytes>()?;
    let bytes = bytes.as_bytes();
    let native = if cfg!(target_endian = "little") { '<' } else { '>' };
    let code = format.trim_start_matches(['@', '=', native]);
    Ok(match (code, view.getattr("itemsize")?.extract::<usize>()?) {
        ("b", 1) => each(bytes, |chunk| i8::from_ne_bytes(chunk).into()),
        ("B", 1) => each(bytes, |chunk| u8::from_ne_bytes(chunk).into()),
        ("h", 2) => each(bytes, |chunk| i16::from_ne_bytes(chunk).into()),
        ("H", 2) => each(bytes, |chunk| u16::from_ne_bytes(chunk).into()),
        ("i" | "l", 4) => each(bytes, |chunk| i32::from_ne_bytes(chunk).into()),
        ("I" | "L", 4) => each(bytes, |chunk| u32::from_ne_bytes(chunk).into()),
        ("l" | "q" | "n" | "L" | "Q" | "N", 8) => each(bytes, i64::from_ne_bytes),
        _ => {
            let text = format!("a list of blocks must hold integers, not the type '{format}'");
            return Err(PyTypeError::new_err(text));
        }
    })
}
