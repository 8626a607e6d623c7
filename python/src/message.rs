//! What a receive or a probe tells of a message.

use pyo3::prelude::*;
use weft::SharedEndpoint;

use crate::address::Address;

/// All of a message but its bytes.
#[pyclass(module = "weft", frozen)]
#[derive(Clone)]
pub struct Message {
    /// Its tag.
    #[pyo3(get)]
    tag: u64,
    /// Its length in bytes.
    #[pyo3(get)]
    pub size: usize,
    /// The number that its sender attached, if any.
    #[pyo3(get)]
    data: Option<u64>,
    source: Option<weft::Address>,
}

impl Message {
    pub fn new(endpoint: &SharedEndpoint, message: weft::Message) -> Self {
        let source = message.source.and_then(|peer| endpoint.address_of(peer));
        Self { tag: message.tag, size: message.len, data: message.data, source }
    }
}

#[pymethods]
impl Message {
    /// Its sender, or None if this endpoint has not been given that address.
    #[getter]
    fn source(&self) -> Option<Address> {
        self.source.map(Address)
    }

    fn __repr__(&self) -> String {
        let data = self.data.map(|data| format!(" data={data}")).unwrap_or_default();
        let source = self.source.map(|source| format!(" from {source:?}")).unwrap_or_default();
        format!("<weft.Message tag={} size={}{data}{source}>", self.tag, self.size)
    }
}
