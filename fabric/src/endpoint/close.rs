//! Ending all the work of an endpoint, or of one of its sides.

use super::Endpoint;
use crate::Cause;
use crate::context::transfer::{Role, Transfer};
use crate::context::{Reports, Side};
use crate::core::Core;
use crate::link::TransferId;
use crate::transport::Transport;

/// What becomes of the operations that are unfinished when an endpoint closes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unfinished {
    /// They end without completions, as fi_endpoint(3) asks.
    Discard,
    /// They end in error entries, and the connection in an event.
    Cancel,
}

/// Whether it uses a buffer that the application has lent to `side`.
fn belongs_to(transfer: &Transfer, side: Side) -> bool {
    match &transfer.role {
        Role::Initiator { .. } => side == Side::Transmit,
        Role::Message(incoming) => side == Side::Receive && incoming.is_matched(),
        Role::Target(_) => false,
    }
}

impl<T: Transport> Endpoint<T> {
    /// Lets go of every buffer. No other call follows.
    pub fn close(&mut self, reports: &mut Reports, unfinished: Unfinished) {
        self.print_closing_line();
        // The receives of a shared context outlive the endpoint, so it must account for them.
        let reports_receives = unfinished == Unfinished::Cancel || self.state.rx.shared.is_some();
        if unfinished == Unfinished::Cancel {
            // What is only waiting for a flush is sent rather than cancelled.
            self.progress(reports);
        } else {
            self.state.unbind(Side::Transmit);
            self.state.deferred_work.clear();
        }
        if !reports_receives {
            self.state.unbind(Side::Receive);
        }
        let (mut core, transport) = self.split(reports);
        core.drain_copies();
        transport.close(&mut core);
        if !reports_receives {
            return;
        }
        core.drain_copies();
        core.cancel_backlogs();
        for id in core.transfers_of(&[Side::Transmit, Side::Receive]) {
            core.finish(id, Err(Cause::Canceled));
        }
        core.cancel_own_receives();
        if unfinished == Unfinished::Cancel {
            core.end_connection(Cause::Canceled);
        }
    }

    /// Has `side` report nothing more, and takes back all of its operations that can be.
    pub fn abandon(&mut self, reports: &mut Reports, side: Side) {
        self.state.unbind(side);
        let (mut core, transport) = self.split(reports);
        if side == Side::Receive {
            return core.cancel_own_receives();
        }
        core.cancel_backlogs();
        for id in core.transfers_of(&[side]) {
            core.cancel_started(transport, id);
        }
    }

    /// Whether every operation of `side` that has started has ended.
    pub fn is_drained(&self, side: Side) -> bool {
        let mut transfers = self.state.transfers.iter();
        !transfers.any(|(_, transfer)| belongs_to(transfer, side))
            && (side == Side::Receive || self.state.peers.iter().all(|peer| peer.backlog.is_idle()))
    }
}

impl Core<'_> {
    fn cancel_backlogs(&mut self) {
        for peer in self.endpoint.tx.backlogged.clone() {
            self.fail_backlog(peer, Cause::Canceled);
        }
    }

    /// Those that the transport has not given back, oldest first.
    fn transfers_of(&self, sides: &[Side]) -> Vec<TransferId> {
        let mut open: Vec<_> = self.endpoint.transfers.iter().collect();
        open.retain(|(_, open)| !open.finished && sides.iter().any(|&side| belongs_to(open, side)));
        open.sort_by_key(|(_, open)| open.sequence);
        open.into_iter().map(|(index, _)| TransferId::new(index)).collect()
    }
}
