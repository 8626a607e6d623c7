//! `rdma/fi_collective.h`: operations on a group of peers.

use core::ffi::c_void;

use crate::{fi_addr_t, fi_atomic_attr, fi_collective_op, fi_datatype, fi_ioc, fi_op};

structs! {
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
