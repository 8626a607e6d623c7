//! One endpoint's rules: what starts when, what matches what, and what completes how.
//!
//! The application's calls enter through `Endpoint`, and the transport's through [`Core`].

mod initiate;
mod peers;
mod receive;
mod report;
mod sharing;
mod staging;
mod target;
mod transfer;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use slab::Slab;

pub use initiate::{BACKLOG_LIMIT, Put, PutReceipt};
pub use peers::PeerId;
pub use receive::{Arrival, Envelope};
pub use staging::{Arena, Staged};
pub use transfer::TransferId;

use crate::domain::{AvId, CounterId, ProgressState, QueueId, Resources, Sleepers};
use crate::settings::Settings;
use crate::transport::{Progress, Transport};
use weft_os::{self as os, Waker};

/// How an endpoint behaves and where it reports.
#[derive(Clone, Debug)]
pub struct EndpointSpec {
    /// Where its peers' addresses are.
    pub av: Option<AvId>,
    /// The queue for what it initiates.
    pub transmit_queue: Option<QueueId>,
    /// The queue for what peers initiate.
    pub receive_queue: Option<QueueId>,
    /// A counter for each [`Event`](crate::Event).
    pub counters: [Option<CounterId>; 6],
    /// Every operation waits for the earlier reads, writes and atomics to its peer.
    pub strict_order: bool,
    /// A multi-receive buffer is released once it has fewer bytes left than this.
    pub min_multi_receive: usize,
    /// Whether transfers may call the GPU library.
    pub gpu_calls: bool,
}

impl Default for EndpointSpec {
    fn default() -> Self {
        Self {
            av: None,
            transmit_queue: None,
            receive_queue: None,
            counters: [None; 6],
            strict_order: false,
            min_multi_receive: 64,
            gpu_calls: true,
        }
    }
}

pub(crate) struct Endpoint {
    state: EndpointState,
    transport: Box<dyn Transport>,
    /// Threads that rely on the transport staying armed.
    sleepers: Sleepers,
}

struct EndpointState {
    spec: EndpointSpec,
    av: AvId,
    peers: peers::Peers,
    /// The peers that have operations waiting to start.
    backlogged: Vec<PeerId>,
    transfers: Slab<transfer::Transfer>,
    matching: receive::Matching,
    staging: staging::Staging,
    watch: Arc<ProgressState>,
    fallbacks: BTreeMap<&'static str, u64>,
}

/// What a transport sees of its endpoint.
pub struct Core<'a> {
    endpoint: &'a mut EndpointState,
    domain: &'a mut Resources,
}

impl Core<'_> {
    /// Asks for a pass of progress within about a millisecond, whether or not the application
    /// makes another call.
    #[inline]
    pub fn schedule_progress(&self) {
        self.endpoint.watch.schedule_progress();
    }

    /// Counts the use of a slower path under `name`, and says why the first time.
    #[cold]
    pub fn fell_back(&mut self, name: &'static str, reason: impl Display) {
        let count = self.endpoint.fallbacks.entry(name).or_default();
        if *count == 0 {
            log::warn!("{name}: {reason}");
        }
        *count += 1;
    }
}

impl Endpoint {
    pub fn new(
        spec: EndpointSpec,
        av: AvId,
        transport: Box<dyn Transport>,
        watch: Arc<ProgressState>,
        settings: &Settings,
    ) -> Self {
        let state = EndpointState {
            av,
            peers: Default::default(),
            backlogged: Vec::new(),
            transfers: Slab::new(),
            matching: receive::Matching::new(settings.unexpected_limit),
            staging: staging::Staging::new(settings, spec.gpu_calls),
            watch,
            fallbacks: BTreeMap::new(),
            spec,
        };
        Self { state, transport, sleepers: Sleepers::default() }
    }

    pub fn spec(&self) -> &EndpointSpec {
        &self.state.spec
    }

    pub fn spec_mut(&mut self) -> &mut EndpointSpec {
        &mut self.state.spec
    }

    pub fn watch(&self) -> &Arc<ProgressState> {
        &self.state.watch
    }

    #[inline]
    fn split<'a>(&'a mut self, domain: &'a mut Resources) -> (Core<'a>, &'a mut dyn Transport) {
        (Core { endpoint: &mut self.state, domain }, &mut *self.transport)
    }

    /// One pass of progress on the application's behalf.
    #[inline(always)]
    pub fn progress(&mut self, domain: &mut Resources) -> Progress {
        let progress = self.pass(domain, |transport, core| transport.progress(core));
        self.state.watch.visited(progress.contains(Progress::TX_PENDING));
        if !self.sleepers.is_empty() {
            self.keep_armed(domain);
        }
        progress
    }

    /// One pass of progress that looks at every descriptor.
    pub fn full_poll(&mut self, domain: &mut Resources) -> Progress {
        let progress = self.thorough_pass(domain);
        self.keep_armed(domain);
        progress
    }

    /// Nothing announces that memory is back, so while it is short another pass is owed.
    fn thorough_pass(&mut self, domain: &mut Resources) -> Progress {
        let was_short = os::require_memory().is_err();
        let progress = self.pass(domain, |transport, core| transport.full_poll(core));
        if was_short || os::memory_was_short() { progress | Progress::TX_PENDING } else { progress }
    }

    #[inline(always)]
    fn pass(
        &mut self,
        domain: &mut Resources,
        drive: impl FnOnce(&mut dyn Transport, &mut Core) -> Progress,
    ) -> Progress {
        let (mut core, transport) = self.split(domain);
        let mut progress = core.poll_copies();
        progress |= drive(transport, &mut core);
        if !core.endpoint.backlogged.is_empty() {
            progress |= core.start_backlogged(transport);
        }
        progress
    }

    /// Prepares for sleep on the transport's descriptors. False if there is work to do first.
    pub fn arm(&mut self, domain: &mut Resources) -> bool {
        let (mut core, transport) = self.split(domain);
        if !transport.arm(&mut core) {
            return false;
        }
        // What happened just before the transport was armed has raised no descriptor.
        let progress = self.thorough_pass(domain);
        if progress.contains(Progress::TX_PENDING) {
            self.state.watch.owe();
        }
        !progress.contains(Progress::WORKED) && self.state.staging.is_idle()
    }

    /// Has the transport kept armed for `waker`, whichever thread makes progress meanwhile.
    pub fn add_sleeper(&mut self, waker: &Arc<Waker>) {
        self.sleepers.add(waker);
    }

    #[cold]
    fn keep_armed(&mut self, domain: &mut Resources) {
        self.sleepers.forget_awake();
        if !self.sleepers.is_empty() && !self.arm(domain) {
            self.sleepers.wake();
        }
    }

    /// After a call that may have left work which no descriptor will announce.
    #[inline]
    fn notify(&mut self) {
        if !self.sleepers.is_empty() {
            self.sleepers.wake();
        }
        self.state.watch.notify();
    }

    pub fn counters(&self) -> Vec<(&'static str, u64)> {
        let mut counters = Vec::new();
        self.transport.counters(&mut |name, value| counters.push((name, value)));
        counters.extend(self.state.staging.counters());
        counters.extend(self.state.fallbacks.clone());
        counters.push(("unexpected_peak", self.state.matching.peak as u64));
        counters
    }

    pub fn flush_at_exit(&mut self) {
        self.transport.flush_at_exit();
    }

    /// Drops all work in flight without completions, as fi_endpoint(3) asks.
    pub fn close(mut self, domain: &mut Resources) {
        let (mut core, transport) = self.split(domain);
        core.endpoint.staging.copier.drain(|_, _| {});
        transport.close(&mut core);
    }
}
