//! A word of host memory that a stream counts up, which shows progress sooner than an event does.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::context::Context;
use crate::driver::{Driver, Stream};
use crate::host_memory::HostMemory;

pub(crate) struct CompletionFlag {
    memory: HostMemory,
    last: u32,
}

impl CompletionFlag {
    /// `None` if the driver's streams cannot write to the host.
    pub fn new(context: &Arc<Context>) -> Option<CompletionFlag> {
        let memory = HostMemory::new(context, size_of::<u32>()).ok()?;
        memory.word(0).store(0, Ordering::Relaxed);
        Some(CompletionFlag { memory, last: 0 })
    }

    /// Has `stream` show the next number when it gets this far, and gives that number.
    ///
    /// # Safety
    /// The stream is waited for before the completion flag is dropped.
    pub unsafe fn signal(&mut self, driver: &dyn Driver, stream: &Stream) -> Option<u32> {
        self.last = self.last.wrapping_add(1);
        // SAFETY: the caller's promise.
        unsafe { driver.signal(stream, self.memory.address(), self.last) }.ok().map(|()| self.last)
    }

    pub fn has_reached(&self, number: u32) -> bool {
        // Pairs with the fence that the GPU puts before its write.
        self.memory.word(0).load(Ordering::Acquire).wrapping_sub(number).cast_signed() >= 0
    }
}
