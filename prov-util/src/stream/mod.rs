//! TCP connections between endpoints that have proved to each other that they belong: making,
//! checking and ending them. What they carry is up to the transport.

mod acceptor;
mod connector;
mod handshake;
pub mod linger;
mod probe;
mod socket;

pub use acceptor::{ACCEPTOR, Accepted, Acceptor};
pub use connector::Connector;
pub use handshake::Protocol;
pub use socket::{
    bytes_read, has_timed_out, keepalive_period, set_dscp, set_writable_when_sent, unsent_bytes,
};

/// What the fuzz targets drive.
#[cfg(fuzzing)]
pub mod fuzzing {
    pub use super::handshake::{ClientHandshake, HandshakeSocket, Outcome, ServerHandshake};
}
