//! `rdma/fi_trigger.h`: operations that wait for a counter.

use core::ffi::c_void;

use crate::*;

/// What a triggered operation waits for.
pub type fi_trigger_event = u32;
/// What deferred work does.
pub type fi_op_type = u32;

constants! {
    /// A thing to wait for.
    fi_trigger_event { FI_TRIGGER_THRESHOLD = 0, FI_TRIGGER_XPU = 1, }
    /// A kind of deferred work.
    fi_op_type {
        FI_OP_RECV = 0, FI_OP_SEND = 1, FI_OP_TRECV = 2, FI_OP_TSEND = 3, FI_OP_READ = 4,
        FI_OP_WRITE = 5, FI_OP_ATOMIC = 6, FI_OP_FETCH_ATOMIC = 7, FI_OP_COMPARE_ATOMIC = 8,
        FI_OP_CNTR_SET = 9, FI_OP_CNTR_ADD = 10,
    }
}

structs! {
    /// A counter, and the value to wait for.
    struct fi_trigger_threshold { cntr: *mut fid_cntr, threshold: usize, }

    /// The context of an operation with `FI_TRIGGER`.
    struct fi_triggered_context {
        event_type: fi_trigger_event,
        /// It starts with a [`fi_trigger_threshold`] under [`FI_TRIGGER_THRESHOLD`].
        trigger: [*mut c_void; 3],
    }

    /// The argument of `FI_QUEUE_WORK` and `FI_CANCEL_WORK`.
    struct fi_deferred_work {
        context: fi_context2, threshold: u64, triggering_cntr: *mut fid_cntr,
        completion_cntr: *mut fid_cntr, op_type: fi_op_type,
        /// One of the `fi_op_*` structs, as `op_type` says.
        op: *mut c_void,
    }

    /// A deferred send or receive.
    struct fi_op_msg { ep: *mut fid_ep, msg: fi_msg, flags: u64, }

    /// The same with a tag.
    struct fi_op_tagged { ep: *mut fid_ep, msg: fi_msg_tagged, flags: u64, }

    /// A deferred read or write.
    struct fi_op_rma { ep: *mut fid_ep, msg: fi_msg_rma, flags: u64, }

    /// A deferred atomic.
    struct fi_op_atomic { ep: *mut fid_ep, msg: fi_msg_atomic, flags: u64, }

    /// The same, with results.
    struct fi_op_fetch_atomic { ep: *mut fid_ep, msg: fi_msg_atomic, fetch: fi_msg_fetch, flags: u64, }

    /// The same, with values to compare with.
    struct fi_op_compare_atomic {
        ep: *mut fid_ep, msg: fi_msg_atomic, fetch: fi_msg_fetch, compare: fi_msg_compare, flags: u64,
    }

    /// A deferred change of a counter.
    struct fi_op_cntr { cntr: *mut fid_cntr, value: u64, }
}
