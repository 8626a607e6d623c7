//! Operations that wait for a counter, as fi_trigger(3) describes them.

use crate::atomic::Atomic;
use crate::{Addr, Buffer, OpFlags, Operation, Receive, RmaIovs, Selector};

/// What an endpoint is to do once a counter has reached a threshold. No buffer is read before
/// that, except under [`OpFlags::INJECT`].
#[derive(Debug)]
pub enum Task {
    /// A send, write or read.
    Post(Operation),
    /// An atomic.
    Atomic(Box<AtomicTask>),
    /// A receive.
    Receive(Selector, Receive),
}

/// An atomic whose operands are still in the caller's memory.
#[derive(Debug)]
#[allow(missing_docs, reason = "`Operation` and `Action` describe each")]
pub struct AtomicTask {
    pub to: Addr,
    pub rma_iovs: RmaIovs,
    pub atomic: Atomic,
    pub operands: Buffer,
    pub compare: Buffer,
    pub result: Buffer,
    pub data: Option<u64>,
    pub context: usize,
    pub flags: OpFlags,
}

/// What deferred work can do to a counter's successes.
#[derive(Clone, Copy, Debug)]
pub enum CountChange {
    /// Sets them.
    Set(u64),
    /// Adds to them.
    Add(u64),
}

impl Task {
    pub(crate) fn context_and_flags(&mut self) -> (&mut usize, &mut OpFlags) {
        match self {
            Self::Post(Operation { context, flags, .. })
            | Self::Receive(_, Receive { context, flags, .. }) => (context, flags),
            Self::Atomic(task) => (&mut task.context, &mut task.flags),
        }
    }
}
