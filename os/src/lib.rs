//! What Weft needs of the operating system, in forms that are safe inside another program's
//! process: across `fork`, at `exit`, and under its signal handlers.

#![deny(unsafe_code)]

mod fd;
mod fork;
mod listener;
mod mapping;
mod memory;
mod poll_interval;
mod poller;
mod process;
mod raw_bytes;
mod waker;

pub use fd::Fd;
pub use fork::forks;
pub use listener::Listener;
pub use mapping::Mapping;
pub use memory::{Allocator, fill_reserve, memory_was_short, require_memory};
pub use poll_interval::PollInterval;
pub use poller::{Descriptors, Poller, Readiness};
pub use process::{ExitDelay, at_exit, is_exiting, preemptions, random, spawn};
pub use raw_bytes::RawBytes;
pub use waker::{Waker, wait_readable};
