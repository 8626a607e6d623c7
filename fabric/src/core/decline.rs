//! Receives that may end without taking their message, which stays for the next one.

use super::Core;
use crate::context::rx::{Envelope, PostedReceive};
use crate::{Cause, Completion, ErrorEntry, Event, OpFlags};

impl Core<'_> {
    /// Whether `receive` leaves the message. If so, it has ended.
    pub(crate) fn declines(&mut self, envelope: &Envelope, receive: &PostedReceive) -> bool {
        let PostedReceive { buffer, request } = receive;
        let completion = self.describe(envelope, request.context);
        if request.flags.contains(OpFlags::PEEK) {
            self.enqueue(completion, Event::Receive);
        } else if envelope.len > buffer.len() {
            let nothing = Completion { len: 0, ..completion };
            let entry = self.error_entry(nothing, Cause::Truncated, Some(envelope.peer));
            self.report_error(ErrorEntry { excess: envelope.len, ..entry });
        } else {
            return false;
        }
        true
    }

    /// The first receive that takes the message, given that the one at `position` may not.
    #[inline(never)]
    pub(crate) fn take_selective(
        &mut self,
        envelope: &Envelope,
        mut position: usize,
    ) -> Option<PostedReceive> {
        // A loop, since any number of receives may decline one message.
        loop {
            let posted = self.posted(envelope.is_tagged());
            let flags = posted.queue.get_mut(position).1.request.flags;
            if flags.contains(OpFlags::MULTI) {
                return self.take_from_multi(envelope, position);
            } else if !flags.intersects(OpFlags::SELECTIVE) {
                return self.take_receive(envelope);
            }
            let (_, receive) = posted.queue.take(position);
            if !self.declines(envelope, &receive) {
                return Some(receive);
            }
            position = self.find_receive(envelope)?;
        }
    }
}
