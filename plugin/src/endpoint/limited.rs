//! The tables of an endpoint whose size options have been lowered. Each call that transmits checks
//! its size and goes on to the usual table, so that other endpoints pay nothing for the check.

use std::ffi::c_int;

use libfabric_sys::*;
use weft_fabric::atomic::Datatype;

use super::message::{tagged_ops, untagged_ops};
use super::slots::{Context, Desc, In, Out};
use super::state::Endpoint;
use super::{atomic, rma};
use crate::boundary::{Result, array, given, posted, refuse};
use crate::names::{self, OPTIONS};
use crate::object::{body, table};

/// Has the endpoint's calls check their sizes from now on.
///
/// # Safety
///
/// `endpoint` must be open, and no other call on it under way.
pub unsafe fn install(endpoint: *mut fid_ep) {
    // SAFETY: the caller vouches for it.
    unsafe {
        ((*endpoint).msg, (*endpoint).tagged) = (table(&UNTAGGED), table(&TAGGED));
        ((*endpoint).rma, (*endpoint).atomic) = (table(&RMA), table(&ATOMIC));
    }
}

impl Endpoint {
    /// `options` are those for any operation and for an inject. No `flags` means the defaults.
    fn require_size(&self, options: &[c_int; 2], len: usize, flags: Option<u64>) -> Result {
        let is_inject = flags.unwrap_or(self.transmit.defaults()) & FI_INJECT != 0;
        let setup = self.setup()?;
        for &option in if is_inject { options } else { &options[..1] } {
            if let Some(limit) = setup.limits.get(&option).filter(|&&limit| len > limit) {
                let name = names::of_value(option, OPTIONS);
                return Err(refuse(FI_EMSGSIZE, format!("{len} bytes exceed {name}, {limit}")));
            }
        }
        Ok(())
    }
}

/// # Safety
///
/// `iov` must be null or valid for `count` elements.
unsafe fn iov_len(iov: *const iovec, count: usize) -> Result<usize> {
    // SAFETY: the caller vouches for it.
    Ok(unsafe { array(iov, count) }?.iter().fold(0, |sum, iov| sum.saturating_add(iov.iov_len)))
}

/// A read moves only as much as the shorter of its two sides holds.
///
/// # Safety
///
/// `msg` must be valid as fi_rma(3) says.
unsafe fn read_len(msg: &fi_msg_rma) -> Result<usize> {
    // SAFETY: the caller vouches for it.
    let (local, remote) =
        unsafe { (iov_len(msg.msg_iov, msg.iov_count)?, array(msg.rma_iov, msg.rma_iov_count)?) };
    Ok(local.min(remote.iter().fold(0, |sum, iov| sum.saturating_add(iov.len))))
}

/// # Safety
///
/// `ioc` must be null or valid for `count` elements.
unsafe fn ioc_len(ioc: *const fi_ioc, count: usize, datatype: fi_datatype) -> Result<usize> {
    // SAFETY: the caller vouches for it.
    let iocs = unsafe { array(ioc, count) }?;
    Ok(elements_len(iocs.iter().fold(0, |sum, ioc| sum.saturating_add(ioc.count)), datatype))
}

/// An unknown datatype is left for the usual table to refuse.
fn elements_len(count: usize, datatype: fi_datatype) -> usize {
    Datatype::from_number(datatype).map_or(0, |datatype| count.saturating_mul(datatype.size()))
}

/// Defines a table. Each slot gives its arguments after the endpoint, its size and its flags.
macro_rules! limited {
    (
        $table:ident: $type:ident = $usual:expr, $options:expr;
        $($slot:ident($($argument:ident: $kind:ty),*) => $len:expr, $flags:expr;)*
    ) => {
        static $table: $type = $type {
            $($slot: Some({
                unsafe extern "C" fn call(handle: *mut fid_ep, $($argument: $kind),*) -> isize {
                    // SAFETY: by the contract.
                    unsafe {
                        let endpoint: &Endpoint = body(handle);
                        let checked = posted(|| endpoint.require_size(&$options, $len, $flags));
                        match $usual.$slot {
                            Some(usual) if checked == 0 => usual(handle, $($argument),*),
                            _ => checked,
                        }
                    }
                }
                call
            }),)*
            ..$usual
        };
    };
}

type Iovs = *const iovec;
type Iocs = *const fi_ioc;
type Descs = *mut Desc;
const INJECT: Option<u64> = Some(FI_INJECT);
/// A read is never an inject.
const READ: Option<u64> = Some(0);

limited! {
    UNTAGGED: fi_ops_msg = untagged_ops::<false, false>(), [FI_OPT_MAX_MSG_SIZE, FI_OPT_INJECT_MSG_SIZE];
    send(start: In, len: usize, desc: Desc, to: fi_addr_t, context: Context) => len, None;
    sendv(iov: Iovs, desc: Descs, count: usize, to: fi_addr_t, context: Context)
        => iov_len(iov, count)?, None;
    sendmsg(msg: *const fi_msg, flags: u64)
        => iov_len(given(msg)?.msg_iov, given(msg)?.iov_count)?, Some(flags);
    inject(start: In, len: usize, to: fi_addr_t) => len, INJECT;
    senddata(start: In, len: usize, desc: Desc, data: u64, to: fi_addr_t, context: Context)
        => len, None;
    injectdata(start: In, len: usize, data: u64, to: fi_addr_t) => len, INJECT;
}

limited! {
    TAGGED: fi_ops_tagged = tagged_ops::<false, false>(),
        [FI_OPT_MAX_TAGGED_SIZE, FI_OPT_INJECT_TAGGED_SIZE];
    send(start: In, len: usize, desc: Desc, to: fi_addr_t, tag: u64, context: Context) => len, None;
    sendv(iov: Iovs, desc: Descs, count: usize, to: fi_addr_t, tag: u64, context: Context)
        => iov_len(iov, count)?, None;
    sendmsg(msg: *const fi_msg_tagged, flags: u64)
        => iov_len(given(msg)?.msg_iov, given(msg)?.iov_count)?, Some(flags);
    inject(start: In, len: usize, to: fi_addr_t, tag: u64) => len, INJECT;
    senddata(
        start: In, len: usize, desc: Desc, data: u64, to: fi_addr_t, tag: u64, context: Context
    ) => len, None;
    injectdata(start: In, len: usize, data: u64, to: fi_addr_t, tag: u64) => len, INJECT;
}

limited! {
    RMA: fi_ops_rma = rma::OPS, [FI_OPT_MAX_RMA_SIZE, FI_OPT_INJECT_RMA_SIZE];
    read(
        start: Out, len: usize, desc: Desc, from: fi_addr_t, address: u64, key: u64,
        context: Context
    ) => len, READ;
    readv(
        iov: Iovs, desc: Descs, count: usize, from: fi_addr_t, address: u64, key: u64,
        context: Context
    ) => iov_len(iov, count)?, READ;
    readmsg(msg: *const fi_msg_rma, flags: u64)
        => read_len(given(msg)?)?, READ;
    write(
        start: In, len: usize, desc: Desc, to: fi_addr_t, address: u64, key: u64, context: Context
    ) => len, None;
    writev(
        iov: Iovs, desc: Descs, count: usize, to: fi_addr_t, address: u64, key: u64,
        context: Context
    ) => iov_len(iov, count)?, None;
    writemsg(msg: *const fi_msg_rma, flags: u64)
        => iov_len(given(msg)?.msg_iov, given(msg)?.iov_count)?, Some(flags);
    inject(start: In, len: usize, to: fi_addr_t, address: u64, key: u64) => len, INJECT;
    writedata(
        start: In, len: usize, desc: Desc, data: u64, to: fi_addr_t, address: u64, key: u64,
        context: Context
    ) => len, None;
    injectdata(start: In, len: usize, data: u64, to: fi_addr_t, address: u64, key: u64)
        => len, INJECT;
}

// An atomic that fetches is measured by its results, since `FI_ATOMIC_READ` has no operands.
limited! {
    ATOMIC: fi_ops_atomic = atomic::OPS, [FI_OPT_MAX_ATOMIC_SIZE, FI_OPT_INJECT_ATOMIC_SIZE];
    write(
        start: In, count: usize, desc: Desc,
        to: fi_addr_t, address: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Context
    ) => elements_len(count, datatype), None;
    writev(
        ioc: Iocs, desc: Descs, count: usize,
        to: fi_addr_t, address: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Context
    ) => ioc_len(ioc, count, datatype)?, None;
    writemsg(msg: *const fi_msg_atomic, flags: u64)
        => ioc_len(given(msg)?.msg_iov, given(msg)?.iov_count, given(msg)?.datatype)?, Some(flags);
    inject(
        start: In, count: usize,
        to: fi_addr_t, address: u64, key: u64, datatype: fi_datatype, op: fi_op
    ) => elements_len(count, datatype), INJECT;
    readwrite(
        start: In, count: usize, desc: Desc, result: Out, result_desc: Desc,
        to: fi_addr_t, address: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Context
    ) => elements_len(count, datatype), None;
    readwritev(
        ioc: Iocs, desc: Descs, count: usize,
        result: *mut fi_ioc, result_desc: Descs, result_count: usize,
        to: fi_addr_t, address: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Context
    ) => ioc_len(result, result_count, datatype)?, None;
    readwritemsg(
        msg: *const fi_msg_atomic,
        result: *mut fi_ioc, result_desc: Descs, result_count: usize, flags: u64
    ) => ioc_len(result, result_count, given(msg)?.datatype)?, Some(flags);
    compwrite(
        start: In, count: usize, desc: Desc, compare: In, compare_desc: Desc,
        result: Out, result_desc: Desc,
        to: fi_addr_t, address: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Context
    ) => elements_len(count, datatype), None;
    compwritev(
        ioc: Iocs, desc: Descs, count: usize,
        compare: Iocs, compare_desc: Descs, compare_count: usize,
        result: *mut fi_ioc, result_desc: Descs, result_count: usize,
        to: fi_addr_t, address: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Context
    ) => ioc_len(result, result_count, datatype)?, None;
    compwritemsg(
        msg: *const fi_msg_atomic, compare: Iocs, compare_desc: Descs, compare_count: usize,
        result: *mut fi_ioc, result_desc: Descs, result_count: usize, flags: u64
    ) => ioc_len(result, result_count, given(msg)?.datatype)?, Some(flags);
}
