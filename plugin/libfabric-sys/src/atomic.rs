//! `rdma/fi_atomic.h`: arithmetic on a peer's memory.

use core::ffi::{c_int, c_void};

use crate::{fi_addr_t, fi_datatype, fi_ioc, fi_op, fi_rma_ioc, fid_ep};

constants! {
    /// A flag of `fi_query_atomic`.
    u64 { FI_FETCH_ATOMIC = 1 << 58, FI_COMPARE_ATOMIC = 1 << 59, }
}

structs! {
    /// The most elements in one operation, and the size of each.
    struct fi_atomic_attr { count: usize, size: usize, }

    /// An atomic operation, in full.
    struct fi_msg_atomic {
        msg_iov: *const fi_ioc, desc: *mut *mut c_void, iov_count: usize, addr: fi_addr_t,
        rma_iov: *const fi_rma_ioc, rma_iov_count: usize, datatype: fi_datatype, op: fi_op,
        context: *mut c_void, data: u64,
    }
}

tables! {
    /// Atomics: plain (`write`), fetching (`readwrite`) and comparing (`compwrite`).
    struct fi_ops_atomic {
        fn write(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
            peer: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype, op: fi_op,
            context: *mut c_void) -> isize;
        fn writev(ep: *mut fid_ep, iov: *const fi_ioc, desc: *mut *mut c_void, count: usize,
            peer: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype, op: fi_op,
            context: *mut c_void) -> isize;
        fn writemsg(ep: *mut fid_ep, msg: *const fi_msg_atomic, flags: u64) -> isize;
        fn inject(ep: *mut fid_ep, buf: *const c_void, count: usize,
            peer: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype, op: fi_op) -> isize;

        fn readwrite(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
            result: *mut c_void, result_desc: *mut c_void,
            peer: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype, op: fi_op,
            context: *mut c_void) -> isize;
        fn readwritev(ep: *mut fid_ep, iov: *const fi_ioc, desc: *mut *mut c_void, count: usize,
            result: *mut fi_ioc, result_desc: *mut *mut c_void, result_count: usize,
            peer: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype, op: fi_op,
            context: *mut c_void) -> isize;
        fn readwritemsg(ep: *mut fid_ep, msg: *const fi_msg_atomic,
            result: *mut fi_ioc, result_desc: *mut *mut c_void, result_count: usize,
            flags: u64) -> isize;

        fn compwrite(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
            compare: *const c_void, compare_desc: *mut c_void,
            result: *mut c_void, result_desc: *mut c_void,
            peer: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype, op: fi_op,
            context: *mut c_void) -> isize;
        fn compwritev(ep: *mut fid_ep, iov: *const fi_ioc, desc: *mut *mut c_void, count: usize,
            compare: *const fi_ioc, compare_desc: *mut *mut c_void, compare_count: usize,
            result: *mut fi_ioc, result_desc: *mut *mut c_void, result_count: usize,
            peer: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype, op: fi_op,
            context: *mut c_void) -> isize;
        fn compwritemsg(ep: *mut fid_ep, msg: *const fi_msg_atomic,
            compare: *const fi_ioc, compare_desc: *mut *mut c_void, compare_count: usize,
            result: *mut fi_ioc, result_desc: *mut *mut c_void, result_count: usize,
            flags: u64) -> isize;

        fn writevalid(ep: *mut fid_ep, datatype: fi_datatype, op: fi_op,
            count: *mut usize) -> c_int;
        fn readwritevalid(ep: *mut fid_ep, datatype: fi_datatype, op: fi_op,
            count: *mut usize) -> c_int;
        fn compwritevalid(ep: *mut fid_ep, datatype: fi_datatype, op: fi_op,
            count: *mut usize) -> c_int;
    }
}
