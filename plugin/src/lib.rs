//! Weft behind libfabric's C ABI, 1.17 to 2.6. This crate translates, and decides nothing.
//!
//! There is one module for each kind of C object, and its `extern "C"` functions are the slots of
//! that object's tables. They all rely on the same contract, which is libfabric's: a pointer that
//! the man page requires is valid for what the man page says, and an object is not used during
//! or after its `fi_close`. "By the contract" in a safety comment means this. Calls may overlap in
//! any way, whatever threading model the program asked for.

mod av;
mod boundary;
mod cntr;
mod cq;
mod descriptor;
mod domain;
mod endpoint;
mod eq;
mod fabric;
mod format;
mod host;
mod info;
mod listener;
mod mr;
mod names;
mod naming;
mod object;
mod opened;
mod passive;
mod poll_set;
mod provider_name;
mod settings;
mod shared_tx;
mod tables;
mod wait;
mod wait_set;

pub use endpoint::{OPT_COUNTERS, OPT_PEER_COUNTERS};
pub use info::free_info;
pub use tables::{load, provider};
pub use weft_os::Allocator;
