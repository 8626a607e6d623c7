//! The borrow of an endpoint that the core's rules work on.

use std::fmt::Display;

use crate::context::{EndpointState, Reports};

/// What a transport sees of its endpoint.
pub struct Core<'a> {
    pub(crate) endpoint: &'a mut EndpointState,
    pub(crate) reports: &'a mut Reports,
}

impl Core<'_> {
    /// Asks for a poll before any further completion is handed out, and within about a millisecond
    /// whether or not the application makes another call.
    #[inline]
    pub fn schedule_progress(&mut self) {
        self.reports.is_flush_due = true;
        self.endpoint.progress_state.schedule_progress();
    }

    /// Counts the use of a slower path under `name`, and says why the first time.
    #[cold]
    pub fn fell_back(&mut self, name: &'static str, reason: impl Display) {
        let count = self.endpoint.fallbacks.entry(name).or_default();
        if *count == 0 {
            log::warn!("{name}: {reason}");
        }
        *count += 1;
    }

    /// Call it after anything that may have left work which no descriptor will announce.
    #[inline]
    pub(crate) fn notify(&mut self) {
        self.reports.sleepers.wake();
        self.endpoint.progress_state.notify();
    }
}
