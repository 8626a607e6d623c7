//! Binding, naming, enabling and closing an endpoint.

use std::ffi::{c_int, c_void};

use libfabric_sys::*;
use weft::Router;
use weft_fabric::Event;
use weft_fabric::address::Address;
use weft_fabric::domain::Bindings;

use super::state::{Endpoint, Setup, Side};
use crate::av::Av;
use crate::boundary::{
    Errno, Result, array, given, put, put_bytes, refuse, require, status, unsupported,
};
use crate::cntr::Cntr;
use crate::cq::Cq;
use crate::eq::Eq;
use crate::format::{self, Format};
use crate::info::{RECEIVE_FLAGS, TRANSMIT_FLAGS};
use crate::object::{Class, body, downcast, expect};
use crate::settings;

impl Endpoint {
    /// Opens the transports, unless that has been done.
    fn address(&self, setup: &mut Setup) -> Result<Address> {
        if let Some(address) = setup.address {
            return Ok(address);
        }
        let settings = self.parent.core.settings();
        let opened = match self.format {
            Format::Efa => weft_efa::Efa::open_raw(settings)
                .map(|(efa, address)| (Router::new(None, Some(Box::new(efa))), address)),
            _ => self.provider.open(&setup.bind_config, settings),
        };
        let (transport, address) = opened.inspect_err(settings::announce)?;
        setup.transport = Some(transport);
        Ok(*setup.address.insert(address))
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
        require(reports, FI_ENOCQ, "bind a completion queue or a counter before fi_enable")?;
        self.address(&mut setup)?;
        let transport = setup.transport.take().ok_or(Errno(FI_EOPBADSTATE))?;
        let opened = self.parent.core.open_endpoint(setup.spec, bindings, transport);
        let core = opened.inspect_err(|_| setup.address = None)?;
        self.core.get_or_init(|| core);
        Ok(())
    }

    fn bind_queue(&self, setup: &mut Setup, cq: &Cq, flags: u64) -> Result {
        self.parent.require_same(&cq.parent)?;
        let sides = flags & !FI_SELECTIVE_COMPLETION;
        require(
            sides != 0 && sides & !(FI_TRANSMIT | FI_RECV) == 0,
            FI_EBADFLAGS,
            "bind a queue for FI_TRANSMIT or FI_RECV",
        )?;
        let targets = [
            (FI_TRANSMIT, &mut setup.tx_queue, &self.transmit),
            (FI_RECV, &mut setup.rx_queue, &self.receive),
        ];
        let is_free = targets.iter().all(|(side, queue, _)| sides & side == 0 || queue.is_none());
        require(is_free, FI_EINVAL, "that side has a completion queue already")?;
        for (_, queue, side) in targets.into_iter().filter(|(side, ..)| sides & side != 0) {
            *queue = Some(cq.queue.clone());
            side.set_selective(flags & FI_SELECTIVE_COMPLETION != 0);
        }
        Ok(())
    }

    fn bind_counter(&self, setup: &mut Setup, cntr: &Cntr, flags: u64) -> Result {
        self.parent.require_same(&cntr.parent)?;
        let known = Event::ALL.iter().fold(0, |all, (_, flag)| all | flag.bits());
        require(flags & !known == 0, FI_EBADFLAGS, "a counter cannot count that")?;
        for (event, _) in Event::ALL.into_iter().filter(|(_, flag)| flags & flag.bits() != 0) {
            if let Some(core) = self.core.get() {
                self.parent.core.bind_counter(core, event, &cntr.counter)?;
            }
            setup.counters.push((event, cntr.counter.clone()));
        }
        Ok(())
    }

    fn bind_av(&self, setup: &mut Setup, av: &Av) -> Result {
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
            _ => Err(Errno(FI_EINVAL)),
        }
    }

    fn set_default_flags(&self, flags: u64) -> Result {
        let (side, allowed) = self.side(flags)?;
        let wanted = flags & !(FI_TRANSMIT | FI_RECV);
        require(wanted & !allowed == 0, FI_EBADFLAGS, "that flag cannot be a default")?;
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
                self.bind_counter(&mut setup, cntr, flags).map(|()| in_use)?
            } else if self.is_enabled() {
                return Err(refuse(FI_EOPBADSTATE, "only counters can be bound after fi_enable"));
            } else if let Some((cq, in_use)) = downcast::<Cq>(other) {
                self.bind_queue(&mut setup, cq, flags).map(|()| in_use)?
            } else if let Some((av, in_use)) = downcast::<Av>(other) {
                self.bind_av(&mut setup, av).map(|()| in_use)?
            } else {
                expect::<Eq, _>(other)?.1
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
                _ => Err(Errno(FI_ENOSYS)),
            }
        }
    }
}

pub static NAMING: fi_ops_cm = fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    setname: Some(setname),
    getname: Some(getname),
    getpeer: unsupported!(A B C),
    connect: unsupported!(A B C D),
    listen: unsupported!(A),
    accept: unsupported!(A B C),
    reject: unsupported!(A B C D),
    shutdown: unsupported!(A B),
    join: unsupported!(A B C D E),
};

unsafe extern "C" fn setname(endpoint: fid_t, name: *mut c_void, len: usize) -> c_int {
    status(|| {
        // SAFETY: by the contract.
        let (endpoint, name): (&Endpoint, _) =
            unsafe { (body(endpoint), array(name.cast(), len)?) };
        let mut setup = endpoint.setup()?;
        require(!endpoint.is_enabled(), FI_EOPBADSTATE, "set the name before fi_enable")?;
        setup.listen_at(format::decode(name)?.socket_addr(), endpoint.format);
        (setup.address, setup.transport) = (None, None);
        Ok(())
    })
}

unsafe extern "C" fn getname(endpoint: fid_t, out: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let endpoint: &Endpoint = body(endpoint);
        let address = endpoint.address(&mut *endpoint.setup()?)?;
        put_bytes(&endpoint.format.encode(&address), out, len)
    })
}
