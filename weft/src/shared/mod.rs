//! An endpoint for many threads and tasks, built on the one that has a single owner.
//!
//! One mutex guards that endpoint, and nobody sleeps with it. A waiter sleeps on the completion queue
//! without reading it, and then locks the endpoint to read it for everyone. A driver thread is such
//! a waiter on behalf of tasks, so futures need nothing of their runtime.

mod block_on;
mod endpoint;
mod listener;
mod operation;
mod state;

pub use block_on::block_on;
pub use endpoint::SharedEndpoint;
pub use listener::Listener;
pub use operation::Operation;
