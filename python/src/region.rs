//! Memory that peers may reach.

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use weft::{Access, RawBuffer, SharedEndpoint};

use crate::address::Address;
use crate::errors::{exception, raise};
use crate::loan::{Loan, Markers, Memory};

/// A buffer that peers can read or write, until it is closed or collected.
///
/// The program and its kernels may go on using the buffer. A region is also accepted wherever a
/// buffer is, and then GPU memory is not registered again for each operation.
#[pyclass(module = "weft", frozen)]
pub struct Region {
    endpoint: SharedEndpoint,
    key: u64,
    /// Its length in bytes.
    #[pyo3(get)]
    size: usize,
    open: Mutex<Option<Open>>,
}

struct Open {
    region: weft::Region<RawBuffer>,
    memory: Memory,
    gpu_object: Option<Py<PyAny>>,
}

impl Region {
    pub fn open(
        py: Python,
        endpoint: &SharedEndpoint,
        loan: &Loan,
        access: Access,
    ) -> PyResult<Self> {
        let memory = loan.memory.clone();
        let region = py.detach(|| endpoint.open_region(memory.buffer.clone(), access));
        let region = region.map_err(|failed| raise(failed.error))?;
        let (key, size) = (region.key(), memory.buffer.len());
        let gpu_object = loan.gpu_object.as_ref().map(|object| object.clone_ref(py));
        let open = Mutex::new(Some(Open { region, memory, gpu_object }));
        Ok(Self { endpoint: endpoint.clone(), key, size, open })
    }

    /// Its memory, as the local side of an operation.
    pub fn lend(&self, py: Python, markers: &Markers) -> PyResult<Loan> {
        let parts = self.open.lock().as_ref().map(|Open { memory, gpu_object, .. }| {
            (memory.clone(), gpu_object.as_ref().map(|object| object.clone_ref(py)))
        });
        match parts {
            Some((memory, Some(object))) => Loan::of(object.bind(py), markers, Some(memory)),
            Some((memory, None)) => Ok(Loan::ready(memory)),
            None => Err(exception("ClosedError", "the region has been closed")),
        }
    }
}

#[pymethods]
impl Region {
    /// What a peer needs to reach it.
    #[getter]
    fn remote<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let class = py.import("weft._remote")?.getattr("RemoteRegion")?;
        class.call1((Address(self.endpoint.address()), self.key, self.size))
    }

    /// Takes away the peers' access. Accesses under way fail, and none touches the buffer afterwards.
    fn close(&self, py: Python) {
        let Some(open) = self.open.lock().take() else { return };
        drop(py.detach(|| self.endpoint.close_region(open.region)));
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_details))]
    fn __exit__(&self, py: Python, _details: &Bound<PyTuple>) {
        self.close(py);
    }

    fn __repr__(&self) -> String {
        let state = if self.open.lock().is_some() { "" } else { ", closed" };
        format!("<weft.Region: {} bytes{state}>", self.size)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // Dropping alone would leave it open until the endpoint's next call.
        if let Some(open) = self.open.get_mut().take() {
            self.endpoint.close_region(open.region);
        }
    }
}
