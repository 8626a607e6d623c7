//! `fid_ep`: opening an endpoint, with the tables of its calls.

mod atomic;
mod buffer;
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
use weft_fabric::EndpointSpec;

use crate::boundary::{given, require, status};
use crate::domain::Parent;
use crate::info::{Attributes, ON_REQUEST_ORDERS, RECEIVE_FLAGS, TRANSMIT_FLAGS};
use crate::object::{self, fid_of, table};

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
        let mut setup = Setup {
            spec: EndpointSpec { strict_order, ..Default::default() },
            bind_config: BindConfig { socket_addr, public: false, job_key, shared_memory: true },
            av: None,
            tx_queue: None,
            rx_queue: None,
            counters: Vec::new(),
            address: None,
            transport: None,
            bound: Vec::new(),
        };
        setup.listen_at(socket_addr, domain.format);
        let endpoint = Endpoint {
            core: OnceLock::new(),
            transmit: Side::new(info.transmit.op_flags & TRANSMIT_FLAGS),
            receive: Side::new(info.receive.op_flags & RECEIVE_FLAGS),
            is_directed: (info.info.caps | info.receive.caps) & FI_DIRECTED_RECV != 0,
            memory: buffer::Memory::of(domain),
            provider: domain.provider,
            format: domain.format,
            setup: Mutex::new(setup),
            parent,
        };
        let head = fid_ep {
            fid: fid_of::<Endpoint>(context),
            ops: table(&options::OPS),
            cm: table(&setup::NAMING),
            msg: table(&message::UNTAGGED),
            rma: table(&rma::OPS),
            tagged: table(&message::TAGGED),
            atomic: table(&atomic::OPS),
            collective: table(&refused::COLLECTIVES),
        };
        object::open(out, head, endpoint)
    })
}
