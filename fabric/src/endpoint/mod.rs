//! An endpoint: a core and its transport. The application's calls enter here.

mod block_list;
mod cancel;
mod close;
mod connection;
mod initiate;
mod inline;
mod merge;
mod progress;
mod receive;
mod task;

pub use close::Unfinished;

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

    pub fn counters(&self) -> Vec<(&'static str, u64)> {
        let mut counters = Vec::new();
        self.transport.counters(&mut |name, value| counters.push((name, value)));
        counters.extend(self.state.staging.counters());
        counters.extend(self.state.fallbacks.clone());
        counters.push(("reconnections", self.state.peers.reconnections));
        counters.push(("unexpected_peak", self.state.rx.unexpected_peak as u64));
        counters
    }

    /// Prints its counters if they are wanted, and only once.
    pub fn print_closing_line(&mut self) {
        if let Some(stats) = self.state.stats.take() {
            stats.closed(&self.counters());
        }
    }
}
