//! Addresses, which in Python also stand for the peers that an endpoint has numbered.

use foldhash::HashMap;
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyString, PyType};
use weft::{Error, Peer, SharedEndpoint};

use crate::errors::raise;

/// The name of an endpoint. It pickles, and `Address(bytes(a))` and `Address(str(a))` equal `a`.
///
/// Those forms hold the token that admits their bearer, so keep them within the job. `repr` leaves
/// the token out. The bytes are what `fi_getname` gives and `fi_av_insert` takes.
#[pyclass(module = "weft", frozen, eq, hash)]
#[derive(PartialEq, Eq, Hash)]
pub struct Address(pub weft::Address);

#[pymethods]
impl Address {
    #[new]
    fn new(value: &Bound<PyAny>) -> PyResult<Self> {
        let parsed = match value.cast::<PyString>() {
            Ok(text) => text.to_str()?.parse(),
            Err(_) => weft::Address::from_bytes(&value.extract::<PyBackedBytes>()?),
        };
        parsed.map(Self).map_err(raise)
    }

    fn __bytes__<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, &self.0.to_bytes())
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    pub fn __repr__(&self) -> String {
        format!("<weft.Address {:?}>", self.0)
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (Bound<'py, PyBytes>,)) {
        (py.get_type::<Self>(), (self.__bytes__(py),))
    }
}

/// The addresses that an endpoint knows, each of which it has added once.
#[derive(Default)]
pub struct Peers(Mutex<HashMap<weft::Address, Peer>>);

impl Peers {
    /// The number of `address`, which is added on first use.
    pub fn number(&self, endpoint: &SharedEndpoint, address: weft::Address) -> Result<Peer, Error> {
        endpoint.require_own()?;
        let known = self.0.lock().get(&address).copied();
        known.map_or_else(
            || endpoint.add_peer(address).and_then(|peer| self.keep(endpoint, address, peer)),
            Ok,
        )
    }

    /// Takes over a peer that has just been added.
    pub fn keep(
        &self,
        endpoint: &SharedEndpoint,
        address: weft::Address,
        peer: Peer,
    ) -> Result<Peer, Error> {
        let earlier = self.0.lock().insert(address, peer);
        earlier.map_or(Ok(()), |twice| endpoint.remove_peer(twice)).map(|()| peer)
    }

    pub fn remove(&self, endpoint: &SharedEndpoint, address: weft::Address) -> Result<(), Error> {
        endpoint.require_own()?;
        let known = self.0.lock().remove(&address);
        known.map_or(Ok(()), |peer| endpoint.remove_peer(peer))
    }
}
