//! What Weft needs of the operating system, in forms that are safe inside another program's
//! process: across `fork`, at `exit`, and under its signal handlers.

#![deny(unsafe_code)]

mod barrier;
mod fd;
mod fork;
mod listener;
mod lock;
mod mapping;
mod memory;
mod nic;
mod per_process;
mod poll_interval;
mod poller;
mod pool;
mod process;
mod raw_bytes;
mod shared_log;
mod signals;
mod vec;
mod waker;
mod watchdog;

pub use fd::Fd;
pub use fork::{forks, watch_forks};
pub use listener::Listener;
pub use lock::{BiasGuard, Guard, Lock, LockError};
pub use mapping::Mapping;
pub use memory::{Allocator, fill_reserve, memory_was_short, require_memory};
pub use nic::{Nic, PciAddress};
pub use per_process::PerProcess;
pub use poll_interval::{CoarseClock, PollInterval};
pub use poller::{Descriptors, Poller, Readiness};
pub use pool::{Key, KeyId, Pool};
pub use process::{
    ExitDelay, announce, at_exit, deadline_after, is_exiting, preemptions, prefer_prompt_wake_ups,
    random, spawn, wait_at_exit,
};
pub use raw_bytes::RawBytes;
pub use shared_log::SharedLog;
pub use signals::DeferredSignals;
pub use vec::{forget_all, push_within_capacity};
pub use waker::{Waker, wait_readable};
pub use watchdog::Watchdog;
