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
    /// An endpoint.
    struct fid_ep {
        fid: fid, ops: *mut fi_ops_ep, cm: *mut fi_ops_cm, msg: *mut fi_ops_msg,
        rma: *mut fi_ops_rma, tagged: *mut fi_ops_tagged, atomic: *mut fi_ops_atomic,
        collective: *mut fi_ops_collective,
    }

    /// An endpoint that listens for connections.
    struct fid_pep { fid: fid, ops: *mut fi_ops_ep, cm: *mut fi_ops_cm, }

    /// A transmit context that endpoints share.
    struct fid_stx { fid: fid, ops: *mut fi_ops_ep, }

    /// An untagged send or receive, in full.
    struct fi_msg {
        msg_iov: *const iovec, desc: *mut *mut c_void, iov_count: usize, addr: fi_addr_t,
        context: *mut c_void, data: u64,
    }
}

tables! {
    /// What an endpoint can do besides moving data.
    struct fi_ops_ep {
        fn cancel(ep: fid_t, context: *mut c_void) -> isize;
        fn getopt(ep: fid_t, level: c_int, name: c_int, value: *mut c_void,
            len: *mut usize) -> c_int;
        fn setopt(ep: fid_t, level: c_int, name: c_int, value: *const c_void, len: usize) -> c_int;
        fn tx_ctx(ep: *mut fid_ep, index: c_int, attr: *mut fi_tx_attr, tx: *mut *mut fid_ep,
            context: *mut c_void) -> c_int;
        fn rx_ctx(ep: *mut fid_ep, index: c_int, attr: *mut fi_rx_attr, rx: *mut *mut fid_ep,
            context: *mut c_void) -> c_int;
        fn rx_size_left(ep: *mut fid_ep) -> isize;
        fn tx_size_left(ep: *mut fid_ep) -> isize;
    }

    /// Untagged messages.
    struct fi_ops_msg {
        fn recv(ep: *mut fid_ep, buf: *mut c_void, len: usize, desc: *mut c_void, peer: fi_addr_t,
            context: *mut c_void) -> isize;
        fn recvv(ep: *mut fid_ep, iov: *const iovec, desc: *mut *mut c_void, count: usize,
            peer: fi_addr_t, context: *mut c_void) -> isize;
        fn recvmsg(ep: *mut fid_ep, msg: *const fi_msg, flags: u64) -> isize;
        fn send(ep: *mut fid_ep, buf: *const c_void, len: usize, desc: *mut c_void, peer: fi_addr_t,
            context: *mut c_void) -> isize;
        fn sendv(ep: *mut fid_ep, iov: *const iovec, desc: *mut *mut c_void, count: usize,
            peer: fi_addr_t, context: *mut c_void) -> isize;
        fn sendmsg(ep: *mut fid_ep, msg: *const fi_msg, flags: u64) -> isize;
        fn inject(ep: *mut fid_ep, buf: *const c_void, len: usize, peer: fi_addr_t) -> isize;
        fn senddata(ep: *mut fid_ep, buf: *const c_void, len: usize, desc: *mut c_void, data: u64,
            peer: fi_addr_t, context: *mut c_void) -> isize;
        fn injectdata(ep: *mut fid_ep, buf: *const c_void, len: usize, data: u64,
            peer: fi_addr_t) -> isize;
    }
}
