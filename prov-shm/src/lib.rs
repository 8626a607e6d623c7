//! Moves bytes between the processes of one host.
//!
//! Each connection is a Unix socket and a segment of unnamed memory. The segment holds a ring of
//! frames for each direction. The socket passes the segment, wakes a sleeping peer, and by hanging
//! up tells of its death. Large buffers bypass the rings: both sides copy them at once. GPU
//! buffers go through pinned memory that both map, or from GPU to GPU.
#![deny(unsafe_code)]
#![cfg_attr(fuzzing, allow(missing_docs, reason = "the fuzzers reach private items"))]

mod connection;
mod cross_copy;
mod gpu;
mod greeting;
mod ring;
mod roster;
mod segment;
mod transport;

pub use transport::Shm;

/// The paths that host messages take, each with the least length that takes it.
pub fn paths(
    settings: &weft_fabric::settings::Settings,
    may_cross_copy: bool,
) -> Vec<(usize, &'static str)> {
    let whole = <connection::Outlet as weft_fabric::channel::Pipe>::LIMITS.whole;
    let mut paths = vec![(0, "one frame in the ring"), (whole + 1, "pipelined through the ring")];
    if let Some(from) = cross_copy::threshold(settings).filter(|_| may_cross_copy) {
        paths.retain(|&(least, _)| least == 0 || least < from);
        paths.push((from.max(whole + 1), "copied once, by both processes together"));
    }
    paths
}

/// What the fuzz targets drive.
#[cfg(fuzzing)]
pub mod fuzzing {
    pub use crate::connection::{Connection, Outlet};
    pub use crate::cross_copy::Credentials;
    pub use crate::greeting::{Greeted, Greeter};
    pub use crate::ring::{Consumer, Producer};
    pub use crate::segment::{Half, Segment};
}
