//! A transfer that carries several reads or writes, one for each of its RMA iovs.

use super::Core;
use crate::context::transfer::{AccessRecord, Role};
use crate::context::tx::MergedOperation;
use crate::link::{Origin, PeerId, TransferId};
use crate::{Access, Action, Buffer, Cause, Completion, CompletionFlags, Event, OpFlags, RmaIov};

impl Core<'_> {
    /// If a transfer given to [`start`](crate::transport::Transport::start) is a merged one: the
    /// data of each of its writes. Either all of them have data, or none has. Only a
    /// [local](crate::transport::Reach::Local) link is given such a transfer.
    pub fn merged_data(&self, id: TransferId) -> Option<impl Iterator<Item = u64>> {
        let Role::Initiator { context, flags, .. } = self.endpoint.transfers[id.index()].role
        else {
            return None;
        };
        let operations =
            flags.contains(OpFlags::MERGED).then(|| &self.endpoint.tx.merged[context])?;
        Some(operations.iter().filter_map(|operation| operation.data))
    }

    /// [`Self::open_rma_target`] for a merged transfer, with the [data](Self::merged_data) of its
    /// operations. If any of them is refused, all are, and the peer tries each by itself.
    pub fn open_merged_target(
        &mut self,
        peer: PeerId,
        origin: Origin,
        rma_iovs: &[RmaIov],
        access: Access,
        data: &[u64],
    ) -> Result<TransferId, Cause> {
        if self.endpoint.regions.any_single_use(rma_iovs) {
            return Err(Cause::Denied);
        }
        let id = self.open_rma_target(peer, origin, rma_iovs, access, None)?;
        if let Role::Target(target) = &mut self.transfer(id).role {
            let data = data.iter().copied().map(Some).chain(std::iter::repeat(None));
            target.merged = rma_iovs.iter().copied().zip(data).collect();
        }
        Ok(id)
    }

    /// Reports each of the operations that a peer has merged.
    pub(crate) fn report_merged_access(
        &mut self,
        peer: PeerId,
        memory: &Buffer,
        writes: bool,
        operations: &[(RmaIov, Option<u64>)],
    ) {
        let mut offset = 0;
        for &(rma_iov, data) in operations {
            let len = rma_iov.len.get() as usize;
            if self.may_report(data) {
                let address = memory.iov_at(offset).map_or(0, |iov| iov.address);
                let record = AccessRecord::new(CompletionFlags::RMA, &[rma_iov], writes, data);
                self.report_access(peer, (address, len), &record);
            }
            offset += len;
        }
    }

    /// Completes each operation of the merged transfer with this number.
    #[inline(never)]
    pub(crate) fn complete_merged(
        &mut self,
        number: usize,
        peer: PeerId,
        (action, buffer): (Action, Buffer),
        outcome: Result<(), Cause>,
    ) {
        let (operations, kind) =
            (self.endpoint.tx.merged.remove(number), action.completion_flags());
        if outcome == Err(Cause::Denied) {
            return self.queue_singly(peer, &action, &buffer, operations);
        }
        for MergedOperation { context, flags, .. } in operations {
            let completion = Completion::new(context, kind);
            match outcome {
                Ok(()) => self.succeed(completion, Event::of(kind), flags),
                Err(cause) => self.fail(completion, cause, Some(peer)),
            }
        }
    }

    /// So that only those fail which the target refuses. It has reported none of them.
    #[cold]
    fn queue_singly(
        &mut self,
        peer: PeerId,
        merged: &Action,
        buffer: &Buffer,
        operations: Vec<MergedOperation>,
    ) {
        let (Action::Write { rma_iovs, .. } | Action::Read { rma_iovs }) = merged else {
            unreachable!("only reads and writes are merged");
        };
        let mut offset = 0;
        for (MergedOperation { context, flags, data }, &rma_iov) in
            operations.into_iter().zip(rma_iovs)
        {
            let action =
                Action::rma(matches!(merged, Action::Write { .. }), [rma_iov].into(), data);
            let len = rma_iov.len.get() as usize;
            self.queue_operation(
                peer,
                buffer.part(offset, len),
                Role::Initiator { action, context, flags },
            );
            offset += len;
        }
    }
}
