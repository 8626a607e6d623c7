//! Host memory that a GPU library has allocated, and that its GPU can read and write.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use crate::context::Context;
use crate::driver::Mapped;
use crate::error::{Result, log_failure};

/// Its owner waits for the streams that use it before dropping it.
pub(crate) struct HostMemory {
    context: Arc<Context>,
    mapped: Mapped,
}

impl HostMemory {
    pub fn new(context: &Arc<Context>, len: usize) -> Result<HostMemory> {
        let mapped = context.with(|driver| driver.allocate_host(len))?;
        Ok(HostMemory { context: context.clone(), mapped })
    }

    pub fn address(&self) -> usize {
        self.mapped.range.start
    }

    /// The word at `offset`, which the GPU may be writing.
    pub fn word(&self, offset: usize) -> &AtomicU32 {
        assert!(offset.is_multiple_of(4) && offset + 4 <= self.mapped.range.len);
        // SAFETY: the word is aligned, and lies in host memory that lives as long as `self`.
        unsafe { AtomicU32::from_ptr((self.address() + offset) as *mut u32) }
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        // SAFETY: whoever gave the address to a stream has promised to wait for that.
        log_failure(self.context.with(|driver| unsafe { driver.free_host(self.mapped) }));
    }
}
