//! What all handles have in common.

use weft_os::Key;

use crate::Error;
use crate::worker::WorkerLock;

/// An object of a worker. Clones name the same object.
pub struct Handle<T, X> {
    pub(crate) worker: WorkerLock<T>,
    pub(crate) key: Key<X>,
}

impl<T, X> Clone for Handle<T, X> {
    fn clone(&self) -> Self {
        Self { worker: self.worker.clone(), key: self.key.clone() }
    }
}

#[inline(always)]
pub(super) fn closed() -> Error {
    Error::State("the object has been closed")
}
