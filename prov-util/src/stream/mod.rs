//! TCP connections between endpoints that have proved to each other that they belong: making,
//! checking and encrypting them. What they carry is up to the transport.
//!
//! Each file uses only those above it:
//!
//! | File | Job |
//! |---|---|
//! | `socket`, `health` | Socket options, and telling when a peer's host has gone silent |
//! | `tls`, `wire` | The bytes of one connection, encrypted or not |
//! | `paths`, `config` | How an endpoint reaches its peers, and on what terms |
//! | `probe`, `survey` | Asking by UDP whether a process lives, and which addresses lead to it |
//! | `handshake` | Proving that a connection belongs, and saying what it is for |
//! | `connector`, `ports`, `acceptor` | Outgoing and incoming connections |

mod acceptor;
mod config;
mod connector;
mod handshake;
mod health;
mod paths;
mod ports;
mod probe;
mod socket;
mod survey;
mod tls;
mod wire;

pub use acceptor::{ACCEPTOR, Accepted, Acceptor, LinkState};
pub use config::{Config, Protocol, Service};
pub use connector::{Connector, Outage};
pub use handshake::{Established, Purpose, Ticket};
pub use health::{Health, keepalive_period, last_chance};
pub use paths::Path;
pub use probe::Responder;
pub use socket::set_dscp;
pub(crate) use survey::Survey;
pub use wire::{Loss, Refusals, Stream, Wire, bytes_read};

/// What the fuzz targets drive.
#[cfg(fuzzing)]
pub mod fuzzing {
    pub use super::handshake::{
        Call, ClientHandshake, HandshakeSocket, Outcome, ServerHandshake, Verdict,
    };
}
