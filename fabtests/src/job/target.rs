//! The provider that a job runs on.

use serde::Serialize;

use super::Job;
use crate::api::BUILT_IN;

/// A provider that opens.
pub struct Target {
    /// Its name.
    pub name: String,
    /// Where it was found, such as "libfabric 2.6".
    pub origin: String,
}

impl Target {
    /// A job of two ranks with host memory. If libfabric did not offer the provider, they do not
    /// load it again: some builds take far longer to load than a case takes to run.
    pub fn job(&self, task: impl Serialize) -> Job {
        Job::new(task, &self.name, self.origin == BUILT_IN)
    }
}
