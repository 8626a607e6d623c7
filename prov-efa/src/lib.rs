//! The packet protocol of libfabric's EFA provider, RDM version 4, on an EFA card or over UDP.
//!
//! | Module | Job |
//! |---|---|
//! | `packet` | The layouts, as checked values |
//! | `protocol` | The state machines. No I/O, no clock |
//! | `device` | Datagrams that arrive once each, in any order: a card, or UDP |
//! | `control` | The TCP connection that authenticates a peer and shows that it lives |
//! | `transport` | Joins those to the core |
//! | `simulation` | A seeded network on virtual time, for tests |
#![deny(unsafe_code)]

mod address;
mod backoff;
mod control;
mod device;
pub mod diagnosis;
mod packet;
mod protocol;
#[cfg(any(test, feature = "simulation"))]
mod simulation;
mod transport;
#[cfg(test)]
#[path = "../../prov-util/tests/support/with_core.rs"]
mod with_core;

pub use address::RawAddress;
pub use device::card::{CardInfo, usable_cards};
pub use packet::RMA_IOV_LIMIT;
#[cfg(feature = "simulation")]
pub use simulation::fuzz;
pub use transport::Efa;
