//! A queued copy, and the ways that it may take.

use crate::driver::Transfer;
use crate::error::Result;

/// Whether the kernel may make a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    /// It may not, and nor may the copy share a call. The memory is on the host but closed to the
    /// CPU, with which the driver would copy a batch from pageable memory.
    OwnCall,
    /// It may not.
    Calls,
    /// It may, if the batch is long enough. The copy is between the GPU and pinned host memory.
    Staging,
    /// Likewise, from another GPU.
    BetweenGpus,
    /// It should. A copy call would run a kernel of the driver's, which cannot be revoked.
    WithinGpu,
}

impl Route {
    pub(super) fn allows_kernel(self) -> bool {
        !matches!(self, Route::OwnCall | Route::Calls)
    }
}

/// A copy that has not been reported.
pub(super) struct Entry {
    pub id: u64,
    /// Empty if there is nothing left to do for it.
    pub transfer: Transfer,
    pub route: Route,
    pub result: Result<()>,
    /// Whether it reads a peer's GPU memory.
    pub is_from_peer: bool,
}

impl Entry {
    /// About how many nanoseconds longer a batch takes for this copy if the kernel does not make it. The
    /// numbers are those of an H200.
    pub fn cost_without_kernel(&self) -> u64 {
        match self.route {
            _ if self.transfer.len == 0 => 0,
            Route::OwnCall | Route::Calls | Route::Staging => 400,
            Route::BetweenGpus => 3000,
            // There and back again through the host, at 50 GB/s.
            Route::WithinGpu => 5000 + self.transfer.len as u64 / 25,
        }
    }
}
