//! The end of a flow that has the bytes.

use std::collections::VecDeque;

use weft_fabric::transport::{Staged, TransferId};
use weft_fabric::{Action, Cause, CompletionLevel};

use super::flow::{End, Flow, Purpose};
use super::{Context, Peer};
use crate::device::{Loan, Outgoing};
use crate::packet::{Body, DATA_HEADER, Form, Message};

/// GPU memory comes to the host in chunks of this size, this many at a time.
const CHUNK: usize = 256 << 10;
const CHUNKS_AHEAD: usize = 3;

/// A shorter payload is copied, which saves waiting for its acknowledgement.
const LEAST_LOAN: usize = 1 << 10;

/// What ends a source that has sent everything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The peer's device has every packet with a ticket.
    Acknowledged,
    /// A receipt, or the end of the peer's read.
    Confirmed,
}

pub struct Source {
    sent: usize,
    /// How far the sink has allowed it to send.
    cleared: usize,
    ending: Ending,
    tickets: u32,
    /// Whether the peer has been asked to read the buffer.
    offered: bool,
    /// Whether the next packet is the first answer to a read.
    responds: bool,
    /// The next bytes, on their way out of GPU memory.
    chunks: VecDeque<Chunk>,
}

struct Chunk {
    staged: Staged,
    bytes: std::ops::Range<usize>,
}

/// What is left of a source after a turn.
enum Pumped {
    More,
    /// The next bytes have not left the GPU yet.
    Waiting,
    All,
}

impl Source {
    pub fn new(sent: usize, ending: Ending, tickets: u32) -> Self {
        let chunks = VecDeque::new();
        Self { sent, cleared: sent, ending, tickets, offered: false, responds: false, chunks }
    }

    /// The source of a peer's read, which has cleared `window` bytes.
    pub fn responding(window: usize) -> Self {
        Self { cleared: window, responds: true, ..Self::new(0, Ending::Acknowledged, 0) }
    }

    pub fn offer(&mut self, cx: &mut Context) {
        self.offered = true;
        cx.common.offers += 1;
    }

    pub fn retire(self, cx: &mut Context) {
        cx.common.offers -= usize::from(self.offered);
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
            && (source.ending, source.sent, source.tickets) == (Ending::Acknowledged, *len, 0)
            && !source.responds
        {
            self.end_flow(cx, id, Ok(()));
        }
    }

    pub(super) fn acknowledged(&mut self, cx: &mut Context, id: u32) {
        if let Some(Flow { end: End::Source(source), .. }) = self.flows.get_mut(&id) {
            source.tickets = source.tickets.saturating_sub(1);
            self.end_if_sent(cx, id);
        }
    }

    pub(super) fn confirmed(&mut self, cx: &mut Context, id: u32) -> Result<(), Cause> {
        match self.flows.get(&id) {
            Some(Flow { len, end: End::Source(source), .. })
                if source.ending == Ending::Confirmed
                    && (source.offered || source.sent == *len) =>
            {
                self.end_flow(cx, id, Ok(()));
                Ok(())
            }
            Some(_) => Err(Cause::Protocol),
            None => Ok(()),
        }
    }

    /// The sink has room for `window` more bytes.
    pub(super) fn cleared(&mut self, id: u32, recv_id: u32, window: usize) -> Result<(), Cause> {
        let Some(flow) = self.flows.get_mut(&id) else { return Ok(()) };
        match &mut flow.end {
            End::Source(source)
                if !source.offered && !source.has_bytes_to_send() && source.sent < flow.len =>
            {
                source.cleared = flow.len.min(source.sent + window);
                flow.partner = Some(recv_id);
                self.pumping.push_back(id);
                Ok(())
            }
            _ => Err(Cause::Protocol),
        }
    }

    /// The peer cannot read the buffer, so the rest goes by long-CTS.
    pub(super) fn declined(&mut self, cx: &mut Context, send_id: u32) -> Result<(), Cause> {
        let Some(flow) = self.flows.get_mut(&send_id) else { return Ok(()) };
        let End::Source(source @ Source { offered: true, .. }) = &mut flow.end else {
            return Err(Cause::Protocol);
        };
        source.offered = false;
        cx.common.offers -= 1;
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
            _ => unreachable!("only sends and writes are offered"),
        };
        self.tell(cx, body);
        Ok(())
    }

    /// Sends cleared bytes, oldest flow first, as long as they can leave at once. Among other
    /// packets they take turns, or a stream of messages would starve them.
    pub(super) fn pump(&mut self, cx: &mut Context) -> bool {
        let mut worked = false;
        while let Some(&id) = self.pumping.front()
            && (self.pump_is_due || cx.device.backlog(self.index) == 0)
        {
            match self.send_data(cx, id) {
                Ok(Pumped::More) => {}
                Ok(Pumped::Waiting) => break,
                Ok(Pumped::All) => {
                    self.pumping.pop_front();
                    self.end_if_sent(cx, id);
                }
                Err(cause) => self.abandon(cx, id, cause),
            }
            (worked, self.pump_is_due) = (true, false);
        }
        worked
    }

    /// Sends the next packet of a source.
    fn send_data(&mut self, cx: &mut Context, id: u32) -> Result<Pumped, Cause> {
        let (most, from) = (self.path.segment - DATA_HEADER, self.sender());
        let Some(Flow { transfer, partner: Some(recv_id), lent, end: End::Source(source), .. }) =
            self.flows.get_mut(&id)
        else {
            return Ok(Pumped::All);
        };
        let (transfer, recv_id, offset) = (*transfer, *recv_id, source.sent);
        let most = most.min(source.cleared - offset);
        let body = match source.responds {
            true => Body::ReadResponse { send_id: id, recv_id },
            false => Body::Data { recv_id, offset },
        };
        let in_host =
            if most == 0 { Some(&[][..]) } else { cx.core.buffer(transfer).bytes_at(offset, most) };
        let mut packet = Outgoing::default();
        let (len, copied) = match in_host {
            Some(bytes) if bytes.len() >= LEAST_LOAN => {
                packet.loan = Some(Loan { transfer, offset, len: bytes.len() });
                *lent = true;
                (bytes.len(), &[][..])
            }
            Some(bytes) => (bytes.len(), bytes),
            None => {
                source.stage_ahead(cx, transfer);
                let chunk = &source.chunks[0];
                let Some(bytes) = cx.core.staged(&chunk.staged) else { return Ok(Pumped::Waiting) };
                let bytes = &bytes?[offset - chunk.bytes.start..];
                (bytes.len().min(most), &bytes[..bytes.len().min(most)])
            }
        };
        packet.bytes = cx.common.pool.take();
        body.encode(from, len, &mut packet.bytes);
        packet.bytes.extend_from_slice(copied);

        (source.sent, source.responds) = (offset + len, false);
        if let Some(chunk) = source.chunks.pop_front_if(|chunk| chunk.bytes.end == offset + len) {
            cx.core.unstage(chunk.staged);
        }
        // A short read needs nothing more of the region, so it is over at once.
        let is_read = matches!(body, Body::ReadResponse { .. }) && packet.loan.is_none();
        if source.ending == Ending::Acknowledged && !is_read {
            packet.ticket = Some(id);
            source.tickets += 1;
        }
        let pumped = if source.has_bytes_to_send() { Pumped::More } else { Pumped::All };
        self.transmit(cx, packet);
        Ok(pumped)
    }
}
