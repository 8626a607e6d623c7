//! `rdma/fi_collective.h`: operations on a group of peers.

use core::ffi::{c_int, c_void};

use crate::{fi_addr_t, fi_atomic_attr, fi_collective_op, fi_datatype, fi_ioc, fi_op, fid, fid_ep};

structs! {
    /// A subset of an address vector.
    struct fid_av_set { fid: fid, ops: *mut fi_ops_av_set, }

    /// The question and answer of `fi_query_collective`.
    struct fi_collective_attr {
        op: fi_op, datatype: fi_datatype, datatype_attr: fi_atomic_attr, max_members: usize,
            mode: u64,
    }

    /// A collective operation, in full.
    struct fi_msg_collective {
        msg_iov: *const fi_ioc, desc: *mut *mut c_void, iov_count: usize,
        coll_addr: fi_addr_t, root_addr: fi_addr_t,
        coll: fi_collective_op, datatype: fi_datatype, op: fi_op, context: *mut c_void,
    }
}

tables! {
    /// What a subset of an address vector can do.
    struct fi_ops_av_set {
        fn set_union(set: *mut fid_av_set, other: *const fid_av_set) -> c_int;
        fn intersect(set: *mut fid_av_set, other: *const fid_av_set) -> c_int;
        fn diff(set: *mut fid_av_set, other: *const fid_av_set) -> c_int;
        fn insert(set: *mut fid_av_set, peer: fi_addr_t) -> c_int;
        fn remove(set: *mut fid_av_set, peer: fi_addr_t) -> c_int;
        fn addr(set: *mut fid_av_set, group: *mut fi_addr_t) -> c_int;
    }

    /// Collective operations.
    struct fi_ops_collective {
        fn barrier(ep: *mut fid_ep, group: fi_addr_t, context: *mut c_void) -> isize;
        fn broadcast(ep: *mut fid_ep, buf: *mut c_void, count: usize, desc: *mut c_void,
            group: fi_addr_t, root: fi_addr_t, datatype: fi_datatype, flags: u64,
            context: *mut c_void) -> isize;
        fn alltoall(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
            result: *mut c_void, result_desc: *mut c_void, group: fi_addr_t,
            datatype: fi_datatype, flags: u64, context: *mut c_void) -> isize;
        fn allreduce(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
            result: *mut c_void, result_desc: *mut c_void, group: fi_addr_t,
            datatype: fi_datatype, op: fi_op, flags: u64, context: *mut c_void) -> isize;
        fn allgather(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
            result: *mut c_void, result_desc: *mut c_void, group: fi_addr_t,
            datatype: fi_datatype, flags: u64, context: *mut c_void) -> isize;
        fn reduce_scatter(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
            result: *mut c_void, result_desc: *mut c_void, group: fi_addr_t,
            datatype: fi_datatype, op: fi_op, flags: u64, context: *mut c_void) -> isize;
        fn reduce(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
            result: *mut c_void, result_desc: *mut c_void, group: fi_addr_t, root: fi_addr_t,
            datatype: fi_datatype, op: fi_op, flags: u64, context: *mut c_void) -> isize;
        fn scatter(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
            result: *mut c_void, result_desc: *mut c_void, group: fi_addr_t, root: fi_addr_t,
            datatype: fi_datatype, flags: u64, context: *mut c_void) -> isize;
        fn gather(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
            result: *mut c_void, result_desc: *mut c_void, group: fi_addr_t, root: fi_addr_t,
            datatype: fi_datatype, flags: u64, context: *mut c_void) -> isize;
        fn msg(ep: *mut fid_ep, msg: *const fi_msg_collective, result: *mut fi_ioc,
            result_desc: *mut *mut c_void, result_count: usize, flags: u64) -> isize;
        fn barrier2(ep: *mut fid_ep, group: fi_addr_t, flags: u64, context: *mut c_void) -> isize;
    }
}
