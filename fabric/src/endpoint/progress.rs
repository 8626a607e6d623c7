//! Polling an endpoint, and preparing it for sleep.

use weft_os as os;

use super::Endpoint;
use crate::context::Reports;
use crate::core::Core;
use crate::link::Progress;
use crate::transport::Transport;

impl<T: Transport> Endpoint<T> {
    /// One poll on the application's behalf.
    #[inline(always)]
    pub fn progress(&mut self, reports: &mut Reports) -> Progress {
        let progress = self.poll_with(reports, T::progress);
        self.state.progress_state.note_poll(progress.contains(Progress::TX_PENDING));
        if !reports.sleepers.is_empty() {
            self.keep_armed(reports);
        }
        progress
    }

    /// One poll that looks at every descriptor.
    #[inline(never)]
    pub fn full_poll(&mut self, reports: &mut Reports) -> Progress {
        let progress = self.poll_descriptors(reports);
        self.keep_armed(reports);
        progress
    }

    /// Prepares for sleep on the transport's descriptors. False if there is work to do first.
    pub fn arm(&mut self, reports: &mut Reports) -> bool {
        let (mut core, transport) = self.split(reports);
        if !transport.arm(&mut core) {
            return false;
        }
        // What happened just before the transport was armed has raised no descriptor.
        let mut progress = self.poll_descriptors(reports);
        let (mut core, transport) = self.split(reports);
        progress |= core.fetch_unmatched(transport);
        if progress.contains(Progress::TX_PENDING) {
            self.state.progress_state.note_tx_pending();
        }
        !progress.contains(Progress::WORKED) && self.state.staging.is_idle()
    }

    /// Nothing announces that memory is back, so while it is short another poll must follow.
    fn poll_descriptors(&mut self, reports: &mut Reports) -> Progress {
        let was_short = os::require_memory().is_err();
        let mut progress = self.poll_with(reports, |transport, core| {
            transport.full_poll(core) | core.connect_deferred(transport) | core.watch_fetches()
        });
        if self.state.av.is_shared() && self.split(reports).0.follow_shared_av() {
            self.transport.release_links();
        }
        if !self.state.tx.cancelling.is_empty() {
            let (mut core, transport) = self.split(reports);
            progress |= core.expire_cancels(transport);
        }
        if was_short || os::memory_was_short() { progress | Progress::TX_PENDING } else { progress }
    }

    #[inline(always)]
    fn poll_with(
        &mut self,
        reports: &mut Reports,
        poll: impl FnOnce(&mut T, &mut Core) -> Progress,
    ) -> Progress {
        let (mut core, transport) = self.split(reports);
        let mut progress = core.poll_copies();
        progress |= poll(transport, &mut core);
        if !core.endpoint.tx.backlogged.is_empty() {
            progress |= core.start_backlogged(transport);
        }
        if core.endpoint.is_connection_due {
            progress |= core.advance_connection(transport);
        }
        if !core.endpoint.rx.to_fetch.is_empty() && core.is_fetch_due(progress.is_empty()) {
            progress |= core.fetch_unmatched(transport);
        }
        progress
    }

    /// A poll may disarm the transport, on which another thread may be sleeping.
    #[cold]
    fn keep_armed(&mut self, reports: &mut Reports) {
        reports.sleepers.forget_awake();
        if !reports.sleepers.is_empty() && !self.arm(reports) {
            reports.sleepers.wake();
        }
    }
}

impl Core<'_> {
    #[inline(never)]
    fn fetch_unmatched(&mut self, transport: &mut dyn Transport) -> Progress {
        let mut progress = Progress::empty();
        while let Some(origin) = self.start_fetch() {
            transport.resume(self, origin);
            progress = Progress::WORKED;
        }
        // A transport may hold back what was just resumed, and this poll has already flushed.
        if progress.is_empty() { progress } else { progress | transport.progress(self) }
    }
}
