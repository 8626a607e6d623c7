//! `fi_ops_rma`.

use std::ptr::null_mut;

use libfabric_sys::*;
use weft_fabric::transport::{Put, PutReceipt};
use weft_fabric::{Action, Addr, Buffer, Operation, RmaIov, RmaIovs};

use super::message::{Context, Desc, In, Out, slots};
use super::{Endpoint, INJECTED, checked};
use crate::boundary::{Result, array, given, posted};
use crate::object::body;

impl Endpoint {
    pub(super) fn post(
        &self,
        action: Action,
        buffer: Buffer,
        to: fi_addr_t,
        flags: u64,
        context: Context,
    ) -> Result {
        let (options, context) = (self.transmit.options(flags), context.expose_provenance());
        self.call(|state, id| {
            state.post(id, Operation { to: Addr(to), action, buffer, context, options })
        })
    }

    fn read(
        &self,
        buffer: Buffer,
        from: fi_addr_t,
        [address, key]: [u64; 2],
        context: Context,
    ) -> Result {
        let rma_iovs = RmaIovs::from_buf([RmaIov::new(address, buffer.len(), key)]);
        self.post(
            Action::Read { rma_iovs },
            buffer,
            from,
            self.transmit.defaults & !FI_INJECT,
            context,
        )
    }

    #[inline(always)]
    fn write(
        &self,
        buffer: Buffer,
        to: fi_addr_t,
        [address, key]: [u64; 2],
        data: Option<u64>,
        flags: u64,
        context: Context,
    ) -> Result {
        if let Some(bytes) = buffer.as_bytes()
            && let Some(id) = self.id
            && let Some(mut state) = self.parent.core.enter_at_once()
        {
            let (options, context) = (self.transmit.options(flags), context.expose_provenance());
            let put = Put { key, address, data, bytes, receipt: PutReceipt { context, options } };
            if state.put_at_once(id, Addr(to), &put) {
                return Ok(());
            }
        }
        let rma_iovs = RmaIovs::from_buf([RmaIov::new(address, buffer.len(), key)]);
        self.post(Action::Write { rma_iovs, data }, buffer, to, flags, context)
    }

    /// # Safety
    ///
    /// `msg` must be valid as fi_rma(3) says.
    unsafe fn post_described(
        &self,
        msg: &fi_msg_rma,
        flags: u64,
        action: impl FnOnce(RmaIovs) -> Action,
    ) -> Result {
        // SAFETY: the caller vouches for it.
        let (buffer, remote) = unsafe {
            (
                self.memory.vector(msg.msg_iov, msg.iov_count, msg.desc)?,
                array(msg.rma_iov, msg.rma_iov_count)?,
            )
        };
        let rma_iovs = remote.iter().map(|iov| RmaIov::new(iov.addr, iov.len, iov.key)).collect();
        self.post(action(rma_iovs), buffer, msg.addr, checked(flags)?, msg.context)
    }
}

pub static OPS: fi_ops_rma = fi_ops_rma {
    size: size_of::<fi_ops_rma>(),
    read: Some(read),
    readv: Some(readv),
    readmsg: Some(readmsg),
    write: Some(write),
    writev: Some(writev),
    writemsg: Some(writemsg),
    inject: Some(inject),
    writedata: Some(writedata),
    injectdata: Some(injectdata),
};

slots! {
    fn read(
        ep, start: Out, len: usize, desc: Desc, from: fi_addr_t, address: u64, key: u64,
        context: Context,
    ) {
        ep.read(ep.memory.one(start, len, desc)?, from, [address, key], context)
    }

    fn readv(
        ep, iov: *const iovec, desc: *mut Desc, count: usize, from: fi_addr_t, address: u64,
        key: u64, context: Context,
    ) {
        ep.read(ep.memory.vector(iov, count, desc)?, from, [address, key], context)
    }

    fn readmsg(ep, msg: *const fi_msg_rma, flags: u64) {
        ep.post_described(given(msg)?, flags & !FI_INJECT, |rma_iovs| Action::Read { rma_iovs })
    }

    fn write(
        ep, start: In, len: usize, desc: Desc, to: fi_addr_t, address: u64, key: u64,
        context: Context,
    ) {
        let buffer = ep.memory.one(start, len, desc)?;
        ep.write(buffer, to, [address, key], None, ep.transmit.defaults, context)
    }

    fn writev(
        ep, iov: *const iovec, desc: *mut Desc, count: usize, to: fi_addr_t, address: u64, key: u64,
        context: Context,
    ) {
        let buffer = ep.memory.vector(iov, count, desc)?;
        ep.write(buffer, to, [address, key], None, ep.transmit.defaults, context)
    }

    fn writemsg(ep, msg: *const fi_msg_rma, flags: u64) {
        let msg = given(msg)?;
        let data = (flags & FI_REMOTE_CQ_DATA != 0).then_some(msg.data);
        ep.post_described(msg, flags, |rma_iovs| Action::Write { rma_iovs, data })
    }

    fn inject(ep, start: In, len: usize, to: fi_addr_t, address: u64, key: u64) {
        let buffer = ep.memory.one(start, len, null_mut())?;
        ep.write(buffer, to, [address, key], None, INJECTED, null_mut())
    }

    fn writedata(
        ep, start: In, len: usize, desc: Desc, data: u64, to: fi_addr_t, address: u64, key: u64,
        context: Context,
    ) {
        let buffer = ep.memory.one(start, len, desc)?;
        ep.write(buffer, to, [address, key], Some(data), ep.transmit.defaults, context)
    }

    fn injectdata(ep, start: In, len: usize, data: u64, to: fi_addr_t, address: u64, key: u64) {
        let buffer = ep.memory.one(start, len, null_mut())?;
        ep.write(buffer, to, [address, key], Some(data), INJECTED, null_mut())
    }
}
