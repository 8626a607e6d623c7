//! A memory barrier that one process runs on the threads of all that have registered for it.

use rustix::thread::{MembarrierCommand, membarrier};

/// Has every process's [`run`] reach this one. False if the kernel or a seccomp filter refuses.
pub fn register() -> bool {
    membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok()
}

/// Returns once every thread of every registered process has passed a full barrier, or false.
pub fn run() -> bool {
    membarrier(MembarrierCommand::GlobalExpedited).is_ok()
}
