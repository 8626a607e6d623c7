//! What transports and domains need of the operating system, in forms that are safe inside
//! another program's process: across `fork`, at `exit`, and under its signal handlers.

mod fd;
mod interface;
mod listener;
mod mapping;
mod memory;
mod poll_interval;
mod poller;
mod process;
mod waker;

pub use fd::Fd;
pub use interface::{Interface, interfaces, is_local, local_ip};
pub use listener::Listener;
pub use mapping::Mapping;
pub(crate) use memory::memory_was_short;
pub use memory::{Allocator, fill_reserve, require_memory};
pub use poll_interval::PollInterval;
pub use poller::{Poller, Readiness};
pub use process::{ExitDelay, spawn};
pub(crate) use process::{at_exit, forks, is_exiting, preemptions, watch_process};
pub use waker::Waker;
pub(crate) use waker::wait_readable;

/// The cause that a failed attempt to reach a peer stands for.
pub fn cause_of(error: &std::io::Error) -> crate::Cause {
    use crate::Cause;
    match error.raw_os_error().unwrap_or(0) {
        libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS | libc::ENOSPC => {
            Cause::Resources
        }
        libc::EADDRNOTAVAIL | libc::ETOOMANYREFS | libc::EAGAIN => Cause::Resources,
        libc::ETIMEDOUT => Cause::TimedOut,
        libc::ECONNRESET | libc::EPIPE => Cause::Disconnected,
        _ => Cause::Unreachable,
    }
}
