//! What makes up an endpoint, and what it shares with the other endpoints of its worker.

use std::collections::BTreeMap;
use std::sync::Arc;

use slab::Slab;
use weft_os::{Key, Pool};

use super::peers::Peers;
use super::rx::RxContext;
use super::staging::Staging;
use super::transfer::Transfer;
use super::tx::TxContext;
use crate::av::AddressVector;
use crate::counter::{Counter, Event};
use crate::cq::CompletionQueue;
use crate::progress_state::ProgressState;
use crate::region::RegionCache;
use crate::rma_iov::Access;
use crate::settings::Settings;
use crate::sleepers::Sleepers;
use crate::stats::Stats;

/// How an endpoint behaves.
#[derive(Clone)]
pub struct EndpointSpec {
    /// Every operation waits for the earlier reads, writes and atomics to its peer.
    pub strict_order: bool,
    /// A multi-receive buffer is released once it has fewer bytes left than this.
    pub min_multi_receive: usize,
    /// Whether transfers may call the GPU library.
    pub gpu_calls: bool,
    /// Whether other processes and network cards may reach GPU buffers directly.
    pub peer_to_peer: bool,
    /// What peers may do to regions through it.
    pub remote_access: Access,
    /// The job key that its peers have proved.
    pub auth_key: Option<Vec<u8>>,
}

impl Default for EndpointSpec {
    fn default() -> Self {
        Self {
            strict_order: false,
            min_multi_receive: 64,
            gpu_calls: true,
            peer_to_peer: true,
            remote_access: Access::all(),
            auth_key: None,
        }
    }
}

pub struct EndpointState {
    pub tx: TxContext,
    pub rx: RxContext,
    pub peers: Peers,
    pub transfers: Slab<Transfer>,
    /// How many transfers have ever been opened.
    pub transfers_opened: u64,
    pub staging: Staging,
    pub av: Arc<AddressVector>,
    pub regions: RegionCache,
    pub progress_state: Arc<ProgressState>,
    /// How often each slower path was taken.
    pub fallbacks: BTreeMap<&'static str, u64>,
    /// Where its closing line goes, until that has been printed.
    pub stats: Option<Stats>,
}

/// Where the endpoints of one worker report.
#[derive(Default)]
pub struct Reports {
    pub queues: Pool<CompletionQueue>,
    pub counters: Pool<Counter>,
    /// Threads that rely on every transport of the worker staying armed.
    pub sleepers: Sleepers,
    /// A transport holds bytes back, which must leave before completions are handed out.
    pub is_flush_due: bool,
}

impl EndpointState {
    pub fn new(
        spec: EndpointSpec,
        settings: &Settings,
        av: Arc<AddressVector>,
        regions: RegionCache,
        progress_state: Arc<ProgressState>,
    ) -> Self {
        Self {
            tx: TxContext { strict_order: spec.strict_order, ..Default::default() },
            rx: RxContext::new(settings, spec.min_multi_receive),
            peers: Peers::default(),
            transfers: Slab::new(),
            transfers_opened: 0,
            staging: Staging::new(settings, spec.gpu_calls, spec.peer_to_peer),
            av,
            regions,
            progress_state,
            fallbacks: BTreeMap::new(),
            stats: Stats::wanted(settings),
        }
    }

    /// The queue that is bound for `event`.
    #[inline(always)]
    pub fn queue(&self, event: Event) -> Option<&Key<CompletionQueue>> {
        if event.is_initiated_here() { self.tx.queue.as_ref() } else { self.rx.queue.as_ref() }
    }

    /// The counter that is bound for `event`.
    #[inline(always)]
    pub fn counter(&mut self, event: Event) -> &mut Option<Key<Counter>> {
        match event {
            Event::Send => &mut self.tx.send_counter,
            Event::Read => &mut self.tx.read_counter,
            Event::Write => &mut self.tx.write_counter,
            Event::Receive => &mut self.rx.receive_counter,
            Event::RemoteRead => &mut self.rx.remote_read_counter,
            Event::RemoteWrite => &mut self.rx.remote_write_counter,
        }
    }
}
