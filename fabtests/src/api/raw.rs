//! Transfers without bookkeeping, for timed loops.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use libfabric_sys::*;

use super::cq::Scratch;
use super::{Buffer, Endpoint, Window};

/// One buffer and one peer, with every argument of their calls worked out beforehand.
///
/// The methods return what the C call did. `slot` picks a context, which no other operation in
/// flight may be using. The endpoint keeps the buffer and the contexts until it closes.
pub struct RawTransfer<'a> {
    endpoint: &'a Endpoint,
    ep: *mut fid_ep,
    buf: *mut c_void,
    len: usize,
    desc: *mut c_void,
    peer: fi_addr_t,
    contexts: Arc<[Scratch]>,
}

impl Endpoint {
    /// Prepares transfers between `buffer`, which is in one piece, and `peer`.
    pub fn raw_transfer(&self, buffer: &Buffer, peer: fi_addr_t, slots: usize) -> RawTransfer<'_> {
        let contexts: Arc<[Scratch]> = (0..slots).map(|_| Scratch::default()).collect();
        self.handle.keep((buffer.clone(), contexts.clone()));
        let (iovec { iov_base: buf, iov_len: len }, desc) =
            (buffer.iov()[0], buffer.descriptors()[0]);
        RawTransfer { endpoint: self, ep: self.handle.raw(), buf, len, desc, peer, contexts }
    }
}

impl RawTransfer<'_> {
    /// `fi_tinject`.
    #[inline(always)]
    pub fn inject(&self, tag: u64) -> isize {
        let &RawTransfer { ep, buf, len, peer, .. } = self;
        // SAFETY: the endpoint is open and keeps the buffer.
        unsafe { call!(ep, tagged.inject(ep, buf, len, peer, tag)) }
    }

    /// `fi_tsend`.
    #[inline(always)]
    pub fn send(&self, slot: usize, tag: u64) -> isize {
        let (&RawTransfer { ep, buf, len, desc, peer, .. }, context) =
            (self, self.contexts[slot].context());
        // SAFETY: the endpoint is open and keeps the buffer and the context.
        unsafe { call!(ep, tagged.send(ep, buf, len, desc, peer, tag, context)) }
    }

    /// `fi_trecv`, from any peer.
    #[inline(always)]
    pub fn recv(&self, slot: usize, tag: u64, ignore: u64) -> isize {
        let (&RawTransfer { ep, buf, len, desc, .. }, context) =
            (self, self.contexts[slot].context());
        // SAFETY: as in `send`.
        unsafe { call!(ep, tagged.recv(ep, buf, len, desc, FI_ADDR_UNSPEC, tag, ignore, context)) }
    }

    /// `fi_write`.
    #[inline(always)]
    pub fn write(&self, slot: usize, window: Window) -> isize {
        let (&RawTransfer { ep, buf, len, desc, peer, .. }, context) =
            (self, self.contexts[slot].context());
        // SAFETY: as in `send`.
        unsafe { call!(ep, rma.write(ep, buf, len, desc, peer, window.addr, window.key, context)) }
    }

    /// `fi_read`.
    #[inline(always)]
    pub fn read(&self, slot: usize, window: Window) -> isize {
        let (&RawTransfer { ep, buf, len, desc, peer, .. }, context) =
            (self, self.contexts[slot].context());
        // SAFETY: as in `send`.
        unsafe { call!(ep, rma.read(ep, buf, len, desc, peer, window.addr, window.key, context)) }
    }

    /// `fi_cq_read` of up to 64 entries from the endpoint's sending queue, which are only counted.
    #[inline(always)]
    pub fn read_cq(&self, most: usize) -> isize {
        let mut entries = [const { std::mem::MaybeUninit::<fi_cq_tagged_entry>::uninit() }; 64];
        let (cq, count) = (self.endpoint.tx_cq.handle.raw(), most.min(entries.len()));
        let buf = if count == 0 { null_mut() } else { entries.as_mut_ptr().cast() };
        // SAFETY: the array holds `count` entries of the widest format.
        unsafe { call!(cq, ops.read(cq, buf, count)) }
    }
}
