//! Acting on a peer's requests.

use std::cmp::Ordering;

use weft_fabric::transport::{Envelope, Link, Origin};
use weft_fabric::{Access, Cause, RmaIov};

use super::context::Context;
use super::flow::{End, Flow, ONE_SIDED_LIMIT, Purpose, Sink, Source};
use super::initiate::cost;
use super::peer::{Peer, PeerState};
use crate::packet::{Body, DATA_HEADER, Form, Message, Packet};

/// A peer that goes on asking while this many bytes of answers wait for it is not listening.
const REPLY_BYTES_LIMIT: usize = 32 << 20;

/// The most that one peer's early packets, or one of its medium messages, may take up.
const EAGER_BYTES_LIMIT: usize = 64 << 20;

/// The most writes and reads that a peer without Weft's limit may have open.
const FOREIGN_ONE_SIDED_LIMIT: usize = 64 << 10;

impl Peer {
    pub(super) fn origin(&self, id: u32) -> Origin {
        Origin { link: Link::network(self.index), handle: id.into() }
    }

    /// Takes a message or an atomic in its turn, and then those that have waited for it.
    #[inline]
    pub(super) fn receive_in_order(
        &mut self,
        cx: &mut Context,
        msg_id: u32,
        packet: Packet,
        bytes: &[u8],
    ) -> Result<(), Cause> {
        let before = self.reorder.bytes();
        let result = match self.reorder.turn(msg_id) {
            Ordering::Equal => self.serve_in_turn(cx, packet).and_then(|()| self.catch_up(cx)),
            Ordering::Less => self.receive_segment(cx, packet),
            Ordering::Greater if before > EAGER_BYTES_LIMIT => Err(Cause::Protocol),
            Ordering::Greater => {
                cx.common.counters.reordered += 1;
                self.reorder.keep(msg_id, bytes);
                Ok(())
            }
        };
        cx.common.early_bytes = cx.common.early_bytes + self.reorder.bytes() - before;
        result
    }

    #[inline]
    fn catch_up(&mut self, cx: &mut Context) -> Result<(), Cause> {
        while let Some(waiting) = self.reorder.advance() {
            let mut packets = waiting.iter().filter_map(|bytes| Packet::parse(bytes));
            self.serve_in_turn(cx, packets.next().ok_or(Cause::Protocol)?)?;
            packets.try_for_each(|packet| self.receive_segment(cx, packet))?;
        }
        Ok(())
    }

    #[inline]
    fn serve_in_turn(&mut self, cx: &mut Context, packet: Packet) -> Result<(), Cause> {
        let (rma_iovs, data, atomic, reply_to, msg_id) = match packet.body {
            Body::Message(message) => return self.serve_message(cx, &message, packet.payload),
            Body::Atomic { msg_id, rma_iovs, data, atomic, reply_to } => {
                (rma_iovs, data, atomic, reply_to, msg_id)
            }
            Body::Cancel { of, is_final, .. } => {
                return self.check_one_sided(cx).map(|()| self.receive_cancel(cx, of, is_final));
            }
            _ => unreachable!("nothing else has a message id"),
        };
        self.check_one_sided(cx)?;
        let applied = match atomic.target_len(&rma_iovs, packet.payload.len()) {
            Some(_) => cx.core.apply_atomic(self.id, atomic, &rma_iovs, packet.payload, data),
            None => Err(Cause::Denied),
        };
        match (applied, reply_to) {
            (Ok(old), Some(recv_id)) if atomic.fetches() => {
                self.send(cx, &Body::AtomicResponse { recv_id }, &old)
            }
            (Ok(_), Some(send_id)) => self.send_control(cx, Body::Receipt { send_id, msg_id }),
            (Ok(_), None) => {}
            (Err(cause), id) => self.report_error(cx, id, cause),
        }
        Ok(())
    }

    #[inline]
    fn serve_message(
        &mut self,
        cx: &mut Context,
        message: &Message,
        payload: &[u8],
    ) -> Result<(), Cause> {
        let Message { msg_id, header, ref form, receipt_when_held, .. } = *message;
        let (len, eager_len) = (form.len(payload.len()), form.eager_len(payload.len()));
        let charged = self.rx_credits.charge(cost(form, payload.len()));
        if self.is_weft() {
            charged?;
        } else {
            cx.common.unmetered |= charged.is_err() || self.state == PeerState::Ready;
            (eager_len <= EAGER_BYTES_LIMIT).then_some(()).ok_or(Cause::Protocol)?;
        }
        if let Form::Eager { receipt: None } = form {
            cx.core.receive_eager(self.id, header, payload);
            return Ok(());
        }
        let id = self.new_id();
        let arrival = cx.core.receive_rts(
            Envelope { peer: self.id, header, len },
            eager_len,
            self.origin(id),
        );
        let mut sink = Sink::new(form, payload.len(), arrival.matched);
        sink.confirms_when_held = receipt_when_held;
        let needs_no_match =
            receipt_when_held || matches!(form, Form::LongCts { receipt: false, .. });
        if !arrival.matched && len <= Envelope::BUFFERED_LIMIT && needs_no_match {
            cx.core.fetch_if_unmatched(arrival.transfer);
        }
        self.unfinished.insert(msg_id, id);
        let flow = Flow::new(arrival.transfer, len, Purpose::Message(msg_id), End::Sink(sink));
        self.open_flow(id, Flow { partner: waiting_source(form), ..flow });
        self.receive_data(cx, id, form.segment().unwrap_or(0), payload)
    }

    /// A further packet of a medium or runt-read message.
    fn receive_segment(&mut self, cx: &mut Context, packet: Packet) -> Result<(), Cause> {
        let Body::Message(message) = packet.body else { return Err(Cause::Protocol) };
        let offset = message.form.segment().ok_or(Cause::Protocol)?;
        match self.unfinished.get(&message.msg_id) {
            Some(&id) => self.receive_data(cx, id, offset, packet.payload),
            // The message has failed here.
            None => Ok(()),
        }
    }

    pub(super) fn check_one_sided(&self, cx: &Context) -> Result<(), Cause> {
        // A read lasts here until its last packet is acknowledged, which is longer than there.
        let limit = if self.is_weft() { 8 * ONE_SIDED_LIMIT } else { FOREIGN_ONE_SIDED_LIMIT };
        let is_within_limits =
            self.their_one_sided < limit && cx.device.backlog(self.index) < REPLY_BYTES_LIMIT;
        is_within_limits.then_some(()).ok_or(Cause::Protocol)
    }

    fn report_error(&mut self, cx: &mut Context, id: Option<u32>, cause: Cause) {
        match id {
            Some(id) => self.send_error(cx, id, cause),
            None => log::warn!("an operation of {} was dropped: {cause}", cx.core.address(self.id)),
        }
    }

    pub(super) fn serve_write(
        &mut self,
        cx: &mut Context,
        rma_iovs: &[RmaIov],
        data: Option<u64>,
        form: &Form,
        payload: &[u8],
    ) -> Result<(), Cause> {
        if rma_iovs.is_empty() && data.is_none() && waiting_source(form).is_none() {
            return Ok(());
        }
        self.check_one_sided(cx)?;
        let id = self.new_id();
        match cx.core.open_rma_target(self.id, self.origin(id), rma_iovs, Access::WRITE, data) {
            Ok(target) => {
                let sink = End::Sink(Sink::new(form, payload.len(), true));
                let flow = Flow::new(target, form.len(payload.len()), Purpose::Theirs, sink);
                self.open_flow(id, Flow { partner: waiting_source(form), ..flow });
                self.receive_data(cx, id, 0, payload)
            }
            Err(cause) => {
                self.report_error(cx, waiting_source(form), cause);
                Ok(())
            }
        }
    }

    pub(super) fn serve_read(
        &mut self,
        cx: &mut Context,
        rma_iovs: &[RmaIov],
        recv_id: u32,
        window: u32,
        short: bool,
    ) -> Result<(), Cause> {
        self.check_one_sided(cx)?;
        let id = self.new_id();
        match cx.core.open_rma_target(self.id, self.origin(id), rma_iovs, Access::READ, None) {
            Ok(target) => {
                let len = cx.core.buffer(target).len();
                let source = End::Source(Source::responding(len.min(window as usize)));
                self.open_flow(
                    id,
                    Flow {
                        partner: Some(recv_id),
                        ..Flow::new(target, len, Purpose::Theirs, source)
                    },
                );
                self.traffic.bytes_sent += len as u64;
                // A short answer does not wait behind long transfers.
                match short && len + DATA_HEADER <= self.path.mtu {
                    true => self.send_queue.push_front(id),
                    false => self.send_queue.push_back(id),
                }
            }
            Err(cause) => self.send_error(cx, recv_id, cause),
        }
        Ok(())
    }
}

/// The id of the source, if it waits to hear from the sink.
fn waiting_source(form: &Form) -> Option<u32> {
    match *form {
        Form::Eager { receipt } | Form::Medium { receipt, .. } => receipt,
        Form::RuntRead { len, runt, .. } if runt == len => None,
        Form::LongCts { send_id, .. }
        | Form::LongRead { send_id, .. }
        | Form::RuntRead { send_id, .. } => Some(send_id),
    }
}
