//! A worker: the endpoints that share a completion queue or a counter, behind one lock.
//!
//! Every queue and counter starts with a worker of its own, and binding an endpoint joins the
//! workers of all that it reports to. Threads on different workers write no memory in common.

mod inline;
mod inline_polls;
mod lock;
mod shared_rx;
mod state;
pub mod triggers;
mod yield_backoff;

pub use inline::FirstLook;
pub use lock::WorkerLock;
pub use state::Worker;
