//! Calling a GPU library while the application captures a graph.
//!
//! During a capture, a call such as an event query ends the capture with an error, even if it comes
//! from another thread and concerns another stream. A thread in the relaxed mode is exempt.

/// `cuThreadExchangeStreamCaptureMode`, or its twin in HIP.
pub type ExchangeMode = unsafe extern "C" fn(&mut u32) -> i32;

const RELAXED: u32 = 2;

/// Keeps this thread in the relaxed mode, and restores its own mode when dropped.
#[must_use]
pub struct Relaxed(Option<(ExchangeMode, u32)>);

impl Relaxed {
    /// A library without `exchange` has no captures.
    pub fn enter(exchange: Option<ExchangeMode>) -> Relaxed {
        let mut mode = RELAXED;
        // SAFETY: only a reference is passed.
        let exchange = exchange.filter(|exchange| unsafe { exchange(&mut mode) } == 0);
        Relaxed(exchange.map(|exchange| (exchange, mode)))
    }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        if let Some((exchange, mode)) = &mut self.0 {
            // SAFETY: only a reference is passed.
            unsafe { exchange(mode) };
        }
    }
}
