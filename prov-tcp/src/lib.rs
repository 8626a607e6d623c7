//! Moves bytes over TCP.
//!
//! A pair of endpoints shares one connection, made on first use. After a handshake in which each
//! proves that it belongs, it carries the frames of a [channel](weft_prov_util::channel).
#![deny(unsafe_code)]
#![cfg_attr(fuzzing, allow(missing_docs, reason = "the fuzzers reach private items"))]

mod connection;
mod transport;
mod tx;
#[cfg(test)]
#[path = "../../prov-util/tests/support/with_core.rs"]
mod with_core;

pub use transport::Tcp;

/// The paths that host messages get, each with the least length that takes it.
pub const PATHS: [(usize, &str); 3] = {
    let limits = <tx::TxHalf as weft_prov_util::channel::Pipe>::LIMITS;
    [
        (0, "one frame, batched with its neighbours"),
        (limits.eager + 1, "sent at once, and received in place"),
        (limits.eager_len + 1, "the start at once, the rest when its receive is posted"),
    ]
};

/// What the fuzz targets drive.
#[cfg(fuzzing)]
pub mod fuzzing {
    pub use crate::connection::{Connection, SCRATCH};
    pub use crate::tx::TxHalf;
}
