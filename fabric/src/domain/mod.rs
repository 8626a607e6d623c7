//! A domain: what workers share. All of it is read often and written seldom.
//!
//! Locks are taken in this order: the domain's, a worker's, then that of an address vector or of
//! the region table. A data call takes only its worker's, and one of the last two the first time
//! that it meets an address or a region.

mod exit;
mod progress_thread;
mod sides;
mod tables;

use std::collections::BTreeMap;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use progress_thread::ProgressThread;
use weft_os::LockError;

use crate::context::{EndpointSpec, EndpointState};
use crate::endpoint::{Endpoint, Unfinished};
use crate::handle::{CounterHandle, EndpointHandle, Handle, QueueHandle, SharedRxHandle, Wakers};
use crate::link::EndpointId;
use crate::region::{RegionCache, RegionTable};
use crate::settings::Settings;
use crate::transport::Transport;
use crate::worker::{Worker, WorkerLock};
use crate::{AddressVector, Event, OpFlags, Result};

/// The default of `FI_WEFT_TAKEOVER`.
const TAKEOVER: Duration = Duration::from_micros(60);

/// Endpoints on transports of type `T`, and the address vectors and regions that they share.
pub struct Domain<T: Transport> {
    members: Mutex<Members<T>>,
    regions: Arc<RegionTable>,
    settings: Settings,
    /// Under automatic progress, how soon after a poll the progress thread takes over.
    takeover: Option<Duration>,
    wakers: Wakers,
    forks: u32,
}

struct Members<T> {
    endpoints: BTreeMap<EndpointId, (EndpointHandle<T>, Arc<AddressVector>)>,
    opened: u64,
    /// Started with the first endpoint.
    progress_thread: Option<ProgressThread<T>>,
    /// Once a region has a counter, any endpoint may count on it, so all are on this one worker.
    sole_worker: Option<WorkerLock<T>>,
}

/// The objects that an endpoint is bound to when it opens.
pub struct Bindings<T> {
    /// Where its peers' addresses are.
    pub av: Arc<AddressVector>,
    /// The queue for what it initiates.
    pub tx_queue: Option<QueueHandle<T>>,
    /// The queue for what peers initiate.
    pub rx_queue: Option<QueueHandle<T>>,
    /// Its counters, each with what it counts.
    pub counters: Vec<(Event, CounterHandle<T>)>,
    /// The context that it takes its receives from, with the flags that it adds to theirs.
    pub shared_rx: Option<(SharedRxHandle<T>, OpFlags)>,
}

impl<T> Bindings<T> {
    /// One queue for both directions, and no counter.
    pub fn new(av: &Arc<AddressVector>, queue: &QueueHandle<T>) -> Self {
        Self { tx_queue: Some(queue.clone()), rx_queue: Some(queue.clone()), ..Self::only(av) }
    }

    /// No queue and no counter.
    pub fn only(av: &Arc<AddressVector>) -> Self {
        Self {
            av: av.clone(),
            tx_queue: None,
            rx_queue: None,
            counters: Vec::new(),
            shared_rx: None,
        }
    }
}

impl<T> Default for Members<T> {
    fn default() -> Self {
        Self { endpoints: BTreeMap::new(), opened: 0, progress_thread: None, sole_worker: None }
    }
}

impl<T: Transport> Domain<T> {
    /// An empty domain. With `automatic_progress`, transfers advance while no call is made.
    pub fn new(settings: Settings, automatic_progress: bool) -> Self {
        if !settings.gpu_kernel {
            weft_hmem::disable_kernel();
        }
        Self {
            members: Mutex::default(),
            regions: Arc::default(),
            takeover: automatic_progress.then(|| settings.takeover.unwrap_or(TAKEOVER)),
            settings,
            wakers: Wakers::default(),
            forks: weft_os::watch_forks(),
        }
    }

    /// The settings it was opened with.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// What blocking calls on its queues and counters sleep on.
    pub fn wakers(&self) -> &Wakers {
        &self.wakers
    }

    /// Whether this is a forked child's copy, which can only be forgotten.
    pub fn is_inherited(&self) -> bool {
        self.forks != weft_os::watch_forks()
    }

    /// Fails in a forked child, where a lock may be held by a thread that is gone.
    pub fn require_own(&self) -> Result<()> {
        if self.is_inherited() { Err(LockError::Inherited.into()) } else { Ok(()) }
    }

    /// Opens an endpoint on `transport`, and joins the workers of all that it is bound to.
    pub fn open_endpoint(
        &self,
        spec: EndpointSpec,
        Bindings { av, tx_queue, rx_queue, counters, shared_rx }: Bindings<T>,
        transport: T,
    ) -> Result<EndpointHandle<T>> {
        let mut members = self.members()?;
        if let Some(adapter) = transport.adapter() {
            self.regions.pins.add_adapter(&adapter);
        }
        let Members { endpoints, opened, progress_thread, sole_worker } = &mut *members;
        let progress_thread = match progress_thread {
            Some(running) => running,
            none => none.insert(ProgressThread::start()?),
        };

        let queues = tx_queue.iter().chain(&rx_queue).map(|queue| &queue.worker);
        let shared = shared_rx.iter().map(|(shared, _)| &shared.worker);
        let mut workers = queues
            .chain(shared)
            .chain(counters.iter().map(|(_, counter)| &counter.worker))
            .chain(&*sole_worker);
        let worker = workers.next().cloned().unwrap_or_else(|| WorkerLock::new(Worker::default()));
        workers.try_for_each(|other| worker.join(other))?;

        *opened += 1;
        let id = EndpointId(*opened);
        let progress = progress_thread.new_state(transport.descriptors(), self.takeover)?;
        let regions =
            RegionCache::new(self.regions.clone(), id, spec.remote_access, spec.auth_key.clone());
        let mut state =
            EndpointState::new(spec, &self.settings, av.clone(), regions, progress.clone());
        state.tx.queue = tx_queue.map(|queue| queue.key);
        state.rx.queue = rx_queue.map(|queue| queue.key);
        if let Some((shared, flags)) = shared_rx {
            (state.rx.shared, state.rx.shared_flags) = (Some(shared.key), flags);
        }
        for (event, counter) in counters {
            *state.counter(event) = Some(counter.key);
        }
        let key = worker.lock_unbiased(None)?.add_endpoint(state, transport);
        let endpoint = Handle { worker, key };
        progress_thread.watch(endpoint.clone(), progress);
        endpoints.insert(id, (endpoint.clone(), av));
        Ok(endpoint)
    }

    /// Closes an endpoint. Its unfinished operations end without completions.
    pub fn close_endpoint(&self, endpoint: &EndpointHandle<T>) -> Result<()> {
        self.remove_endpoint(endpoint, Unfinished::Discard)
    }

    /// Closes an endpoint. Its unfinished operations end as cancelled, and its connection in an event.
    pub fn shut_down(&self, endpoint: &EndpointHandle<T>) -> Result<()> {
        self.remove_endpoint(endpoint, Unfinished::Cancel)
    }

    fn remove_endpoint(&self, endpoint: &EndpointHandle<T>, unfinished: Unfinished) -> Result<()> {
        // It stays listed until this is done, so that closing a region waits for its last access.
        endpoint.worker.lock_unbiased(None)?.close_endpoint(&endpoint.key, unfinished);
        let mut members = self.members()?;
        members.endpoints.retain(|_, (open, _)| open.key != endpoint.key);
        members.progress_thread.iter().for_each(|thread| thread.unwatch(endpoint));
        Ok(())
    }

    /// Has an open endpoint count `event` on `counter`.
    pub fn bind_counter(
        &self,
        endpoint: &EndpointHandle<T>,
        event: Event,
        counter: &CounterHandle<T>,
    ) -> Result<()> {
        endpoint.worker.join(&counter.worker)?;
        endpoint.visit(|Endpoint { state, .. }, _| {
            *state.counter(event) = Some(counter.key.clone());
            // An inline send counts nothing.
            state.peers.forbid_all_inline();
        })?;
        Ok(())
    }

    fn members(&self) -> Result<MutexGuard<'_, Members<T>>> {
        self.require_own()?;
        Ok(self.members.lock())
    }
}

impl<T: Transport> Drop for Domain<T> {
    fn drop(&mut self) {
        if self.is_inherited() {
            // Threads of the parent may have been changing these, and have not come along.
            let members = std::mem::take(self.members.get_mut());
            std::mem::forget((members, self.regions.clone(), std::mem::take(&mut self.wakers)));
        }
        for (endpoint, _) in self.members.get_mut().endpoints.clone().values() {
            let _ = self.close_endpoint(endpoint);
        }
    }
}
