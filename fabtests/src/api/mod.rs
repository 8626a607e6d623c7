//! A thin wrapper over libfabric's C ABI.
//!
//! Each object keeps alive what it was opened from or bound to, so they close in a legal order. A
//! completion queue keeps the buffers of every operation that has yet to report to it. One rule is
//! left to the caller, because it is under test: threads keep to the threading
//! model of their domain.

#![allow(unsafe_code)]

/// Calls a slot in one of an object's tables, as libfabric's inline functions do.
macro_rules! call {
    ($object:expr, $table:ident.$slot:ident($($arg:expr),* $(,)?)) => {
        (*(*$object).$table).$slot.expect(concat!("empty slot: ", stringify!($slot)))($($arg),*)
    };
}

mod av;
mod buffer;
mod connection;
mod contexts;
mod counter;
mod cq;
mod domain;
mod endpoint;
mod eq;
mod error;
mod handle;
mod info;
mod load;
mod memory;
mod post;
mod provider;
mod raw;
mod region;
mod sets;
mod transfer;
mod work;

pub use av::Av;
pub use buffer::{Buffer, POISON, pattern};
pub use connection::{Event, Passive};
pub use contexts::{Scalable, SharedRx, SharedTx, rx_addr};
pub use counter::Counter;
pub use cq::{Completion, Cq, Op, UNWRITTEN};
pub use domain::{Domain, Fabric};
pub use endpoint::{Endpoint, Family};
pub use eq::Eq;
pub use error::{Error, Result, code};
pub use info::{Hints, Info, Nic, socket_address};
pub use memory::Memory;
pub use provider::{BUILT_IN, Provider, is_weft, weft_names};
pub use raw::RawTransfer;
pub use region::{Region, Window};
pub use sets::{PollSet, WaitSet};
pub use transfer::{Form, Transfer, atomic, claim, discard, peek, read, recv, send, write};
pub use work::Work;
