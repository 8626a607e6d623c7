//! The end of a block list: its notification, and its one completion.

use super::Core;
use crate::context::transfer::Role;
use crate::context::tx::{Class, ListState};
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

    /// This may be within a transport's call, so the message waits in the backlog. It is past any
    /// fence, since a fenced operation waits for the whole list.
    fn queue_notification(&mut self, number: usize, peer: PeerId, notification: Notification) {
        let action = Action::Send { header: notification.header, level: CompletionLevel::Delivery };
        let flags = OpFlags::LISTED | OpFlags::REPORT | OpFlags::INJECT;
        let mut buffer = Buffer::owned(notification.payload.len());
        buffer
            .bytes_at_mut(0, usize::MAX)
            .unwrap_or_default()
            .copy_from_slice(&notification.payload);
        let id =
            self.open_transfer(peer, buffer, Role::Initiator { action, context: number, flags });
        *self.endpoint.peers[peer].backlog.released(Class::Message) += 1;
        match self.endpoint.peers[peer].failure {
            Some(cause) => self.finish(id, Err(cause)),
            None => {
                self.backlog_of(peer).messages.push_back(id);
                self.schedule_progress();
            }
        }
    }
}
