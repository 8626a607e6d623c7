//! Deferred work.

use std::cell::UnsafeCell;
use std::ptr::null_mut;
use std::sync::Arc;

use libfabric_sys::*;

use super::error::Result;
use super::transfer::Verb;
use super::{Counter, Domain, Endpoint, Op, Transfer};

/// Work that has been queued. Its endpoint, or its counter, keeps what it points to.
pub struct Work {
    parts: Arc<Parts>,
    domain: Domain,
    /// Where a completion goes, if there is one.
    pub op: Op,
}

#[derive(Default)]
struct Parts(UnsafeCell<Structs>);

/// Everything that one piece of work may point to. It has one run of memory on each side.
#[derive(Default)]
struct Structs {
    work: fi_deferred_work,
    message: fi_op_msg,
    tagged: fi_op_tagged,
    rma: fi_op_rma,
    atomic: fi_op_atomic,
    fetch: fi_op_fetch_atomic,
    compare: fi_op_compare_atomic,
    count: fi_op_cntr,
    iov: Option<iovec>,
    remote_iov: fi_rma_iov,
    remote_ioc: fi_rma_ioc,
    /// For the operands, the results and the values to compare with.
    iocs: [fi_ioc; 3],
}

// SAFETY: only the provider touches them once they are queued.
unsafe impl Send for Parts {}
// SAFETY: likewise.
unsafe impl Sync for Parts {}

impl Domain {
    /// Has `transfer`, which is in host memory, start on `ep` when `trigger` reaches `threshold`.
    pub fn queue_transfer(
        &self,
        (trigger, threshold): (&Counter, u64),
        ep: &Endpoint,
        transfer: &Transfer,
        completion: Option<&Counter>,
    ) -> Result<Work> {
        let (parts, op) = (Arc::new(Parts::default()), Op::default());
        let cq = if transfer.verb == Verb::Recv { &ep.rx_cq } else { &ep.tx_cq };
        cq.track(&op, transfer.buffers().cloned().collect(), false);
        ep.handle.keep(parts.clone());
        // SAFETY: nobody else has them yet.
        let all = unsafe { &mut *parts.0.get() };
        let (ep, flags, context) = (ep.handle.raw(), transfer.flags, op.context());
        let (msg_iov, desc, addr) = (
            &raw const *all.iov.insert(transfer.buffer.iov()[0]),
            null_mut(),
            transfer.peer.unwrap_or(FI_ADDR_UNSPEC),
        );
        let pick = |send, receive| {
            if matches!(transfer.verb, Verb::Send | Verb::Write) { send } else { receive }
        };
        (all.work.op_type, all.work.op) = match (transfer.verb, transfer.tag) {
            (Verb::Send | Verb::Recv, None) => {
                all.message = fi_op_msg {
                    ep,
                    flags,
                    msg: fi_msg { msg_iov, desc, iov_count: 1, addr, context, data: 0 },
                };
                (pick(FI_OP_SEND, FI_OP_RECV), (&raw mut all.message).cast())
            }
            (Verb::Send | Verb::Recv, Some(tag)) => {
                let msg = fi_msg_tagged {
                    msg_iov,
                    iov_count: 1,
                    addr,
                    context,
                    tag,
                    ..Default::default()
                };
                all.tagged = fi_op_tagged { ep, flags, msg };
                (pick(FI_OP_TSEND, FI_OP_TRECV), (&raw mut all.tagged).cast())
            }
            (Verb::Write | Verb::Read, _) => {
                let window = transfer.windows[0];
                all.remote_iov = fi_rma_iov { addr: window.addr, len: window.len, key: window.key };
                let (rma_iov, rma_iov_count) = (&raw const all.remote_iov, 1);
                let msg = fi_msg_rma {
                    msg_iov,
                    desc,
                    iov_count: 1,
                    addr,
                    rma_iov,
                    rma_iov_count,
                    context,
                    data: 0,
                };
                all.rma = fi_op_rma { ep, flags, msg };
                (pick(FI_OP_WRITE, FI_OP_READ), (&raw mut all.rma).cast())
            }
            (Verb::Atomic { op, datatype, size }, _) => {
                let (window, count) = (transfer.windows[0], transfer.buffer.len() / size);
                all.remote_ioc = fi_rma_ioc { addr: window.addr, count, key: window.key };
                for (ioc, buffer) in all.iocs.iter_mut().zip(transfer.buffers()) {
                    *ioc = fi_ioc { addr: buffer.iov()[0].iov_base, count };
                }
                let (msg_iov, rma_iov) = (&raw const all.iocs[0], &raw const all.remote_ioc);
                let msg = fi_msg_atomic {
                    msg_iov,
                    desc,
                    iov_count: 1,
                    addr,
                    rma_iov,
                    rma_iov_count: 1,
                    datatype,
                    op,
                    context,
                    data: 0,
                };
                let fetch = fi_msg_fetch { msg_iov: &raw mut all.iocs[1], desc, iov_count: 1 };
                let compare =
                    fi_msg_compare { msg_iov: &raw const all.iocs[2], desc, iov_count: 1 };
                all.atomic = fi_op_atomic { ep, msg, flags };
                all.fetch = fi_op_fetch_atomic { ep, msg, fetch, flags };
                all.compare = fi_op_compare_atomic { ep, msg, fetch, compare, flags };
                match transfer.buffers().count() {
                    1 => (FI_OP_ATOMIC, (&raw mut all.atomic).cast()),
                    2 => (FI_OP_FETCH_ATOMIC, (&raw mut all.fetch).cast()),
                    _ => (FI_OP_COMPARE_ATOMIC, (&raw mut all.compare).cast()),
                }
            }
        };
        all.work.completion_cntr = completion.map_or(null_mut(), |counter| counter.0.raw());
        self.queue(parts, (trigger, threshold), op)
    }

    /// Has `counter` changed by `op_type` and `value` when `trigger` reaches `threshold`.
    pub fn queue_count(
        &self,
        (trigger, threshold): (&Counter, u64),
        counter: &Counter,
        op_type: fi_op_type,
        value: u64,
    ) -> Result<Work> {
        let parts = Arc::new(Parts::default());
        counter.0.keep(parts.clone());
        // SAFETY: nobody else has them yet.
        let all = unsafe { &mut *parts.0.get() };
        all.count = fi_op_cntr { cntr: counter.0.raw(), value };
        (all.work.op_type, all.work.op) = (op_type, (&raw mut all.count).cast());
        self.queue(parts, (trigger, threshold), Op::default())
    }

    /// Cancels the work that waits for `trigger`, or all work.
    pub fn flush_work(&self, trigger: Option<&Counter>) -> Result<()> {
        let mut work = trigger
            .map(|it| fi_deferred_work { triggering_cntr: it.0.raw(), ..Default::default() });
        // SAFETY: the command takes null or this struct.
        unsafe {
            self.handle.control(
                FI_FLUSH_WORK,
                work.as_mut().map_or(null_mut(), |it| (&raw mut *it).cast()),
            )
        }
    }

    fn queue(
        &self,
        parts: Arc<Parts>,
        (trigger, threshold): (&Counter, u64),
        op: Op,
    ) -> Result<Work> {
        // SAFETY: nobody else has the work yet, and all that it points to is kept.
        unsafe {
            let work = &raw mut (*parts.0.get()).work;
            ((*work).triggering_cntr, (*work).threshold) = (trigger.0.raw(), threshold);
            self.handle.control(FI_QUEUE_WORK, work.cast())?;
        }
        Ok(Work { parts, domain: self.clone(), op })
    }
}

impl Work {
    /// Takes it out of the queue.
    pub fn cancel(&self) -> Result<()> {
        // SAFETY: the command takes the work that was queued.
        unsafe {
            self.domain.handle.control(FI_CANCEL_WORK, (&raw mut (*self.parts.0.get()).work).cast())
        }
    }
}
