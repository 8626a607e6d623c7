//! The provider-neutral rules of Weft, and the boundary that transports stand behind.
//!
//! | Module | Job |
//! |---|---|
//! | [`domain`] | Owns queues, counters, address vectors, regions and endpoints behind one lock |
//! | [`endpoint`] | Orders, matches and completes operations. No I/O, no clock |
//! | [`transport`] | What the core asks of a transport: ordered envelopes, unordered bytes |
#![deny(unsafe_code)]
#![cfg_attr(fuzzing, allow(missing_docs, reason = "the fuzzers reach private items"))]

pub mod address;
pub mod atomic;
mod av;
mod buffer;
mod completion;
mod counter;
pub mod domain;
pub mod endpoint;
mod error;
mod matcher;
mod operation;
mod region;
pub mod settings;
pub mod transport;

pub use av::Addr;
pub use buffer::{Buffer, Iov};
pub use completion::{Completion, CompletionFlags, ErrorEntry};
pub use counter::{Count, Event};
pub use error::{Cause, Error, Result};
pub use operation::{
    Action, CompletionLevel, Header, INJECT_LIMIT, IOV_LIMIT, OpFlags, Operation, Probe, Receive,
    RmaIov, RmaIovs, Selector,
};
pub use region::{Access, Key, RegionSpec};
pub use weft_hmem as hmem;

/// Declares a typed index, so that one table's keys cannot be used on another.
macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub struct $name(u32);

        impl $name {
            #[inline]
            pub(crate) fn new(index: usize) -> Self {
                Self(index as u32)
            }

            /// The position in its table: small, dense, and reused once released.
            #[inline]
            pub fn index(self) -> usize {
                self.0 as usize
            }
        }
    };
}
pub(crate) use id;
