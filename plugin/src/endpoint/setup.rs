//! Binding, naming, enabling and closing an endpoint.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;

use libfabric_sys::*;
use weft::{BindConfig, Router};
use weft_fabric::Event;
use weft_fabric::address::Address;
use weft_fabric::domain::Bindings;

use super::state::{Endpoint, Setup, Side, listen_at};
use crate::av::Av;
use crate::boundary::{
    Errno, Result, array, forbid_flags, given, put, put_bytes, refuse, require, status, unsupported,
};
use crate::cntr::Cntr;
use crate::cq::Cq;
use crate::eq::Eq;
use crate::format::Format;
use crate::info::{RECEIVE_FLAGS, TRANSMIT_FLAGS};
use crate::names::{self, BINDING_FLAGS, OPERATION_FLAGS};
use crate::object::{Class, Use, body, downcast, unknown_command};
use crate::settings;

impl Endpoint {
    /// Opens the transports, unless that has been done.
    pub(super) fn address(&self, setup: &mut Setup) -> Result<Address> {
        match setup.address {
            Some(address) => Ok(address),
            None => self.open_transports(setup, setup.bind_config.clone()),
        }
    }

    /// Replaces its transports. If that fails, `setup` is as it was.
    fn open_transports(&self, setup: &mut Setup, bind_config: BindConfig) -> Result<Address> {
        let settings = self.parent.core.settings();
        let opened = match self.format {
            Format::Efa => weft_efa::Efa::open_raw(settings)
                .map(|(efa, address)| (Router::new(None, Some(efa)), address)),
            _ => self.provider.open(&bind_config, settings),
        };
        let (transport, address) = opened.inspect_err(settings::announce)?;
        (setup.bind_config, setup.transport) = (bind_config, Some(transport));
        Ok(*setup.address.insert(address))
    }

    fn set_name(&self, name: &[u8]) -> Result {
        let (mut setup, name) = (self.setup()?, self.format.decode(name)?);
        let encoded = |address| self.format.encode(&address);
        if setup.address.is_some_and(|current| encoded(current) == encoded(name)) {
            return Ok(());
        }
        require(!self.is_enabled(), FI_EOPBADSTATE, "call fi_setname before fi_enable")?;
        require(self.format != Format::Efa, FI_EOPNOTSUPP, "fi_setname cannot name an EFA card")?;
        let mut bind_config = setup.bind_config.clone();
        listen_at(&mut bind_config, name, self.format);
        let port = |address: Address| address.socket_addr().port();
        if setup.address.is_some_and(|current| port(current) == port(name)) {
            // Its own sockets are in the way.
            (setup.address, setup.transport) = (None, None);
        }
        self.open_transports(&mut setup, bind_config)?;
        setup.is_announced = false;
        Ok(())
    }

    fn enable(&self) -> Result {
        let mut setup = self.setup()?;
        if self.is_enabled() {
            return Ok(());
        }
        let no_av = || refuse(FI_ENOAV, "bind an address vector before fi_enable");
        let bindings = Bindings {
            av: setup.av.clone().ok_or_else(no_av)?,
            tx_queue: setup.tx_queue.clone(),
            rx_queue: setup.rx_queue.clone(),
            counters: setup.counters.clone(),
        };
        let reports =
            setup.tx_queue.is_some() || setup.rx_queue.is_some() || !setup.counters.is_empty();
        require(
            reports || setup.is_passive,
            FI_ENOCQ,
            "bind a completion queue or a counter before fi_enable",
        )?;
        self.address(&mut setup)?;
        let transport = setup.transport.take().ok_or(Errno(FI_EOPBADSTATE))?;
        let opened = self.parent.core.open_endpoint(setup.spec.clone(), bindings, transport);
        let core = opened.inspect_err(|_| setup.address = None)?;
        self.core.get_or_init(|| core);
        Ok(())
    }

    fn bind_queue(&self, setup: &mut Setup, cq: &Cq, flags: u64) -> Result {
        self.parent.require_same(&cq.parent)?;
        let sides = flags & !FI_SELECTIVE_COMPLETION;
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
        self.parent.require_same(&cntr.parent)?;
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
        require(setup.av.is_none(), FI_EINVAL, "the endpoint has an address vector already")?;
        setup.av = Some(av.table.clone());
        Ok(())
    }

    /// The side that `flags` name, and the flags that may be its defaults.
    fn side(&self, flags: u64) -> Result<(&Side, u64)> {
        match flags & (FI_TRANSMIT | FI_RECV) {
            FI_TRANSMIT => Ok((&self.transmit, TRANSMIT_FLAGS)),
            FI_RECV => Ok((&self.receive, RECEIVE_FLAGS)),
            _ => Err(refuse(FI_EINVAL, "the flags must have either FI_TRANSMIT or FI_RECV")),
        }
    }

    fn set_default_flags(&self, flags: u64) -> Result {
        let (side, allowed) = self.side(flags)?;
        let wanted = flags & !(FI_TRANSMIT | FI_RECV);
        forbid_flags(wanted & !allowed, FI_EBADFLAGS, "FI_SETOPSFLAG", OPERATION_FLAGS)?;
        let _setup = self.setup()?;
        side.set_defaults(wanted);
        Ok(())
    }
}

impl Class for Endpoint {
    type Head = fid_ep;
    const CLASS: usize = FI_CLASS_EP;

    fn close(&self) -> Result {
        let Some(core) = self.core.get() else { return Ok(()) };
        self.parent.close_with(|domain| domain.close_endpoint(core))
    }

    unsafe fn bind(&self, other: fid_t, flags: u64) -> Result {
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
            } else if let Some((_, in_use)) = downcast::<Eq>(other) {
                forbid_flags(flags, FI_EBADFLAGS, "fi_ep_bind of an event queue", BINDING_FLAGS)?;
                in_use
            } else {
                let reason = "fi_ep_bind takes Weft's own address vectors, queues and counters";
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
                _ => Err(unknown_command(command)),
            }
        }
    }
}

pub static NAMING: fi_ops_cm = fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    setname: Some(setname),
    getname: Some(getname),
    getpeer: unsupported!(fi_getpeer: A B C),
    connect: unsupported!(fi_connect: A B C D),
    listen: unsupported!(fi_listen: A),
    accept: unsupported!(fi_accept: A B C),
    reject: unsupported!(fi_reject: A B C D),
    shutdown: unsupported!(fi_shutdown: A B),
    join: unsupported!(fi_join: A B C D E),
};

unsafe extern "C" fn setname(endpoint: fid_t, name: *mut c_void, len: usize) -> c_int {
    status(|| {
        // SAFETY: by the contract.
        let (endpoint, name): (&Endpoint, _) =
            unsafe { (body(endpoint), array(name.cast(), len)?) };
        endpoint.set_name(name)
    })
}

unsafe extern "C" fn getname(endpoint: fid_t, out: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let endpoint: &Endpoint = body(endpoint);
        let mut setup = endpoint.setup()?;
        let address = endpoint.address(&mut setup)?;
        setup.is_announced = true;
        put_bytes(&endpoint.format.encode(&address), out, len)
    })
}
