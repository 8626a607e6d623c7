//! Registered regions, and how peers name them.

use std::ffi::c_void;
use std::sync::Arc;

use libfabric_sys::*;
use serde::{Deserialize, Serialize};

use super::Counter;
use super::error::Result;
use super::handle::Handle;

/// Part of a peer's region.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Window {
    /// An offset or a virtual address, as the domain's `mr_mode` has it.
    pub addr: u64,
    /// In bytes.
    pub len: usize,
    /// The region's key.
    pub key: u64,
}

impl Window {
    /// `len` bytes from `offset`, whether or not the region has them.
    pub fn slice(self, offset: usize, len: usize) -> Window {
        Window { addr: self.addr.wrapping_add(offset as u64), len, ..self }
    }
}

/// Registered memory.
#[derive(Clone)]
pub struct Region {
    pub(super) handle: Arc<Handle<fid_mr>>,
    /// How a peer names the whole of it.
    pub window: Window,
}

impl Region {
    pub(super) fn descriptor(&self) -> *mut c_void {
        // SAFETY: the region is open.
        unsafe { (*self.handle.raw()).mem_desc }
    }

    /// Its handle, to be the `base_mr` of another.
    pub fn as_ptr(&self) -> *const fid_mr {
        self.handle.raw()
    }

    /// Fails unless `fi_close` answers `FI_EBUSY`.
    #[track_caller]
    pub fn assert_busy(&self) {
        self.handle.assert_busy();
    }

    /// Has `counter` count the accesses in `flags`.
    pub fn bind(&self, counter: &Counter, flags: u64) -> Result<()> {
        self.handle.bind(counter.0.fid(), counter.clone(), flags)
    }
}
