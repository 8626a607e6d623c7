//! Counters.

use std::ptr::null_mut;
use std::sync::Arc;

use libfabric_sys::*;

use super::Domain;
use super::error::{Result, check};
use super::handle::Handle;

/// A counter of completions and of errors.
#[derive(Clone)]
pub struct Counter(pub(super) Arc<Handle<fid_cntr>>);

impl Domain {
    /// Opens a counter that can be waited on.
    pub fn counter(&self) -> Result<Counter> {
        self.counter_with(fi_cntr_attr { wait_obj: FI_WAIT_UNSPEC, ..Default::default() })
    }

    pub(super) fn counter_with(&self, mut attr: fi_cntr_attr) -> Result<Counter> {
        let domain = self.handle.raw();
        // SAFETY: the domain is open.
        Handle::open("fi_cntr_open", self.clone(), |out| unsafe {
            call!(domain, ops.cntr_open(domain, &mut attr, out, null_mut()))
        })
        .map(Counter)
    }
}

impl Counter {
    /// The successes and the errors.
    pub fn read(&self) -> (u64, u64) {
        let cntr = self.0.raw();
        // SAFETY: the counter is open.
        unsafe { (call!(cntr, ops.read(cntr)), call!(cntr, ops.readerr(cntr))) }
    }

    /// Fails unless `fi_close` answers `FI_EBUSY`.
    #[track_caller]
    pub fn assert_busy(&self) {
        self.0.assert_busy();
    }

    /// Adds to both counts.
    pub fn add(&self, successes: u64, errors: u64) -> Result<()> {
        let cntr = self.0.raw();
        // SAFETY: the counter is open.
        unsafe {
            check("fi_cntr_add", call!(cntr, ops.add(cntr, successes)))?;
            check("fi_cntr_adderr", call!(cntr, ops.adderr(cntr, errors))).map(drop)
        }
    }

    /// Sets both counts.
    pub fn set(&self, successes: u64, errors: u64) -> Result<()> {
        let cntr = self.0.raw();
        // SAFETY: the counter is open.
        unsafe {
            check("fi_cntr_set", call!(cntr, ops.set(cntr, successes)))?;
            check("fi_cntr_seterr", call!(cntr, ops.seterr(cntr, errors))).map(drop)
        }
    }

    /// Sleeps until there are `threshold` successes.
    pub fn wait(&self, threshold: u64, timeout_ms: i32) -> Result<()> {
        let cntr = self.0.raw();
        // SAFETY: the counter is open.
        check("fi_cntr_wait", unsafe { call!(cntr, ops.wait(cntr, threshold, timeout_ms)) })
            .map(drop)
    }
}
