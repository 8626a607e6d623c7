//! What stands behind a `fid_ep`.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use libfabric_sys::*;
use parking_lot::{Mutex, MutexGuard};
use weft::Router;
use weft_fabric::address::Address;
use weft_fabric::handle::{CounterHandle, EndpointHandle, QueueHandle, SharedRxHandle};
use weft_fabric::{AddressVector, DATAGRAM_LIMIT, EndpointKind, EndpointSpec, Event, OpFlags};

use super::buffer::Memory;
use super::flags::{self, TAGGED_MULTI, UNREPORTED};
use crate::boundary::{Result, refuse};
use crate::domain::Parent;
use crate::eq::Eq;
use crate::format::Format;
use crate::info::MESSAGE_LIMIT;
use crate::listener::Claim;
use crate::naming::Naming;
use crate::object::{Held, Use};

/// Data calls read only the fields outside the mutex.
pub struct Endpoint {
    /// Set by `fi_enable`, under the mutex.
    pub(super) core: OnceLock<EndpointHandle<Router>>,
    pub(super) transmit: Side,
    pub(super) receive: Side,
    /// Whether a counter is bound for `FI_SEND`.
    pub(super) counts_sends: AtomicBool,
    /// All ones unless untagged receives are directed, which turns any source into `FI_ADDR_UNSPEC`.
    pub(super) ignored_source_bits: u64,
    /// The same for tagged receives.
    pub(super) ignored_tagged_source_bits: u64,
    pub(super) memory: Memory,
    pub(super) caps: u64,
    pub(super) role: Role,
    pub(super) setup: Mutex<Setup>,
    pub parent: Parent,
}

/// The objects that have an endpoint's tables.
pub enum Role {
    /// `FI_EP_RDM` or `FI_EP_DGRAM`.
    Connectionless,
    /// `FI_EP_MSG`.
    Connected,
    /// It has contexts with these attributes, and this many of each, and no data calls.
    Scalable((fi_tx_attr, usize), (fi_rx_attr, usize)),
    /// It shares the core's endpoint with the other side's context of the same index.
    Context {
        of: Held<Endpoint>,
        side: weft_fabric::Side,
        index: usize,
    },
    SharedReceive(SharedRxHandle<Router>),
    /// The same endpoint with other default flags.
    Alias(Held<Endpoint>),
}

/// What the control calls have chosen.
#[derive(Default)]
pub struct Setup {
    pub spec: EndpointSpec,
    /// `None` for what has no address of its own.
    pub naming: Option<Box<Naming>>,
    pub av: Option<Arc<AddressVector>>,
    pub tx_queue: Option<QueueHandle<Router>>,
    pub rx_queue: Option<QueueHandle<Router>>,
    pub counters: Vec<(Event, CounterHandle<Router>)>,
    /// Each counter, with the flags that it was bound with.
    pub counted: Vec<(u64, Use)>,
    pub eq: Option<Held<Eq>>,
    pub shared_tx: Option<Use>,
    pub shared_rx: Option<Held<Endpoint>>,
    /// Whether it was opened with `FI_SHARED_CONTEXT` for receives.
    pub needs_shared_rx: bool,
    /// Whether it can work with neither a queue nor a counter.
    pub is_passive: bool,
    /// The size options that the program has lowered.
    pub limits: BTreeMap<c_int, usize>,
    /// The value of `FI_OPT_FI_HMEM_P2P`.
    pub p2p: c_int,
    /// The request that it was opened for, until it accepts that.
    pub claim: Option<Claim>,
    /// The listener's name, which an accepting endpoint goes by.
    pub accepted_at: Option<Address>,
    /// The other end of its connection.
    pub peer: Option<Address>,
    /// For a scalable endpoint, by index.
    pub pairs: Vec<Pair>,
    pub bound: Vec<Use>,
}

/// The two contexts with one index.
#[derive(Default)]
pub struct Pair {
    /// It stays open with the scalable endpoint, so that peers do not take that for dead.
    pub core: Option<EndpointHandle<Router>>,
    pub has_transmit: bool,
    pub has_receive: bool,
}

impl Setup {
    pub fn naming(&mut self) -> Result<&mut Naming> {
        self.naming
            .as_deref_mut()
            .ok_or_else(|| refuse(FI_EOPNOTSUPP, "a shared context has no address"))
    }

    /// Whether its transports are in use, so that it is too late to choose what they do.
    pub fn has_started(&self) -> bool {
        self.naming.as_deref().is_some_and(Naming::is_in_use)
    }

    /// The longest message, read or write.
    pub fn message_limit(&self) -> usize {
        if matches!(self.spec.kind, EndpointKind::Datagram) {
            DATAGRAM_LIMIT
        } else {
            MESSAGE_LIMIT
        }
    }
}

/// The flags of one direction. They change under the endpoint's mutex.
pub struct Side {
    /// Those of the calls that take none, as the program set them.
    defaults: AtomicU64,
    /// `FI_COMPLETION` unless completion is selective, and [`UNREPORTED`] until something is bound.
    always: AtomicU64,
    /// Both together.
    implied: AtomicU64,
    /// Whether a default of `FI_MULTI_RECV` applies to tagged receives too.
    has_tagged_multi: bool,
}

impl Side {
    fn new(defaults: u64, always: u64, has_tagged_multi: bool) -> Self {
        let side =
            Self { defaults: 0.into(), always: always.into(), implied: 0.into(), has_tagged_multi };
        side.set_defaults(defaults);
        side
    }

    /// The same bindings with other defaults.
    pub fn with_defaults(&self, defaults: u64) -> Self {
        Self::new(defaults, self.given(0), self.has_tagged_multi)
    }

    #[inline(always)]
    pub fn defaults(&self) -> u64 {
        self.defaults.load(Relaxed)
    }

    pub fn set_defaults(&self, flags: u64) {
        self.defaults.store(flags, Relaxed);
        let is_multi = self.has_tagged_multi && flags & FI_MULTI_RECV != 0;
        self.implied.store(self.given(flags) | if is_multi { TAGGED_MULTI } else { 0 }, Relaxed);
    }

    pub fn bind_counter(&self) {
        self.always.fetch_and(!UNREPORTED, Relaxed);
        self.set_defaults(self.defaults());
    }

    pub fn bind_queue(&self, is_selective: bool) {
        self.always.store(if is_selective { 0 } else { FI_COMPLETION }, Relaxed);
        self.set_defaults(self.defaults());
    }

    /// The flags of a call that takes none.
    #[inline(always)]
    pub fn implied(&self) -> u64 {
        self.implied.load(Relaxed)
    }

    /// The flags of a call that takes its own.
    #[inline(always)]
    pub fn given(&self, flags: u64) -> u64 {
        flags | self.always.load(Relaxed)
    }
}

/// The core's share of an operation's flags.
#[inline(always)]
pub fn op_flags(flags: u64) -> OpFlags {
    const _: () = assert!(
        OpFlags::REPORT.bits() as u64 == FI_COMPLETION
            && OpFlags::INJECT.bits() as u64 == FI_INJECT
            && OpFlags::MORE.bits() as u64 == FI_MORE
            && OpFlags::FENCE.bits() as u64 == FI_FENCE
            && OpFlags::MULTI.bits() as u64 == FI_MULTI_RECV
    );
    OpFlags::from_bits_truncate(flags as u32) - OpFlags::DEFERRED
}

impl Endpoint {
    /// `caps` are those that were asked for, and `op_flags` those of the two sides.
    pub(super) fn new(
        parent: Parent,
        role: Role,
        caps: u64,
        op_flags: [u64; 2],
        setup: Setup,
    ) -> Self {
        // A connected endpoint has only one source.
        let directing = if matches!(role, Role::Connected) { 0 } else { caps };
        let directed = FI_DIRECTED_RECV | FI_EXACT_DIRECTED_RECV;
        let only_tagged =
            directing & (FI_DIRECTED_RECV | FI_TAGGED_DIRECTED_RECV) == FI_TAGGED_DIRECTED_RECV;
        let ignored_unless = |is_directed| if is_directed { 0 } else { FI_ADDR_UNSPEC };
        let always = FI_COMPLETION | UNREPORTED;
        Self {
            core: OnceLock::new(),
            transmit: Side::new(op_flags[0], always, false),
            receive: Side::new(op_flags[1], always, caps & FI_TAGGED_MULTI_RECV != 0),
            counts_sends: false.into(),
            ignored_source_bits: ignored_unless(directing & directed != 0 && !only_tagged),
            ignored_tagged_source_bits: ignored_unless(
                directing & (directed | FI_TAGGED_DIRECTED_RECV) != 0,
            ),
            memory: Memory::of(&parent.domain),
            caps,
            role,
            setup: Mutex::new(setup),
            parent,
        }
    }

    pub(super) fn format(&self) -> Format {
        self.parent.domain.config.format
    }

    /// What it is an alias of, or else itself.
    pub(super) fn original(&self) -> &Self {
        if let Role::Alias(original) = &self.role { original.original() } else { self }
    }

    /// The endpoint whose address and transports it uses.
    pub(super) fn owner(&self) -> &Self {
        match &self.original().role {
            Role::Context { of, .. } => of,
            _ => self.original(),
        }
    }
    /// The core's endpoint, for an operation that has `flags` and takes those in `taken`.
    #[inline(always)]
    pub(super) fn core_for(&self, flags: u64, taken: u64) -> Result<&EndpointHandle<Router>> {
        let core = self.enabled()?;
        if flags & !taken == 0 { Ok(core) } else { Err(flags::refusal(flags & !taken)) }
    }

    #[inline(always)]
    pub(super) fn enabled(&self) -> Result<&EndpointHandle<Router>> {
        self.core.get().ok_or_else(|| refuse(FI_EOPBADSTATE, "call fi_enable first"))
    }

    pub(super) fn is_enabled(&self) -> bool {
        self.core.get().is_some()
    }

    pub(super) fn setup(&self) -> Result<MutexGuard<'_, Setup>> {
        self.parent.core.require_own()?;
        Ok(self.original().setup.lock())
    }
}
