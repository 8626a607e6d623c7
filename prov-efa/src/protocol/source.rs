//! The end of a flow that has the bytes.

use std::collections::VecDeque;

use weft_fabric::transport::TransferId;
use weft_fabric::{Action, Cause, CompletionLevel};

use super::context::Context;
use super::flow::{Chunk, End, Ending, Flow, Purpose, RdmaStep, Source};
use super::peer::Peer;
use crate::device::{Outgoing, ZeroCopy};
use crate::packet::{Body, DATA_HEADER, Form, Message};

/// GPU memory comes to the host in chunks of this size, this many at a time.
const CHUNK: usize = 256 << 10;
const CHUNKS_AHEAD: usize = 3;

/// A shorter payload is copied, which saves waiting for its acknowledgement.
pub const LEAST_ZERO_COPY: usize = 1 << 10;

/// What a source has left to send.
enum Remaining {
    More,
    /// The next bytes have not left the GPU yet.
    Waiting,
    Nothing,
}

impl Source {
    pub fn new(sent: usize, ending: Ending, unacked_packets: u32) -> Self {
        let chunks = VecDeque::new();
        Self {
            sent,
            cleared: sent,
            ending,
            unacked_packets,
            exposed: false,
            is_gathered: None,
            responds: false,
            chunks,
        }
    }

    /// The source of a peer's read, which has cleared `window` bytes.
    pub fn responding(window: usize) -> Self {
        // Closing the region could not take back a packet that the card has yet to gather.
        let source = Self::new(0, Ending::Acknowledged, 0);
        Self { cleared: window, responds: true, is_gathered: Some(false), ..source }
    }

    pub fn expose(&mut self, cx: &mut Context) {
        self.exposed = true;
        cx.common.exposed_sources += 1;
    }

    pub fn release(self, cx: &mut Context) {
        cx.common.exposed_sources -= usize::from(self.exposed);
        self.chunks.into_iter().for_each(|chunk| cx.core.unstage(chunk.staged));
    }

    fn has_bytes_to_send(&self) -> bool {
        self.sent < self.cleared || self.responds
    }

    fn stage_ahead(&mut self, cx: &mut Context, transfer: TransferId) {
        let mut start = self.chunks.back().map_or(self.sent, |chunk| chunk.bytes.end);
        while self.chunks.len() < CHUNKS_AHEAD
            && cx.core.buffer(transfer).iov_at(start).is_some_and(|iov| iov.device.is_some())
        {
            let (staged, len) = cx.core.stage(transfer, start, CHUNK);
            self.chunks.push_back(Chunk { staged, bytes: start..start + len });
            start += len;
        }
    }
}

impl Peer {
    pub(super) fn end_if_sent(&mut self, cx: &mut Context, id: u32) {
        if let Some(Flow { len, end: End::Source(source), .. }) = self.flows.get(&id)
            && (source.ending, source.sent, source.unacked_packets)
                == (Ending::Acknowledged, *len, 0)
            && !source.responds
        {
            self.end_flow(cx, id, Ok(()));
        }
    }

    pub(super) fn acknowledged(&mut self, cx: &mut Context, id: u32) {
        if let Some(Flow { end: End::Source(source), .. }) = self.flows.get_mut(&id) {
            source.unacked_packets = source.unacked_packets.saturating_sub(1);
            self.end_if_sent(cx, id);
        }
    }

    pub(super) fn receive_confirmation(&mut self, cx: &mut Context, id: u32) -> Result<(), Cause> {
        match self.flows.get(&id) {
            Some(Flow { len, end: End::Source(source), .. })
                if source.ending == Ending::Confirmed
                    && (source.exposed || source.sent == *len) =>
            {
                self.end_flow(cx, id, Ok(()));
                Ok(())
            }
            Some(Flow { end: End::Rdma(RdmaStep::Reported), .. }) => {
                self.end_flow(cx, id, Ok(()));
                Ok(())
            }
            Some(_) => Err(Cause::Protocol),
            None => Ok(()),
        }
    }

    /// The sink has room for `window` more bytes.
    pub(super) fn receive_cts(
        &mut self,
        id: u32,
        recv_id: u32,
        window: usize,
    ) -> Result<(), Cause> {
        let Some(flow) = self.flows.get_mut(&id) else { return Ok(()) };
        match &mut flow.end {
            End::Source(source)
                if !source.exposed && !source.has_bytes_to_send() && source.sent < flow.len =>
            {
                source.cleared = flow.len.min(source.sent + window);
                flow.partner = Some(recv_id);
                self.send_queue.push_back(id);
                Ok(())
            }
            _ => Err(Cause::Protocol),
        }
    }

    /// The peer cannot read the buffer, so the rest goes by long-CTS.
    pub(super) fn receive_read_nack(
        &mut self,
        cx: &mut Context,
        send_id: u32,
    ) -> Result<(), Cause> {
        let Some(flow) = self.flows.get_mut(&send_id) else { return Ok(()) };
        let End::Source(source @ Source { exposed: true, .. }) = &mut flow.end else {
            return Err(Cause::Protocol);
        };
        source.exposed = false;
        cx.common.exposed_sources -= 1;
        cx.common.counters.read_nacks += 1;
        let form = |receipt| Form::LongCts { len: flow.len, send_id, receipt };
        let body = match (cx.core.action(flow.transfer), flow.purpose) {
            (&Action::Send { header, level }, Purpose::Message(msg_id)) => {
                if level < CompletionLevel::Delivery {
                    source.ending = Ending::Acknowledged;
                }
                let form = form(level >= CompletionLevel::Delivery);
                Body::Message(Message {
                    msg_id,
                    header,
                    form,
                    receipt_when_held: false,
                    after_nack: true,
                })
            }
            (Action::Write { rma_iovs, data }, _) => {
                Body::Write { rma_iovs: rma_iovs.clone(), data: *data, form: form(true) }
            }
            _ => unreachable!("only sends and writes are exposed"),
        };
        self.send_control(cx, body);
        Ok(())
    }

    /// Sends cleared bytes, oldest flow first, as long as they can leave at once. Among other
    /// packets they take turns, or a stream of messages would starve them.
    pub(super) fn send_queued(&mut self, cx: &mut Context) -> bool {
        let mut worked = false;
        while let Some(&id) = self.send_queue.front()
            && (self.data_is_due || cx.device.backlog(self.index) == 0)
        {
            match self.send_data(cx, id) {
                Ok(Remaining::More) => {}
                Ok(Remaining::Waiting) => break,
                Ok(Remaining::Nothing) => {
                    self.send_queue.pop_front();
                    self.end_if_sent(cx, id);
                }
                Err(cause) => self.abort(cx, id, cause),
            }
            (worked, self.data_is_due) = (true, false);
        }
        worked
    }

    /// Sends the next packet of a source.
    fn send_data(&mut self, cx: &mut Context, id: u32) -> Result<Remaining, Cause> {
        let (most, from) = (self.path.segment - DATA_HEADER, self.sender());
        let Some(Flow {
            transfer,
            partner: Some(recv_id),
            is_held_by_device,
            end: End::Source(source),
            ..
        }) = self.flows.get_mut(&id)
        else {
            return Ok(Remaining::Nothing);
        };
        let (transfer, recv_id, offset) = (*transfer, *recv_id, source.sent);
        let most = most.min(source.cleared - offset);
        let body = match source.responds {
            true => Body::ReadResponse { send_id: id, recv_id },
            false => Body::Data { recv_id, offset },
        };
        let in_host =
            if most == 0 { Some(&[][..]) } else { cx.core.buffer(transfer).bytes_at(offset, most) };
        let is_gathered =
            *source.is_gathered.get_or_insert_with(|| cx.device.gathers(cx.core, transfer));
        let lent = match in_host {
            Some(bytes) => Some(bytes.len()).filter(|&len| len >= LEAST_ZERO_COPY),
            None if is_gathered => {
                cx.core.buffer(transfer).iov_at(offset).map(|iov| iov.len.min(most))
            }
            None => None,
        };
        *is_held_by_device |= is_gathered || lent.is_some();
        let zero_copy = lent.map(|len| ZeroCopy { transfer, offset, len });
        let mut packet = Outgoing { zero_copy, ..Outgoing::default() };
        let (len, copied) = match (lent, in_host) {
            (Some(len), _) => (len, &[][..]),
            (None, Some(bytes)) => (bytes.len(), bytes),
            (None, None) => {
                source.stage_ahead(cx, transfer);
                let chunk = &source.chunks[0];
                let Some(bytes) = cx.core.staged(&chunk.staged) else {
                    return Ok(Remaining::Waiting);
                };
                let bytes = &bytes?[offset - chunk.bytes.start..];
                (bytes.len().min(most), &bytes[..bytes.len().min(most)])
            }
        };
        packet.bytes = cx.common.pool.take();
        body.encode(from, len, &mut packet.bytes);
        // A short read needs nothing more of the region, so it is over at once.
        let is_read = matches!(body, Body::ReadResponse { .. }) && packet.zero_copy.is_none();
        if source.ending == Ending::Acknowledged && !is_read {
            packet.flow_id = Some(id);
            source.unacked_packets += 1;
        }
        cx.device.send_with(self.index, packet, copied);

        (source.sent, source.responds) = (offset + len, false);
        if let Some(chunk) = source.chunks.pop_front_if(|chunk| chunk.bytes.end == offset + len) {
            cx.core.unstage(chunk.staged);
        }
        let remaining =
            if source.has_bytes_to_send() { Remaining::More } else { Remaining::Nothing };
        self.count_outgoing();
        Ok(remaining)
    }
}
