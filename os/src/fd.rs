//! Descriptors that a forked child does not keep.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use crate::fork::{open_descriptors, watch_forks};

/// A descriptor that is closed in a forked child, which could otherwise keep a dead parent
/// looking alive. Open it with `CLOEXEC` too.
#[derive(Debug)]
pub struct Fd<T: AsFd = OwnedFd> {
    inner: ManuallyDrop<T>,
    forks: u32,
}

impl<T: AsFd> Fd<T> {
    /// Takes charge of `inner`.
    pub fn new(inner: T) -> Self {
        let forks = watch_forks();
        open_descriptors().insert(inner.as_fd().as_raw_fd());
        Self { inner: ManuallyDrop::new(inner), forks }
    }
}

impl<T: AsFd> Deref for Fd<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T: AsFd> AsFd for Fd<T> {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

impl<T: AsFd> Drop for Fd<T> {
    fn drop(&mut self) {
        // In a child the number was closed already, and may be someone else's by now.
        if self.forks == watch_forks() {
            let mut open = open_descriptors();
            open.remove(&self.inner.as_fd().as_raw_fd());
            // SAFETY: `inner` is not used again.
            unsafe { ManuallyDrop::drop(&mut self.inner) };
        }
    }
}
