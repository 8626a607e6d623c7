//! Merging the GPU reads or writes that are queued together into one transfer.
//!
//! The kernel copies a block in far less time than it takes to carry a transfer through both
//! processes. So while others are under way, such an operation waits in the backlog until the next
//! poll, and those that follow it join it there. Each keeps its own completion, at both ends.

use std::collections::VecDeque;

use crate::context::transfer::Role;
use crate::context::tx::{Class, MergedOperation};
use crate::core::Core;
use crate::link::{Link, PeerId, Reach, TransferId};
use crate::transport::Transport;
use crate::{Action, Buffer, Cause, IOV_LIMIT, Iov, OpFlags};

/// With this many reads and writes under way, the next one is in no hurry.
const QUEUE_DEPTH: u32 = 8;

/// The bytes of a longer operation take more time than its transfer.
const LEN_LIMIT: usize = 256 << 10;

/// The data of a write.
fn data_of(action: &Action) -> Option<u64> {
    match action {
        Action::Write { data, .. } => *data,
        _ => None,
    }
}

/// What the operations of a group have in common: whether they write, whether they have data, and
/// their region, whose closing ends them all.
fn form_of(action: &Action) -> Option<(bool, bool, u64)> {
    let (Action::Write { rma_iovs, .. } | Action::Read { rma_iovs }) = action else { return None };
    Some((
        matches!(action, Action::Write { .. }),
        data_of(action).is_some(),
        rma_iovs.first()?.key.get(),
    ))
}

impl Core<'_> {
    /// Whether an operation, which no fence holds back, is to be [merged](Self::merge).
    #[inline]
    pub(super) fn may_merge(
        &mut self,
        (peer, link): (PeerId, Link),
        action: &Action,
        buffer: &Buffer,
        flags: OpFlags,
    ) -> bool {
        let (Action::Write { rma_iovs, .. } | Action::Read { rma_iovs }) = action else {
            return false;
        };
        matches!(buffer.scattered(), Some([Iov { device: Some(_), len: ..=LEN_LIMIT, .. }]))
            && rma_iovs.len() == 1
            && link.reach == Reach::Local
            && link != Link::DEFERRED
            && (OpFlags::REPORT | OpFlags::MORE).contains(flags)
            && !self.endpoint.tx.strict_order
            // A cancel looks for single operations, and the backlog's limit counts transfers.
            && self.endpoint.tx.cancellable.is_none()
            && self.endpoint.peers[peer].backlog.len() < Class::OneSided.backlog_limit() / IOV_LIMIT
            && (flags.contains(OpFlags::MORE) || self.is_deep(peer) || self.open_group(peer, action).is_some())
    }

    fn is_deep(&mut self, peer: PeerId) -> bool {
        *self.endpoint.peers[peer].backlog.released(Class::OneSided) >= QUEUE_DEPTH
    }

    /// The merged transfer at the end of the backlog, if `action` can join it.
    fn open_group(&self, peer: PeerId, action: &Action) -> Option<TransferId> {
        let &id = self.endpoint.peers[peer].backlog.queues.as_ref()?.one_sided.back()?;
        let Role::Initiator { action: first, context, flags } =
            &self.endpoint.transfers[id.index()].role
        else {
            return None;
        };

        let fits = flags.contains(OpFlags::MERGED)
            && self.endpoint.tx.merged[*context].len() < IOV_LIMIT
            && form_of(first) == form_of(action);
        fits.then_some(id)
    }

    pub(super) fn merge(
        &mut self,
        transport: &mut dyn Transport,
        peer: PeerId,
        (action, buffer): (Action, Buffer),
        context: usize,
        flags: OpFlags,
    ) {
        let operation = MergedOperation { context, flags, data: data_of(&action) };
        let count = match self.open_group(peer, &action) {
            Some(id) => self.join_group(id, action, buffer, operation),
            None => {
                let mut operations = Vec::with_capacity(IOV_LIMIT);
                operations.push(operation);
                let (context, flags) =
                    (self.endpoint.tx.merged.insert(operations), OpFlags::MERGED | OpFlags::REPORT);
                self.queue_operation(peer, buffer, Role::Initiator { action, context, flags });
                1
            }
        };
        if count == IOV_LIMIT || !(flags.contains(OpFlags::MORE) || self.is_deep(peer)) {
            while self.start_ready(transport, peer) {}
        }
    }

    /// Gives each merged operation that has not started a transfer of its own.
    #[cold]
    pub(super) fn split_waiting_groups(&mut self) {
        for peer in self.endpoint.tx.backlogged.clone() {
            let queue = std::mem::take(&mut self.endpoint.peers[peer].backlog.queues().one_sided);
            let is_group = |id: &TransferId| self.merged_data(*id).is_some();
            let (groups, others): (VecDeque<_>, _) = queue.into_iter().partition(is_group);
            self.endpoint.peers[peer].backlog.queues().one_sided = others;
            // The operations of a group that is refused are queued one by one.
            groups.into_iter().for_each(|id| self.finish(id, Err(Cause::Denied)));
        }
    }

    /// Returns how many operations the transfer has now.
    fn join_group(
        &mut self,
        id: TransferId,
        action: Action,
        buffer: Buffer,
        operation: MergedOperation,
    ) -> usize {
        let transfer = &mut self.endpoint.transfers[id.index()];
        let (
            Role::Initiator {
                action: Action::Write { rma_iovs, .. } | Action::Read { rma_iovs },
                context,
                ..
            },
            Action::Write { rma_iovs: more, .. } | Action::Read { rma_iovs: more },
        ) = (&mut transfer.role, action)
        else {
            unreachable!("only reads and writes are merged");
        };
        rma_iovs.reserve_exact(IOV_LIMIT - rma_iovs.len());
        rma_iovs.push(more[0]);
        transfer.buffer.append(buffer);
        self.endpoint.tx.merged[*context].push(operation);
        rma_iovs.len()
    }
}
