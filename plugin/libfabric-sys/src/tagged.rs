//! `rdma/fi_tagged.h`: messages matched by tag.

use core::ffi::c_void;

use crate::{fi_addr_t, iovec};

structs! {
    /// A tagged send or receive, in full.
    struct fi_msg_tagged {
        msg_iov: *const iovec, desc: *mut *mut c_void, iov_count: usize, addr: fi_addr_t,
        tag: u64, ignore: u64, context: *mut c_void, data: u64,
    }
}
