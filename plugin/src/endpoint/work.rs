//! The deferred work queue of a domain.

use std::ffi::{c_int, c_void};

use libfabric_sys::*;
use weft::Router;
use weft_fabric::CountChange;
use weft_fabric::handle::{Trigger, Work};

use super::state::Endpoint;
use super::trigger::{QueuedWork, counter_in};
use crate::boundary::{Errno, Result, given, refuse, require};
use crate::cntr::Cntr;
use crate::domain::Domain;
use crate::object::expect;

/// Answers `FI_QUEUE_WORK`, `FI_CANCEL_WORK` and `FI_FLUSH_WORK`.
///
/// # Safety
///
/// `argument` must be what fi_trigger(3) prescribes for `command`.
pub unsafe fn control(domain: &Domain, command: c_int, argument: *mut c_void) -> Result {
    domain.core.require_own()?;
    let work = argument.cast::<fi_deferred_work>();
    let known = |counter: usize| domain.triggers.lock().get(&counter).cloned();
    // SAFETY: the caller vouches for it.
    unsafe {
        match command {
            FI_QUEUE_WORK => queue(domain, given(work)?),
            FI_CANCEL_WORK => {
                let counter = known(given(work)?.triggering_cntr.addr()).ok_or(Errno(FI_ENOENT))?;
                Ok(counter.cancel_work(work.addr())?)
            }
            _ if work.is_null() => {
                let counters = domain.triggers.lock().clone();
                Ok(counters.values().try_for_each(|counter| counter.flush_work())?)
            }
            // The page does not say whether the counter is given as such, or in a piece of work.
            _ => {
                let counter = known(work.addr()).or_else(|| known((*work).triggering_cntr.addr()));
                Ok(counter.map_or(Ok(()), |counter| counter.flush_work())?)
            }
        }
    }
}

/// # Safety
///
/// What `work` points to must be valid as fi_trigger(3) says.
unsafe fn queue(domain: &Domain, work: &fi_deferred_work) -> Result {
    // SAFETY: the caller vouches for it.
    unsafe {
        let (triggering, _) = expect::<Cntr, _>(work.triggering_cntr)?;
        let parent = &triggering.parent;
        require(
            std::ptr::eq(&*parent.domain, domain),
            FI_EDOMAIN,
            "the counter is of another domain",
        )?;
        let completion = Some(work.completion_cntr).filter(|counter| !counter.is_null());
        let counter = completion.map(|counter| counter_in(parent, counter)).transpose()?;
        let trigger = Trigger {
            counter: triggering.counter.clone(),
            threshold: work.threshold,
            work: Some(Work { id: std::ptr::from_ref(work).addr(), counter }),
        };
        domain.triggers.lock().insert(work.triggering_cntr.addr(), triggering.counter.clone());
        let change = match work.op_type {
            FI_OP_CNTR_SET => CountChange::Set,
            FI_OP_CNTR_ADD => CountChange::Add,
            _ => return queue_transfer(domain, work, trigger),
        };
        require(completion.is_none(), FI_EINVAL, "work on a counter takes no completion_cntr")?;
        let &fi_op_cntr { cntr, value } = given(work.op.cast())?;
        Ok(trigger.change(&counter_in(parent, cntr)?, change(value))?)
    }
}

/// Makes the endpoint's own call, with `FI_TRIGGER`.
///
/// # Safety
///
/// As for [`queue`].
unsafe fn queue_transfer(
    domain: &Domain,
    work: &fi_deferred_work,
    trigger: Trigger<Router>,
) -> Result {
    macro_rules! call {
        ($op:ident: $type:ty => $table:ident.$slot:ident($($argument:expr),*)) => {{
            let $op: &$type = given(work.op.cast())?;
            let (endpoint, _) = expect::<Endpoint, _>($op.ep)?;
            let is_ours = std::ptr::eq(&*endpoint.parent.domain, domain);
            require(is_ours, FI_EDOMAIN, "the endpoint is of another domain")?;
            let (event_type, context, flags) = (QueuedWork::EVENT, $op.msg.context, $op.flags);
            let mut queued = QueuedWork { event_type, trigger: Some(trigger), context, flags };
            let mut msg = $op.msg;
            msg.context = (&raw mut queued).cast();
            let slot = (*(*$op.ep).$table).$slot.ok_or(Errno(FI_ENOSYS))?;
            slot($op.ep, &msg, $($argument,)* flags | FI_TRIGGER)
        }};
    }
    // SAFETY: the caller vouches for it, and the context is read only during the call.
    let returned = unsafe {
        match work.op_type {
            FI_OP_SEND => call!(op: fi_op_msg => msg.sendmsg()),
            FI_OP_RECV => call!(op: fi_op_msg => msg.recvmsg()),
            FI_OP_TSEND => call!(op: fi_op_tagged => tagged.sendmsg()),
            FI_OP_TRECV => call!(op: fi_op_tagged => tagged.recvmsg()),
            FI_OP_READ => call!(op: fi_op_rma => rma.readmsg()),
            FI_OP_WRITE => call!(op: fi_op_rma => rma.writemsg()),
            FI_OP_ATOMIC => call!(op: fi_op_atomic => atomic.writemsg()),
            FI_OP_FETCH_ATOMIC => call!(op: fi_op_fetch_atomic => atomic.readwritemsg(
                op.fetch.msg_iov, op.fetch.desc, op.fetch.iov_count
            )),
            FI_OP_COMPARE_ATOMIC => call!(op: fi_op_compare_atomic => atomic.compwritemsg(
                op.compare.msg_iov, op.compare.desc, op.compare.iov_count,
                op.fetch.msg_iov, op.fetch.desc, op.fetch.iov_count
            )),
            other => return Err(refuse(FI_ENOSYS, format!("op_type {other} is not supported"))),
        }
    };
    if returned == 0 { Ok(()) } else { Err(Errno(-returned as c_int)) }
}
