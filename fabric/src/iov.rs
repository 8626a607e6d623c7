//! A run of memory of one kind.

use std::sync::Arc;

use weft_hmem::Registration;

/// A run of memory of one kind.
#[derive(Clone, Debug)]
pub struct Iov {
    /// Where it starts.
    pub address: usize,
    /// Its length in bytes.
    pub len: usize,
    /// Its registration, if the CPU may not simply copy it.
    pub device: Option<Arc<Registration>>,
}
