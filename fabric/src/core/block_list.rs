//! The end of a block list: its notification, and its one completion.

use super::Core;
use crate::context::transfer::Role;
use crate::context::tx::ListState;
use crate::link::PeerId;
use crate::{Action, Buffer, Cause, CompletionLevel, Event, Notification, OpFlags};

impl Core<'_> {
    /// One of the operations that make up the list with this number has ended.
    #[inline(never)]
    pub(crate) fn complete_listed(
        &mut self,
        number: usize,
        peer: PeerId,
        outcome: Result<(), Cause>,
    ) {
        let list = &mut self.endpoint.tx.lists[number];
        list.outcome = list.outcome.and(outcome);
        list.unfinished -= 1;
        if list.unfinished > 0 {
            return;
        }
        if let (Ok(()), Some(notification)) = (list.outcome, list.notification.take()) {
            list.unfinished = 1;
            return self.queue_notification(number, peer, notification);
        }
        match self.endpoint.tx.lists.remove(number) {
            ListState { completion, outcome: Ok(()), .. } => {
                self.succeed(completion, Event::of(completion.flags), OpFlags::REPORT)
            }
            ListState { completion, outcome: Err(cause), .. } => {
                self.fail(completion, cause, Some(peer))
            }
        }
    }

    /// The message is past any fence, since a fenced operation waits for the whole list.
    fn queue_notification(&mut self, number: usize, peer: PeerId, notification: Notification) {
        let action = Action::Send { header: notification.header, level: CompletionLevel::Delivery };
        let flags = OpFlags::LISTED | OpFlags::REPORT | OpFlags::INJECT;
        let mut buffer = Buffer::owned(notification.payload.len());
        buffer
            .bytes_at_mut(0, usize::MAX)
            .unwrap_or_default()
            .copy_from_slice(&notification.payload);
        self.queue_operation(peer, buffer, Role::Initiator { action, context: number, flags });
    }
}
