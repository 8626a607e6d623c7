//! The state of one endpoint, apart from its transport.

mod endpoint;
pub mod peers;
pub mod rx;
pub mod staging;
pub mod transfer;
pub mod tx;

pub use endpoint::{EndpointSpec, EndpointState, Reports};
pub use rx::Envelope;
pub use staging::Arena;
pub use tx::BACKLOG_LIMIT;
