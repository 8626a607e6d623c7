//! Starting a block list, as reads or writes of as many blocks each as the transport takes.

use weft_os as os;

use super::Endpoint;
use crate::context::Reports;
use crate::context::tx::{Class, ListState};
use crate::core::Core;
use crate::transport::Transport;
use crate::{
    Action, Block, BlockList, Buffer, Completion, Error, INJECT_LIMIT, ListAction, OpFlags,
    Operation, Result, RmaIovs,
};

impl<T: Transport> Endpoint<T> {
    pub fn post_list(&mut self, reports: &mut Reports, list: BlockList) -> Result<()> {
        let (mut core, transport) = self.split(reports);
        let result = core.post_list(transport, list);
        if matches!(result, Err(Error::Again)) {
            self.progress(reports);
        }
        self.split(reports).0.notify();
        result
    }
}

fn len_of(block: &Block) -> usize {
    block.remote.len.get() as usize
}

fn validate(BlockList { buffer, blocks, notification, .. }: &BlockList) -> Result<()> {
    let fits = |block: &Block| {
        block.offset.checked_add(len_of(block)).is_some_and(|end| end <= buffer.len())
    };
    if !blocks.iter().all(fits) {
        Err(Error::Invalid("a block is not within the buffer"))
    } else if notification.as_ref().is_some_and(|note| note.payload.len() > INJECT_LIMIT) {
        Err(Error::TooLong(INJECT_LIMIT))
    } else {
        Ok(())
    }
}

impl Core<'_> {
    fn post_list(&mut self, transport: &mut dyn Transport, list: BlockList) -> Result<()> {
        validate(&list)?;
        os::require_memory()?;
        let BlockList { to, action, buffer, blocks, notification, context } = list;
        let peer = self.peer_at(to)?;
        let action_on = |rma_iovs| Action::rma(action == ListAction::Write, rma_iovs, None);
        if self.endpoint.peers[peer].backlog.len() >= Class::OneSided.backlog_limit() {
            return Err(Error::Again);
        }
        let completion = Completion::new(context, action_on(RmaIovs::new()).completion_flags());
        if let Err(cause) = self.route_to(transport, peer) {
            self.fail(completion, cause, Some(peer));
            return Ok(());
        }

        // This call counts as one of the list's operations, so that the list cannot end under it.
        let state = ListState { completion, notification, unfinished: 1, outcome: Ok(()) };
        let number = self.endpoint.tx.lists.insert(state);

        for blocks in blocks.chunks(transport.rma_iov_limit()) {
            self.endpoint.tx.lists[number].unfinished += 1;
            let operation = Operation {
                to,
                action: action_on(blocks.iter().map(|block| block.remote).collect()),
                buffer: Buffer::join(
                    blocks.iter().map(|block| (&buffer, block.offset, len_of(block))),
                ),
                context: number,
                flags: OpFlags::LISTED | OpFlags::REPORT,
            };
            self.start_listed(transport, peer, operation);
        }

        self.complete_listed(number, peer, Ok(()));
        Ok(())
    }
}
