//! What makes up an endpoint, and what it shares with the other endpoints of its worker.

use std::collections::BTreeMap;
use std::sync::Arc;

use slab::Slab;
use weft_os::{Key, Pool};

use super::addr_map::Addressing;
use super::connection::{Connection, OnEvent, Phase};
use super::peers::Peers;
use super::rx::{Envelope, RxContext, SharedRx};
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

/// The most bytes in one operation of a datagram endpoint, whose sends never wait for a receive.
pub const DATAGRAM_LIMIT: usize = Envelope::BUFFERED_LIMIT;

/// What an endpoint promises, and to whom it talks.
#[derive(Clone)]
pub enum EndpointKind {
    /// It reaches every peer in its address vector, or reports that it could not.
    Reliable,
    /// The same, but a message to a peer that is not there is dropped in silence.
    Datagram,
    /// It connects to one peer. Its address vector stays empty.
    Connected(OnEvent),
    /// It only takes requests to connect, and rejects any beyond this many that have no answer.
    Listening(OnEvent, usize),
}

/// One of an endpoint's two contexts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// What it initiates.
    Transmit,
    /// What its peers initiate.
    Receive,
}

/// Deferred work that has started. Its operation has the key of this as its context.
pub struct DeferredWork {
    /// The context that its caller gave.
    pub context: usize,
    pub counter: Option<Key<Counter>>,
}

/// How an endpoint behaves.
#[derive(Clone)]
pub struct EndpointSpec {
    /// Its kind.
    pub kind: EndpointKind,
    /// What comes from a peer that is not in the address vector ends in an error entry.
    pub reports_strangers: bool,
    /// No operation overtakes an earlier read, write or atomic to its peer.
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
            kind: EndpointKind::Reliable,
            reports_strangers: false,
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
    /// How many changes of a shared address vector it has followed.
    pub av_changes: usize,
    pub connection: Option<Box<Connection>>,
    /// Whether the connection has something to do on the next poll.
    pub is_connection_due: bool,
    pub deferred_work: BTreeMap<usize, DeferredWork>,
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
    pub shared_rx: Pool<SharedRx>,
    /// Threads that rely on every transport of the worker staying armed.
    pub sleepers: Sleepers,
    /// A transport holds bytes back, which must leave before completions are handed out.
    pub is_flush_due: bool,
    /// An endpoint whose connection has ended may have receives to cancel.
    pub is_cancel_due: bool,
}

impl EndpointState {
    /// Boxed and out of line, because a caller may have only 16 KiB of stack.
    #[inline(never)]
    pub fn new(
        spec: EndpointSpec,
        settings: &Settings,
        av: Arc<AddressVector>,
        regions: RegionCache,
        progress_state: Arc<ProgressState>,
    ) -> Box<Self> {
        let is_datagram = matches!(spec.kind, EndpointKind::Datagram);
        let mut rx = RxContext::new(settings, spec.min_multi_receive);
        rx.reports_strangers = spec.reports_strangers;
        let connection = match spec.kind {
            EndpointKind::Reliable | EndpointKind::Datagram => None,
            EndpointKind::Connected(on_event) => Some((on_event, Phase::Idle)),
            EndpointKind::Listening(on_event, backlog) => Some((
                on_event,
                Phase::Listening { requests: BTreeMap::new(), next_id: 0, backlog },
            )),
        };
        let connection = connection.map(|(on_event, phase)| {
            Box::new(Connection { phase, on_event, outbox: Vec::new(), timeout: settings.timeout })
        });
        let addressing = match connection {
            Some(_) => Addressing::Connected,
            None => Addressing::Numbered(av.context_bits()),
        };
        rx.set_blocked(connection.is_some());
        Box::new(Self {
            tx: TxContext { strict_order: spec.strict_order, is_datagram, ..Default::default() },
            rx,
            peers: Peers::new(addressing),
            av_changes: 0,
            connection,
            is_connection_due: false,
            deferred_work: BTreeMap::new(),
            transfers: Slab::new(),
            transfers_opened: 0,
            staging: Staging::new(settings, spec.gpu_calls, spec.peer_to_peer),
            av,
            regions,
            progress_state,
            fallbacks: BTreeMap::new(),
            stats: Stats::wanted(settings),
        })
    }

    /// Has `side` report to no queue and no counter.
    pub fn unbind(&mut self, side: Side) {
        let is_transmit = side == Side::Transmit;
        *if is_transmit { &mut self.tx.queue } else { &mut self.rx.queue } = None;
        for (event, _) in Event::ALL {
            self.counter(event).take_if(|_| event.is_initiated_here() == is_transmit);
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
