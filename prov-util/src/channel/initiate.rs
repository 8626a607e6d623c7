//! Starting this end's operations: choosing a protocol, and sending the request.

use weft_fabric::transport::{Busy, Core, Envelope, TransferId};
use weft_fabric::{Action, CompletionLevel, Header, RmaIov, RmaIovs};

use super::flow::{End, Flow, Sink, Source};
use super::frame::{Fields, Frame};
use super::pipe::{Limits, Pipe, RemoteDescriptor};
use super::request::{Receipt, Request};
use super::short::GET_LIMIT;
use super::state::{Channel, Short};

/// Up to this, a message costs its receiver less to hold eagerly than as an RTS.
pub(super) const ALWAYS_EAGER: usize = Envelope::RTS_OVERHEAD - Envelope::EAGER_OVERHEAD;

impl<P: Pipe> Channel<P> {
    /// See [`Transport::inject`](weft_fabric::transport::Transport::inject).
    #[inline(always)]
    pub fn inject(&mut self, header: Header, payload: &[u8]) -> bool {
        self.may_send_eager(payload.len()) && self.send_eager(header, payload)
    }

    #[inline(always)]
    fn may_send_eager(&self, len: usize) -> bool {
        len <= ALWAYS_EAGER || (len <= P::LIMITS.eager && !self.tx_credits.is_congested())
    }

    #[inline(always)]
    fn send_eager(&mut self, header: Header, payload: &[u8]) -> bool {
        self.send_eager_by(
            header,
            payload.len(),
            #[inline(always)]
            |pipe, frame| pipe.write(frame, [&[], payload]),
        )
    }

    #[inline(always)]
    pub(super) fn send_eager_by(
        &mut self,
        header: Header,
        len: usize,
        write: impl FnOnce(&mut P, Frame) -> bool,
    ) -> bool {
        let cost = Envelope::EAGER_OVERHEAD + len;
        let frame = Frame::new(Fields::Eager(header), len);
        let sent = self.tx_credits.covers(cost) && write(&mut self.pipe, frame);
        if sent {
            self.tx_credits.spend(cost);
            self.traffic.bytes_sent += len as u64;
            self.traffic.operations += 1;
        }
        sent
    }

    /// See [`Transport::start`](weft_fabric::transport::Transport::start).
    pub fn start(&mut self, core: &mut Core, transfer: TransferId) -> Result<(), Busy> {
        let len = core.buffer(transfer).len();
        match core.action(transfer) {
            &Action::Send { header, level } => self.start_send(core, transfer, header, level),
            _ if !self.may_start_one_sided() => Err(Busy),
            // A flow's bytes can be overtaken, and the next operation would have to wait for them.
            &Action::Write { ref rma_iovs, data }
                if core.has_strict_order()
                    && len + size_of::<u64>() <= P::LIMITS.eager
                    && let (&[rma_iov], Some(bytes)) =
                        (&rma_iovs[..], core.buffer(transfer).as_bytes()) =>
            {
                self.put(rma_iov, bytes, data, Short::Transfer { transfer, len: 0 })
                    .map(|()| core.keeps_order(transfer))
            }
            Action::Write { rma_iovs, data } => {
                let (request, data) = (self.rma_request(core, transfer, rma_iovs), *data);
                let remote = match core.is_injected(transfer) {
                    true => RemoteDescriptor::new(),
                    false => self.pipe.remote_descriptor(core, transfer),
                };
                let eager_len = if remote.is_empty() { len } else { 0 };
                let request = Request { eager_len, remote: &remote, ..request };
                self.open_source(core, transfer, Fields::Write { data }, &request)
            }
            // The target answers a get at once. Between GPUs, flows let it batch its copies.
            Action::Read { rma_iovs }
                if len <= GET_LIMIT
                    && (core.buffer(transfer).is_host() || !self.has_one_sided())
                    && core.merged_data(transfer).is_none() =>
            {
                self.get(rma_iovs, Short::Transfer { transfer, len })
                    .map(|()| core.keeps_order(transfer))
            }
            Action::Read { rma_iovs } => {
                let request = self.rma_request(core, transfer, rma_iovs);
                self.send_request(Fields::Read, [&request.encode(), &[]])?;
                let end = End::Sink(Sink::awaiting_reply(len));
                self.open_flow(request.key, Flow { transfer, len, one_sided: true, end });
                Ok(())
            }
            &Action::Atomic { ref rma_iovs, atomic, ref operands, data } => {
                let len = if atomic.fetches() { len } else { 0 };
                self.atomic(atomic, rma_iovs, operands, data, Short::Transfer { transfer, len })
                    .map(|()| core.keeps_order(transfer))
            }
        }
    }

    fn request(&self, len: usize) -> Request<'static> {
        let (key, receipt, rma_iovs) = (self.next_key, Receipt::OnDelivery, RmaIovs::new());
        Request { key, len, eager_len: 0, receipt, rma_iovs, merged: None, remote: &[] }
    }

    fn rma_request(
        &self,
        core: &Core,
        transfer: TransferId,
        rma_iovs: &[RmaIov],
    ) -> Request<'static> {
        let merged = core.merged_data(transfer).map(Iterator::collect);
        Request {
            rma_iovs: RmaIovs::from_slice(rma_iovs),
            merged,
            ..self.request(core.buffer(transfer).len())
        }
    }

    fn start_send(
        &mut self,
        core: &mut Core,
        transfer: TransferId,
        header: Header,
        level: CompletionLevel,
    ) -> Result<(), Busy> {
        let receipt = match level {
            CompletionLevel::Match => Receipt::OnMatch,
            _ if level >= P::LIMITS.receipt_from => Receipt::OnDelivery,
            _ => Receipt::IfHeld,
        };
        let len = core.buffer(transfer).len();
        let is_small = core.is_injected(transfer) || self.may_send_eager(len);
        if is_small
            && receipt == Receipt::IfHeld
            && let Some(bytes) = core.buffer(transfer).as_bytes()
        {
            if !self.send_eager(header, bytes) {
                return Err(Busy);
            }
            self.pipe.finish_send(core, transfer);
            return Ok(());
        }

        let (remote, eager_len) = if is_small {
            (RemoteDescriptor::new(), len)
        } else {
            let remote = self.pipe.remote_descriptor(core, transfer);
            let limit = P::LIMITS.eager_len.min(self.tx_credits.eager_limit());
            let eager_len = if remote.is_empty() { len.min(limit) } else { 0 };
            (remote, eager_len)
        };
        let cost = Envelope::RTS_OVERHEAD + eager_len;
        if !self.tx_credits.covers(cost) {
            return Err(Busy);
        }
        let request = Request { eager_len, receipt, remote: &remote, ..self.request(len) };
        self.open_source(core, transfer, Fields::Rts(header), &request)?;
        self.tx_credits.spend(cost);
        Ok(())
    }

    /// Sends a request whose bytes come from here, with the first of them.
    fn open_source(
        &mut self,
        core: &mut Core,
        transfer: TransferId,
        fields: Fields,
        request: &Request,
    ) -> Result<(), Busy> {
        let &Request { key, len, eager_len, receipt, remote, .. } = request;
        // A pipe whose data frames are longer than this one copies less if they carry all the bytes.
        let Limits { eager, chunk, .. } = P::LIMITS;
        let room = if eager_len.min(chunk) <= eager { eager_len.min(eager) } else { 0 };
        let first = core.buffer(transfer).bytes_at(0, room).unwrap_or_default();
        self.send_request(fields, [&request.encode(), first])?;
        self.traffic.bytes_sent += len as u64;

        let awaits_fin = receipt != Receipt::IfHeld || eager_len < len;
        let source = Source::new(first.len(), eager_len, awaits_fin, !remote.is_empty());
        let one_sided = matches!(fields, Fields::Write { .. });
        if !one_sided {
            core.allow_cancel(transfer, self.origin(key));
        }
        self.open_flow(key, Flow { transfer, len, one_sided, end: End::Source(source) });
        self.schedule_send(core, key);
        Ok(())
    }

    fn send_request(&mut self, fields: Fields, parts: [&[u8]; 2]) -> Result<(), Busy> {
        if !self.pipe.write(Frame::new(fields, parts[0].len() + parts[1].len()), parts) {
            return Err(Busy);
        }
        self.traffic.operations += 1;
        self.next_key += 2;
        Ok(())
    }
}
