//! Host memory that is page-locked for a GPU.

use std::sync::Arc;

use crate::context::Context;
use crate::error::{Result, log_failure};
use crate::range::AddrRange;

/// Page-locked host memory. Drop it, which unlocks it, only when no queued copy uses it.
#[derive(Debug)]
pub struct Pinned {
    context: Arc<Context>,
    range: AddrRange,
}

impl Pinned {
    /// # Safety
    /// The range stays mapped until the result is dropped.
    pub(crate) unsafe fn new(context: Arc<Context>, range: AddrRange) -> Result<Pinned> {
        // SAFETY: the caller's promise.
        context.with(|driver| unsafe { driver.pin(range) })?;
        Ok(Pinned { context, range })
    }

    /// Whether dropping it now would wait for a running kernel.
    pub fn would_block(&self) -> bool {
        self.context.is_busy() == Ok(true)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        log_failure(self.context.with(|driver| driver.unpin(self.range)));
    }
}
