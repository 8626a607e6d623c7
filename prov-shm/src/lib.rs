//! Moves bytes between the processes of one host.
//!
//! Each connection is a Unix socket and a segment of unnamed memory. The segment holds a ring of
//! frames for each direction. The socket passes the segment, wakes a sleeping peer, and by hanging
//! up tells of its death. Large buffers bypass the rings: both sides copy them at once. GPU
//! buffers go through pinned memory that both map, or from GPU to GPU.
#![deny(unsafe_code)]
#![cfg_attr(fuzzing, allow(missing_docs, reason = "the fuzzers reach private items"))]

mod acceptor;
mod active_set;
mod barrier;
mod cma;
mod connection;
mod connector;
mod folder;
mod gpu;
mod handshake;
mod ring;
mod segment;
mod sync;
mod transport;
#[cfg(test)]
mod wire_tests;
#[cfg(test)]
#[path = "../../prov-util/tests/support/with_core.rs"]
mod with_core;

use cma::{MID_SIZE, Policy};
pub use transport::Shm;

/// The paths that host messages get, each with the least length that takes it.
pub fn paths(
    settings: &weft_fabric::settings::Settings,
    may_cross_copy: bool,
) -> Vec<(usize, &'static str)> {
    let eager = <connection::TxHalf as weft_prov_util::channel::Pipe>::LIMITS.eager;
    let (ring, cma) = ("pipelined through the ring", "copied once, by both processes together");
    let longer = match Policy::of(settings) {
        Policy::From(from) if may_cross_copy && from <= eager + 1 => vec![(eager + 1, cma)],
        Policy::From(from) if may_cross_copy => vec![(eager + 1, ring), (from, cma)],
        Policy::Estimated if may_cross_copy => {
            vec![(eager + 1, "through the ring or copied once, as is quicker"), (MID_SIZE.end, cma)]
        }
        _ => vec![(eager + 1, ring)],
    };
    [(0, "one frame in the ring")].into_iter().chain(longer).collect()
}

/// What the fuzz targets drive.
#[cfg(fuzzing)]
pub mod fuzzing {
    pub use crate::cma::{Credentials, Policy};
    pub use crate::connection::{Connection, TxHalf};
    pub use crate::handshake::{Established, Handshake};
    pub use crate::ring::{Budget, Consumer, Producer};
    pub use crate::segment::{Half, Segment};
}
