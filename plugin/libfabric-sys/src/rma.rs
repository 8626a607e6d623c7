//! `rdma/fi_rma.h`: reading and writing a peer's memory.

use core::ffi::c_void;

use crate::{fi_addr_t, fid_ep, iovec};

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

tables! {
    /// Reads and writes.
    struct fi_ops_rma {
        fn read(ep: *mut fid_ep, buf: *mut c_void, len: usize, desc: *mut c_void, peer: fi_addr_t,
            addr: u64, key: u64, context: *mut c_void) -> isize;
        fn readv(ep: *mut fid_ep, iov: *const iovec, desc: *mut *mut c_void, count: usize,
            peer: fi_addr_t, addr: u64, key: u64, context: *mut c_void) -> isize;
        fn readmsg(ep: *mut fid_ep, msg: *const fi_msg_rma, flags: u64) -> isize;
        fn write(ep: *mut fid_ep, buf: *const c_void, len: usize, desc: *mut c_void,
            peer: fi_addr_t, addr: u64, key: u64, context: *mut c_void) -> isize;
        fn writev(ep: *mut fid_ep, iov: *const iovec, desc: *mut *mut c_void, count: usize,
            peer: fi_addr_t, addr: u64, key: u64, context: *mut c_void) -> isize;
        fn writemsg(ep: *mut fid_ep, msg: *const fi_msg_rma, flags: u64) -> isize;
        fn inject(ep: *mut fid_ep, buf: *const c_void, len: usize, peer: fi_addr_t, addr: u64,
            key: u64) -> isize;
        fn writedata(ep: *mut fid_ep, buf: *const c_void, len: usize, desc: *mut c_void, data: u64,
            peer: fi_addr_t, addr: u64, key: u64, context: *mut c_void) -> isize;
        fn injectdata(ep: *mut fid_ep, buf: *const c_void, len: usize, data: u64, peer: fi_addr_t,
            addr: u64, key: u64) -> isize;
    }
}
