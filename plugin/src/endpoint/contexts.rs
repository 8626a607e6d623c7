//! The contexts of a scalable endpoint, and aliases: objects that use another's endpoint of the core.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;

use libfabric_sys::*;
use weft::Router;
use weft_fabric::domain::Bindings;
use weft_fabric::handle::EndpointHandle;
use weft_fabric::{EndpointSpec, Side};

use super::state::{Endpoint, Pair, Role, Setup};
use crate::boundary::{Result, put, refuse, require, status};
use crate::info::{self, Attributes};
use crate::object::{self, Held, handle_of};

impl Pair {
    fn is_open(&mut self, side: Side) -> &mut bool {
        if side == Side::Transmit { &mut self.has_transmit } else { &mut self.has_receive }
    }
}

/// Hands `endpoint` to C with the tables of `model`.
///
/// # Safety
///
/// `out` must be null or valid.
unsafe fn open_like(
    model: &Endpoint,
    endpoint: Endpoint,
    fclass: usize,
    context: *mut c_void,
    out: *mut *mut fid_ep,
) -> Result {
    // SAFETY: `model` is open, and the caller vouches for `out`.
    unsafe {
        let head = *handle_of(model);
        object::open(out, fid_ep { fid: fid { fclass, context, ..head.fid }, ..head }, endpoint)
    }
}

pub unsafe extern "C" fn open_transmit(
    scalable: *mut fid_ep,
    index: c_int,
    attr: *mut fi_tx_attr,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let of = Held::<Endpoint>::expect(scalable)?;
        let Role::Scalable((whole, count), _) = of.role else { return Err(not_scalable()) };
        // Open MPI passes zeros for what is to be inherited.
        let asked =
            attr.as_ref().filter(|asked| asked.caps | asked.op_flags != 0).unwrap_or(&whole);
        check(
            &of,
            &Attributes { transmit: *asked, ..Default::default() },
            asked.msg_order & !whole.msg_order,
        )?;
        let granted = fi_tx_attr { op_flags: asked.op_flags, ..whole };
        open(of, (Side::Transmit, index, count), [granted.op_flags, 0], context, out)?;
        if attr.is_null() { Ok(()) } else { put(attr, granted) }
    })
}

pub unsafe extern "C" fn open_receive(
    scalable: *mut fid_ep,
    index: c_int,
    attr: *mut fi_rx_attr,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let of = Held::<Endpoint>::expect(scalable)?;
        let Role::Scalable(_, (whole, count)) = of.role else { return Err(not_scalable()) };
        let asked =
            attr.as_ref().filter(|asked| asked.caps | asked.op_flags != 0).unwrap_or(&whole);
        check(
            &of,
            &Attributes { receive: *asked, ..Default::default() },
            asked.msg_order & !whole.msg_order,
        )?;
        let granted = fi_rx_attr { op_flags: asked.op_flags, ..whole };
        open(of, (Side::Receive, index, count), [0, granted.op_flags], context, out)?;
        if attr.is_null() { Ok(()) } else { put(attr, granted) }
    })
}

fn not_scalable() -> crate::boundary::Errno {
    refuse(FI_ENOSYS, "only an endpoint from fi_scalable_ep has contexts")
}

fn check(of: &Endpoint, asked: &Attributes, further_orders: u64) -> Result {
    let domain = &of.parent.domain;
    info::check("a context", domain.provider, domain.api_version, domain.core.settings(), asked)?;
    require(further_orders == 0, FI_ENOSYS, "a context's msg_order exceeds its endpoint's")
}

/// # Safety
///
/// `out` must be null or valid.
unsafe fn open(
    of: Held<Endpoint>,
    (side, index, count): (Side, c_int, usize),
    op_flags: [u64; 2],
    context: *mut c_void,
    out: *mut *mut fid_ep,
) -> Result {
    let index = usize::try_from(index).ok().filter(|&index| index < count);
    let index =
        index.ok_or_else(|| refuse(FI_EINVAL, "the endpoint has no context with this index"))?;
    let mut whole = of.setup()?;
    let was_open = std::mem::replace(whole.pairs[index].is_open(side), true);
    require(!was_open, FI_EBUSY, "this context is open already")?;
    let setup =
        Setup { spec: whole.spec.clone(), limits: whole.limits.clone(), ..Default::default() };
    drop(whole);
    let role = Role::Context { of: of.clone(), side, index };
    let endpoint = Endpoint::new(of.parent.clone(), role, of.caps, op_flags, setup);
    let class = if side == Side::Transmit { FI_CLASS_TX_CTX } else { FI_CLASS_RX_CTX };
    // SAFETY: the caller vouches for it.
    unsafe { open_like(&of, endpoint, class, context, out) }
}

impl Endpoint {
    /// Binds what `context` has been given to its side of this scalable endpoint's pair `index`.
    pub(super) fn enable_context(
        &self,
        context: &Setup,
        side: Side,
        index: usize,
    ) -> Result<EndpointHandle<Router>> {
        let (mut whole, domain) = (self.setup()?, &self.parent.core);
        let core = match whole.pairs[index].core.clone() {
            Some(core) => core,
            None => {
                let no_av =
                    || refuse(FI_ENOAV, "bind an address vector to the scalable endpoint first");
                let bindings = Bindings::only(whole.av.as_ref().ok_or_else(no_av)?);
                let spec: EndpointSpec = whole.spec.clone();
                let transport = whole.naming()?.take_transport(index, domain.settings())?;
                whole.pairs[index]
                    .core
                    .insert(domain.open_endpoint(spec, bindings, transport)?)
                    .clone()
            }
        };
        for queue in context.tx_queue.iter().chain(&context.rx_queue) {
            domain.bind_queue(&core, side, queue)?;
        }
        for (event, counter) in &context.counters {
            domain.bind_counter(&core, *event, counter)?;
        }
        if side == Side::Receive {
            core.set_min_multi_receive(context.spec.min_multi_receive)?;
        }
        Ok(core)
    }

    /// Ends the work of a context of this scalable endpoint, which can then be opened again.
    pub(super) fn close_context(
        &self,
        core: Option<&EndpointHandle<Router>>,
        side: Side,
        index: usize,
    ) -> Result {
        if self.parent.core.is_inherited() {
            return Ok(());
        }
        if let Some(core) = core {
            self.parent.core.close_side(core, side)?;
        }
        *self.setup()?.pairs[index].is_open(side) = false;
        Ok(())
    }

    /// Answers `FI_ALIAS`, with the default flags of the two sides.
    ///
    /// # Safety
    ///
    /// `out` must be null or valid.
    // Out of line, so that `fi_enable` does not pay for its frame.
    #[inline(never)]
    pub(super) unsafe fn open_alias(
        &self,
        [transmit, receive]: [u64; 2],
        out: *mut *mut fid_ep,
    ) -> Result {
        // SAFETY: it is open.
        let (original, fid) = unsafe { (Held::expect(handle_of(self))?, (*handle_of(self)).fid) };
        let alias = Self {
            core: self.enabled()?.clone().into(),
            transmit: self.transmit.with_defaults(transmit),
            receive: self.receive.with_defaults(receive),
            counts_sends: self.counts_sends.load(Relaxed).into(),
            role: Role::Alias(original),
            setup: Default::default(),
            parent: self.parent.clone(),
            ..*self
        };
        // SAFETY: the caller vouches for it.
        unsafe { open_like(self, alias, fid.fclass, fid.context, out) }
    }
}
