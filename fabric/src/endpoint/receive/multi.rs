//! Multi-receive: one buffer that takes message after message.

use super::{Envelope, PostedReceive, ReceiveContext};
use crate::endpoint::Core;
use crate::matcher::Pattern;
use crate::transport::Transport;
use crate::{Buffer, Completion, CompletionFlags, Event};

pub(super) struct Multi {
    buffer: Buffer,
    used: usize,
    /// Parts given to messages that have not completed.
    parts: usize,
    /// It takes no more messages, and goes back to the caller with its last part.
    retired: bool,
}

impl Core<'_> {
    #[inline(never)]
    pub(super) fn post_multi(
        &mut self,
        transport: &mut dyn Transport,
        side: usize,
        pattern: Pattern,
        PostedReceive { buffer, mut receive_context }: PostedReceive,
    ) {
        let multi = Multi { buffer, used: 0, parts: 0, retired: false };
        receive_context.multi = self.endpoint.matching.multis.insert(multi) as u32;
        while let Some(position) = self.endpoint.matching.unexpected[side].find(pattern) {
            let queue = &mut self.endpoint.matching.unexpected[side].queue;
            let len = queue.get_mut(position).1.envelope.len;
            let (part, retired) = self.carve(receive_context, len);
            if part.is_some() {
                let (_, message) = self.endpoint.matching.unexpected[side].queue.take(position);
                if let Some(origin) = self.consume(message, part) {
                    transport.resume(self, origin);
                }
            }
            if retired {
                return;
            }
        }
        self.await_message(
            transport,
            side,
            pattern,
            PostedReceive { buffer: Buffer::default(), receive_context },
        );
    }

    /// Room for a message in the multi-receive at `position`, or else in a later receive.
    #[inline(never)]
    pub(super) fn take_from_multi(
        &mut self,
        envelope: &Envelope,
        position: usize,
    ) -> Option<PostedReceive> {
        let side = envelope.side();
        let receive_context =
            self.endpoint.matching.posted[side].queue.get_mut(position).1.receive_context;
        let (part, retired) = self.carve(receive_context, envelope.len);
        if retired {
            self.endpoint.matching.posted[side].queue.take(position);
        }
        part.or_else(|| self.take_receive(envelope))
    }

    /// The next `len` bytes, and whether the buffer is now retired. A message is truncated only
    /// if it would not fit the buffer even when empty.
    fn carve(
        &mut self,
        receive_context: ReceiveContext,
        len: usize,
    ) -> (Option<PostedReceive>, bool) {
        let multi = &mut self.endpoint.matching.multis[receive_context.multi as usize];
        let left = multi.buffer.len() - multi.used;
        if len > left && multi.used > 0 {
            if self.retire_multi(receive_context) {
                let release = Completion::new(receive_context.context, CompletionFlags::MULTI_RECV);
                self.enqueue(release, Event::Receive);
            }
            return (None, true);
        }
        let len = len.min(left);
        let buffer = multi.buffer.part(multi.used, len);
        multi.used += len;
        multi.parts += 1;
        multi.retired = left - len < self.endpoint.spec.min_multi_receive.max(1);
        (Some(PostedReceive { buffer, receive_context }), multi.retired)
    }

    /// Takes no more messages into the buffer. True if that releases it.
    pub(super) fn retire_multi(&mut self, receive_context: ReceiveContext) -> bool {
        self.release_after(receive_context, |multi| multi.retired = true)
    }

    /// A message in the buffer has completed. True if that releases it.
    pub(super) fn return_part(&mut self, receive_context: ReceiveContext) -> bool {
        self.release_after(receive_context, |multi| multi.parts -= 1)
    }

    fn release_after(
        &mut self,
        receive_context: ReceiveContext,
        change: impl FnOnce(&mut Multi),
    ) -> bool {
        let multis = &mut self.endpoint.matching.multis;
        let multi = &mut multis[receive_context.multi as usize];
        change(multi);
        let released = multi.retired && multi.parts == 0;
        if released {
            multis.remove(receive_context.multi as usize);
        }
        released
    }
}
