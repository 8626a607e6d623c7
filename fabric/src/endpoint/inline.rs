//! An endpoint's part of the [inline path](crate::inline).

use weft_os::KeyId;

use super::Endpoint;
use crate::context::Reports;

use crate::inline::{Delivery, InlineGrant, NeedsProgress, Served};
use crate::transport::Transport;
use crate::{Addr, Completion, Header, OpFlags, SendForm};

impl<T: Transport> Endpoint<T> {
    /// Sends a message and completes it. The flags must not ask for a fence.
    #[inline(always)]
    pub fn send_inline(
        &mut self,
        reports: &mut Reports,
        form: SendForm,
        to: Addr,
        header: Header,
        payload: &[u8],
        report_as: Option<usize>,
    ) -> bool {
        let Some(link) = self.state.peers.inline_link(form, to) else { return false };
        let Some(context) = report_as else {
            return self.transport.inject_inline(form, link, header, payload);
        };
        let queue = self.state.tx.queue.as_ref().and_then(|queue| reports.queues.get_mut(queue));
        let Some(queue) = queue.filter(|queue| queue.has_room()) else { return false };
        let sent = self.transport.inject_inline(form, link, header, payload);
        if sent {
            queue.push_inline(Completion::of_send(context, header.tag.is_some()));
        }
        sent
    }

    /// Whether only an arrival can give the core work.
    #[inline(always)]
    pub fn is_core_idle(&self) -> bool {
        let state = &self.state;
        state.tx.backlogged.is_empty() && state.rx.to_fetch.is_empty() && state.staging.is_idle()
    }

    #[inline(always)]
    pub fn inline_grant(&mut self, reports: &mut Reports) -> Option<InlineGrant> {
        // These wait for the poll that follows a tick, and an empty inline poll reads no clock.
        if !self.state.tx.cancelling.is_empty() || !self.state.peers.deferred.is_empty() {
            return None;
        }
        // An arrival would leave a control message to be sent.
        if self.state.connection.as_ref().is_some_and(|it| it.phase.expects_control()) {
            return None;
        }
        let (core, transport) = self.split(reports);
        transport.inline_grant(&core)
    }

    /// The queue that receives are reported to, if they are reported nowhere else.
    #[inline]
    pub fn sole_receive_queue(&self) -> KeyId {
        let rx = &self.state.rx;
        rx.queue
            .as_ref()
            .filter(|_| rx.receive_counter.is_none())
            .map_or(KeyId::NONE, |queue| queue.id())
    }

    /// Receives the small message that has arrived at `position`, and hands its completion to
    /// `report` in place of the receive queue, which is empty.
    #[inline(always)]
    pub fn receive_small(
        &mut self,
        reports: &mut Reports,
        position: usize,
        wants_one: bool,
        mut report: impl FnMut(Completion),
    ) -> bool {
        let (mut core, transport) = self.split(reports);
        transport.receive_small(
            position,
            wants_one,
            #[inline(always)]
            |peer, header, payload| {
                core.deliver_to_oldest(
                    peer,
                    header,
                    payload,
                    OpFlags::REPORT,
                    #[inline(always)]
                    |completion, _| report(completion),
                )
                .is_some()
            },
        )
    }

    /// Receives what has arrived, and hands `each` up to `room` completions in place of the
    /// receive queue, which is empty.
    ///
    /// Returns the number of completions, also when a general poll must follow.
    #[inline(always)]
    pub fn poll_inline(
        &mut self,
        reports: &mut Reports,
        room: usize,
        mut each: impl FnMut(Completion),
    ) -> (usize, Result<Served, NeedsProgress>) {
        let (mut core, transport) = self.split(reports);
        let mut count = 0;
        let outcome = transport.poll_inline(
            &mut core,
            #[inline(always)]
            |core, peer, header, payload| {
                if count == room {
                    return Delivery::Declined;
                }
                let delivered = core.deliver_to_oldest(
                    peer,
                    header,
                    payload,
                    OpFlags::empty(),
                    #[inline(always)]
                    |completion, flags| {
                        if flags.contains(OpFlags::REPORT) {
                            each(completion);
                            count += 1;
                        }
                    },
                );
                match delivered {
                    None => Delivery::Declined,
                    Some(()) if count < room => Delivery::Continue,
                    Some(()) => Delivery::Pause,
                }
            },
        );
        (count, outcome)
    }
}
