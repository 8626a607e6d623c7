//! `fid_ep`: setting an endpoint up. Its data calls are in the modules below.

mod atomic;
mod buffer;
mod message;
mod options;
mod refused;
mod rma;

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;

use libfabric_sys::*;
use weft::{BindConfig, Provider};
use weft_fabric::address::Address;
use weft_fabric::domain::{EndpointId, State};
use weft_fabric::endpoint::EndpointSpec;
use weft_fabric::transport::Transport;
use weft_fabric::{Event, OpFlags};

pub use atomic::query as query_atomic;
pub use options::OPT_COUNTERS;

use crate::av::Av;
use crate::boundary::{
    Errno, Result, array, given, put, put_bytes, refuse, require, status, unsupported,
};
use crate::cntr::Cntr;
use crate::cq::Cq;
use crate::domain::Parent;
use crate::eq::Eq;
use crate::format::{self, Format};
use crate::info::{Attributes, ON_REQUEST_ORDERS, RECEIVE_FLAGS, TRANSMIT_FLAGS};
use crate::object::{self, Class, Use, body_mut, downcast, expect, fid_of, table};
use crate::provider;

pub struct Endpoint {
    pub parent: Parent,
    /// Set once it is enabled.
    id: Option<EndpointId>,
    transmit: Side,
    receive: Side,
    is_directed: bool,
    memory: buffer::Memory,
    spec: EndpointSpec,
    provider: Provider,
    format: Format,
    bind_config: BindConfig,
    /// Its name, from when that is first needed. Its transport, from then until it is enabled.
    address: Option<Address>,
    transport: Option<Box<dyn Transport>>,
    bound: Vec<Use>,
}

#[derive(Clone, Copy)]
struct Side {
    /// The flags of the calls that take none.
    defaults: u64,
    /// `FI_COMPLETION`, unless completion is selective.
    always: u64,
}

impl Side {
    #[inline(always)]
    fn options(self, flags: u64) -> OpFlags {
        let mut options = OpFlags::empty();
        options.set(
            OpFlags::REPORT,
            (flags | self.always) & FI_COMPLETION != 0 && flags & SILENT == 0,
        );
        options.set(OpFlags::INJECT, flags & FI_INJECT != 0);
        options.set(OpFlags::FENCE, flags & FI_FENCE != 0);
        options.set(OpFlags::MULTI, flags & FI_MULTI_RECV != 0);
        options
    }
}

/// A flag of our own, among the bits that libfabric leaves to providers: never report success.
const SILENT: u64 = 1 << 63;

/// The flags that the `inject` calls stand for.
const INJECTED: u64 = FI_INJECT | SILENT;

/// The flags of a call that takes its own, unless it has one that is not supported.
#[inline(always)]
fn checked(flags: u64) -> Result<u64> {
    const UNSUPPORTED: u64 = FI_TRIGGER | FI_MULTICAST | FI_COMMIT_COMPLETE;
    require(flags & UNSUPPORTED == 0, FI_ENOSYS, "a flag of this operation is not supported")?;
    Ok(flags & !SILENT)
}

impl Endpoint {
    /// Runs a data call.
    #[inline(always)]
    fn call(&self, call: impl FnOnce(&mut State, EndpointId) -> weft_fabric::Result<()>) -> Result {
        let id = self.id.ok_or(Errno(FI_EOPBADSTATE))?;
        Ok(self.parent.core.call(
            #[inline(always)]
            move |state| call(state, id),
        )?)
    }

    fn address(&mut self) -> Result<Address> {
        if let Some(address) = self.address {
            return Ok(address);
        }
        let settings = self.parent.core.settings();
        let opened = match self.format {
            Format::Efa => weft_efa::Efa::open_raw(settings)
                .map(|(efa, address)| (Box::new(efa) as _, address)),
            _ => self.provider.open(&self.bind_config, settings),
        };
        let (transport, address) = opened.inspect_err(provider::announce)?;
        self.transport = Some(transport);
        Ok(*self.address.insert(address))
    }

    fn listen_at(&mut self, socket_addr: SocketAddr) {
        // Those who name a port, or give out socket addresses, mean to be reached by them.
        self.bind_config.public = socket_addr.port() != 0 || self.format != Format::Native;
        self.bind_config.socket_addr = socket_addr;
    }

    fn enable(&mut self) -> Result {
        if self.id.is_some() {
            return Ok(());
        }
        let EndpointSpec { av, transmit_queue, receive_queue, counters, .. } = self.spec;
        require(av.is_some(), FI_ENOAV, "bind an address vector before fi_enable")?;
        let reports =
            transmit_queue.or(receive_queue).is_some() || counters.iter().any(Option::is_some);
        require(reports, FI_ENOCQ, "bind a completion queue or a counter before fi_enable")?;
        self.address()?;
        let transport = self.transport.take().ok_or(Errno(FI_EOPBADSTATE))?;
        let opened = self.parent.core.open_endpoint(self.spec.clone(), transport);
        self.id = Some(opened.inspect_err(|_| self.address = None)?);
        Ok(())
    }

    /// Passes on what may change after `fi_enable`.
    fn respecify(&self) -> Result {
        if let Some(id) = self.id {
            self.parent.core.control()?.respecify(id, &self.spec);
        }
        Ok(())
    }

    fn bind_queue(&mut self, cq: &Cq, flags: u64) -> Result {
        let sides = flags & !FI_SELECTIVE_COMPLETION;
        require(
            sides != 0 && sides & !(FI_TRANSMIT | FI_RECV) == 0,
            FI_EBADFLAGS,
            "bind a queue for FI_TRANSMIT or FI_RECV",
        )?;
        let targets = [
            (FI_TRANSMIT, &mut self.spec.transmit_queue, &mut self.transmit),
            (FI_RECV, &mut self.spec.receive_queue, &mut self.receive),
        ];
        let is_free = targets.iter().all(|(side, queue, _)| sides & side == 0 || queue.is_none());
        require(is_free, FI_EINVAL, "that side has a completion queue already")?;
        for (_, queue, side) in targets.into_iter().filter(|(side, ..)| sides & side != 0) {
            *queue = Some(cq.id);
            side.always = if flags & FI_SELECTIVE_COMPLETION == 0 { FI_COMPLETION } else { 0 };
        }
        Ok(())
    }

    fn bind_counter(&mut self, counter: &Cntr, flags: u64) -> Result {
        let known = Event::ALL.iter().fold(0, |all, (_, flag)| all | flag.bits());
        require(flags & !known == 0, FI_EBADFLAGS, "a counter cannot count that")?;
        for (event, _) in Event::ALL.into_iter().filter(|(_, flag)| flags & flag.bits() != 0) {
            self.spec.counters[event as usize] = Some(counter.id);
        }
        self.respecify()
    }

    fn default_flags(&mut self, flags: u64) -> Result<(&mut u64, u64)> {
        match flags & (FI_TRANSMIT | FI_RECV) {
            FI_TRANSMIT => Ok((&mut self.transmit.defaults, TRANSMIT_FLAGS)),
            FI_RECV => Ok((&mut self.receive.defaults, RECEIVE_FLAGS)),
            _ => Err(Errno(FI_EINVAL)),
        }
    }
}

impl Class for Endpoint {
    type Head = fid_ep;
    const CLASS: usize = FI_CLASS_EP;

    fn close(&self) -> Result {
        self.id.map_or(Ok(()), |id| self.parent.close_with(|core| core.close_endpoint(id)))
    }

    unsafe fn bind(&mut self, other: fid_t, flags: u64) -> Result {
        // SAFETY: the caller vouches for it.
        let in_use = unsafe {
            if let Some((counter, in_use)) = downcast::<Cntr>(other) {
                self.parent.require_same(&counter.parent)?;
                self.bind_counter(counter, flags).map(|()| in_use)?
            } else if self.id.is_some() {
                return Err(refuse(FI_EOPBADSTATE, "only counters can be bound after fi_enable"));
            } else if let Some((cq, in_use)) = downcast::<Cq>(other) {
                self.parent.require_same(&cq.parent)?;
                self.bind_queue(cq, flags).map(|()| in_use)?
            } else if let Some((av, in_use)) = downcast::<Av>(other) {
                self.parent.require_same(&av.parent)?;
                require(
                    self.spec.av.is_none(),
                    FI_EINVAL,
                    "the endpoint has an address vector already",
                )?;
                self.spec.av = Some(av.id);
                in_use
            } else {
                expect::<Eq, _>(other)?.1
            }
        };
        self.bound.push(in_use);
        Ok(())
    }

    unsafe fn control(this: *mut Self, command: c_int, argument: *mut c_void) -> Result {
        // SAFETY: the caller vouches for both, and by the contract no other call is under way.
        unsafe {
            let (this, flags) = (&mut *this, argument.cast::<u64>());
            match command {
                FI_ENABLE => this.enable(),
                FI_GETOPSFLAG => put(flags, *this.default_flags(*given(flags)?)?.0),
                FI_SETOPSFLAG => {
                    let (defaults, allowed) = this.default_flags(*given(flags)?)?;
                    let wanted = *flags & !(FI_TRANSMIT | FI_RECV);
                    require(wanted & !allowed == 0, FI_EBADFLAGS, "that flag cannot be a default")?;
                    *defaults = wanted;
                    Ok(())
                }
                _ => Err(Errno(FI_ENOSYS)),
            }
        }
    }
}

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let (domain, parent) = Parent::of(domain)?;
        let info = Attributes::read(given(info)?)?;
        let fi_ep_attr { type_, tx_ctx_cnt, rx_ctx_cnt, .. } = info.endpoint;
        require(
            matches!(type_, FI_EP_UNSPEC | FI_EP_RDM),
            FI_ENOSYS,
            "only FI_EP_RDM is supported",
        )?;
        require(tx_ctx_cnt.max(rx_ctx_cnt) <= 1, FI_ENOSYS, "shared contexts are not supported")?;

        let socket_addr = match info.source {
            Some(source) => source.socket_addr(),
            None => (
                domain
                    .provider
                    .default_ip(parent.core.settings(), |ip| domain.format.admits(ip))?,
                0,
            )
                .into(),
        };
        let job_key = info.endpoint_key.or_else(|| domain.job_key.clone());
        let strict_order =
            (info.transmit.msg_order | info.receive.msg_order) & ON_REQUEST_ORDERS != 0;
        let mut endpoint = Endpoint {
            parent,
            id: None,
            transmit: Side {
                defaults: info.transmit.op_flags & TRANSMIT_FLAGS,
                always: FI_COMPLETION,
            },
            receive: Side {
                defaults: info.receive.op_flags & RECEIVE_FLAGS,
                always: FI_COMPLETION,
            },
            is_directed: (info.info.caps | info.receive.caps) & FI_DIRECTED_RECV != 0,
            memory: buffer::Memory::of(domain),
            spec: EndpointSpec { strict_order, ..Default::default() },
            provider: domain.provider,
            format: domain.format,
            bind_config: BindConfig { socket_addr, public: false, job_key, shared_memory: true },
            address: None,
            transport: None,
            bound: Vec::new(),
        };
        endpoint.listen_at(socket_addr);
        let head = fid_ep {
            fid: fid_of::<Endpoint>(context),
            ops: table(&options::OPS),
            cm: table(&NAMING),
            msg: table(&message::UNTAGGED),
            rma: table(&rma::OPS),
            tagged: table(&message::TAGGED),
            atomic: table(&atomic::OPS),
            collective: table(&refused::COLLECTIVES),
        };
        object::open(out, head, endpoint)
    })
}

static NAMING: fi_ops_cm = fi_ops_cm {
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
        let (endpoint, name): (&mut Endpoint, _) =
            unsafe { (body_mut(endpoint), array(name.cast(), len)?) };
        require(endpoint.id.is_none(), FI_EOPBADSTATE, "set the name before fi_enable")?;
        endpoint.listen_at(format::decode(name)?.socket_addr());
        (endpoint.address, endpoint.transport) = (None, None);
        Ok(())
    })
}

unsafe extern "C" fn getname(handle: fid_t, out: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: by the contract. Only an endpoint that is not enabled yet is changed.
    status(|| unsafe {
        let Endpoint { address, format, .. } = *object::body(handle);
        let address = address.map_or_else(|| body_mut::<Endpoint, _>(handle).address(), Ok)?;
        put_bytes(&format.encode(&address), out, len)
    })
}
