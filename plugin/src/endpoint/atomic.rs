//! `fi_ops_atomic` and `fi_query_atomic`.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::slice;

use arrayvec::ArrayVec;

use libfabric_sys::*;
use weft_fabric::atomic::{ATOMIC_LIMIT, Atomic, Datatype, Op};
use weft_fabric::transport::SmallAction;
use weft_fabric::{Action, Addr, AtomicTask, Buffer, RmaIov, Task};

use super::buffer::{Local, Vectored};
use super::flags::UPDATE;
use super::slots::{Context, Desc, In, Out, slots};
use super::state::Endpoint;
use crate::boundary::{Errno, Result, array, forbid_flags, given, put, require, status};
use crate::names::OPERATION_FLAGS;
use crate::object::body;

/// The most bytes of operands that are posted without an allocation. It is the widest datatype.
const SHORT_RUN: usize = 32;

/// Elements in the caller's memory: iocs, their descriptors, and how many iocs there are.
#[derive(Clone, Copy)]
struct Elements(*const fi_ioc, *const Desc, usize);

/// The three families of calls, with the arrays that each adds.
#[derive(Clone, Copy)]
enum Family {
    Plain,
    Fetch { result: Elements },
    Compare { compare: Elements, result: Elements },
}

/// All of a call but its arrays, for the forms that name a single remote range.
struct Target {
    to: fi_addr_t,
    address: u64,
    key: u64,
    datatype: fi_datatype,
    op: fi_op,
    context: Context,
}

fn defined(datatype: fi_datatype, number: fi_op, fetches: bool, compares: bool) -> Result<Atomic> {
    let op = Op::from_number(number).filter(|op| op.compares() == compares);
    let atomic = op.and_then(|op| Atomic::new(Datatype::from_number(datatype)?, op, fetches));
    atomic.ok_or_else(|| {
        // MPICH asks about every pair as it starts.
        log::info!("this family of atomics does not define op {number} on datatype {datatype}");
        Errno(FI_EOPNOTSUPP)
    })
}

fn ioc(start: In, count: usize) -> fi_ioc {
    fi_ioc { addr: start.cast_mut(), count }
}

impl Endpoint {
    /// # Safety
    ///
    /// The arguments must be valid as fi_atomic(3) says.
    #[inline(always)]
    unsafe fn atomic_described(&self, msg: &fi_msg_atomic, family: Family, flags: u64) -> Result {
        let (result, compare) = match family {
            Family::Plain => (None, None),
            Family::Fetch { result } => (Some(result), None),
            Family::Compare { compare, result } => (Some(result), Some(compare)),
        };
        let atomic = defined(msg.datatype, msg.op, result.is_some(), compare.is_some())?;
        let operands =
            (atomic.op() != Op::Read).then_some(Elements(msg.msg_iov, msg.desc, msg.iov_count));
        let arrays = [operands, compare, result];
        // SAFETY: the caller vouches for it.
        unsafe {
            match self.try_small_atomic(msg, atomic, arrays, flags) {
                Some(true) => Ok(()),
                _ => self.post_atomic(msg, atomic, arrays, flags),
            }
        }
    }

    /// `None` unless each array is one short run of host memory.
    ///
    /// # Safety
    ///
    /// As for [`Self::atomic_described`].
    #[inline(always)]
    unsafe fn try_small_atomic(
        &self,
        msg: &fi_msg_atomic,
        atomic: Atomic,
        [operands, compare, result]: [Option<Elements>; 3],
        flags: u64,
    ) -> Option<bool> {
        let size = atomic.datatype().size();
        // SAFETY: the caller vouches for the arrays.
        unsafe {
            let remote = msg.rma_iov.as_ref().filter(|_| msg.rma_iov_count == 1)?;
            let rma_iov = RmaIov::new(remote.addr, remote.count.checked_mul(size)?, remote.key);
            let (start, len) = self.short_run(operands, size)?;
            let (mut operands, mut joined) =
                (slice::from_raw_parts(start, len), ArrayVec::<u8, { 2 * SHORT_RUN }>::new());
            if compare.is_some() {
                let (start, _) = self.short_run(compare, size).filter(|run| run.1 == len)?;
                joined.try_extend_from_slice(operands).ok()?;
                joined.try_extend_from_slice(slice::from_raw_parts(start, len)).ok()?;
                operands = &joined;
            }
            let (start, len) = self.short_run(result, size)?;
            let data = (flags & FI_REMOTE_CQ_DATA != 0).then_some(msg.data);
            let (action, result) =
                (SmallAction::Atomic { atomic, operands, data }, Buffer::host(start, len));
            Some(self.try_small(action, (msg.addr, rma_iov), result, flags, msg.context))
        }
    }

    /// The start and length in bytes of elements of `size`, if they are one short run of host memory.
    ///
    /// # Safety
    ///
    /// As for [`Self::atomic_described`].
    #[inline(always)]
    unsafe fn short_run(
        &self,
        elements: Option<Elements>,
        size: usize,
    ) -> Option<(*const u8, usize)> {
        let Some(Elements(iocs, descriptors, count)) = elements else {
            return Some((std::ptr::dangling(), 0));
        };
        // SAFETY: the caller vouches for the arrays.
        unsafe {
            let ioc = iocs.as_ref().filter(|_| count == 1)?;
            let iov = iovec { iov_base: ioc.addr, iov_len: ioc.count.checked_mul(size)? };
            Vectored(&iov, descriptors, 1).host(self.memory, SHORT_RUN)
        }
    }

    /// # Safety
    ///
    /// As for [`Self::atomic_described`].
    #[inline(never)]
    unsafe fn post_atomic(
        &self,
        msg: &fi_msg_atomic,
        atomic: Atomic,
        [operands, compare, result]: [Option<Elements>; 3],
        flags: u64,
    ) -> Result {
        let bytes = |count: usize| count.saturating_mul(atomic.datatype().size());
        // SAFETY: the caller vouches for the arrays.
        let buffer = |elements: Option<Elements>| unsafe {
            let Some(Elements(iocs, descriptors, count)) = elements else {
                return Ok(Buffer::default());
            };
            let runs =
                array(iocs, count)?.iter().map(|ioc| (ioc.addr.cast_const(), bytes(ioc.count)));
            self.memory.gather(runs, descriptors)
        };
        let (operands, compare, result) = (buffer(operands)?, buffer(compare)?, buffer(result)?);
        // SAFETY: the caller vouches for it.
        let remote = unsafe { array(msg.rma_iov, msg.rma_iov_count) }?;
        let rma_iovs =
            remote.iter().map(|ioc| RmaIov::new(ioc.addr, bytes(ioc.count), ioc.key)).collect();

        let data = (flags & FI_REMOTE_CQ_DATA != 0).then_some(msg.data);
        if flags & FI_TRIGGER != 0 {
            let to = Addr(msg.addr);
            let task = |context, flags| {
                let task = AtomicTask {
                    to,
                    rma_iovs,
                    atomic,
                    operands,
                    compare,
                    result,
                    data,
                    context,
                    flags,
                };
                Task::Atomic(task.into())
            };
            // SAFETY: the caller vouches for the context.
            return unsafe { self.defer((flags, UPDATE), msg.context, task) };
        }
        let operands =
            self.core_for(flags, UPDATE)?.gather_operands(atomic, &operands, &compare)?;
        let action = Action::Atomic { rma_iovs, atomic, operands, data };
        // SAFETY: the context is not read.
        unsafe { self.post(action, result, msg.addr, flags, msg.context) }
    }

    /// # Safety
    ///
    /// As for [`Self::atomic_described`].
    #[inline(always)]
    unsafe fn atomic(
        &self,
        operands: Elements,
        family: Family,
        target: Target,
        flags: u64,
    ) -> Result {
        let Elements(msg_iov, desc, iov_count) = operands;
        // A read has no operands, so its results tell how many elements there are.
        let Elements(counted, _, iocs) = match family {
            Family::Fetch { result } if target.op == FI_ATOMIC_READ => result,
            _ => operands,
        };
        // SAFETY: the caller vouches for the arrays.
        unsafe {
            let count =
                array(counted, iocs)?.iter().fold(0usize, |sum, ioc| sum.saturating_add(ioc.count));
            let remote = fi_rma_ioc { addr: target.address, count, key: target.key };
            let Target { to: addr, datatype, op, context, .. } = target;
            let msg = fi_msg_atomic {
                msg_iov,
                desc: desc.cast_mut(),
                iov_count,
                addr,
                rma_iov: &remote,
                rma_iov_count: 1,
                datatype,
                op,
                context,
                data: 0,
            };
            self.atomic_described(&msg, family, flags)
        }
    }
}

pub static OPS: fi_ops_atomic = fi_ops_atomic {
    size: size_of::<fi_ops_atomic>(),
    write: Some(write),
    writev: Some(writev),
    writemsg: Some(writemsg),
    inject: Some(inject),
    readwrite: Some(readwrite),
    readwritev: Some(readwritev),
    readwritemsg: Some(readwritemsg),
    compwrite: Some(compwrite),
    compwritev: Some(compwritev),
    compwritemsg: Some(compwritemsg),
    writevalid: Some(valid::<false, false>),
    readwritevalid: Some(valid::<true, false>),
    compwritevalid: Some(valid::<true, true>),
};

slots! {
    fn write(
        ep, start: In, count: usize, desc: Desc,
        to: fi_addr_t, address: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Context,
    ) {
        let target = Target { to, address, key, datatype, op, context };
        ep.atomic(Elements(&ioc(start, count), &desc, 1), Family::Plain, target, ep.transmit.implied())
    }

    fn writev(
        ep, iov: *const fi_ioc, desc: *mut Desc, count: usize,
        to: fi_addr_t, address: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Context,
    ) {
        let target = Target { to, address, key, datatype, op, context };
        ep.atomic(Elements(iov, desc, count), Family::Plain, target, ep.transmit.implied())
    }

    fn writemsg(ep, msg: *const fi_msg_atomic, flags: u64) {
        ep.atomic_described(given(msg)?, Family::Plain, ep.transmit.given(flags))
    }

    fn inject(
        ep, start: In, count: usize,
        to: fi_addr_t, address: u64, key: u64, datatype: fi_datatype, op: fi_op,
    ) {
        let target = Target { to, address, key, datatype, op, context: null_mut() };
        ep.atomic(Elements(&ioc(start, count), null_mut(), 1), Family::Plain, target, FI_INJECT)
    }

    fn readwrite(
        ep, start: In, count: usize, desc: Desc, result: Out, result_desc: Desc,
        to: fi_addr_t, address: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Context,
    ) {
        let (operands, result) = (ioc(start, count), ioc(result, count));
        let family = Family::Fetch { result: Elements(&result, &result_desc, 1) };
        let target = Target { to, address, key, datatype, op, context };
        ep.atomic(Elements(&operands, &desc, 1), family, target, ep.transmit.implied())
    }

    fn readwritev(
        ep, iov: *const fi_ioc, desc: *mut Desc, count: usize,
        result: *mut fi_ioc, result_desc: *mut Desc, result_count: usize,
        to: fi_addr_t, address: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Context,
    ) {
        let family = Family::Fetch { result: Elements(result, result_desc, result_count) };
        let target = Target { to, address, key, datatype, op, context };
        ep.atomic(Elements(iov, desc, count), family, target, ep.transmit.implied())
    }

    fn readwritemsg(
        ep, msg: *const fi_msg_atomic,
        result: *mut fi_ioc, result_desc: *mut Desc, result_count: usize, flags: u64,
    ) {
        let family = Family::Fetch { result: Elements(result, result_desc, result_count) };
        ep.atomic_described(given(msg)?, family, ep.transmit.given(flags))
    }

    fn compwrite(
        ep, start: In, count: usize, desc: Desc, compare: In, compare_desc: Desc,
        result: Out, result_desc: Desc,
        to: fi_addr_t, address: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Context,
    ) {
        let [operands, compare, result] = [start, compare, result].map(|start| ioc(start, count));
        let compare = Elements(&compare, &compare_desc, 1);
        let family = Family::Compare { compare, result: Elements(&result, &result_desc, 1) };
        let target = Target { to, address, key, datatype, op, context };
        ep.atomic(Elements(&operands, &desc, 1), family, target, ep.transmit.implied())
    }

    fn compwritev(
        ep, iov: *const fi_ioc, desc: *mut Desc, count: usize,
        compare: *const fi_ioc, compare_desc: *mut Desc, compare_count: usize,
        result: *mut fi_ioc, result_desc: *mut Desc, result_count: usize,
        to: fi_addr_t, address: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Context,
    ) {
        let compare = Elements(compare, compare_desc, compare_count);
        let family = Family::Compare { compare, result: Elements(result, result_desc, result_count) };
        let target = Target { to, address, key, datatype, op, context };
        ep.atomic(Elements(iov, desc, count), family, target, ep.transmit.implied())
    }

    fn compwritemsg(
        ep, msg: *const fi_msg_atomic,
        compare: *const fi_ioc, compare_desc: *mut Desc, compare_count: usize,
        result: *mut fi_ioc, result_desc: *mut Desc, result_count: usize, flags: u64,
    ) {
        let compare = Elements(compare, compare_desc, compare_count);
        let family = Family::Compare { compare, result: Elements(result, result_desc, result_count) };
        ep.atomic_described(given(msg)?, family, ep.transmit.given(flags))
    }
}

/// What one call can carry, if its target is at most `max_len` bytes.
fn limits(atomic: Atomic, max_len: usize) -> Result<fi_atomic_attr> {
    let size = atomic.datatype().size();
    require(size <= max_len, FI_EOPNOTSUPP, "one element exceeds FI_OPT_MAX_ATOMIC_SIZE")?;
    Ok(fi_atomic_attr { count: max_len / size, size })
}

unsafe extern "C" fn valid<const FETCHES: bool, const COMPARES: bool>(
    endpoint: *mut fid_ep,
    datatype: fi_datatype,
    op: fi_op,
    count: *mut usize,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let endpoint: &Endpoint = body(endpoint);
        let atomic = defined(datatype, op, FETCHES, COMPARES)?;
        let lowered = endpoint.setup()?.limits.get(&FI_OPT_MAX_ATOMIC_SIZE).copied();
        put(count, limits(atomic, lowered.unwrap_or(ATOMIC_LIMIT))?.count)
    })
}

pub unsafe extern "C" fn query(
    _domain: *mut fid_domain,
    datatype: fi_datatype,
    op: fi_op,
    out: *mut fi_atomic_attr,
    flags: u64,
) -> c_int {
    status(|| {
        let families = FI_FETCH_ATOMIC | FI_COMPARE_ATOMIC;
        let unknown = flags & !(families | FI_TAGGED);
        forbid_flags(unknown, FI_EBADFLAGS, "fi_query_atomic", OPERATION_FLAGS)?;
        let both = "fi_query_atomic takes FI_FETCH_ATOMIC or FI_COMPARE_ATOMIC, but not both";
        require(flags & families != families, FI_EBADFLAGS, both)?;
        require(flags & FI_TAGGED == 0, FI_EOPNOTSUPP, "atomics with FI_TAGGED are not supported")?;
        let atomic = defined(datatype, op, flags != 0, flags == FI_COMPARE_ATOMIC)?;
        // SAFETY: by the contract.
        unsafe { put(out, limits(atomic, ATOMIC_LIMIT)?) }
    })
}
