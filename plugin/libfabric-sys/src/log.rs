//! `rdma/providers/fi_log.h`: logging through libfabric.

use core::ffi::{c_char, c_int};

use crate::fi_provider;

/// How much a log line matters.
pub type fi_log_level = u32;
/// What a log line is about.
pub type fi_log_subsys = u32;

/// The type of libfabric's function `fi_log_enabled`.
pub type fi_log_enabled =
    unsafe extern "C" fn(*const fi_provider, fi_log_level, fi_log_subsys) -> c_int;

/// The type of libfabric's function `fi_log`.
pub type fi_log = unsafe extern "C" fn(
    provider: *const fi_provider,
    level: fi_log_level,
    subsystem: fi_log_subsys,
    function: *const c_char,
    line: c_int,
    format: *const c_char,
    ...
);

constants! {
    /// A level of logging.
    fi_log_level { FI_LOG_WARN = 0, FI_LOG_TRACE = 1, FI_LOG_INFO = 2, FI_LOG_DEBUG = 3, }

    /// A subject of logging.
    fi_log_subsys {
        FI_LOG_CORE = 0, FI_LOG_FABRIC = 1, FI_LOG_DOMAIN = 2, FI_LOG_EP_CTRL = 3,
        FI_LOG_EP_DATA = 4, FI_LOG_AV = 5, FI_LOG_CQ = 6, FI_LOG_EQ = 7, FI_LOG_MR = 8,
        FI_LOG_CNTR = 9,
    }
}
