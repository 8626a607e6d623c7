//! Accepting clients.

use std::sync::Arc;

use pyo3::prelude::*;
use weft::{Error, Peer, SharedEndpoint};

use crate::address::Peers;
use crate::deadline::Deadline;
use crate::request::Request;
use crate::work::Meeting;

/// See `weft.Listener`.
#[pyclass(module = "weft._native", frozen)]
pub struct Listener {
    pub listener: Arc<weft::Listener>,
    pub endpoint: SharedEndpoint,
    pub peers: Arc<Peers>,
}

/// A request that ends with the address of the peer that `meet` adds.
pub fn meeting(
    endpoint: &SharedEndpoint,
    peers: &Arc<Peers>,
    deadline: Deadline,
    meet: impl Future<Output = Result<Peer, Error>> + Send + 'static,
) -> Request {
    let (own, peers) = (endpoint.clone(), peers.clone());
    let work = Meeting::new(async move {
        let peer = meet.await?;
        let address = own.address_of(peer).ok_or(Error::Cancelled)?;
        peers.keep(&own, address, peer).map(|_| address)
    });
    Request::new(endpoint, None, deadline, work)
}

#[pymethods]
impl Listener {
    #[getter]
    fn port(&self) -> u16 {
        self.listener.port()
    }

    fn accept(&self, py: Python, timeout: Option<f64>) -> PyResult<Request> {
        let (deadline, listener) = (Deadline::after(timeout)?, self.listener.clone());
        let accept = async move { listener.accept().await };
        Ok(py.detach(|| meeting(&self.endpoint, &self.peers, deadline, accept)))
    }

    fn close(&self, py: Python) {
        py.detach(|| self.listener.close());
    }
}
