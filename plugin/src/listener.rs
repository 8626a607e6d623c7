//! What listens behind a passive endpoint, and the handles of the requests that it has raised.
//!
//! A passive endpoint belongs to no domain. So it has one of its own, whose progress thread takes
//! the requests.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::{Arc, OnceLock, Weak};

use libfabric_sys::*;
use parking_lot::Mutex;
use weft::{BindConfig, Router};
use weft_fabric::address::Address;
use weft_fabric::domain::Bindings;
use weft_fabric::handle::EndpointHandle;
use weft_fabric::settings::Settings;
use weft_fabric::{CONNECTION_DATA_LIMIT, ConnectionEvent, EndpointKind, EndpointSpec, Side};

use crate::boundary::{Result, refuse, require};
use crate::domain::CoreDomain;
use crate::eq::Events;
use crate::format::Format;
use crate::info::Attributes;
use crate::object::{self, Class, fid_of};

pub struct Listener {
    domain: CoreDomain,
    endpoint: EndpointHandle<Router>,
    pub address: Address,
    pub bind_config: BindConfig,
    requests: Arc<Requests>,
}

/// What the progress thread needs to raise a request.
pub struct Requests {
    events: Arc<Events>,
    /// The passive endpoint.
    fid: usize,
    /// What the events say of the endpoint that is to accept. Its pointers are null.
    info: Attributes,
    format: Format,
    /// Set as soon as its endpoint is open, which can be just after the first request.
    listener: OnceLock<Weak<Listener>>,
    /// Those without an answer, by id. `None` once the passive endpoint has closed.
    pending: Mutex<Option<BTreeMap<u64, Pending>>>,
}

// SAFETY: the pointers in `info` are null.
unsafe impl Send for Requests {}
// SAFETY: likewise.
unsafe impl Sync for Requests {}

struct Pending {
    handle: usize,
    /// Each endpoint that was opened for it has a clone.
    claims: Arc<()>,
}

/// What `fi_info::handle` of an `FI_CONNREQ` points to. It is freed with the answer.
pub struct Request {
    requests: Arc<Requests>,
    id: u64,
    client: Address,
    claims: Weak<()>,
}

/// A request that an endpoint was opened for. It can be accepted even if the passive endpoint closes,
/// and is rejected if the endpoint closes without accepting it.
pub struct Claim {
    pub listener: Arc<Listener>,
    id: u64,
    pub client: Address,
    _claim: Option<Arc<()>>,
}

pub fn require_fit(data: &[u8]) -> Result {
    let fits = data.len() <= CONNECTION_DATA_LIMIT;
    require(fits, FI_EINVAL, "the connection data exceeds FI_OPT_CM_DATA_SIZE")
}

impl Class for Request {
    type Head = fid;
    const CLASS: usize = FI_CLASS_CONNREQ;

    /// Closing the handle rejects the request.
    fn close(&self) -> Result {
        let Some(listener) = self.requests.listener.wait().upgrade() else { return Ok(()) };
        listener.domain.require_own()?;
        listener.requests.take(|id, _| id == self.id);
        Ok(listener.endpoint.reject(self.id, &[])?)
    }
}

impl Request {
    pub fn claim(&self) -> Result<Claim> {
        let listener = self
            .requests
            .listener
            .wait()
            .upgrade()
            .ok_or_else(|| refuse(FI_EINVAL, "the listener has closed"))?;
        Ok(Claim { listener, id: self.id, client: self.client, _claim: self.claims.upgrade() })
    }
}

impl Claim {
    /// Has `endpoint`, which is at `address`, accept the request.
    pub fn accept(
        &self,
        endpoint: &EndpointHandle<Router>,
        address: &Address,
        data: &[u8],
    ) -> Result {
        endpoint.accept(address, (&self.listener.endpoint, self.id, self.client), data)?;
        self.listener
            .requests
            .take(|id, _| id == self.id)
            .into_iter()
            .for_each(|(_, it)| it.free());
        Ok(())
    }
}

impl Drop for Claim {
    /// The handle stays valid, since programs pass it to `fi_reject` after closing the endpoint.
    fn drop(&mut self) {
        let _ = self.listener.endpoint.reject(self.id, &[]);
    }
}

impl Pending {
    fn free(self) {
        // SAFETY: it has been taken from the list, and an answered request's handle is not used again.
        unsafe { object::free::<Request>(ptr::with_exposed_provenance_mut(self.handle)) }
    }
}

impl Requests {
    pub fn new(events: Arc<Events>, fid: usize, info: Attributes, format: Format) -> Self {
        let pending = Mutex::new(Some(BTreeMap::new()));
        Self { events, fid, info, format, listener: OnceLock::new(), pending }
    }

    fn raise(self: &Arc<Self>, id: u64, client: Address, data: Vec<u8>) -> Result {
        let mut pending = self.pending.lock();
        let Some(pending) = &mut *pending else {
            return Ok(());
        };
        let (claims, mut handle) = (Arc::new(()), ptr::null_mut());
        let request =
            Request { requests: self.clone(), id, client, claims: Arc::downgrade(&claims) };
        // SAFETY: the place is valid.
        unsafe { object::open(&raw mut handle, fid_of::<Request>(ptr::null_mut()), request) }?;
        pending.insert(id, Pending { handle: handle.expose_provenance(), claims });
        let mut info = Attributes { destination: Some(client), ..self.info.clone() };
        info.info.handle = handle;
        self.events.raise(FI_CONNREQ, self.fid, info.allocate(self.format)?, data);
        Ok(())
    }

    fn take(&self, wanted: impl Fn(u64, &Pending) -> bool) -> Option<(u64, Pending)> {
        self.pending.lock().as_mut()?.extract_if(.., |&id, pending| wanted(id, pending)).next()
    }
}

impl Listener {
    pub fn open(
        (transport, address, bind_config): (Router, Address, BindConfig),
        settings: &Settings,
        requests: Requests,
        backlog: usize,
    ) -> Result<Arc<Self>> {
        let mut settings = settings.clone();
        settings.stats = false;
        let (domain, requests) = (CoreDomain::new(settings, true), Arc::new(requests));
        let on_event = Arc::new({
            let requests = requests.clone();
            move |event| {
                if let ConnectionEvent::Request { id, from, data } = event
                    && requests.raise(id, from, data).is_err()
                {
                    log::warn!("there is no memory for the request of {from}");
                }
            }
        });
        let spec = EndpointSpec {
            kind: EndpointKind::Listening(on_event, backlog),
            gpu_calls: false,
            ..Default::default()
        };
        let endpoint = domain.open_endpoint(spec, Bindings::only(&Arc::default()), transport)?;
        let listener = Arc::new(Self { domain, endpoint, address, bind_config, requests });
        listener.requests.listener.get_or_init(|| Arc::downgrade(&listener));
        Ok(listener)
    }

    pub fn set_backlog(&self, backlog: usize) -> Result {
        Ok(self.endpoint.set_backlog(backlog)?)
    }

    pub fn reject(&self, handle: fid_t, data: &[u8]) -> Result {
        require_fit(data)?;
        self.domain.require_own()?;
        let found = self.requests.take(|_, pending| pending.handle == handle.addr());
        let unknown = || refuse(FI_EINVAL, "the handle is not that of a request without an answer");
        let (id, pending) = found.ok_or_else(unknown)?;
        pending.free();
        Ok(self.endpoint.reject(id, data)?)
    }

    /// The passive endpoint closes. Rejects all requests but those that have an endpoint.
    pub fn stop(&self) -> Result {
        if self.domain.is_inherited() {
            return Ok(());
        }
        self.set_backlog(0)?;
        let pending = self.requests.pending.lock().take();
        self.requests.events.forget(self.requests.fid);
        for (id, pending) in pending.into_iter().flatten() {
            let is_claimed = Arc::strong_count(&pending.claims) > 1;
            pending.free();
            if !is_claimed {
                self.endpoint.reject(id, &[])?;
            }
        }
        Ok(())
    }
}

impl Drop for Listener {
    /// Its last answers may not have left yet.
    fn drop(&mut self) {
        let _ = self.domain.drain(&self.endpoint, Side::Transmit);
    }
}
