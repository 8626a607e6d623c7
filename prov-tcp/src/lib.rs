//! Moves bytes over TCP.
//!
//! A pair of endpoints shares one connection, made on first use. After a handshake in which each
//! proves that it belongs, it carries the frames of a [channel](weft_fabric::channel).
#![deny(unsafe_code)]

mod connection;
mod outlet;
mod transport;

pub use transport::Tcp;
