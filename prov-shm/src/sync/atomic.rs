//! What the loom models replace.

pub use std::sync::atomic::{AtomicU32, AtomicU64, fence};
