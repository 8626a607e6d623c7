//! `fid_ep`: opening an endpoint, with the tables of its calls.

mod atomic;
mod buffer;
mod connection;
mod contexts;
mod counters;
mod flags;
mod limited;
mod message;
mod options;
mod refused;
mod rma;
mod setup;
mod slots;
mod state;
mod trigger;
mod work;

use std::ffi::{c_int, c_void};

pub use atomic::query as query_atomic;
pub use counters::{OPT_COUNTERS, OPT_PEER_COUNTERS};
use libfabric_sys::*;
pub use state::Endpoint;
use state::{Pair, Role, Setup};
use weft_fabric::address::Address;
use weft_fabric::handle::SharedRxHandle;
use weft_fabric::{Access, EndpointKind, EndpointSpec};
pub use work::control as control_work;

use crate::boundary::{Result, given, refuse, require, status};
use crate::domain::Parent;
use crate::format::Format;
use crate::info::{self, Attributes, ON_REQUEST_ORDERS};
use crate::listener::Request;
use crate::naming::{Kind, Naming};
use crate::object::{self, downcast, fid_of, table};
use crate::passive::Passive;

/// What peers may do through an endpoint with `caps`. Its receive side may name less.
fn remote_access(caps: u64, receive_caps: u64) -> Access {
    let named = [receive_caps, caps].map(|caps| caps & (FI_REMOTE_READ | FI_REMOTE_WRITE));
    let allowed = match named.into_iter().find(|&sides| sides != 0) {
        Some(sides) => sides,
        // NCCL's plugin reads from its own endpoint, and asks for FI_READ alone.
        None if caps & FI_READ != 0 => FI_REMOTE_READ,
        None => 0,
    };
    let mut access = Access::empty();
    access.set(Access::READ, allowed & FI_REMOTE_READ != 0);
    access.set(Access::WRITE, allowed & FI_REMOTE_WRITE != 0);
    access
}

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe { hand_over(new(domain, info, false)?, FI_CLASS_EP, out, context) })
}

pub unsafe extern "C" fn open_scalable(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe { hand_over(new(domain, info, true)?, FI_CLASS_SEP, out, context) })
}

pub unsafe extern "C" fn open_shared_rx(
    domain: *mut fid_domain,
    attr: *mut fi_rx_attr,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let (domain, parent) = Parent::of(domain)?;
        let receive = attr.as_ref().copied().unwrap_or_default();
        let (provider, version, settings) =
            (domain.provider, domain.api_version, parent.core.settings());
        info::check(
            "fi_srx_context",
            provider,
            version,
            settings,
            &Attributes { receive, ..Default::default() },
        )?;
        let setup = Setup::default();
        let role = Role::SharedReceive(SharedRxHandle::open(setup.spec.min_multi_receive));
        let shared = Endpoint::new(parent, role, receive.caps, [0, receive.op_flags], setup);
        // Whether a receive reports without being asked to is up to the endpoint that fills it.
        shared.receive.bind_queue(true);
        hand_over(shared, FI_CLASS_SRX_CTX, out, context)
    })
}

/// # Safety
///
/// The arguments must be those of `fi_endpoint`.
unsafe fn new(domain: *mut fid_domain, info: *mut fi_info, is_scalable: bool) -> Result<Endpoint> {
    // SAFETY: the caller vouches for both.
    let (domain, parent, info) = unsafe {
        let (domain, parent) = Parent::of(domain)?;
        (domain, parent, Attributes::read(given(info)?, domain.api_version)?)
    };
    let (settings, config) = (parent.core.settings(), &domain.config);
    let call = if is_scalable { "fi_scalable_ep" } else { "fi_endpoint" };
    let (granted, format) =
        info::check(call, domain.provider, domain.api_version, settings, &info)?;
    let has_name = info.domain_name.is_none() || info.domain_name == config.name;
    require(has_name, FI_ENOSYS, "the endpoint's domain_attr->name is not its domain's")?;
    let caps = granted.info.caps;
    let has_format = format == Format::Native || format.is_like(config.format);
    require(has_format, FI_EINVAL, "the endpoint's addr_format is not its domain's")?;
    require(
        caps & FI_HMEM == 0 || config.has_hmem,
        FI_EINVAL,
        "FI_HMEM needs a domain with FI_HMEM",
    )?;

    let (role, kind) = role_of(&granted, is_scalable)?;
    let is_plain = matches!(kind, Kind::Connectionless | Kind::Scalable(1));
    require(
        is_plain || config.format != Format::Efa,
        FI_ENOSYS,
        "FI_ADDR_EFA has only plain endpoints",
    )?;
    // SAFETY: the caller vouches for the source address.
    let naming = unsafe { Naming::new((domain.provider, settings, config), kind, &info) }?;
    let asked = info.info.caps | info.transmit.caps | info.receive.caps;
    let is_datagram = granted.endpoint.type_ == FI_EP_DGRAM;
    let spec = EndpointSpec {
        kind: if is_datagram { EndpointKind::Datagram } else { EndpointKind::Reliable },
        reports_strangers: asked & FI_SOURCE_ERR != 0 && kind != Kind::Connected,
        strict_order: granted.transmit.msg_order & ON_REQUEST_ORDERS != 0,
        remote_access: remote_access(caps, info.receive.caps),
        auth_key: naming.job_key.clone(),
        ..Default::default()
    };
    let mut setup = Setup {
        spec,
        naming: Some(Box::new(naming)),
        needs_shared_rx: granted.endpoint.rx_ctx_cnt == FI_SHARED_CONTEXT,
        is_passive: config.automatic_progress
            && caps & (FI_SEND | FI_RECV | FI_READ | FI_WRITE) == 0,
        p2p: FI_HMEM_P2P_ENABLED,
        ..Default::default()
    };
    match kind {
        Kind::Scalable(count) => setup.pairs.resize_with(count, Pair::default),
        // SAFETY: the caller vouches for the handle.
        Kind::Connected => unsafe { inherit(&mut setup, &parent, info.info.handle) }?,
        _ => {}
    }
    Ok(Endpoint::new(parent, role, asked, [info.transmit.op_flags, info.receive.op_flags], setup))
}

fn role_of(granted: &Attributes, is_scalable: bool) -> Result<(Role, Kind)> {
    let fi_ep_attr { type_, tx_ctx_cnt, rx_ctx_cnt, .. } = granted.endpoint;
    let [tx_count, rx_count] =
        [tx_ctx_cnt, rx_ctx_cnt].map(|count| if count == FI_SHARED_CONTEXT { 1 } else { count });
    if is_scalable {
        require(type_ != FI_EP_MSG, FI_ENOSYS, "a scalable endpoint cannot be connected")?;
        let shares = rx_ctx_cnt == FI_SHARED_CONTEXT;
        require(!shares, FI_ENOSYS, "a scalable endpoint cannot share a receive context")?;
        let role = Role::Scalable((granted.transmit, tx_count), (granted.receive, rx_count));
        return Ok((role, Kind::Scalable(tx_count.max(rx_count))));
    }
    require(
        (tx_count, rx_count) == (1, 1),
        FI_ENOSYS,
        "more than one context needs fi_scalable_ep",
    )?;
    Ok(match type_ {
        FI_EP_MSG => (Role::Connected, Kind::Connected),
        _ => (Role::Connectionless, Kind::Connectionless),
    })
}

/// Has a connected endpoint take what `handle` stands for: a request, or a passive endpoint's address.
///
/// # Safety
///
/// `handle` must be null or an open object.
unsafe fn inherit(setup: &mut Setup, parent: &Parent, handle: fid_t) -> Result {
    // SAFETY: the caller vouches for it.
    match unsafe { (downcast::<Request>(handle), downcast::<Passive>(handle)) } {
        (Some((request, _)), _) => {
            let (claim, naming) = (request.claim()?, setup.naming()?);
            let mut beside_listener = claim.listener.bind_config.socket_addr;
            beside_listener.set_port(0);
            naming.bind_config = naming.at(Address::plain(beside_listener));
            (setup.accepted_at, setup.claim) = (Some(claim.listener.address), Some(claim));
        }
        (_, Some((passive, _))) => {
            let naming = setup.naming()?;
            naming.bind_config = naming.at(passive.surrender()?);
            naming.address(parent.core.settings())?;
        }
        _ if handle.is_null() => {}
        _ => {
            return Err(refuse(
                FI_EINVAL,
                "the handle is neither a request nor a passive endpoint",
            ));
        }
    }
    Ok(())
}

/// # Safety
///
/// `out` must be null or valid.
unsafe fn hand_over(
    endpoint: Endpoint,
    fclass: usize,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> Result {
    let (untagged, tagged) = message::tables(&endpoint);
    let head = fid_ep {
        fid: fid { fclass, ..fid_of::<Endpoint>(context) },
        ops: table(&options::OPS),
        cm: table(&connection::OPS),
        msg: table(untagged),
        rma: table(&rma::OPS),
        tagged: table(tagged),
        atomic: table(&atomic::OPS),
        collective: table(&refused::COLLECTIVES),
    };
    // SAFETY: the caller vouches for it.
    unsafe { object::open(out, head, endpoint) }
}
