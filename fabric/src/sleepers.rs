//! The threads that sleep until something changes.

use std::sync::Arc;

use weft_os::Waker;

/// The threads to wake when something changes.
#[derive(Default)]
pub struct Sleepers(Vec<Arc<Waker>>);

impl Sleepers {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, waker: &Arc<Waker>) {
        self.0.retain(|known| known.is_armed() && !Arc::ptr_eq(known, waker));
        self.0.push(waker.clone());
    }

    pub fn forget_awake(&mut self) {
        self.0.retain(|waker| waker.is_armed());
    }

    #[inline]
    pub fn wake(&mut self) {
        #[cold]
        fn wake_all(wakers: &mut Vec<Arc<Waker>>) {
            wakers.drain(..).for_each(|waker| waker.wake());
        }
        if !self.is_empty() {
            wake_all(&mut self.0);
        }
    }
}
