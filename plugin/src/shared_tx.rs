//! `fid_stx`. What an endpoint keeps for transmitting is all for one peer or another, and grows with
//! use, so there is no queue to share. The context only has to be valid, and to outlive its endpoints.

use std::ffi::{c_int, c_void};

use libfabric_sys::*;

use crate::boundary::{status, unsupported};
use crate::domain::Parent;
use crate::info;
use crate::object::{self, Class, fid_of, table};

pub struct SharedTx {
    pub parent: Parent,
}

impl Class for SharedTx {
    type Head = fid_stx;
    const CLASS: usize = FI_CLASS_STX_CTX;
}

static OPS: fi_ops_ep = fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel: unsupported!(fi_cancel: A B),
    getopt: unsupported!(fi_getopt: A B C D E),
    setopt: unsupported!(fi_setopt: A B C D E),
    tx_ctx: unsupported!(fi_tx_context: A B C D E),
    rx_ctx: unsupported!(fi_rx_context: A B C D E),
    rx_size_left: unsupported!(fi_rx_size_left: A),
    tx_size_left: unsupported!(fi_tx_size_left: A),
};

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_tx_attr,
    out: *mut *mut fid_stx,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let (domain, parent) = Parent::of(domain)?;
        let transmit = attr.as_ref().copied().unwrap_or_default();
        let attributes = info::Attributes { transmit, ..Default::default() };
        info::check(
            "fi_stx_context",
            domain.provider,
            domain.api_version,
            parent.core.settings(),
            &attributes,
        )?;
        object::open(
            out,
            fid_stx { fid: fid_of::<SharedTx>(context), ops: table(&OPS) },
            SharedTx { parent },
        )
    })
}
