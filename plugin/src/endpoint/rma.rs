//! `fi_ops_rma`.

use std::ptr::null_mut;

use libfabric_sys::*;
use weft_fabric::transport::{Put, PutReceipt};
use weft_fabric::{Action, Addr, Buffer, Operation, RmaIov, RmaIovs};

use super::buffer::{Contiguous, Local, Vectored};
use super::flags::{READ, UPDATE};
use super::slots::{Context, Desc, In, Out, slots};
use super::state::{Endpoint, op_flags};
use crate::boundary::{Result, array, given};

impl Endpoint {
    pub(super) fn post(
        &self,
        action: Action,
        buffer: Buffer,
        to: fi_addr_t,
        flags: u64,
        context: Context,
    ) -> Result {
        let taken = if matches!(action, Action::Read { .. }) { READ } else { UPDATE };
        let (core, context) = (self.core_for(flags, taken)?, context.expose_provenance());
        Ok(core.post(Operation {
            to: Addr(to),
            action,
            buffer,
            context,
            flags: op_flags(flags),
        })?)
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
            self.transmit.implied() & !FI_INJECT,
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
        if let Some(bytes) = buffer.as_bytes() {
            let receipt =
                PutReceipt { context: context.expose_provenance(), flags: op_flags(flags) };
            if self
                .core_for(flags, UPDATE)?
                .try_put(Addr(to), &Put { key, address, data, bytes, receipt })
            {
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
                Vectored(msg.msg_iov, msg.desc, msg.iov_count).buffer(self.memory)?,
                array(msg.rma_iov, msg.rma_iov_count)?,
            )
        };
        // fi_rma(3): a remote length is the size of the target buffer, which need not be filled.
        let mut left = buffer.len();
        let used = |iov: &fi_rma_iov| {
            let len = iov.len.min(left);
            left -= len;
            RmaIov::new(iov.addr, len, iov.key)
        };
        let action = action(remote.iter().map(used).collect());
        let buffer = match action {
            // SAFETY: it is part of the same memory, which a read need not fill either.
            Action::Read { .. } if left > 0 => unsafe {
                Buffer::from_iovs(buffer.iovs(0, buffer.len() - left))
            },
            _ => buffer,
        };
        self.post(action, buffer, msg.addr, self.transmit.given(flags), msg.context)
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
        ep.read(Contiguous(start, len, desc).buffer(ep.memory)?, from, [address, key], context)
    }

    fn readv(
        ep, iov: *const iovec, desc: *mut Desc, count: usize, from: fi_addr_t, address: u64,
        key: u64, context: Context,
    ) {
        ep.read(Vectored(iov, desc, count).buffer(ep.memory)?, from, [address, key], context)
    }

    fn readmsg(ep, msg: *const fi_msg_rma, flags: u64) {
        ep.post_described(given(msg)?, flags & !FI_INJECT, |rma_iovs| Action::Read { rma_iovs })
    }

    fn write(
        ep, start: In, len: usize, desc: Desc, to: fi_addr_t, address: u64, key: u64,
        context: Context,
    ) {
        let buffer = Contiguous(start, len, desc).buffer(ep.memory)?;
        ep.write(buffer, to, [address, key], None, ep.transmit.implied(), context)
    }

    fn writev(
        ep, iov: *const iovec, desc: *mut Desc, count: usize, to: fi_addr_t, address: u64, key: u64,
        context: Context,
    ) {
        let buffer = Vectored(iov, desc, count).buffer(ep.memory)?;
        ep.write(buffer, to, [address, key], None, ep.transmit.implied(), context)
    }

    fn writemsg(ep, msg: *const fi_msg_rma, flags: u64) {
        let msg = given(msg)?;
        let data = (flags & FI_REMOTE_CQ_DATA != 0).then_some(msg.data);
        ep.post_described(msg, flags, |rma_iovs| Action::Write { rma_iovs, data })
    }

    fn inject(ep, start: In, len: usize, to: fi_addr_t, address: u64, key: u64) {
        let buffer = Contiguous(start, len, null_mut()).buffer(ep.memory)?;
        ep.write(buffer, to, [address, key], None, FI_INJECT, null_mut())
    }

    fn writedata(
        ep, start: In, len: usize, desc: Desc, data: u64, to: fi_addr_t, address: u64, key: u64,
        context: Context,
    ) {
        let buffer = Contiguous(start, len, desc).buffer(ep.memory)?;
        ep.write(buffer, to, [address, key], Some(data), ep.transmit.implied(), context)
    }

    fn injectdata(ep, start: In, len: usize, data: u64, to: fi_addr_t, address: u64, key: u64) {
        let buffer = Contiguous(start, len, null_mut()).buffer(ep.memory)?;
        ep.write(buffer, to, [address, key], Some(data), FI_INJECT, null_mut())
    }
}
