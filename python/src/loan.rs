//! Borrowing an object's memory, and waiting for the GPU work that is queued on it.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;
use weft::{Error, RawBuffer, StreamMarker};

use crate::deadline::Deadline;
use crate::dlpack::{self, Handover};
use crate::errors::{exception, raise};
use crate::export::{self, Export};

/// A wait for a stream spins this long, since even an idle one takes some microseconds.
const SPIN: Duration = Duration::from_micros(200);
/// After that it naps for an eighth of the time that it has waited, up to this.
const LONGEST_NAP: Duration = Duration::from_millis(1);

/// The markers that no loan is using. Each wait has its own, so that none waits for another's kernel.
#[derive(Clone, Default)]
pub struct Markers(Arc<Mutex<Vec<StreamMarker>>>);

impl Markers {
    fn take(
        &self,
        py: Python,
        fits: impl Fn(&StreamMarker) -> bool + Sync,
        open: impl FnOnce() -> Result<StreamMarker, Error> + Send,
    ) -> PyResult<StreamMarker> {
        let taken = py.detach(|| {
            let is_free = |marker: &mut StreamMarker| fits(marker) && !marker.is_captured();
            let spare = self.0.lock().extract_if(.., is_free).next();
            spare.map_or_else(open, Ok)
        });
        taken.map_err(raise)
    }

    fn give_back(&self, marker: StreamMarker) {
        self.0.lock().push(marker);
    }

    pub fn clear(&self) {
        drop(std::mem::take(&mut *self.0.lock()));
    }

    /// Keeps them from ever being dropped.
    pub fn leak(&self) {
        std::mem::forget(self.clone());
    }
}

/// An object's memory.
#[derive(Clone)]
pub struct Memory {
    pub buffer: RawBuffer,
    is_read_only: bool,
}

impl Memory {
    #[inline]
    fn on_host(Export { address, len, is_read_only, owner }: Export) -> Self {
        // SAFETY: the owner keeps the memory valid, and a read-only buffer is never filled. As with
        // any Python buffer that is lent without the GIL, the program must leave it alone meanwhile.
        Self { buffer: unsafe { RawBuffer::host(address, len, owner) }, is_read_only }
    }

    /// Keeps the registration of `known`, if that is the same memory.
    fn on_gpu(py: Python, export: Export, known: Option<Self>) -> PyResult<Self> {
        let Export { address, len, is_read_only, owner } = export;
        let place = |known: &Self| (known.buffer.address(), known.buffer.len());
        if let Some(known) = known.filter(|known| place(known) == (address, len)) {
            return Ok(known);
        }
        // SAFETY: as on the host.
        let buffer = py.detach(|| unsafe { RawBuffer::new(address, len, owner) });
        Ok(Self { buffer: buffer.map_err(raise)?, is_read_only })
    }

    #[inline]
    pub fn require_writable(&self) -> PyResult<()> {
        match self.is_read_only {
            true => {
                Err(exception("ReadOnlyError", "the buffer is read-only, and would be written"))
            }
            false => Ok(()),
        }
    }
}

/// An object's memory, which may be used once the work that was queued on it is done.
#[pyclass(module = "weft._native", frozen)]
pub struct Loan {
    pub memory: Memory,
    /// The object, if a stream may use it again.
    pub gpu_object: Option<Py<PyAny>>,
    marker: Mutex<Option<(StreamMarker, Markers)>>,
}

impl Loan {
    /// `known` is what the same object has lent before.
    #[inline]
    pub fn of(object: &Bound<PyAny>, markers: &Markers, known: Option<Memory>) -> PyResult<Self> {
        match export::has_buffer(object).then(|| PyMemoryView::from(object)) {
            Some(Ok(view)) => Ok(Self::ready(Memory::on_host(export::of_view(view)?))),
            // CuPy's arrays have the protocol, and refuse it for GPU memory.
            refused => Self::of_tensor(object, markers, known, refused.and_then(Result::err)),
        }
    }

    #[inline]
    pub fn ready(memory: Memory) -> Self {
        Self { memory, gpu_object: None, marker: Mutex::new(None) }
    }

    fn of_tensor(
        object: &Bound<PyAny>,
        markers: &Markers,
        known: Option<Memory>,
        refusal: Option<PyErr>,
    ) -> PyResult<Self> {
        let py = object.py();
        let (memory, marked) = if object.hasattr(intern!(py, "__dlpack__"))? {
            let Some((iface, ordinal)) = dlpack::gpu_of(object)? else {
                return Ok(Self::ready(Memory::on_host(dlpack::export(object, Handover::Host)?)));
            };
            let open = || Ok(StreamMarker::on_device(iface, ordinal)?);
            let marker = markers.take(py, |marker| marker.device() == (iface, ordinal), open)?;
            // A handover takes an event, which the GPU must process even if the stream is idle.
            let (stream, handover) = match dlpack::current_stream(object, iface, ordinal)? {
                Some(current) => (current, Handover::Unsynchronized),
                None => (marker.stream(), Handover::To(marker.stream())),
            };
            let export = dlpack::export(object, handover)?;
            (Memory::on_gpu(py, export, known)?, Some((marker, stream)))
        } else if let Some(interface) =
            object.getattr_opt(intern!(py, "__cuda_array_interface__"))?
        {
            let (export, stream) = export::of_cuda_array(object, interface.cast()?)?;
            let memory = Memory::on_gpu(py, export, known)?;
            let marker = match memory.buffer.registration().filter(|_| stream.is_some()) {
                Some(registration) => Some(markers.take(
                    py,
                    |marker| marker.serves(registration),
                    || Ok(StreamMarker::beside(registration)?),
                )?),
                None => None,
            };
            (memory, marker.zip(stream))
        } else {
            let name = object.get_type().name()?;
            return Err(refusal.unwrap_or_else(|| {
                PyTypeError::new_err(format!(
                    "'{name}' has neither the buffer protocol, DLPack nor __cuda_array_interface__"
                ))
            }));
        };

        let mut marked = marked;
        // SAFETY: the stream is the marker's own, or one that the array's producer vouches for.
        let outcome = marked.as_mut().map(|(marker, stream)| unsafe { marker.mark(*stream) });
        let marker = marked.map(|(marker, _)| marker);
        if let Some(Err(error)) = outcome {
            marker.into_iter().for_each(|marker| markers.give_back(marker));
            return Err(raise(error.into()));
        }
        let marker = Mutex::new(marker.map(|marker| (marker, markers.clone())));
        Ok(Self { memory, gpu_object: Some(object.clone().unbind()), marker })
    }

    /// Blocks until the memory may be used.
    #[inline]
    pub fn wait(&self, py: Python, deadline: Deadline) -> PyResult<()> {
        if self.gpu_object.is_none() {
            return Ok(());
        }
        let start = Instant::now();
        let ready = deadline.wait(py, |slice| {
            let end = Instant::now() + slice.max(SPIN);
            while Instant::now() < end {
                match self.check() {
                    Ok(false) if start.elapsed() < SPIN => {}
                    Ok(false) => thread::sleep(LONGEST_NAP.min(start.elapsed() / 8)),
                    other => return Some(other),
                }
            }
            None
        })?;
        match ready {
            Some(outcome) => outcome.map(drop).map_err(raise),
            None => Err(exception("TimeoutError", "the buffer's stream did not finish in time")),
        }
    }

    fn check(&self) -> Result<bool, Error> {
        let mut slot = self.marker.lock();
        if let Some((marker, _)) = &*slot
            && !marker.is_passed()?
        {
            return Ok(false);
        }
        if let Some((marker, markers)) = slot.take() {
            markers.give_back(marker);
        }
        Ok(true)
    }
}

#[pymethods]
impl Loan {
    /// Whether the memory may be used. It waits for some microseconds at most.
    fn is_ready(&self, py: Python) -> PyResult<bool> {
        if self.gpu_object.is_none() {
            return Ok(true);
        }
        let start = Instant::now();
        let ready = py.detach(|| {
            loop {
                match self.check() {
                    Ok(false) if start.elapsed() < SPIN / 8 => {}
                    other => return other,
                }
            }
        });
        ready.map_err(raise)
    }
}
