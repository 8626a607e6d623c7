//! Starting operations. Each call's `timeout` covers the wait for a stream, and the request's `_finish`.

use std::net::SocketAddr;
use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use weft::{
    Access, Error, Filter, Header, Notification, Operation, Peer, Provider, RawBuffer, Remote,
    SharedEndpoint,
};

use crate::address::{Address, Peers};
use crate::blocks::Blocks;
use crate::deadline::Deadline;
use crate::errors::{raise, raise_about};
use crate::listener::{Listener, meeting};
use crate::loan::{Loan, Markers};
use crate::region::Region;
use crate::request::Request;
use crate::word::{Mask, Word};
use crate::work::Ending;

/// See `weft.Endpoint`.
#[pyclass(module = "weft._native", frozen)]
pub struct Endpoint {
    endpoint: SharedEndpoint,
    peers: Arc<Peers>,
    markers: Markers,
}

/// A peer, a region's key, and an offset in it.
type Place<'py> = (Bound<'py, Address>, u64, Word);

type Counters = Vec<(&'static str, u64)>;

#[derive(Clone, Copy, PartialEq)]
enum Use {
    Read,
    Fill,
}

impl Endpoint {
    #[inline]
    fn loan_of(&self, object: &Bound<PyAny>) -> PyResult<Loan> {
        self.endpoint.require_own().map_err(raise)?;
        match object.cast_exact::<Region>() {
            Ok(region) => region.get().lend(object.py(), &self.markers),
            Err(_) => Loan::of(object, &self.markers, None),
        }
    }

    /// Hands `call` the loan of a buffer, a region or a loan, once its memory may be used.
    #[inline]
    fn with_loan<R>(
        &self,
        object: &Bound<PyAny>,
        purpose: Use,
        deadline: Deadline,
        call: impl FnOnce(&Loan) -> PyResult<R>,
    ) -> PyResult<R> {
        let new;
        let loan = match object.cast_exact::<Loan>() {
            Ok(loan) => loan.get(),
            Err(_) => {
                new = self.loan_of(object)?;
                &new
            }
        };
        if purpose == Use::Fill {
            loan.memory.require_writable()?;
        }
        loan.wait(object.py(), deadline)?;
        call(loan)
    }

    /// Runs `start` without the GIL, since it may copy, or wait for a thread that does.
    #[inline]
    fn start<B: weft::Buffer + Sync, T: Ending>(
        &self,
        py: Python,
        peer: Option<weft::Address>,
        deadline: Deadline,
        start: impl FnOnce() -> Result<Operation<B, T>, Error> + Send,
    ) -> PyResult<Request> {
        let started = py.detach(|| {
            let operation = start()?.started()?;
            Ok(Request::new(&self.endpoint, peer, deadline, operation))
        });
        started.map_err(|error| raise_about(&error, peer))
    }

    #[inline]
    fn transfer<T: Ending>(
        &self,
        (object, purpose): (&Bound<PyAny>, Use),
        peer: Option<weft::Address>,
        timeout: Option<f64>,
        start: impl FnOnce(RawBuffer) -> Result<Operation<RawBuffer, T>, Error> + Send,
    ) -> PyResult<Request> {
        let deadline = Deadline::after(timeout)?;
        self.with_loan(object, purpose, deadline, |loan| {
            self.start(object.py(), peer, deadline, || start(loan.memory.buffer.clone()))
        })
    }

    /// A read or a write, of one range or of many.
    fn access(
        &self,
        buffer: (&Bound<PyAny>, Use),
        (address, key, Word(offset)): Place,
        timeout: Option<f64>,
        start: impl FnOnce(Remote, RawBuffer) -> Operation<RawBuffer> + Send,
    ) -> PyResult<Request> {
        let address = address.get().0;
        self.transfer(buffer, Some(address), timeout, |buffer| {
            Ok(start(Remote { peer: self.number(address)?, key, offset }, buffer))
        })
    }

    #[inline]
    fn number(&self, address: weft::Address) -> Result<Peer, Error> {
        self.peers.number(&self.endpoint, address)
    }

    #[inline]
    fn filter(
        &self,
        tag: Option<Word>,
        ignore: Mask,
        source: Option<weft::Address>,
    ) -> Result<Filter, Error> {
        let filter = tag.map_or(Filter::ANY, |Word(tag)| Filter::tag(tag).ignoring(ignore.0));
        source.map_or(Ok(filter), |source| Ok(filter.from(self.number(source)?)))
    }
}

fn socket_addr(text: &str) -> PyResult<SocketAddr> {
    text.parse().map_err(|_| PyValueError::new_err(format!("'{text}' is not a host and port")))
}

#[pymethods]
impl Endpoint {
    #[new]
    fn new(py: Python, provider: Option<&str>, background_progress: bool) -> PyResult<Self> {
        let mut builder = weft::Endpoint::builder().background_progress(background_progress);
        if let Some(name) = provider {
            builder = builder.provider(Provider::named(name).ok_or_else(|| {
                let names: Vec<_> = Provider::ALL.iter().map(|known| known.name()).collect();
                PyValueError::new_err(format!("'{name}' is not one of {}", names.join(", ")))
            })?);
        }
        let endpoint = py.detach(|| builder.open_shared()).map_err(raise)?;
        Ok(Self { endpoint, peers: Arc::default(), markers: Markers::default() })
    }

    #[getter]
    fn address(&self) -> Address {
        Address(self.endpoint.address())
    }

    #[getter]
    fn provider(&self) -> &'static str {
        self.endpoint.provider().name()
    }

    fn close(&self, py: Python) {
        if self.endpoint.require_own().is_ok() {
            py.detach(|| {
                self.endpoint.close();
                self.markers.clear();
            });
        }
    }

    fn add_peer(&self, py: Python, address: &Address) -> PyResult<()> {
        py.detach(|| self.number(address.0)).map(drop).map_err(raise)
    }

    fn remove_peer(&self, py: Python, address: &Address) -> PyResult<()> {
        py.detach(|| self.peers.remove(&self.endpoint, address.0)).map_err(raise)
    }

    fn progress(&self, py: Python) -> PyResult<()> {
        py.detach(|| self.endpoint.progress()).map_err(raise)
    }

    fn listen(&self, py: Python, at: &str) -> PyResult<Listener> {
        let at = socket_addr(at)?;
        let listener = Arc::new(py.detach(|| self.endpoint.listen(at)).map_err(raise)?);
        Ok(Listener { listener, endpoint: self.endpoint.clone(), peers: self.peers.clone() })
    }

    fn connect(&self, py: Python, server: &str, timeout: Option<f64>) -> PyResult<Request> {
        let (server, deadline) = (socket_addr(server)?, Deadline::after(timeout)?);
        let endpoint = self.endpoint.clone();
        let connect = async move { endpoint.connect(server).await };
        Ok(py.detach(|| meeting(&self.endpoint, &self.peers, deadline, connect)))
    }

    /// A loan, which the other calls take in place of its buffer.
    fn borrow(&self, buffer: &Bound<PyAny>) -> PyResult<Loan> {
        self.loan_of(buffer)
    }

    fn register(
        &self,
        buffer: &Bound<PyAny>,
        access: &str,
        timeout: Option<f64>,
    ) -> PyResult<Region> {
        let (access, purpose) = match access {
            "r" => (Access::Read, Use::Read),
            "w" => (Access::Write, Use::Fill),
            "rw" => (Access::ReadWrite, Use::Fill),
            _ => return Err(PyValueError::new_err("access must be 'r', 'w' or 'rw'")),
        };
        self.with_loan(buffer, purpose, Deadline::after(timeout)?, |loan| {
            Region::open(buffer.py(), &self.endpoint, loan, access)
        })
    }

    fn send(
        &self,
        to: &Address,
        buffer: &Bound<PyAny>,
        tag: Word,
        data: Option<Word>,
        timeout: Option<f64>,
    ) -> PyResult<Request> {
        let header = Header::tag(tag.0);
        let header = data.map_or(header, |Word(data)| header.with_data(data));
        self.transfer((buffer, Use::Read), Some(to.0), timeout, |buffer| {
            Ok(self.endpoint.send(self.number(to.0)?, header, buffer))
        })
    }

    fn recv(
        &self,
        buffer: &Bound<PyAny>,
        tag: Option<Word>,
        ignore: Mask,
        source: Option<&Address>,
        timeout: Option<f64>,
    ) -> PyResult<Request> {
        let source = source.map(|source| source.0);
        self.transfer((buffer, Use::Fill), source, timeout, |buffer| {
            Ok(self.endpoint.receive_whole(self.filter(tag, ignore, source)?, buffer))
        })
    }

    fn probe(
        &self,
        py: Python,
        tag: Option<Word>,
        ignore: Mask,
        source: Option<&Address>,
        timeout: Option<f64>,
    ) -> PyResult<Request> {
        let source = source.map(|source| source.0);
        self.start(py, source, Deadline::after(timeout)?, || {
            Ok(self.endpoint.arrival(self.filter(tag, ignore, source)?))
        })
    }

    fn write(&self, to: Place, buffer: &Bound<PyAny>, timeout: Option<f64>) -> PyResult<Request> {
        self.access((buffer, Use::Read), to, timeout, |to, buffer| self.endpoint.write(to, buffer))
    }

    fn read(&self, at: Place, buffer: &Bound<PyAny>, timeout: Option<f64>) -> PyResult<Request> {
        self.access((buffer, Use::Fill), at, timeout, |at, buffer| self.endpoint.read(at, buffer))
    }

    fn write_blocks(
        &self,
        to: Place,
        buffer: &Bound<PyAny>,
        blocks: &Blocks,
        notify: Option<Word>,
        payload: PyBackedBytes,
        timeout: Option<f64>,
    ) -> PyResult<Request> {
        let notification = notification(notify, &payload)?;
        self.access((buffer, Use::Read), to, timeout, |to, buffer| {
            self.endpoint.write_blocks(to, buffer, &blocks.0, notification)
        })
    }

    fn read_blocks(
        &self,
        at: Place,
        buffer: &Bound<PyAny>,
        blocks: &Blocks,
        notify: Option<Word>,
        payload: PyBackedBytes,
        timeout: Option<f64>,
    ) -> PyResult<Request> {
        let notification = notification(notify, &payload)?;
        self.access((buffer, Use::Fill), at, timeout, |at, buffer| {
            self.endpoint.read_blocks(at, buffer, &blocks.0, notification)
        })
    }

    fn counters(&self, py: Python) -> PyResult<Counters> {
        py.detach(|| self.endpoint.counters()).map_err(raise)
    }

    fn peer_counters(&self, py: Python) -> PyResult<Vec<(Address, Counters)>> {
        let peers = py.detach(|| self.endpoint.peer_counters()).map_err(raise)?;
        Ok(peers.into_iter().map(|peer| (Address(peer.address), peer.counters)).collect())
    }
}

fn notification(tag: Option<Word>, payload: &[u8]) -> PyResult<Option<Notification<'_>>> {
    if tag.is_none() && !payload.is_empty() {
        return Err(PyValueError::new_err("a payload needs a tag in notify"));
    }
    Ok(tag.map(|Word(tag)| Notification { tag, payload }))
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // No GPU library may be called in a forked child.
        if self.endpoint.require_own().is_err() {
            self.markers.leak();
        }
    }
}
