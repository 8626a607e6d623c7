//! What callers hold. A handle points straight at its object, and locks its worker for each call.
//!
//! Any thread may make any call at any time. In a forked child every call fails, and a handle can
//! only be dropped.

mod connection;
mod counter;
mod endpoint;
mod member;
mod queue;
mod shared_rx;
mod trigger;
mod wait;
mod wait_object;

pub use counter::CounterHandle;
pub use endpoint::EndpointHandle;
pub use member::Handle;
pub use queue::{InlineRead, QueueHandle, ReadStart};
pub use shared_rx::SharedRxHandle;
pub use trigger::{Trigger, Work};
pub use wait::Wakers;
pub use wait_object::WaitObject;
