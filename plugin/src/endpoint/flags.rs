//! The flags that each kind of operation takes.

use libfabric_sys::*;

use crate::boundary::{Errno, refuse};
use crate::names::{self, OPERATION_FLAGS};

/// Those of which a man page says that they apply only to some operations have no effect on others.
/// Programs also pass on the bits that name the operation, such as `FI_RECV`.
const COMMON: u64 = FI_COMPLETION
    | FI_MORE
    | FI_INJECT
    | FI_FENCE
    | FI_INJECT_COMPLETE
    | FI_TRANSMIT_COMPLETE
    | FI_DELIVERY_COMPLETE
    | FI_MATCH_COMPLETE
    | (FI_MSG | FI_RMA | FI_ATOMIC | FI_SEND | FI_RECV | FI_READ | FI_WRITE);

pub const SEND: u64 = COMMON | FI_TAGGED | FI_REMOTE_CQ_DATA;
/// MPICH passes `FI_REMOTE_CQ_DATA` when it peeks.
pub const RECEIVE: u64 = SEND | FI_MULTI_RECV | FI_PEEK | FI_CLAIM | FI_DISCARD;
pub const READ: u64 = COMMON;
/// For writes and atomics.
pub const UPDATE: u64 = COMMON | FI_REMOTE_CQ_DATA;

/// A bit that libfabric does not use. A side with neither a queue nor a counter adds it to every
/// operation's flags, so that the one test of those finds this too.
pub const UNREPORTED: u64 = 1 << 23;

/// Another such bit. It stands for a default of `FI_MULTI_RECV` that applies to tagged receives too,
/// and keeps those off the inline path without a test of its own.
pub const TAGGED_MULTI: u64 = 1 << 22;

/// Why an operation fails that has these flags beyond those that it takes.
#[cold]
pub fn refusal(excess: u64) -> Errno {
    if excess & UNREPORTED != 0 {
        return refuse(
            FI_ENOCQ,
            "this side of the endpoint has no completion queue and no counter",
        );
    }
    let names = names::of_flags(excess, OPERATION_FLAGS);
    refuse(FI_ENOSYS, format!("this operation does not support {names}"))
}
