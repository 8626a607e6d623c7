//! Multi-receive: one buffer that takes message after message.

use super::Core;
use crate::context::rx::{Envelope, MultiReceive, PostedReceive, ReceiveRequest};
use crate::{Completion, CompletionFlags, ErrorEntry, Event};

impl Core<'_> {
    /// Room for a message in the multi-receive at `position`, or else in a later receive.
    #[inline(never)]
    pub(crate) fn take_from_multi(
        &mut self,
        envelope: &Envelope,
        position: usize,
    ) -> Option<PostedReceive> {
        let request = self.posted(envelope.is_tagged()).queue.get_mut(position).1.request;
        let (part, retired) = self.carve(request, envelope.len);
        if retired {
            self.posted(envelope.is_tagged()).queue.take(position);
        }
        part.or_else(|| self.take_receive(envelope))
    }

    /// The next `len` bytes, and whether the buffer is now retired. A message is truncated only
    /// if it would not fit the buffer even when empty.
    pub(crate) fn carve(
        &mut self,
        request: ReceiveRequest,
        len: usize,
    ) -> (Option<PostedReceive>, bool) {
        let (multis, least_room) = self.multi_receives();
        let multi = &mut multis[request.multi as usize];
        let left = multi.buffer.len() - multi.used;
        if len > left && multi.used > 0 {
            if self.retire_multi(request).is_some() {
                let release = Completion::new(request.context, CompletionFlags::MULTI_RECV);
                self.enqueue(release, Event::Receive);
            }
            return (None, true);
        }
        let len = len.min(left);
        let buffer = multi.buffer.part(multi.used, len);
        multi.used += len;
        multi.parts += 1;
        multi.retired = left - len < least_room.max(1);
        (Some(PostedReceive { buffer, request }), multi.retired)
    }

    /// Takes no more messages into the buffer, and reports `entry` once none is left in it. The
    /// caller may free the buffer when it sees an error.
    pub(crate) fn fail_multi(&mut self, request: ReceiveRequest, mut entry: ErrorEntry) {
        entry.completion.flags |= CompletionFlags::MULTI_RECV;
        match self.retire_multi(request) {
            Some(_) => self.report_error(entry),
            None => self.multi_receives().0[request.multi as usize].failure = Some(entry.into()),
        }
    }

    /// Takes no more messages into the buffer, and returns it if that releases it.
    fn retire_multi(&mut self, request: ReceiveRequest) -> Option<MultiReceive> {
        self.release_after(request, |multi| multi.retired = true)
    }

    /// A message in the buffer has completed. Returns the buffer if that releases it.
    pub(crate) fn return_part(&mut self, request: ReceiveRequest) -> Option<MultiReceive> {
        self.release_after(request, |multi| multi.parts -= 1)
    }

    fn release_after(
        &mut self,
        request: ReceiveRequest,
        change: impl FnOnce(&mut MultiReceive),
    ) -> Option<MultiReceive> {
        let (multis, _) = self.multi_receives();
        let multi = &mut multis[request.multi as usize];
        change(multi);
        (multi.retired && multi.parts == 0).then(|| multis.remove(request.multi as usize))
    }
}
