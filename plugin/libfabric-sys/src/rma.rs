//! `rdma/fi_rma.h`: reading and writing a peer's memory.

use core::ffi::c_void;

use crate::{fi_addr_t, iovec};

structs! {
    /// A run of bytes in a peer's region.
    struct fi_rma_iov { addr: u64, len: usize, key: u64, }

    /// A run of atomic elements in a peer's region.
    struct fi_rma_ioc { addr: u64, count: usize, key: u64, }

    /// A read or write, in full.
    struct fi_msg_rma {
        msg_iov: *const iovec, desc: *mut *mut c_void, iov_count: usize, addr: fi_addr_t,
        rma_iov: *const fi_rma_iov, rma_iov_count: usize, context: *mut c_void, data: u64,
    }
}
