//! `rdma/fi_eq.h`: event queues, completion queues, counters, and waiting for them.

use core::ffi::{c_char, c_int, c_void};

use crate::{fi_addr_t, fid, fid_t};

/// What a sleeper waits on.
pub type fi_wait_obj = u32;
/// The layout of a completion.
pub type fi_cq_format = u32;
/// What ends a wait on a completion queue.
pub type fi_cq_wait_cond = u32;
/// What a counter counts.
pub type fi_cntr_events = u32;

constants! {
    /// A kind of wait object.
    fi_wait_obj {
        FI_WAIT_NONE = 0, FI_WAIT_UNSPEC = 1, FI_WAIT_SET = 2, FI_WAIT_FD = 3,
        FI_WAIT_MUTEX_COND = 4, FI_WAIT_YIELD = 5, FI_WAIT_POLLFD = 6,
    }

    /// A kind of event.
    u32 {
        FI_NOTIFY = 0, FI_CONNREQ = 1, FI_CONNECTED = 2, FI_SHUTDOWN = 3, FI_MR_COMPLETE = 4,
        FI_AV_COMPLETE = 5, FI_JOIN_COMPLETE = 6,
    }

    /// A layout of completions.
    fi_cq_format {
        FI_CQ_FORMAT_UNSPEC = 0, FI_CQ_FORMAT_CONTEXT = 1, FI_CQ_FORMAT_MSG = 2,
        FI_CQ_FORMAT_DATA = 3, FI_CQ_FORMAT_TAGGED = 4,
    }

    /// A condition that ends a wait.
    fi_cq_wait_cond { FI_CQ_COND_NONE = 0, FI_CQ_COND_THRESHOLD = 1, }

    /// A thing to count.
    fi_cntr_events { FI_CNTR_EVENTS_COMP = 0, FI_CNTR_EVENTS_BYTES = 1, }
}

structs! {
    /// A wait set.
    struct fid_wait { fid: fid, ops: *mut fi_ops_wait, }

    /// How to open a wait set.
    struct fi_wait_attr { wait_obj: fi_wait_obj, flags: u64, }

    /// The wait object of `FI_WAIT_POLLFD`.
    struct fi_wait_pollfd { change_index: u64, nfds: usize, fd: *mut libc::pollfd, }

    /// A poll set.
    struct fid_poll { fid: fid, ops: *mut fi_ops_poll, }

    /// How to open a poll set.
    struct fi_poll_attr { flags: u64, }

    /// An event queue.
    struct fid_eq { fid: fid, ops: *mut fi_ops_eq, }

    /// How to open an event queue.
    struct fi_eq_attr {
        size: usize, flags: u64, wait_obj: fi_wait_obj, signaling_vector: c_int,
        wait_set: *mut fid_wait,
    }

    /// An event.
    struct fi_eq_entry { fid: fid_t, context: *mut c_void, data: u64, }

    /// An event that reports an error.
    struct fi_eq_err_entry {
        fid: fid_t, context: *mut c_void, data: u64,
        err: c_int, prov_errno: c_int, err_data: *mut c_void, err_data_size: usize,
    }

    /// A completion queue.
    struct fid_cq { fid: fid, ops: *mut fi_ops_cq, }

    /// How to open a completion queue.
    struct fi_cq_attr {
        size: usize, flags: u64, format: fi_cq_format, wait_obj: fi_wait_obj,
        signaling_vector: c_int, wait_cond: fi_cq_wait_cond, wait_set: *mut fid_wait,
    }

    /// A completion in `FI_CQ_FORMAT_CONTEXT`. Each longer format starts with the one before it.
    struct fi_cq_entry { op_context: *mut c_void, }

    /// A completion in `FI_CQ_FORMAT_MSG`.
    struct fi_cq_msg_entry { op_context: *mut c_void, flags: u64, len: usize, }

    /// A completion in `FI_CQ_FORMAT_DATA`.
    struct fi_cq_data_entry {
        op_context: *mut c_void, flags: u64, len: usize, buf: *mut c_void, data: u64,
    }

    /// A completion in `FI_CQ_FORMAT_TAGGED`.
    struct fi_cq_tagged_entry {
        op_context: *mut c_void, flags: u64, len: usize, buf: *mut c_void, data: u64, tag: u64,
    }

    /// A completion that reports an error.
    struct fi_cq_err_entry {
        op_context: *mut c_void, flags: u64, len: usize, buf: *mut c_void, data: u64, tag: u64,
        olen: usize, err: c_int, prov_errno: c_int, err_data: *mut c_void, err_data_size: usize,
        /// Since 1.20.
        src_addr: fi_addr_t,
    }

    /// A counter.
    struct fid_cntr { fid: fid, ops: *mut fi_ops_cntr, }

    /// How to open a counter.
    struct fi_cntr_attr {
        events: fi_cntr_events, wait_obj: fi_wait_obj, wait_set: *mut fid_wait, flags: u64,
    }
}

tables! {
    /// What a wait set can do.
    struct fi_ops_wait {
        fn wait(set: *mut fid_wait, timeout: c_int) -> c_int;
    }

    /// What a poll set can do.
    struct fi_ops_poll {
        fn poll(set: *mut fid_poll, contexts: *mut *mut c_void, count: c_int) -> c_int;
        fn poll_add(set: *mut fid_poll, member: fid_t, flags: u64) -> c_int;
        fn poll_del(set: *mut fid_poll, member: fid_t, flags: u64) -> c_int;
    }

    /// What an event queue can do.
    struct fi_ops_eq {
        fn read(eq: *mut fid_eq, event: *mut u32, buf: *mut c_void, len: usize,
            flags: u64) -> isize;
        fn readerr(eq: *mut fid_eq, entry: *mut fi_eq_err_entry, flags: u64) -> isize;
        fn write(eq: *mut fid_eq, event: u32, buf: *const c_void, len: usize, flags: u64) -> isize;
        fn sread(eq: *mut fid_eq, event: *mut u32, buf: *mut c_void, len: usize, timeout: c_int,
            flags: u64) -> isize;
        fn strerror(eq: *mut fid_eq, prov_errno: c_int, err_data: *const c_void, buf: *mut c_char,
            len: usize) -> *const c_char;
    }

    /// What a completion queue can do.
    struct fi_ops_cq {
        fn read(cq: *mut fid_cq, buf: *mut c_void, count: usize) -> isize;
        fn readfrom(cq: *mut fid_cq, buf: *mut c_void, count: usize,
            sources: *mut fi_addr_t) -> isize;
        fn readerr(cq: *mut fid_cq, entry: *mut fi_cq_err_entry, flags: u64) -> isize;
        fn sread(cq: *mut fid_cq, buf: *mut c_void, count: usize, cond: *const c_void,
            timeout: c_int) -> isize;
        fn sreadfrom(cq: *mut fid_cq, buf: *mut c_void, count: usize, sources: *mut fi_addr_t,
            cond: *const c_void, timeout: c_int) -> isize;
        fn signal(cq: *mut fid_cq) -> c_int;
        fn strerror(cq: *mut fid_cq, prov_errno: c_int, err_data: *const c_void, buf: *mut c_char,
            len: usize) -> *const c_char;
    }

    /// What a counter can do.
    struct fi_ops_cntr {
        fn read(cntr: *mut fid_cntr) -> u64;
        fn readerr(cntr: *mut fid_cntr) -> u64;
        fn add(cntr: *mut fid_cntr, value: u64) -> c_int;
        fn set(cntr: *mut fid_cntr, value: u64) -> c_int;
        fn wait(cntr: *mut fid_cntr, threshold: u64, timeout: c_int) -> c_int;
        fn adderr(cntr: *mut fid_cntr, value: u64) -> c_int;
        fn seterr(cntr: *mut fid_cntr, value: u64) -> c_int;
    }
}
