//! What stands behind a `fid_ep`.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use libfabric_sys::*;
use parking_lot::{Mutex, MutexGuard};
use weft::{BindConfig, Provider, Router};
use weft_fabric::address::Address;
use weft_fabric::handle::{CounterHandle, EndpointHandle, QueueHandle};
use weft_fabric::{AddressVector, EndpointSpec, Event, OpFlags};

use super::buffer::Memory;
use super::flags::{self, UNREPORTED};
use crate::boundary::{Result, refuse};
use crate::domain::Parent;
use crate::format::Format;
use crate::object::Use;

/// Data calls read only the fields outside the mutex.
pub struct Endpoint {
    /// Set by `fi_enable`, under the mutex.
    pub(super) core: OnceLock<EndpointHandle<Router>>,
    pub(super) transmit: Side,
    pub(super) receive: Side,
    /// Whether a counter is bound for `FI_SEND`.
    pub(super) counts_sends: AtomicBool,
    /// All ones without `FI_DIRECTED_RECV`, which turns any source into `FI_ADDR_UNSPEC`.
    pub(super) ignored_source_bits: u64,
    pub(super) memory: Memory,
    pub(super) provider: Provider,
    pub(super) format: Format,
    pub(super) setup: Mutex<Setup>,
    pub parent: Parent,
}

/// What the control calls have chosen.
pub struct Setup {
    pub spec: EndpointSpec,
    pub bind_config: BindConfig,
    pub av: Option<Arc<AddressVector>>,
    pub tx_queue: Option<QueueHandle<Router>>,
    pub rx_queue: Option<QueueHandle<Router>>,
    pub counters: Vec<(Event, CounterHandle<Router>)>,
    /// Each counter, with the flags that it was bound with.
    pub counted: Vec<(u64, Use)>,
    /// Whether it can work with neither a queue nor a counter.
    pub is_passive: bool,
    /// The size options that the program has lowered.
    pub limits: BTreeMap<c_int, usize>,
    /// The value of `FI_OPT_FI_HMEM_P2P`.
    pub p2p: c_int,
    /// Whether `fi_getname` has been called, so that peers may be calling.
    pub is_announced: bool,
    /// Its name, from when that is first needed.
    pub address: Option<Address>,
    /// Its transports, from then until it is enabled.
    pub transport: Option<Router>,
    pub bound: Vec<Use>,
}

/// The flags of one direction. They change under the endpoint's mutex.
pub struct Side {
    /// Those of the calls that take none, as the program set them.
    defaults: AtomicU64,
    /// `FI_COMPLETION` unless completion is selective, and [`UNREPORTED`] until something is bound.
    always: AtomicU64,
    /// Both together.
    implied: AtomicU64,
}

impl Side {
    pub fn new(defaults: u64) -> Self {
        let always = FI_COMPLETION | UNREPORTED;
        Self {
            defaults: defaults.into(),
            always: always.into(),
            implied: (defaults | always).into(),
        }
    }

    #[inline(always)]
    pub fn defaults(&self) -> u64 {
        self.defaults.load(Relaxed)
    }

    pub fn set_defaults(&self, flags: u64) {
        self.defaults.store(flags, Relaxed);
        self.implied.store(self.given(flags), Relaxed);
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
    OpFlags::from_bits_truncate(flags as u32)
}

impl Endpoint {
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
        Ok(self.setup.lock())
    }
}

/// Has an endpoint take `name`, or as much of a name as that specifies.
pub fn listen_at(bind_config: &mut BindConfig, name: Address, format: Format) {
    // Those who name a port, or give out socket addresses, mean to be reached by them.
    bind_config.public = name.socket_addr().port() != 0 || format != Format::Native;
    bind_config.socket_addr = name.socket_addr();
    bind_config.earlier = name.instance_id().map(|_| name);
}
