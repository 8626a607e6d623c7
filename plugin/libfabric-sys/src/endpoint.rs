//! `rdma/fi_endpoint.h`: endpoints, their options, and untagged messages.

use core::ffi::{c_int, c_void};

use crate::*;

constants! {
    /// The level of every endpoint option.
    c_int { FI_OPT_ENDPOINT = 0, }

    /// An endpoint option.
    c_int {
        FI_OPT_MIN_MULTI_RECV = 0, FI_OPT_CM_DATA_SIZE = 1, FI_OPT_BUFFERED_MIN = 2,
        FI_OPT_BUFFERED_LIMIT = 3, FI_OPT_SEND_BUF_SIZE = 4, FI_OPT_RECV_BUF_SIZE = 5,
        FI_OPT_TX_SIZE = 6, FI_OPT_RX_SIZE = 7, FI_OPT_FI_HMEM_P2P = 8, FI_OPT_XPU_TRIGGER = 9,
        FI_OPT_CUDA_API_PERMITTED = 10, FI_OPT_SHARED_MEMORY_PERMITTED = 11,
        FI_OPT_MAX_MSG_SIZE = 12, FI_OPT_MAX_TAGGED_SIZE = 13, FI_OPT_MAX_RMA_SIZE = 14,
        FI_OPT_MAX_ATOMIC_SIZE = 15, FI_OPT_INJECT_MSG_SIZE = 16, FI_OPT_INJECT_TAGGED_SIZE = 17,
        FI_OPT_INJECT_RMA_SIZE = 18, FI_OPT_INJECT_ATOMIC_SIZE = 19, FI_OPT_FIREWALL_ADDR = 20,
    }

    /// A value of `FI_OPT_FI_HMEM_P2P`.
    c_int {
        FI_HMEM_P2P_ENABLED = 0, FI_HMEM_P2P_REQUIRED = 1, FI_HMEM_P2P_PREFERRED = 2,
        FI_HMEM_P2P_DISABLED = 3,
    }
}

structs! {
    /// An untagged send or receive, in full.
    struct fi_msg {
        msg_iov: *const iovec, desc: *mut *mut c_void, iov_count: usize, addr: fi_addr_t,
        context: *mut c_void, data: u64,
    }
}
