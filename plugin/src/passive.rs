//! `fid_pep`.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;

use libfabric_sys::*;
use parking_lot::{Mutex, MutexGuard};
use weft_fabric::CONNECTION_DATA_LIMIT;
use weft_fabric::address::Address;
use weft_fabric::settings::Settings;

use crate::boundary::{
    Result, array, forbid_flags, given, put_bytes, refuse, require, status, unsupported,
};
use crate::eq::Eq;
use crate::fabric::Fabric;
use crate::format::Format;
use crate::info::{self, Attributes};
use crate::listener::{Listener, Requests};
use crate::names::BINDING_FLAGS;
use crate::naming::{Kind, Naming};
use crate::object::{
    self, Class, Held, bind_once, body, fid_of, handle_of, table, unknown_command,
};
use crate::settings;

/// The requests without an answer beyond which more are rejected, until `FI_BACKLOG` says otherwise.
const BACKLOG: usize = 4096;

pub struct Passive {
    settings: Settings,
    /// What its events say of the endpoints that are to accept.
    info: Attributes,
    format: Format,
    state: Mutex<State>,
    forks: u32,
    fabric: Held<Fabric>,
}

struct State {
    naming: Naming,
    backlog: usize,
    listener: Option<Arc<Listener>>,
    eq: Option<Held<Eq>>,
}

impl Class for Passive {
    type Head = fid_pep;
    const CLASS: usize = FI_CLASS_PEP;

    fn close(&self) -> Result {
        let listener = self.state().ok().and_then(|state| state.listener.clone());
        listener.map_or(Ok(()), |listener| listener.stop())
    }

    unsafe fn bind(&self, other: fid_t, flags: u64) -> Result {
        // SAFETY: the caller vouches for it.
        let eq = unsafe { Held::expect(other) }?;
        forbid_flags(flags, FI_EBADFLAGS, "fi_pep_bind", BINDING_FLAGS)?;
        bind_once(&mut self.state()?.eq, eq, "the passive endpoint has an event queue already")
    }

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        if command != FI_BACKLOG {
            return Err(unknown_command(command));
        }
        // SAFETY: the caller vouches for it.
        let backlog = usize::try_from(*unsafe { given(argument.cast::<c_int>()) }?);
        let mut state = self.state()?;
        state.backlog = backlog.map_err(|_| refuse(FI_EINVAL, "the backlog is negative"))?.max(1);
        state.listener.as_ref().map_or(Ok(()), |listener| listener.set_backlog(state.backlog))
    }
}

impl Passive {
    /// Gives its address up, for an active endpoint to take.
    pub fn surrender(&self) -> Result<Address> {
        let mut state = self.state()?;
        require(state.listener.is_none(), FI_EOPBADSTATE, "the passive endpoint is listening")?;
        let address = state.naming.address(&self.settings);
        state.naming.release();
        address
    }

    fn listen(&self) -> Result {
        let mut state = self.state()?;
        if state.listener.is_some() {
            return Ok(());
        }
        let eq = state
            .eq
            .as_ref()
            .ok_or_else(|| refuse(FI_ENOEQ, "bind an event queue before fi_listen"))?;
        let (events, address) = (eq.events.clone(), state.naming.address(&self.settings)?);
        let nic =
            info::nic_at(self.fabric.provider, &self.settings, &self.info, address.socket_addr());
        let info = Attributes { source: Some(address), nic, ..self.info.clone() };
        let requests = Requests::new(events, handle_of(self).addr(), info, self.format);
        let transport = state.naming.take_transport(0, &self.settings)?;
        let place = (transport, address, state.naming.bind_config.clone());
        let listener = Listener::open(place, &self.settings, requests, state.backlog);
        state.listener = Some(listener.inspect_err(|_| _ = state.naming.release())?);
        Ok(())
    }

    fn state(&self) -> Result<MutexGuard<'_, State>> {
        let is_own = self.forks == weft_os::forks();
        require(is_own, FI_EOPBADSTATE, "the passive endpoint belongs to the parent process")?;
        Ok(self.state.lock())
    }
}

static OPS: fi_ops_ep = fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel: unsupported!(fi_cancel: A B),
    getopt: Some(getopt),
    setopt: Some(setopt),
    tx_ctx: unsupported!(fi_tx_context: A B C D E),
    rx_ctx: unsupported!(fi_rx_context: A B C D E),
    rx_size_left: unsupported!(fi_rx_size_left: A),
    tx_size_left: unsupported!(fi_tx_size_left: A),
};

static CM: fi_ops_cm = fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    setname: Some(setname),
    getname: Some(getname),
    getpeer: unsupported!(fi_getpeer: A B C),
    connect: unsupported!(fi_connect: A B C D),
    listen: Some(listen),
    accept: unsupported!(fi_accept: A B C),
    reject: Some(reject),
    shutdown: unsupported!(fi_shutdown: A B),
    join: unsupported!(fi_join: A B C D E),
};

pub unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_pep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        weft_os::require_memory()?;
        let (fabric, api_version) = (Held::<Fabric>::expect(fabric)?, (*fabric).api_version);
        let (provider, mut info) = (fabric.provider, Attributes::read(given(info)?, api_version)?);
        require(info.endpoint.type_ == FI_EP_MSG, FI_EINVAL, "fi_passive_ep needs FI_EP_MSG")?;
        let settings = info::domain_settings(provider, settings::read()?, &mut info)?;
        let (mut granted, format) =
            info::check("fi_passive_ep", provider, api_version, &settings, &info)?;
        let naming = Naming::new(
            (provider, &settings, &info.domain_config(format)),
            Kind::Listening,
            &info,
        )?;

        // libfabric completes the answers of `fi_getinfo`, but never sees those in events.
        granted.info.addr_format = info.info.addr_format;
        granted.domain.mr_mode |= info.domain.mr_mode & FI_MR_ALLOCATED;
        granted.fabric = fi_fabric_attr {
            fabric: ptr::null_mut(),
            name: ptr::null_mut(),
            prov_name: ptr::null_mut(),
            api_version,
            ..info.fabric
        };
        granted.fabric_name = Some(fabric.name.clone());
        (granted.provider_name, granted.domain_name) = (info.provider_name, info.domain_name);

        let state = Mutex::new(State { naming, backlog: BACKLOG, listener: None, eq: None });
        let forks = weft_os::watch_forks();
        let head = fid_pep { fid: fid_of::<Passive>(context), ops: table(&OPS), cm: table(&CM) };
        object::open(out, head, Passive { settings, info: granted, format, state, forks, fabric })
    })
}

unsafe extern "C" fn getopt(
    _: fid_t,
    level: c_int,
    option: c_int,
    out: *mut c_void,
    len: *mut usize,
) -> c_int {
    status(|| {
        let is_known = (level, option) == (FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE);
        require(is_known, FI_ENOPROTOOPT, "a passive endpoint has only FI_OPT_CM_DATA_SIZE")?;
        // SAFETY: by the contract.
        unsafe { put_bytes(&CONNECTION_DATA_LIMIT.to_ne_bytes(), out, len) }
    })
}

unsafe extern "C" fn setopt(_: fid_t, _: c_int, _: c_int, _: *const c_void, _: usize) -> c_int {
    status(|| Err(refuse(FI_ENOPROTOOPT, "a passive endpoint has no option to set")))
}

unsafe extern "C" fn setname(passive: fid_t, name: *mut c_void, len: usize) -> c_int {
    status(|| {
        // SAFETY: by the contract.
        let (passive, name): (&Passive, _) = unsafe { (body(passive), array(name.cast(), len)?) };
        passive.state()?.naming.set_name(name, &passive.settings)
    })
}

unsafe extern "C" fn getname(passive: fid_t, out: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let passive: &Passive = body(passive);
        passive.state()?.naming.get_name(&passive.settings, out, len)
    })
}

unsafe extern "C" fn listen(passive: *mut fid_pep) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe { body::<Passive, _>(passive) }.listen())
}

unsafe extern "C" fn reject(
    passive: *mut fid_pep,
    handle: fid_t,
    data: *const c_void,
    len: usize,
) -> c_int {
    status(|| {
        // SAFETY: by the contract.
        let (passive, data): (&Passive, _) = unsafe { (body(passive), array(data.cast(), len)?) };
        let listener = passive.state()?.listener.clone();
        listener.ok_or_else(|| refuse(FI_EOPBADSTATE, "call fi_listen first"))?.reject(handle, data)
    })
}
