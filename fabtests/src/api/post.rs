//! Turning a [`Transfer`] into the C call that carries it.

use std::ffi::c_void;
use std::ptr::null_mut;

use libfabric_sys::*;

use super::error::{Result, check};
use super::transfer::Verb;
use super::{Buffer, Endpoint, Form, Op, Transfer, Window};

impl Endpoint {
    /// Posts `transfer` once. `FI_EAGAIN` is the caller's to retry.
    pub fn post(&self, transfer: &Transfer) -> Result<Op> {
        let op = transfer.context.clone().unwrap_or_default();
        let (form, receiving) = (transfer.chosen_form(), transfer.verb == Verb::Recv);
        let cq = if receiving { &self.rx_cq } else { &self.tx_cq };
        op.set_receive(receiving);
        if form != Form::Inject {
            cq.track(
                &op,
                transfer.buffers().cloned().collect(),
                transfer.flags & FI_MULTI_RECV != 0,
            );
        }
        let call = Call {
            ep: if receiving { &self.receiver } else { &self.handle }.raw(),
            transfer,
            form,
            peer: transfer.peer.unwrap_or(FI_ADDR_UNSPEC),
            context: op.context(),
            flags: transfer.flags | transfer.data.map_or(0, |_| FI_REMOTE_CQ_DATA),
        };
        // SAFETY: the queue holds the buffers and the context until the operation is over or the
        // endpoint has closed. An inject needs neither once it returns.
        let posted = unsafe {
            match (transfer.verb, transfer.tag) {
                (Verb::Send | Verb::Recv, None) => check("fi_msg", call.untagged(receiving)),
                (Verb::Send | Verb::Recv, Some(tag)) => {
                    check("fi_tagged", call.tagged(receiving, tag))
                }
                (Verb::Write | Verb::Read, _) => {
                    check("fi_rma", call.rma(transfer.verb == Verb::Read))
                }
                (Verb::Atomic { op, datatype, size }, _) => {
                    check("fi_atomic", call.atomic(op, datatype, size))
                }
            }
        };
        posted.inspect_err(|_| cq.untrack(&op))?;
        Ok(op)
    }
}

/// A buffer, in the shapes that the calls take.
struct Local<T> {
    list: Vec<T>,
    descriptors: Vec<*mut c_void>,
    /// The first piece, its length in bytes or elements, and its descriptor.
    first: (*mut c_void, usize, *mut c_void),
}

impl<T> Local<T> {
    fn new(buffer: &Buffer, unit: usize, entry: fn(*mut c_void, usize) -> T) -> Local<T> {
        let (iov, descriptors) = (buffer.iov(), buffer.descriptors());
        let first = iov.first().map_or((null_mut(), 0, null_mut()), |piece| {
            (piece.iov_base, piece.iov_len / unit, descriptors[0])
        });
        let list = iov.iter().map(|piece| entry(piece.iov_base, piece.iov_len / unit)).collect();
        Local { list, descriptors, first }
    }

    /// The list, its descriptors and its length. Empty arrays are null, as middleware passes them.
    fn all(&mut self) -> (*mut T, *mut *mut c_void, usize) {
        let described = self.descriptors.iter().any(|descriptor| !descriptor.is_null());
        let list = if self.list.is_empty() { null_mut() } else { self.list.as_mut_ptr() };
        (list, if described { self.descriptors.as_mut_ptr() } else { null_mut() }, self.list.len())
    }
}

fn bytes(buffer: &Buffer) -> Local<iovec> {
    Local::new(buffer, 1, |iov_base, iov_len| iovec { iov_base, iov_len })
}

fn elements(buffer: Option<&Buffer>, size: usize) -> Local<fi_ioc> {
    Local::new(buffer.unwrap_or(&Buffer::default()), size, |addr, count| fi_ioc { addr, count })
}

/// One call. Each method needs the buffers and the context to outlive the operation.
struct Call<'a> {
    ep: *mut fid_ep,
    transfer: &'a Transfer,
    form: Form,
    peer: fi_addr_t,
    context: *mut c_void,
    flags: u64,
}

#[rustfmt::skip]
impl Call<'_> {
    unsafe fn untagged(&self, receiving: bool) -> isize {
        let &Call { ep, transfer, form, peer, context, flags } = self;
        let mut local = bytes(&transfer.buffer);
        let ((buf, len, desc), (iov, descs, count)) = (local.first, local.all());
        let data = transfer.data.unwrap_or(0);
        let msg = fi_msg { msg_iov: iov, desc: descs, iov_count: count, addr: peer, context, data };
        // SAFETY: the caller's promise; the arrays outlive the call.
        unsafe { match (receiving, form, transfer.data.is_some()) {
            (true, Form::Plain, _) => call!(ep, msg.recv(ep, buf, len, desc, peer, context)),
            (true, Form::Vector, _) => call!(ep, msg.recvv(ep, iov, descs, count, peer, context)),
            (true, Form::Msg, _) => call!(ep, msg.recvmsg(ep, &msg, flags)),
            (true, Form::Inject, _) => panic!("a receive cannot be injected"),
            (_, Form::Plain, false) => call!(ep, msg.send(ep, buf, len, desc, peer, context)),
            (_, Form::Plain, true) =>
                call!(ep, msg.senddata(ep, buf, len, desc, data, peer, context)),
            (_, Form::Vector, _) => call!(ep, msg.sendv(ep, iov, descs, count, peer, context)),
            (_, Form::Msg, _) => call!(ep, msg.sendmsg(ep, &msg, flags)),
            (_, Form::Inject, false) => call!(ep, msg.inject(ep, buf, len, peer)),
            (_, Form::Inject, true) => call!(ep, msg.injectdata(ep, buf, len, data, peer)),
        } }
    }

    unsafe fn tagged(&self, receiving: bool, tag: u64) -> isize {
        let &Call { ep, transfer, form, peer, context, flags } = self;
        let mut local = bytes(&transfer.buffer);
        let ((buf, len, desc), (iov, descs, count)) = (local.first, local.all());
        let (ignore, data) = (transfer.ignore, transfer.data.unwrap_or(0));
        let msg = fi_msg_tagged {
            msg_iov: iov, desc: descs, iov_count: count, addr: peer, tag, ignore, context, data,
        };
        // SAFETY: the caller's promise; the arrays outlive the call.
        unsafe { match (receiving, form, transfer.data.is_some()) {
            (true, Form::Plain, _) =>
                call!(ep, tagged.recv(ep, buf, len, desc, peer, tag, ignore, context)),
            (true, Form::Vector, _) =>
                call!(ep, tagged.recvv(ep, iov, descs, count, peer, tag, ignore, context)),
            (true, Form::Msg, _) => call!(ep, tagged.recvmsg(ep, &msg, flags)),
            (true, Form::Inject, _) => panic!("a receive cannot be injected"),
            (_, Form::Plain, false) =>
                call!(ep, tagged.send(ep, buf, len, desc, peer, tag, context)),
            (_, Form::Plain, true) =>
                call!(ep, tagged.senddata(ep, buf, len, desc, data, peer, tag, context)),
            (_, Form::Vector, _) =>
                call!(ep, tagged.sendv(ep, iov, descs, count, peer, tag, context)),
            (_, Form::Msg, _) => call!(ep, tagged.sendmsg(ep, &msg, flags)),
            (_, Form::Inject, false) => call!(ep, tagged.inject(ep, buf, len, peer, tag)),
            (_, Form::Inject, true) => call!(ep, tagged.injectdata(ep, buf, len, data, peer, tag)),
        } }
    }

    unsafe fn rma(&self, reading: bool) -> isize {
        let &Call { ep, transfer, form, peer, context, flags } = self;
        let mut local = bytes(&transfer.buffer);
        let ((buf, len, desc), (iov, descs, count)) = (local.first, local.all());
        let remote: Vec<_> = transfer.windows.iter()
            .map(|window| fi_rma_iov { addr: window.addr, len: window.len, key: window.key })
            .collect();
        let (fi_rma_iov { addr, key, .. }, data) = (remote[0], transfer.data.unwrap_or(0));
        let msg = fi_msg_rma {
            msg_iov: iov, desc: descs, iov_count: count, addr: peer,
            rma_iov: remote.as_ptr(), rma_iov_count: remote.len(), context, data,
        };
        // SAFETY: the caller's promise; the arrays outlive the call.
        unsafe { match (reading, form, transfer.data.is_some()) {
            (true, Form::Plain, _) =>
                call!(ep, rma.read(ep, buf, len, desc, peer, addr, key, context)),
            (true, Form::Vector, _) =>
                call!(ep, rma.readv(ep, iov, descs, count, peer, addr, key, context)),
            (true, Form::Msg, _) => call!(ep, rma.readmsg(ep, &msg, flags)),
            (true, Form::Inject, _) => panic!("a read cannot be injected"),
            (_, Form::Plain, false) =>
                call!(ep, rma.write(ep, buf, len, desc, peer, addr, key, context)),
            (_, Form::Plain, true) =>
                call!(ep, rma.writedata(ep, buf, len, desc, data, peer, addr, key, context)),
            (_, Form::Vector, _) =>
                call!(ep, rma.writev(ep, iov, descs, count, peer, addr, key, context)),
            (_, Form::Msg, _) => call!(ep, rma.writemsg(ep, &msg, flags)),
            (_, Form::Inject, false) => call!(ep, rma.inject(ep, buf, len, peer, addr, key)),
            (_, Form::Inject, true) =>
                call!(ep, rma.injectdata(ep, buf, len, data, peer, addr, key)),
        } }
    }

    unsafe fn atomic(&self, op: fi_op, datatype: fi_datatype, size: usize) -> isize {
        let &Call { ep, transfer, form, peer, context, flags } = self;
        let mut operands = elements(Some(&transfer.buffer), size);
        let mut results = elements(transfer.result.as_ref(), size);
        let mut compares = elements(transfer.compare.as_ref(), size);
        let ((buf, len, desc), (iov, descs, count)) = (operands.first, operands.all());
        let ((old, _, old_desc), (olds, old_descs, old_count)) = (results.first, results.all());
        let ((cmp, _, cmp_desc), (cmps, cmp_descs, cmp_count)) = (compares.first, compares.all());
        assert!(transfer.buffers().all(|buffer| buffer.len() == transfer.buffer.len()));
        let remote: Vec<_> = transfer.windows.iter()
            .map(|&Window { addr, len, key }| fi_rma_ioc { addr, count: len / size, key })
            .collect();
        let (fi_rma_ioc { addr, key, .. }, data) = (remote[0], transfer.data.unwrap_or(0));
        let msg = fi_msg_atomic {
            msg_iov: iov, desc: descs, iov_count: count, addr: peer,
            rma_iov: remote.as_ptr(), rma_iov_count: remote.len(), datatype, op, context, data,
        };
        // SAFETY: the caller's promise; the arrays outlive the call, and are equally long.
        unsafe { match (transfer.result.is_some(), transfer.compare.is_some(), form) {
            (false, false, Form::Plain) =>
                call!(ep, atomic.write(ep, buf, len, desc, peer, addr, key, datatype, op, context)),
            (false, false, Form::Vector) =>
                call!(ep, atomic.writev(ep, iov, descs, count, peer, addr, key, datatype, op,
                    context)),
            (false, false, Form::Msg) => call!(ep, atomic.writemsg(ep, &msg, flags)),
            (false, false, Form::Inject) =>
                call!(ep, atomic.inject(ep, buf, len, peer, addr, key, datatype, op)),
            (true, false, Form::Plain) => call!(ep, atomic.readwrite(
                ep, buf, len, desc, old, old_desc, peer, addr, key, datatype, op, context)),
            (true, false, Form::Vector) => call!(ep, atomic.readwritev(
                ep, iov, descs, count, olds, old_descs, old_count,
                peer, addr, key, datatype, op, context)),
            (true, false, Form::Msg) =>
                call!(ep, atomic.readwritemsg(ep, &msg, olds, old_descs, old_count, flags)),
            (true, true, Form::Plain) => call!(ep, atomic.compwrite(
                ep, buf, len, desc, cmp, cmp_desc, old, old_desc,
                peer, addr, key, datatype, op, context)),
            (true, true, Form::Vector) => call!(ep, atomic.compwritev(
                ep, iov, descs, count, cmps, cmp_descs, cmp_count, olds, old_descs, old_count,
                peer, addr, key, datatype, op, context)),
            (true, true, Form::Msg) => call!(ep, atomic.compwritemsg(
                ep, &msg, cmps, cmp_descs, cmp_count, olds, old_descs, old_count, flags)),
            _ => panic!("libfabric has no such atomic call"),
        } }
    }
}
