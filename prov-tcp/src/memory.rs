//! Buffers that are kept past the call that gave them.
//!
//! A channel keeps a flow's memory valid until it has [recalled](weft_prov_util::channel::Pipe::recall)
//! it, or got it back. The pipe drops every `Payload::Lent` and `Window` of the flow before either, and
//! makes them of no other memory.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

/// The bytes of a chunk.
#[derive(Clone)]
pub enum Payload {
    Lent(Borrowed),
    Copied(Arc<[u8]>),
    /// Its flow has ended, and only its number is left to deliver.
    Void,
}

/// Bytes of a [`Loan`](weft_prov_util::channel::Loan).
#[derive(Clone)]
pub struct Borrowed(NonNull<[u8]>);

/// Where the core wants the bytes of a flow.
pub struct Window(NonNull<[u8]>);

// SAFETY: the memory is lent to the flow, and not to a thread.
unsafe impl Send for Borrowed {}
// SAFETY: likewise.
unsafe impl Send for Window {}

impl Payload {
    pub fn lent(bytes: &[u8]) -> Self {
        Self::Lent(Borrowed(bytes.into()))
    }

    pub fn is_lent(&self) -> bool {
        matches!(self, Self::Lent(_))
    }

    pub fn bytes(&self) -> &[u8] {
        match self {
            // SAFETY: the loan has not ended, as the module says, and nobody writes under a loan.
            Self::Lent(Borrowed(bytes)) => unsafe { bytes.as_ref() },
            Self::Copied(bytes) => bytes,
            Self::Void => &[],
        }
    }

    /// Ends the loan, and keeps the bytes.
    pub fn copy(&mut self) {
        if self.is_lent() {
            *self = Self::Copied(self.bytes().into());
        }
    }
}

impl Window {
    pub fn new(bytes: &mut [u8]) -> Self {
        Self(bytes.into())
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the flow has not ended, and nothing reads its buffer before that. A peer that sends
        // two chunks for one place garbles only its own message, since nothing interprets these bytes.
        unsafe { self.0.as_mut() }
    }
}
