//! The end of a flow that wants the bytes.

use weft_fabric::{Access, CardStatus, Cause, RmaIov, RmaIovs};

use super::context::Context;
use super::device_copy::Payload;
use super::flow::{Confirmation, Copying, End, Flow, Purpose, Rest, Sink};
use super::peer::Peer;
use crate::device::Destination;
use crate::packet::{Body, Form, Message};

impl Sink {
    /// The sink for a request with `payload` bytes, which have not been stored yet.
    pub fn new(form: &Form, payload: usize, matched: bool) -> Self {
        let eager_len = form.eager_len(payload);
        let (rest, confirmation) = match form {
            Form::Eager { receipt } | Form::Medium { receipt, .. } => {
                (Rest::Sent, receipt.map(|_| Confirmation::Receipt))
            }
            Form::LongCts { receipt, .. } => (Rest::Sent, receipt.then_some(Confirmation::Receipt)),
            Form::RuntRead { len, runt, .. } if runt == len => (Rest::Sent, None),
            Form::LongRead { sources, .. } | Form::RuntRead { sources, .. } => {
                (Rest::Exposed(sources.clone()), Some(Confirmation::EndOfRead))
            }
        };
        let early = if matched { 0 } else { eager_len };
        Self { matched, early, rest, confirmation, ..Self::asking(eager_len) }
    }

    /// The sink of this end's read or atomic, which has asked for `window` bytes.
    pub fn asking(window: usize) -> Self {
        Self {
            arrived: 0,
            cleared: window,
            matched: true,
            early: 0,
            rest: Rest::Unanswered,
            confirmation: None,
            confirms_when_held: false,
            reads: 0,
            copying: Copying::Undecided,
        }
    }
}

impl Peer {
    /// Stores bytes of the flow `id`, and takes its next step.
    pub(super) fn receive_data(
        &mut self,
        cx: &mut Context,
        id: u32,
        offset: usize,
        bytes: &[u8],
    ) -> Result<(), Cause> {
        let Some(flow) = self.flows.get_mut(&id) else { return Ok(()) };
        let End::Sink(sink) = &mut flow.end else { return Err(Cause::Protocol) };
        if offset.max(sink.arrived) + bytes.len() > sink.cleared {
            return Err(Cause::Protocol);
        }
        sink.arrived += bytes.len();
        let into = Destination { transfer: flow.transfer, offset, flow_id: id };
        if offset < sink.early || bytes.is_empty() || cx.core.buffer(flow.transfer).is_host() {
            cx.core.store(flow.transfer, offset, bytes);
        } else {
            let payload = Payload { bytes, into, is_last: sink.arrived == flow.len };
            flow.is_held_by_device = true;
            sink.reads += u32::from(cx.copy_to_gpu(self.index, &mut sink.copying, payload));
        }
        self.advance_sink(cx, id);
        Ok(())
    }

    /// The first answer to a read or an atomic.
    pub(super) fn receive_response(
        &mut self,
        cx: &mut Context,
        id: u32,
        send_id: u32,
        bytes: &[u8],
    ) -> Result<(), Cause> {
        match self.flows.get_mut(&id) {
            Some(Flow {
                partner,
                end: End::Sink(Sink { rest: rest @ Rest::Unanswered, .. }),
                ..
            }) => {
                (*partner, *rest) = (Some(send_id), Rest::Sent);
                self.receive_data(cx, id, 0, bytes)
            }
            Some(_) => Err(Cause::Protocol),
            None => Ok(()),
        }
    }

    /// The message of the flow `id` has its buffer.
    pub fn resume(&mut self, cx: &mut Context, id: u32) {
        if let Some(Flow { end: End::Sink(sink), .. }) = self.flows.get_mut(&id) {
            sink.matched = true;
            self.advance_sink(cx, id);
        }
    }

    /// The source goes on with a message whose read was declined.
    pub(super) fn receive_after_nack(
        &mut self,
        cx: &mut Context,
        message: &Message,
        payload: &[u8],
    ) -> Result<(), Cause> {
        let Some(&id) = self.unfinished.get(&message.msg_id) else { return Ok(()) };
        match (self.flows.get_mut(&id), &message.form, payload) {
            (
                Some(Flow {
                    partner,
                    end: End::Sink(sink @ Sink { rest: Rest::Declined, .. }),
                    ..
                }),
                &Form::LongCts { send_id, receipt, .. },
                [],
            ) => {
                *partner = Some(send_id);
                (sink.rest, sink.confirmation) =
                    (Rest::Sent, receipt.then_some(Confirmation::Receipt));
                self.advance_sink(cx, id);
                Ok(())
            }
            _ => Err(Cause::Protocol),
        }
    }

    pub(super) fn read_ended(&mut self, cx: &mut Context, id: u32, outcome: Result<(), Cause>) {
        let is_weft = self.is_weft();
        match self.flows.get_mut(&id).map(|flow| &mut flow.end) {
            Some(End::Sink(sink)) => {
                sink.reads = sink.reads.saturating_sub(1);
                match outcome {
                    Ok(()) => self.advance_sink(cx, id),
                    // The source's pin may have been revoked for the sake of another transfer.
                    Err(Cause::Card(CardStatus::BadRemoteKey))
                        if is_weft && matches!(sink.rest, Rest::Read) =>
                    {
                        sink.rest = Rest::Unreadable;
                        self.advance_sink(cx, id);
                    }
                    Err(cause) => self.abort(cx, id, cause),
                }
            }
            Some(End::Rdma(_)) => self.rdma_ended(cx, id, outcome),
            _ => {}
        }
    }

    fn advance_sink(&mut self, cx: &mut Context, recv_id: u32) {
        let Some(flow) = self.flows.get_mut(&recv_id) else { return };
        let End::Sink(sink) = &mut flow.end else { return };
        let (transfer, send_id) = (flow.transfer, flow.partner.unwrap_or(0));
        let needs_match =
            sink.cleared < flow.len || (sink.confirmation.is_some() && !sink.confirms_when_held);
        if needs_match && !sink.matched {
            return;
        }
        if let Rest::Exposed(sources) = &sink.rest {
            // What has no room in the buffer need not travel.
            let wanted = sink.cleared..flow.len.min(cx.core.buffer(transfer).len());
            flow.is_held_by_device = true;
            sink.rest = if wanted.is_empty() {
                Rest::Read
            } else if cx.common.profile.reads && cx.device.reaches(cx.core, transfer, Access::WRITE)
            {
                let into = Destination { transfer, offset: wanted.start, flow_id: recv_id };
                self.traffic.bytes_received += wanted.len() as u64;
                cx.device.read(cx.core, self.index, &within(sources, wanted), into);
                sink.reads += 1;
                Rest::Read
            } else {
                Rest::Unreadable
            };
        }
        match sink.rest {
            _ if sink.arrived < sink.cleared => {}
            Rest::Sent if sink.cleared < flow.len => {
                let window = self.path.window.min(flow.len - sink.cleared);
                sink.cleared += window;
                let of_read = flow.purpose == Purpose::Ours;
                self.send_control(cx, Body::Cts { send_id, recv_id, window, of_read });
            }
            Rest::Unreadable => {
                sink.rest = Rest::Declined;
                if flow.purpose == Purpose::Theirs {
                    // A write starts over, and so must not be reported.
                    cx.core.restore_single_use(transfer);
                    self.end_flow(cx, recv_id, Err(Cause::Canceled));
                }
                self.send_control(cx, Body::ReadNack { send_id, recv_id });
            }
            Rest::Sent | Rest::Read if sink.reads == 0 => {
                sink.rest = Rest::CopyingToDevice;
                cx.end_copies(std::mem::replace(&mut sink.copying, Copying::Undecided));
                if !self.end_if_copied(cx, recv_id) {
                    self.device_copies.push(recv_id);
                }
            }
            _ => {}
        }
    }

    fn end_if_copied(&mut self, cx: &mut Context, recv_id: u32) -> bool {
        let Some(flow @ Flow { end: End::Sink(sink), .. }) = self.flows.get(&recv_id) else {
            return true;
        };
        if let (Some(confirmation), Some(send_id)) = (sink.confirmation, flow.partner) {
            let msg_id = if let Purpose::Message(msg_id) = flow.purpose { msg_id } else { 0 };
            match (cx.core.landed(flow.transfer), confirmation) {
                (None, _) => return false,
                (Some(Err(cause)), _) if self.is_weft() => self.send_error(cx, send_id, cause),
                (_, Confirmation::Receipt) => {
                    self.send_control(cx, Body::Receipt { send_id, msg_id })
                }
                (_, Confirmation::EndOfRead) => {
                    self.send_control(cx, Body::EndOfRead { send_id, recv_id })
                }
            }
        }
        self.end_flow(cx, recv_id, Ok(()));
        true
    }

    /// Confirms the flows whose GPU copies have ended. True if there were any.
    pub(super) fn end_copied_sinks(&mut self, cx: &mut Context) -> bool {
        let mut device_copies = std::mem::take(&mut self.device_copies);
        let before = device_copies.len();
        device_copies.retain(|&id| !self.end_if_copied(cx, id));
        self.device_copies = device_copies;
        self.device_copies.len() < before
    }
}

/// The parts of `rma_iovs` that hold the bytes `wanted` of them all.
fn within(rma_iovs: &[RmaIov], wanted: std::ops::Range<usize>) -> RmaIovs {
    let mut start = 0;
    let part = |rma_iov: &RmaIov| {
        let (from, to) =
            (wanted.start.max(start), wanted.end.min(start + rma_iov.len.get() as usize));
        let address = rma_iov.address.get().wrapping_add((from - start) as u64);
        start += rma_iov.len.get() as usize;
        (from < to).then(|| RmaIov::new(address, to - from, rma_iov.key.get()))
    };
    rma_iovs.iter().filter_map(part).collect()
}
