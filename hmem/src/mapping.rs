//! A peer's GPU memory, mapped into this process.

use std::sync::Arc;

use crate::context::Context;
use crate::driver::{IpcMethod, Mapped};
use crate::error::log_failure;

/// A peer's allocation, mapped until the cache, every import and every queued copy let go of it.
#[derive(Debug)]
pub(crate) struct Mapping {
    pub context: Arc<Context>,
    pub method: IpcMethod,
    pub mapped: Mapped,
    /// Whether the memory is on the context's own GPU.
    pub is_local: bool,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: a queued copy would hold a reference.
        log_failure(self.context.with(|driver| unsafe { driver.close(self.method, self.mapped) }));
    }
}
