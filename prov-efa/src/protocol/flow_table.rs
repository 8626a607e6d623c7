//! Opening and ending a peer's flows.

use weft_fabric::Cause;
use weft_fabric::transport::TransferId;

use super::context::Context;
use super::flow::{End, Flow, ONE_SIDED_LIMIT, Purpose};
use super::peer::{Peer, PeerState};
use crate::packet::{Body, Features};

impl Peer {
    /// Ids are not reused for a long time, so a packet for a flow that has failed finds none.
    pub(super) fn new_id(&mut self) -> u32 {
        loop {
            self.next_flow = self.next_flow.wrapping_add(1);
            if !self.flows.contains_key(&self.next_flow) {
                return self.next_flow;
            }
        }
    }

    pub(super) fn open_flow(&mut self, id: u32, flow: Flow) {
        match flow.purpose {
            Purpose::Message(_) => {}
            Purpose::Ours => self.our_one_sided += 1,
            Purpose::Theirs => self.their_one_sided += 1,
        }
        self.flows.insert(id, flow);
    }

    pub(super) fn end_flow(&mut self, cx: &mut Context, id: u32, outcome: Result<(), Cause>) {
        if outcome.is_err()
            && let Some(flow) = self.flows.get(&id)
        {
            cx.device.abandon(flow.transfer);
        }
        if let Some(transfer) = self.remove_flow(cx, id) {
            cx.core.finish(transfer, outcome);
        }
    }

    /// Forgets a flow, and returns its transfer unfinished.
    pub(super) fn remove_flow(&mut self, cx: &mut Context, id: u32) -> Option<TransferId> {
        let Flow { transfer, purpose, is_held_by_device, end, .. } = self.flows.remove(&id)?;
        match (purpose, &end) {
            (Purpose::Message(msg_id), End::Sink(_))
                if self.unfinished.get(&msg_id) == Some(&id) =>
            {
                self.unfinished.remove(&msg_id);
            }
            (Purpose::Message(_), _) => {}
            (Purpose::Ours, _) => self.our_one_sided -= 1,
            (Purpose::Theirs, _) => self.their_one_sided -= 1,
        }
        match end {
            End::Source(source) => source.release(cx),
            End::Sink(sink) => cx.end_copies(sink.copying),
            End::Rdma(_) => {}
        }
        if is_held_by_device {
            for packet in std::mem::take(&mut self.refused) {
                match packet.borrows(transfer) {
                    true => self.sent(cx, packet),
                    false => self.refused.push_back(packet),
                }
            }
            cx.device.release(self.index, transfer);
        }
        Some(transfer)
    }

    /// Ends a flow for a reason at this end, and tells the other.
    pub(super) fn abort(&mut self, cx: &mut Context, id: u32, cause: Cause) {
        if let Some(partner) = self.flows.get(&id).and_then(|flow| flow.partner) {
            self.send_error(cx, partner, cause);
        }
        self.end_flow(cx, id, Err(cause));
    }

    /// Tells the peer that its flow `id` has failed, if it knows the packet for that.
    pub(super) fn send_error(&mut self, cx: &mut Context, id: u32, cause: Cause) {
        if self.features.intersects(Features::WEFT | Features::PEER_ERROR) {
            let errno = match cause {
                Cause::Denied => libc::EACCES,
                Cause::Canceled => libc::ECANCELED,
                _ => libc::EIO,
            };
            self.send_control(cx, Body::PeerError { id, errno: errno.cast_unsigned() });
        } else if self.state == PeerState::AwaitingHandshake
            && self.pending_errors.len() < ONE_SIDED_LIMIT
        {
            self.pending_errors.push((id, cause));
        } else {
            log::warn!("{} cannot be told that {cause}", cx.core.address(self.id));
        }
    }

    pub(super) fn receive_error(&mut self, cx: &mut Context, id: u32, errno: u32) {
        let cause = match errno.cast_signed() {
            libc::EACCES => Cause::Denied,
            libc::ECANCELED => Cause::Canceled,
            _ => Cause::Device,
        };
        self.end_flow(cx, id, Err(cause));
    }

    /// The region under the flow `id` is closing.
    pub fn revoke(&mut self, cx: &mut Context, id: u32) {
        self.abort(cx, id, Cause::Denied);
    }
}
