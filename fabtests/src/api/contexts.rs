//! Scalable endpoints, shared contexts and aliases.

use std::ptr::null_mut;
use std::sync::Arc;

use libfabric_sys::*;

use super::av::NAME_MAX;
use super::error::{Result, check};
use super::handle::Handle;
use super::{Av, Cq, Domain, Endpoint};

/// An endpoint with several contexts.
#[derive(Clone)]
pub struct Scalable(Arc<Handle<fid_ep>>);

/// A receive context that endpoints can share.
#[derive(Clone)]
pub struct SharedRx(Arc<Handle<fid_ep>>);

/// A transmit context that endpoints can share.
#[derive(Clone)]
pub struct SharedTx(Arc<Handle<fid_stx>>);

/// `fi_rx_addr`: the address of the receive context `index` of `peer`.
pub fn rx_addr(peer: fi_addr_t, index: usize, bits: i32) -> fi_addr_t {
    (index as u64) << (64 - bits) | peer
}

impl Domain {
    /// Opens a scalable endpoint on `av`, with as many contexts as the domain's info says.
    pub fn scalable(&self, av: &Av) -> Result<Scalable> {
        let domain = self.handle.raw();
        // SAFETY: the domain is open and the info is valid.
        let handle = Handle::open("fi_scalable_ep", self.clone(), |out| unsafe {
            call!(domain, ops.scalable_ep(domain, self.info.raw, out, null_mut()))
        })?;
        handle.bind(av.handle.fid(), av.clone(), 0)?;
        Ok(Scalable(handle))
    }

    /// Opens a shared receive context.
    pub fn shared_rx(&self) -> Result<SharedRx> {
        let (domain, mut attr) = (self.handle.raw(), self.info.rx());
        // SAFETY: the domain is open.
        let handle = Handle::open("fi_srx_context", self.clone(), |out| unsafe {
            call!(domain, ops.srx_ctx(domain, &mut attr, out, null_mut()))
        });
        handle.map(SharedRx)
    }

    /// Opens a shared transmit context.
    pub fn shared_tx(&self) -> Result<SharedTx> {
        let (domain, mut attr) = (self.handle.raw(), self.info.tx());
        // SAFETY: the domain is open.
        let handle = Handle::open("fi_stx_context", self.clone(), |out| unsafe {
            call!(domain, ops.stx_ctx(domain, &mut attr, out, null_mut()))
        });
        handle.map(SharedTx)
    }
}

impl Scalable {
    /// The two contexts with this `index` as one endpoint, whose queues are not bound yet.
    pub fn pair(&self, index: usize, tx_cq: &Cq, rx_cq: &Cq) -> Result<Endpoint> {
        let mut pair = self.context(FI_TRANSMIT, index, tx_cq)?;
        let receiving = self.context(FI_RECV, index, rx_cq)?;
        (pair.receiver, pair.rx_cq) = (receiving.receiver, receiving.rx_cq);
        Ok(pair)
    }

    /// The context of one `side`, whose queue is not bound yet.
    pub fn context(&self, side: u64, index: usize, cq: &Cq) -> Result<Endpoint> {
        let (sep, index) = (self.0.raw(), index as i32);
        // SAFETY: the endpoint is open.
        let handle = Handle::open("fi_tx_context or fi_rx_context", self.clone(), |out| unsafe {
            match side {
                FI_RECV => call!(sep, ops.rx_ctx(sep, index, null_mut(), out, null_mut())),
                _ => call!(sep, ops.tx_ctx(sep, index, null_mut(), out, null_mut())),
            }
        })?;
        Ok(Endpoint { scalable: Some(self.0.clone()), ..Endpoint::new(handle, cq, cq) })
    }

    /// Weft needs only the contexts to be enabled, but other providers need this too.
    pub fn enable(&self) -> Result<()> {
        let fid = self.0.fid();
        // SAFETY: the endpoint is open, and the command takes no argument.
        check("fi_enable", unsafe { call!(fid, ops.control(fid, FI_ENABLE, null_mut())) }).map(drop)
    }

    /// The address of all of its contexts.
    pub fn name(&self) -> Vec<u8> {
        let (sep, mut name, mut len) = (self.0.raw(), [0; NAME_MAX], NAME_MAX);
        // SAFETY: `name` has `len` bytes.
        let returned =
            unsafe { call!(sep, cm.getname(sep.cast(), name.as_mut_ptr().cast(), &mut len)) };
        check("fi_getname", returned).unwrap();
        name[..len].to_vec()
    }

    /// Fails unless `fi_close` answers `FI_EBUSY`.
    #[track_caller]
    pub fn assert_busy(&self) {
        self.0.assert_busy();
    }
}

impl SharedRx {
    /// Fails unless `fi_close` answers `FI_EBUSY`.
    #[track_caller]
    pub fn assert_busy(&self) {
        self.0.assert_busy();
    }
}

impl SharedTx {
    /// Fails unless `fi_close` answers `FI_EBUSY`.
    #[track_caller]
    pub fn assert_busy(&self) {
        self.0.assert_busy();
    }
}

impl Endpoint {
    /// Binds `shared`, to which its receives go from now on.
    pub fn share_receives(&mut self, shared: &SharedRx) -> Result<()> {
        self.handle.bind(shared.0.fid(), shared.clone(), 0)?;
        self.receiver = shared.0.clone();
        Ok(())
    }

    /// Binds `shared`.
    pub fn share_transmits(&self, shared: &SharedTx) -> Result<()> {
        self.handle.bind(shared.0.fid(), shared.clone(), 0)
    }

    /// The same endpoint with other default `flags` for the side that they name.
    pub fn alias(&self, flags: u64) -> Result<Endpoint> {
        let fid = self.handle.fid();
        // SAFETY: the endpoint is open, and the command takes this struct.
        let handle =
            Handle::open("fi_ep_alias", self.handle.clone(), |out: *mut *mut fid_ep| unsafe {
                let mut alias = fi_alias { fid: out.cast(), flags };
                call!(fid, ops.control(fid, FI_ALIAS, (&raw mut alias).cast()))
            })?;
        Ok(Endpoint::new(handle, &self.tx_cq, &self.rx_cq))
    }
}
