//! A domain: the objects that work together, behind one lock.
//!
//! Data calls go through [`Domain::enter`] and all others through [`Domain::control`]. Both give
//! the [`State`], whose methods name objects by id. An id that was closed is a bug, and panics.

mod lock;
mod objects;
mod progress_thread;
mod transfer;
mod wait;

use std::io::Write;
use std::sync::Arc;

use parking_lot::Mutex;
use slab::Slab;

use lock::Lock;
pub use lock::{Guard, Threading};
pub(crate) use progress_thread::ProgressState;
use progress_thread::ProgressThread;
pub use transfer::Polled;
pub(crate) use wait::Sleepers;
pub use wait::{Source, WaitObject};

use crate::av::AddressVector;
use crate::completion::CompletionQueue;
use crate::counter::Counter;
use crate::endpoint::{Endpoint, EndpointSpec};
use crate::region::Regions;
use crate::settings::Settings;
use crate::transport::Transport;
use crate::{Error, Result};
use weft_os::Waker;

crate::id! {
    /// An endpoint of a domain.
    EndpointId
}
crate::id! {
    /// A completion queue of a domain.
    QueueId
}
crate::id! {
    /// A counter of a domain.
    CounterId
}
crate::id! {
    /// An address vector of a domain.
    AvId
}

/// Endpoints, and the queues, counters, address vectors and regions that they share.
pub struct Domain {
    progress_thread: Mutex<Option<ProgressThread>>,
    lock: Arc<Lock<State>>,
    settings: Settings,
    automatic_progress: bool,
    spare_wakers: Mutex<Vec<Arc<Waker>>>,
}

/// All that a domain holds.
#[derive(Default)]
pub struct State {
    endpoints: Slab<Endpoint>,
    resources: Resources,
    yield_backoff: transfer::YieldBackoff,
}

/// What endpoints share.
#[derive(Default)]
pub(crate) struct Resources {
    pub queues: Slab<CompletionQueue>,
    pub counters: Slab<Counter>,
    pub avs: Slab<AddressVector>,
    pub regions: Regions,
}

impl Domain {
    /// An empty domain. With `automatic_progress`, transfers advance while no call is made.
    pub fn new(settings: Settings, threading: Threading, automatic_progress: bool) -> Self {
        Self {
            progress_thread: Mutex::new(None),
            lock: Arc::new(Lock::new(State::default(), threading)),
            settings,
            automatic_progress,
            spare_wakers: Mutex::default(),
        }
    }

    /// The settings it was opened with.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Locks for a data call. Fails in a forked child.
    #[inline(always)]
    pub fn enter(&self) -> Result<Guard<'_, State>> {
        self.lock.enter()
    }

    /// The usual case of [`Self::enter`], which needs no mutex.
    #[inline(always)]
    pub fn enter_at_once(&self) -> Option<Guard<'_, State>> {
        self.lock.enter_at_once()
    }

    /// Locks for a call that any thread may make at any time, whatever the [`Threading`].
    pub fn control(&self) -> Result<Guard<'_, State>> {
        self.lock.intrude()
    }

    /// Whether this is a forked child's copy, which can only be forgotten.
    pub fn is_inherited(&self) -> bool {
        self.lock.is_inherited()
    }

    /// Opens an endpoint on `transport`.
    pub fn open_endpoint(
        &self,
        spec: EndpointSpec,
        transport: Box<dyn Transport>,
    ) -> Result<EndpointId> {
        let av = spec.av.ok_or(Error::NoAddressVector)?;
        let mut state = self.control()?;
        let mut progress_thread = self.progress_thread.lock();
        let progress_thread = match &mut *progress_thread {
            Some(running) => running,
            none => none.insert(ProgressThread::start(self.lock.clone())?),
        };
        let id = EndpointId::new(state.endpoints.vacant_key());
        let watch = progress_thread.watch(id, transport.descriptors(), self.automatic_progress);
        state.endpoints.insert(Endpoint::new(spec, av, transport, watch, &self.settings));
        state.rebind(id);
        Ok(id)
    }

    /// Closes an endpoint. Its unfinished operations end without completions.
    pub fn close_endpoint(&self, id: EndpointId) -> Result<()> {
        let mut state = self.control()?;
        if self.settings.stats {
            // One write, so that the lines of several ranks do not mix.
            let line = format!("weft: pid={} {}\n", std::process::id(), state.counters_text(id));
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
        if let Some(progress_thread) = &*self.progress_thread.lock() {
            progress_thread.unwatch(id);
        }
        let endpoint = state.endpoints.remove(id.index());
        state.rebind(id);
        endpoint.close(&mut state.resources);
        Ok(())
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        if self.is_inherited() {
            // Tearing down could wait on GPU copies and threads that only the parent has.
            std::mem::forget(self.lock.clone());
        } else if let Ok(ids) = self.control().map(|state| state.endpoint_ids()) {
            ids.into_iter().for_each(|id| drop(self.close_endpoint(id)));
        }
    }
}
