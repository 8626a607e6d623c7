//! `fid_ep`: opening an endpoint, with the tables of its calls.

mod atomic;
mod buffer;
mod flags;
mod limited;
mod message;
mod options;
mod refused;
mod rma;
mod setup;
mod slots;
mod state;

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

pub use atomic::query as query_atomic;
use libfabric_sys::*;
pub use options::OPT_COUNTERS;
use parking_lot::Mutex;
pub use state::Endpoint;
use state::{Setup, Side};
use weft::BindConfig;
use weft_fabric::address::Address;
use weft_fabric::{Access, EndpointSpec};

use crate::boundary::{given, require, status};
use crate::domain::Parent;
use crate::format::Format;
use crate::info::{self, Attributes, ON_REQUEST_ORDERS};
use crate::object::{self, fid_of, table};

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
    status(|| unsafe {
        let (domain, parent) = Parent::of(domain)?;
        let (settings, config) = (parent.core.settings(), &domain.config);
        let info = Attributes::read(given(info)?, domain.api_version)?;
        let (granted, format) =
            info::check("fi_endpoint", domain.provider, domain.api_version, settings, &info)?;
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

        let source = match config.format {
            // The card chooses its own address.
            Format::Efa => None,
            format => format.decode_field(info.info.src_addr, info.info.src_addrlen)?,
        };
        let source = match source {
            Some(source) => source,
            None => {
                let ip = domain.provider.default_ip(settings, |ip| config.format.admits(ip))?;
                Address::plain((ip, 0).into())
            }
        };
        let mut bind_config = BindConfig::new(source.socket_addr());
        bind_config.job_key = info.endpoint_key.or_else(|| config.job_key.clone());
        let tclass =
            if info.transmit.tclass == FI_TC_UNSPEC { config.tclass } else { info.transmit.tclass };
        bind_config.dscp = info::dscp(tclass).unwrap_or(0);
        state::listen_at(&mut bind_config, source, config.format);

        let spec = EndpointSpec {
            strict_order: granted.transmit.msg_order & ON_REQUEST_ORDERS != 0,
            remote_access: remote_access(caps, info.receive.caps),
            auth_key: bind_config.job_key(settings),
            ..Default::default()
        };
        let setup = Setup {
            spec,
            bind_config,
            av: None,
            tx_queue: None,
            rx_queue: None,
            counters: Vec::new(),
            counted: Vec::new(),
            is_passive: config.automatic_progress
                && caps & (FI_SEND | FI_RECV | FI_READ | FI_WRITE) == 0,
            limits: Default::default(),
            p2p: FI_HMEM_P2P_ENABLED,
            is_announced: false,
            address: None,
            transport: None,
            bound: Vec::new(),
        };
        let is_directed = (info.info.caps | info.receive.caps) & FI_DIRECTED_RECV != 0;
        let endpoint = Endpoint {
            core: OnceLock::new(),
            transmit: Side::new(info.transmit.op_flags),
            receive: Side::new(info.receive.op_flags),
            counts_sends: false.into(),
            ignored_source_bits: if is_directed { 0 } else { FI_ADDR_UNSPEC },
            memory: buffer::Memory::of(domain),
            provider: domain.provider,
            format: config.format,
            setup: Mutex::new(setup),
            parent,
        };
        let (untagged, tagged) = message::tables(endpoint.memory);
        let head = fid_ep {
            fid: fid_of::<Endpoint>(context),
            ops: table(&options::OPS),
            cm: table(&setup::NAMING),
            msg: table(untagged),
            rma: table(&rma::OPS),
            tagged: table(tagged),
            atomic: table(&atomic::OPS),
            collective: table(&refused::COLLECTIVES),
        };
        object::open(out, head, endpoint)
    })
}
