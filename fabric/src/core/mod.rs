//! The rules of one endpoint: what matches what, and what completes how.
//!
//! The core opens no socket and calls no transport. Transports call it.

mod adapter;
mod block_list;
mod connection;
mod decline;
mod merged;
mod multi;
mod namesakes;
mod order;
mod peers;
mod posted;
mod receive;
mod report;
mod routes;
mod sharing;
mod sources;
mod staging;
mod stall;
mod state;
mod target;
mod transfer;
mod unexpected;

pub use receive::Arrival;
pub use sharing::Extent;
pub use staging::Staged;
pub use stall::Stall;
pub use state::Core;
pub use transfer::TransferMark;
