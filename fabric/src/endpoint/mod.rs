//! An endpoint: a core and its transport. The application's calls enter here.

mod block_list;
mod cancel;
mod close;
mod connection;
mod counters;
mod initiate;
mod inline;
mod merge;
mod progress;
mod receive;
mod task;

pub use close::Unfinished;
pub use counters::{Counters, PeerCounters};

use crate::context::{EndpointState, Reports};
use crate::core::Core;
use crate::transport::Transport;

/// It is generic so that the transport's small-message calls are static, and can be inlined.
pub struct Endpoint<T> {
    pub state: EndpointState,
    pub transport: T,
}

impl<T: Transport> Endpoint<T> {
    #[inline(always)]
    pub fn split<'a>(&'a mut self, reports: &'a mut Reports) -> (Core<'a>, &'a mut T) {
        (Core { endpoint: &mut self.state, reports }, &mut self.transport)
    }

    /// Forgets a region. On return no access touches its memory.
    pub fn close_region(&mut self, reports: &mut Reports, key: u64) {
        let (mut core, transport) = self.split(reports);
        let accesses = core.accesses_to(key);
        for &origin in accesses.iter().flatten() {
            transport.revoke(&mut core, origin);
        }
        if !accesses.is_empty() {
            core.drain_copies();
            core.notify();
        }
        core.endpoint.regions.evict(key);
    }
}
