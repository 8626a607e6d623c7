//! `fi_ops_rma`.

use std::ptr::null_mut;

use libfabric_sys::*;
use weft_fabric::transport::{SmallAction, SmallRma};
use weft_fabric::{Action, Addr, Buffer, INJECT_LIMIT, Operation, RmaIov, RmaIovs, Task};

use super::buffer::{Contiguous, Local, Vectored};
use super::flags::{READ, UPDATE};
use super::slots::{Context, Desc, In, Out, slots};
use super::state::{Endpoint, op_flags};
use crate::boundary::{Result, array, given};

impl Endpoint {
    /// # Safety
    ///
    /// `context` must be valid as [`Self::defer`] says, if `flags` have `FI_TRIGGER`.
    #[inline(never)]
    pub(super) unsafe fn post(
        &self,
        action: Action,
        buffer: Buffer,
        to: fi_addr_t,
        flags: u64,
        context: Context,
    ) -> Result {
        let taken = if matches!(action, Action::Read { .. }) { READ } else { UPDATE };
        if flags & FI_TRIGGER != 0 {
            let task = |context, flags| {
                Task::Post(Operation { to: Addr(to), action, buffer, context, flags })
            };
            // SAFETY: the caller vouches for it.
            return unsafe { self.defer((flags, taken), context, task) };
        }
        let (core, context) = (self.core_for(flags, taken)?, context.expose_provenance());
        Ok(core.post(Operation {
            to: Addr(to),
            action,
            buffer,
            context,
            flags: op_flags(flags),
        })?)
    }

    /// Posts a small operation without building the general form. False if that is needed.
    #[inline(always)]
    pub(super) fn try_small(
        &self,
        action: SmallAction,
        (to, rma_iov): (fi_addr_t, RmaIov),
        result: Buffer,
        flags: u64,
        context: Context,
    ) -> bool {
        let taken = if matches!(action, SmallAction::Read) { READ } else { UPDATE };
        let Some(core) = self.core.get() else { return false };
        if flags & !taken != 0 {
            std::hint::cold_path();
            return false;
        }
        let rma =
            SmallRma::new(action, rma_iov, result, context.expose_provenance(), op_flags(flags));
        rma.is_some_and(
            #[inline(always)]
            |rma| core.post_inline(Addr(to), rma),
        )
    }

    /// # Safety
    ///
    /// `local` must be valid as fi_rma(3) says.
    #[inline(always)]
    unsafe fn read(
        &self,
        local: impl Local,
        from: fi_addr_t,
        [address, key]: [u64; 2],
        flags: u64,
        context: Context,
    ) -> Result {
        let flags = flags & !FI_INJECT;
        // SAFETY: the caller vouches for the memory.
        let buffer = unsafe {
            if let Some((start, len)) = local.host(self.memory, INJECT_LIMIT)
                && let remote = (from, RmaIov::new(address, len, key))
                && self.try_small(
                    SmallAction::Read,
                    remote,
                    Buffer::host(start, len),
                    flags,
                    context,
                )
            {
                return Ok(());
            }
            local.buffer(self.memory)?
        };
        let rma_iovs = RmaIovs::from_buf([RmaIov::new(address, buffer.len(), key)]);
        // SAFETY: the caller vouches for the context.
        unsafe { self.post(Action::Read { rma_iovs }, buffer, from, flags, context) }
    }

    /// # Safety
    ///
    /// As for [`Self::read`].
    #[inline(always)]
    unsafe fn write(
        &self,
        local: impl Local,
        to: fi_addr_t,
        [address, key]: [u64; 2],
        data: Option<u64>,
        flags: u64,
        context: Context,
    ) -> Result {
        // SAFETY: the caller vouches for the memory.
        let buffer = unsafe { local.buffer(self.memory) }?;
        let rma_iov = RmaIov::new(address, buffer.len(), key);
        if let Some(bytes) = buffer.as_bytes()
            && let action = (SmallAction::Write { bytes, data })
            && self.try_small(action, (to, rma_iov), Buffer::default(), flags, context)
        {
            return Ok(());
        }
        let rma_iovs = RmaIovs::from_buf([rma_iov]);
        // SAFETY: the caller vouches for the context.
        unsafe { self.post(Action::Write { rma_iovs, data }, buffer, to, flags, context) }
    }

    /// The memory of a message that has one run on each side, if the remote one is long enough.
    ///
    /// # Safety
    ///
    /// `msg` must be valid as fi_rma(3) says.
    #[inline(always)]
    unsafe fn single_run(&self, msg: &fi_msg_rma) -> Option<(Vectored, [u64; 2])> {
        if msg.iov_count != 1 || msg.rma_iov_count != 1 {
            return None;
        }
        // SAFETY: the caller vouches for it.
        let (iov, remote) = unsafe { (msg.msg_iov.as_ref()?, msg.rma_iov.as_ref()?) };
        (iov.iov_len <= remote.len)
            .then_some((Vectored(iov, msg.desc, 1), [remote.addr, remote.key]))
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
        // SAFETY: the caller vouches for the context.
        unsafe { self.post(action, buffer, msg.addr, self.transmit.given(flags), msg.context) }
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
        ep.read(Contiguous(start, len, desc), from, [address, key], ep.transmit.implied(), context)
    }

    fn readv(
        ep, iov: *const iovec, desc: *mut Desc, count: usize, from: fi_addr_t, address: u64,
        key: u64, context: Context,
    ) {
        ep.read(Vectored(iov, desc, count), from, [address, key], ep.transmit.implied(), context)
    }

    fn readmsg(ep, msg: *const fi_msg_rma, flags: u64) {
        let msg = given(msg)?;
        match ep.single_run(msg) {
            Some((local, at)) => ep.read(local, msg.addr, at, ep.transmit.given(flags), msg.context),
            None => ep.post_described(msg, flags & !FI_INJECT, |rma_iovs| Action::Read { rma_iovs }),
        }
    }

    fn write(
        ep, start: In, len: usize, desc: Desc, to: fi_addr_t, address: u64, key: u64,
        context: Context,
    ) {
        let local = Contiguous(start, len, desc);
        ep.write(local, to, [address, key], None, ep.transmit.implied(), context)
    }

    fn writev(
        ep, iov: *const iovec, desc: *mut Desc, count: usize, to: fi_addr_t, address: u64, key: u64,
        context: Context,
    ) {
        let local = Vectored(iov, desc, count);
        ep.write(local, to, [address, key], None, ep.transmit.implied(), context)
    }

    fn writemsg(ep, msg: *const fi_msg_rma, flags: u64) {
        let msg = given(msg)?;
        let data = (flags & FI_REMOTE_CQ_DATA != 0).then_some(msg.data);
        match ep.single_run(msg) {
            Some((local, at)) => {
                ep.write(local, msg.addr, at, data, ep.transmit.given(flags), msg.context)
            }
            None => ep.post_described(msg, flags, |rma_iovs| Action::Write { rma_iovs, data }),
        }
    }

    fn inject(ep, start: In, len: usize, to: fi_addr_t, address: u64, key: u64) {
        let local = Contiguous(start, len, null_mut());
        ep.write(local, to, [address, key], None, FI_INJECT, null_mut())
    }

    fn writedata(
        ep, start: In, len: usize, desc: Desc, data: u64, to: fi_addr_t, address: u64, key: u64,
        context: Context,
    ) {
        let local = Contiguous(start, len, desc);
        ep.write(local, to, [address, key], Some(data), ep.transmit.implied(), context)
    }

    fn injectdata(ep, start: In, len: usize, data: u64, to: fi_addr_t, address: u64, key: u64) {
        let local = Contiguous(start, len, null_mut());
        ep.write(local, to, [address, key], Some(data), FI_INJECT, null_mut())
    }
}
