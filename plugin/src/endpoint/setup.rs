//! Binding, enabling and closing an endpoint.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use libfabric_sys::*;
use weft::Router;
use weft_fabric::domain::Bindings;
use weft_fabric::handle::EndpointHandle;
use weft_fabric::{AddressVector, ConnectionEvent, EndpointKind, EndpointSpec, Event, OnEvent};

use super::state::{Endpoint, Role, Setup, Side, op_flags};
use crate::av::Av;
use crate::boundary::{Result, forbid_flags, given, put, refuse, require};
use crate::cntr::Cntr;
use crate::cq::Cq;
use crate::domain::CoreDomain;
use crate::eq::{Eq, Events};
use crate::info::{RECEIVE_FLAGS, TRANSMIT_FLAGS};
use crate::names::{self, BINDING_FLAGS, OPERATION_FLAGS};
use crate::naming::Naming;
use crate::object::{Class, Held, Use, bind_once, downcast, handle_of, unknown_command};
use crate::shared_tx::SharedTx;

/// What turns the events of the connection of the endpoint at `fid` into entries.
fn raise_on(events: Arc<Events>, fid: usize) -> OnEvent {
    Arc::new(move |event| match event {
        ConnectionEvent::Connected(data) => events.raise(FI_CONNECTED, fid, ptr::null_mut(), data),
        ConnectionEvent::Shutdown => events.raise(FI_SHUTDOWN, fid, ptr::null_mut(), Vec::new()),
        ConnectionEvent::Rejected(data) => events.raise_error(fid, None, data),
        ConnectionEvent::Failed(cause) => events.raise_error(fid, Some(cause), Vec::new()),
        ConnectionEvent::Request { .. } => {}
    })
}

/// Out of line, so that the large router is not on the stack while the transports open.
#[inline(never)]
fn open_named(
    domain: &CoreDomain,
    naming: &mut Naming,
    spec: EndpointSpec,
    bindings: Bindings<Router>,
) -> Result<EndpointHandle<Router>> {
    let transport = naming.take_transport(0, domain.settings())?;
    let opened = domain.open_endpoint(spec, bindings, transport);
    Ok(opened.inspect_err(|_| _ = naming.release())?)
}

impl Endpoint {
    pub(super) fn enable(&self) -> Result {
        let mut setup = self.setup()?;
        if self.is_enabled() {
            return Ok(());
        }
        let core = match &self.role {
            Role::Connectionless | Role::Connected => self.open_core(&mut setup)?,
            Role::Context { of, side, index } => of.enable_context(&setup, *side, *index)?,
            Role::Scalable(..) => {
                return setup.naming()?.address(self.parent.core.settings()).map(drop);
            }
            Role::SharedReceive(_) | Role::Alias(_) => return Ok(()),
        };
        self.core.get_or_init(|| core);
        Ok(())
    }

    fn open_core(&self, setup: &mut Setup) -> Result<EndpointHandle<Router>> {
        let mut spec = setup.spec.clone();
        let av = if let Role::Connected = self.role {
            let eq = setup.eq.clone().or_else(|| self.parent.domain.eq.lock().clone());
            let eq = setup.eq.insert(
                eq.ok_or_else(|| refuse(FI_ENOEQ, "bind an event queue before fi_enable"))?,
            );
            spec.kind =
                EndpointKind::Connected(raise_on(eq.events.clone(), handle_of(self).addr()));
            Arc::default()
        } else {
            setup
                .av
                .clone()
                .ok_or_else(|| refuse(FI_ENOAV, "bind an address vector before fi_enable"))?
        };
        let reports =
            setup.tx_queue.is_some() || setup.rx_queue.is_some() || !setup.counters.is_empty();
        require(
            reports || setup.is_passive,
            FI_ENOCQ,
            "bind a completion queue or a counter before fi_enable",
        )?;
        let has_context = setup.shared_rx.is_some() || !setup.needs_shared_rx;
        require(has_context, FI_EINVAL, "bind a shared receive context before fi_enable")?;
        let shared_rx = match setup.shared_rx.as_deref() {
            Some(shared @ Self { role: Role::SharedReceive(handle), .. }) => {
                if let Role::Connectionless = self.role {
                    shared.require_av(&av)?;
                }
                Some((handle.clone(), op_flags(self.receive.given(0))))
            }
            _ => None,
        };
        let (tx_queue, rx_queue, counters) =
            (setup.tx_queue.clone(), setup.rx_queue.clone(), setup.counters.clone());
        let (domain, naming) = (&self.parent.core, setup.naming()?);
        naming.address(domain.settings())?;
        open_named(domain, naming, spec, Bindings { av, tx_queue, rx_queue, counters, shared_rx })
    }

    /// Fails if it has another address vector, and otherwise has this one from now on.
    fn require_av(&self, av: &Arc<AddressVector>) -> Result {
        let is_same = Arc::ptr_eq(self.setup()?.av.get_or_insert_with(|| av.clone()), av);
        require(
            is_same,
            FI_EINVAL,
            "all that share a context or an address need one address vector",
        )
    }

    /// The bits of `flags` that concern it. A context ignores those for the other side.
    fn own_events(&self, flags: u64) -> u64 {
        let transmit = FI_SEND | FI_READ | FI_WRITE;
        match self.role {
            Role::Context { side: weft_fabric::Side::Receive, .. } => flags & !transmit,
            Role::Context { .. } => flags & !(FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE),
            _ => flags,
        }
    }

    fn bind_shared_rx(&self, setup: &mut Setup, shared: Held<Self>) -> Result {
        let is_shared = matches!(shared.role, Role::SharedReceive(_));
        require(is_shared, FI_EINVAL, "of endpoints, only a shared receive context can be bound")?;
        let may_share = matches!(self.role, Role::Connectionless | Role::Connected);
        require(may_share, FI_EINVAL, "a scalable endpoint cannot share a receive context")?;
        self.parent.require_same(&shared.parent)?;
        bind_once(&mut setup.shared_rx, shared, "the endpoint has a shared receive context already")
    }

    fn bind_queue(&self, setup: &mut Setup, cq: &Cq, flags: u64) -> Result {
        self.require_data_calls()?;
        self.parent.require_same(&cq.parent)?;
        let sides = self.own_events(flags) & !FI_SELECTIVE_COMPLETION;
        let other = sides & !(FI_TRANSMIT | FI_RECV);
        forbid_flags(other, FI_EBADFLAGS, "fi_ep_bind of a completion queue", BINDING_FLAGS)?;
        require(sides != 0, FI_EBADFLAGS, "bind a queue for FI_TRANSMIT or FI_RECV")?;
        let targets = [
            (FI_TRANSMIT, &mut setup.tx_queue, &self.transmit),
            (FI_RECV, &mut setup.rx_queue, &self.receive),
        ];
        let is_free = targets.iter().all(|(side, queue, _)| sides & side == 0 || queue.is_none());
        require(is_free, FI_EINVAL, "that side has a completion queue already")?;
        for (_, queue, side) in targets.into_iter().filter(|(side, ..)| sides & side != 0) {
            *queue = Some(cq.queue.clone());
            side.bind_queue(flags & FI_SELECTIVE_COMPLETION != 0);
        }
        Ok(())
    }

    fn bind_counter(&self, setup: &mut Setup, cntr: &Cntr, in_use: &Use, flags: u64) -> Result {
        self.require_data_calls()?;
        self.parent.require_same(&cntr.parent)?;
        let flags = self.own_events(flags);
        let known = Event::ALL.iter().fold(0, |all, (_, flag)| all | flag.bits());
        forbid_flags(flags & !known, FI_EBADFLAGS, "fi_ep_bind of a counter", BINDING_FLAGS)?;
        let others = setup.counted.iter().filter(|(_, counter)| counter != in_use);
        let taken = others.fold(0, |all, (flags, _)| all | flags) & flags;
        if taken != 0 {
            let taken = names::of_flags(taken, BINDING_FLAGS);
            return Err(refuse(
                FI_EINVAL,
                format!("the endpoint has a counter for {taken} already"),
            ));
        }
        setup.counted.push((flags, in_use.clone()));
        self.counts_sends.fetch_or(flags & FI_SEND != 0, Relaxed);
        for (event, _) in Event::ALL.into_iter().filter(|(_, flag)| flags & flag.bits() != 0) {
            if let Some(core) = self.core.get() {
                self.parent.core.bind_counter(core, event, &cntr.counter)?;
            }
            setup.counters.push((event, cntr.counter.clone()));
            match event {
                Event::Send | Event::Read | Event::Write => self.transmit.bind_counter(),
                Event::Receive => self.receive.bind_counter(),
                Event::RemoteRead | Event::RemoteWrite => {}
            }
        }
        Ok(())
    }

    fn bind_av(&self, setup: &mut Setup, av: &Av, flags: u64) -> Result {
        forbid_flags(flags, FI_EBADFLAGS, "fi_ep_bind of an address vector", BINDING_FLAGS)?;
        self.parent.require_same(&av.parent)?;
        if let Role::Context { of, .. } = &self.role {
            return of.require_av(&av.table);
        }
        require(setup.av.is_none(), FI_EINVAL, "the endpoint has an address vector already")?;
        setup.av = Some(av.table.clone());
        Ok(())
    }

    fn require_data_calls(&self) -> Result {
        let reports = !matches!(self.role, Role::Scalable(..));
        require(reports, FI_EINVAL, "bind queues and counters to the scalable endpoint's contexts")
    }

    /// The side that `flags` name, and the flags that may be its defaults.
    fn side(&self, flags: u64) -> Result<(&Side, u64)> {
        let trigger = self.caps & FI_TRIGGER;
        match flags & (FI_TRANSMIT | FI_RECV) {
            FI_TRANSMIT => Ok((&self.transmit, TRANSMIT_FLAGS | trigger)),
            FI_RECV => Ok((&self.receive, RECEIVE_FLAGS | trigger)),
            _ => Err(refuse(FI_EINVAL, "the flags must have either FI_TRANSMIT or FI_RECV")),
        }
    }

    /// The side that `flags` name, and the defaults that they give it.
    fn new_defaults(&self, flags: u64) -> Result<(&Side, u64)> {
        let (side, allowed) = self.side(flags)?;
        let wanted = flags & !(FI_TRANSMIT | FI_RECV);
        forbid_flags(wanted & !allowed, FI_EBADFLAGS, "an endpoint's default", OPERATION_FLAGS)?;
        Ok((side, wanted))
    }

    fn set_default_flags(&self, flags: u64) -> Result {
        let (side, wanted) = self.new_defaults(flags)?;
        let _setup = self.setup()?;
        side.set_defaults(wanted);
        Ok(())
    }

    /// The defaults of both sides, of which `flags` replace one.
    fn defaults_with(&self, flags: u64) -> Result<[u64; 2]> {
        let (changed, wanted) = self.new_defaults(flags)?;
        Ok([&self.transmit, &self.receive]
            .map(|side| if ptr::eq(side, changed) { wanted } else { side.defaults() }))
    }
}

impl Class for Endpoint {
    type Head = fid_ep;
    const CLASS: usize = FI_CLASS_EP;

    fn is_class(class: usize) -> bool {
        matches!(
            class,
            FI_CLASS_EP | FI_CLASS_SEP | FI_CLASS_TX_CTX | FI_CLASS_RX_CTX | FI_CLASS_SRX_CTX
        )
    }

    fn close(&self) -> Result {
        if let Role::Context { of, side, index } = &self.role {
            return of.close_context(self.core.get(), *side, *index);
        }
        self.parent.close_with(|domain| {
            match &self.role {
                Role::Alias(_) => return Ok(()),
                Role::SharedReceive(shared) => return shared.close(),
                _ => {}
            }
            let setup = self.setup.lock();
            let pairs = setup.pairs.iter().filter_map(|pair| pair.core.as_ref());
            pairs.chain(self.core.get()).try_for_each(|core| domain.close_endpoint(core))?;
            setup.eq.iter().for_each(|eq| eq.events.forget(handle_of(self).addr()));
            Ok(())
        })
    }

    unsafe fn bind(&self, other: fid_t, flags: u64) -> Result {
        let takes_none = matches!(self.role, Role::Alias(_) | Role::SharedReceive(_));
        require(
            !takes_none,
            FI_EINVAL,
            "bind to the endpoint, and not to its alias or shared context",
        )?;
        let mut setup = self.setup()?;
        // SAFETY: the caller vouches for it.
        let in_use = unsafe {
            if let Some((cntr, in_use)) = downcast::<Cntr>(other) {
                self.bind_counter(&mut setup, cntr, &in_use, flags).map(|()| in_use)?
            } else if self.is_enabled() {
                return Err(refuse(FI_EOPBADSTATE, "only counters can be bound after fi_enable"));
            } else if let Some((cq, in_use)) = downcast::<Cq>(other) {
                self.bind_queue(&mut setup, cq, flags).map(|()| in_use)?
            } else if let Some((av, in_use)) = downcast::<Av>(other) {
                self.bind_av(&mut setup, av, flags).map(|()| in_use)?
            } else if let Some(eq) = downcast::<Eq>(other) {
                forbid_flags(flags, FI_EBADFLAGS, "fi_ep_bind of an event queue", BINDING_FLAGS)?;
                return bind_once(
                    &mut setup.eq,
                    Held::new(eq),
                    "the endpoint has an event queue already",
                );
            } else if let Some(shared) = downcast::<Self>(other) {
                forbid_flags(
                    flags & !FI_RECV,
                    FI_EBADFLAGS,
                    "fi_ep_bind of a shared context",
                    BINDING_FLAGS,
                )?;
                return self.bind_shared_rx(&mut setup, Held::new(shared));
            } else if let Some((shared, in_use)) = downcast::<SharedTx>(other) {
                forbid_flags(
                    flags & !FI_TRANSMIT,
                    FI_EBADFLAGS,
                    "fi_ep_bind of a shared context",
                    BINDING_FLAGS,
                )?;
                self.parent.require_same(&shared.parent)?;
                bind_once(
                    &mut setup.shared_tx,
                    in_use.clone(),
                    "the endpoint has a shared transmit context already",
                )?;
                in_use
            } else {
                let reason =
                    "fi_ep_bind takes Weft's own address vectors, queues, counters and contexts";
                return Err(refuse(FI_EINVAL, reason));
            }
        };
        setup.bound.push(in_use);
        Ok(())
    }

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        let flags = argument.cast::<u64>();
        // SAFETY: the caller vouches for it.
        unsafe {
            match command {
                FI_ENABLE => self.enable(),
                FI_GETOPSFLAG => put(flags, self.side(*given(flags)?)?.0.defaults()),
                FI_SETOPSFLAG => self.set_default_flags(*given(flags)?),
                FI_ALIAS => {
                    let &fi_alias { fid, flags } = given(argument.cast())?;
                    self.open_alias(self.defaults_with(flags)?, fid.cast())
                }
                _ => Err(unknown_command(command)),
            }
        }
    }
}
