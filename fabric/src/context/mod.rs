//! The state of one endpoint, apart from its transport.

mod addr_map;
pub mod connection;
mod endpoint;
pub mod history;
pub mod peers;
pub mod rx;
pub mod staging;
pub mod transfer;
pub mod tx;

pub use endpoint::{
    DATAGRAM_LIMIT, DeferredWork, EndpointKind, EndpointSpec, EndpointState, Reports, Side,
};
pub use rx::Envelope;
pub use staging::Arena;
pub use tx::BACKLOG_LIMIT;
