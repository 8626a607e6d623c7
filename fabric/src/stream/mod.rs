//! TCP connections between endpoints that have proved to each other that they belong: making,
//! checking and ending them. What they carry is up to the transport.

mod dial;
mod door;
mod handshake;
pub mod linger;
mod socket;

pub use dial::Dial;
pub use door::{Admitted, DOOR, Door};
pub use handshake::Protocol;
pub use socket::{bytes_read, checkup_period, has_timed_out};

/// What the fuzz targets drive.
#[cfg(fuzzing)]
pub mod fuzzing {
    pub use super::handshake::{Answer, Answered, Call, Line};
}
