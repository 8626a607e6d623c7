//! A word of host memory that a stream counts up, which shows progress sooner than an event does.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::context::Context;
use crate::driver::{Driver, Mapped, Stream};
use crate::error::log_failure;

pub(crate) struct CompletionFlag {
    context: Arc<Context>,
    word: Mapped,
    last: u32,
}

impl CompletionFlag {
    /// `None` if the driver's streams cannot write to the host.
    pub fn new(context: &Arc<Context>) -> Option<CompletionFlag> {
        let word = context.with(|driver| driver.create_flag()).ok()?;
        let flag = CompletionFlag { context: context.clone(), word, last: 0 };
        flag.word().store(0, Ordering::Relaxed);
        Some(flag)
    }

    fn word(&self) -> &AtomicU32 {
        // SAFETY: the memory is aligned host memory that lives as long as `self`.
        unsafe { AtomicU32::from_ptr(self.word.range.start as *mut u32) }
    }

    /// Has `stream` show the next number when it gets this far, and gives that number.
    ///
    /// # Safety
    /// The stream is waited for before the completion flag is dropped.
    pub unsafe fn signal(&mut self, driver: &dyn Driver, stream: &Stream) -> Option<u32> {
        self.last = self.last.wrapping_add(1);
        // SAFETY: the caller's promise.
        unsafe { driver.signal(stream, self.word, self.last) }.ok().map(|()| self.last)
    }

    pub fn has_reached(&self, number: u32) -> bool {
        // Pairs with the fence that the GPU puts before its write.
        self.word().load(Ordering::Acquire).wrapping_sub(number).cast_signed() >= 0
    }
}

impl Drop for CompletionFlag {
    fn drop(&mut self) {
        // SAFETY: promised to `signal`.
        log_failure(self.context.with(|driver| unsafe { driver.destroy_flag(self.word) }));
    }
}
