//! `rdma/fi_atomic.h`: arithmetic on a peer's memory.

use core::ffi::c_void;

use crate::{fi_addr_t, fi_datatype, fi_ioc, fi_op, fi_rma_ioc};

constants! {
    /// A flag of `fi_query_atomic`.
    u64 { FI_FETCH_ATOMIC = 1 << 58, FI_COMPARE_ATOMIC = 1 << 59, }
}

structs! {
    /// The most elements in one operation, and the size of each.
    struct fi_atomic_attr { count: usize, size: usize, }

    /// Where the results of a deferred atomic go.
    struct fi_msg_fetch { msg_iov: *mut fi_ioc, desc: *mut *mut c_void, iov_count: usize, }

    /// What it compares with.
    struct fi_msg_compare { msg_iov: *const fi_ioc, desc: *mut *mut c_void, iov_count: usize, }

    /// An atomic operation, in full.
    struct fi_msg_atomic {
        msg_iov: *const fi_ioc, desc: *mut *mut c_void, iov_count: usize, addr: fi_addr_t,
        rma_iov: *const fi_rma_ioc, rma_iov_count: usize, datatype: fi_datatype, op: fi_op,
        context: *mut c_void, data: u64,
    }
}
