//! Moves bytes between the processes of one host.
//!
//! Each connection is a Unix socket and a segment of unnamed memory. The segment holds a ring of
//! frames for each direction. The socket passes the segment, wakes a sleeping peer, and by hanging
//! up tells of its death. Large buffers bypass the rings: both sides copy them at once.
#![deny(unsafe_code)]

mod connection;
mod cross_copy;
mod greeting;
mod ring;
mod roster;
mod segment;
mod transport;

pub use transport::Shm;
