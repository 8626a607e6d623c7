//! The protocols that two processes run on shared atomics, other than the ring.
//!
//! These files use nothing but `atomic`, so `tests/loom.rs` can compile them with loom's atomics.

mod atomic;
mod claims;
mod invalidations;
mod sleep;

pub use claims::Slot;
pub use invalidations::Invalidations;
pub use sleep::{SleepFlags, Sleeper, WakeFor};
