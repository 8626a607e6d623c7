//! Opening flows: the request that the initiator sends, and how the other end serves it.

use super::frame::{Receipt, Request};
use super::sink::Sink;
use super::source::Source;
use super::{Channel, End, Flow, Frame, Kind, Limits, ONE_SIDED_LIMIT, Pipe, RemoteDescriptor};
use weft_fabric::atomic::{Atomic, Datatype, Op};
use weft_fabric::transport::{Busy, Core, Envelope, TransferId};
use weft_fabric::{Access, Action, Cause, CompletionLevel, Header, RmaIov, RmaIovs};

impl<P: Pipe> Channel<P> {
    /// See [`Transport::start`](weft_fabric::transport::Transport::start).
    pub fn start(&mut self, core: &mut Core, transfer: TransferId) -> Result<(), Busy> {
        let len = core.buffer(transfer).len();
        match core.action(transfer) {
            &Action::Send { header, level } => self.start_send(core, transfer, header, level),
            _ if self.one_sided[0].max(self.puts.len()) >= ONE_SIDED_LIMIT => Err(Busy),
            Action::Write { rma_iovs, data } => {
                let (mut request, data) = (self.request(len, rma_iovs.clone()), *data);
                let remote = self.descriptor_unless_injected(core, transfer);
                request.eager_len = if remote.is_empty() { len } else { 0 };
                let request = Request { remote: &remote, ..request };
                self.open_source(core, transfer, Kind::Write, Header { tag: None, data }, &request)
            }
            Action::Read { rma_iovs } => {
                let request = self.request(len, rma_iovs.clone()).encode();
                let frame = Frame::new(Kind::Read, [0; 2], request.len());
                self.open_query(transfer, len, frame, [&request, &[]])
            }
            Action::Atomic { rma_iovs, atomic, operands, data } => {
                let request = self.request(0, rma_iovs.clone()).encode();
                let header = Header { tag: Some(pack(*atomic)), data: *data };
                let frame =
                    Frame::with_header(Kind::Atomic, header, request.len() + operands.len());
                self.open_query(transfer, len, frame, [&request, operands])
            }
        }
    }

    fn request(&self, len: usize, rma_iovs: RmaIovs) -> Request<'static> {
        Request {
            key: self.next_key,
            len,
            eager_len: 0,
            receipt: Receipt::OnDelivery,
            rma_iovs,
            remote: &[],
        }
    }

    fn descriptor_unless_injected(
        &mut self,
        core: &mut Core,
        transfer: TransferId,
    ) -> RemoteDescriptor {
        if core.is_injected(transfer) {
            RemoteDescriptor::new()
        } else {
            self.pipe.remote_descriptor(core, transfer)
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
        if let (true, Receipt::IfHeld, Some(bytes)) =
            (is_small, receipt, core.buffer(transfer).as_bytes())
        {
            self.send_eager(header, bytes).then_some(()).ok_or(Busy)?;
            core.finish(transfer, Ok(()));
            return Ok(());
        }

        let remote = if is_small {
            RemoteDescriptor::new()
        } else {
            self.pipe.remote_descriptor(core, transfer)
        };
        let eager_len = match () {
            _ if is_small => len,
            _ if remote.is_empty() => {
                len.min(P::LIMITS.eager_len).min(self.tx_credits.eager_limit())
            }
            _ => 0,
        };
        let cost = Envelope::RTS_OVERHEAD + eager_len;
        self.tx_credits.covers(cost).then_some(()).ok_or(Busy)?;
        let request =
            Request { eager_len, receipt, remote: &remote, ..self.request(len, RmaIovs::new()) };
        self.open_source(core, transfer, Kind::Rts, header, &request)?;
        self.tx_credits.spend(cost);
        Ok(())
    }

    /// Sends a request whose bytes come from here, with the first of them.
    fn open_source(
        &mut self,
        core: &mut Core,
        transfer: TransferId,
        kind: Kind,
        header: Header,
        request: &Request,
    ) -> Result<(), Busy> {
        // A pipe that has longer chunks than this frame copies less of a payload that is left whole.
        let Limits { eager, chunk, .. } = P::LIMITS;
        let room =
            if request.eager_len.min(chunk) <= eager { request.eager_len.min(eager) } else { 0 };
        let first = core.buffer(transfer).bytes_at(0, room).unwrap_or_default();
        let encoded = request.encode();
        let frame = Frame::with_header(kind, header, encoded.len() + first.len());
        let sent = first.len();
        let key = self.send_request(frame, [&encoded, first])?;
        self.traffic.bytes_sent += request.len as u64;

        let awaits_fin = request.receipt != Receipt::IfHeld || request.eager_len < request.len;
        let source = Source::new(sent, request.eager_len, awaits_fin, !request.remote.is_empty());
        let one_sided = kind == Kind::Write;
        self.open_flow(
            key,
            Flow { transfer, len: request.len, one_sided, end: End::Source(source) },
        );
        self.schedule_send(core, key);
        Ok(())
    }

    /// Sends a request that is answered with `len` bytes, or if that is none, with a FIN.
    fn open_query(
        &mut self,
        transfer: TransferId,
        len: usize,
        frame: Frame,
        parts: [&[u8]; 2],
    ) -> Result<(), Busy> {
        let key = self.send_request(frame, parts)?;
        let end = match len {
            0 => End::Source(Source::new(0, 0, true, false)),
            _ => End::Sink(Sink::awaiting_reply(len)),
        };
        self.open_flow(key, Flow { transfer, len, one_sided: true, end });
        Ok(())
    }

    fn send_request(&mut self, frame: Frame, parts: [&[u8]; 2]) -> Result<u64, Busy> {
        self.pipe.write(frame, parts).then_some(()).ok_or(Busy)?;
        self.traffic.operations += 1;
        self.next_key += 2;
        Ok(self.next_key - 2)
    }

    pub(super) fn serve(
        &mut self,
        core: &mut Core,
        kind: Kind,
        frame: Frame,
        payload: &[u8],
    ) -> Result<(), Cause> {
        let (request, bytes) = Request::parse(payload).ok_or(Cause::Protocol)?;
        let Request { key, len, eager_len, .. } = request;
        if self.flows.contains_key(&key) || self.one_sided[1] > 2 * ONE_SIDED_LIMIT {
            return Err(Cause::Protocol);
        }
        let header = frame.header();
        if kind == Kind::Rts {
            self.rx_credits.charge(Envelope::RTS_OVERHEAD.saturating_add(eager_len))?;
            let arrival = core.receive_rts(
                Envelope { peer: self.peer, header, len },
                eager_len,
                self.origin(key),
            );
            return self.open_sink(core, arrival.transfer, kind, arrival.matched, &request, bytes);
        }
        if kind == Kind::Atomic {
            let atomic = header.tag.and_then(unpack).ok_or(Cause::Protocol)?;
            match core.apply_atomic(self.peer, atomic, &request.rma_iovs, bytes, header.data) {
                Ok(old) if atomic.fetches() && !old.is_empty() => {
                    self.reply(Frame::new(Kind::Data, [key, 0], old.len()), &old, true);
                }
                outcome => self.reply(Frame::fin(key, outcome.map(drop)), &[], true),
            }
            return Ok(());
        }

        if RmaIov::total(&request.rma_iovs) != Some(len) {
            return Err(Cause::Protocol);
        }
        let access = if kind == Kind::Write { Access::WRITE } else { Access::READ };
        match core.open_rma_target(
            self.peer,
            self.origin(key),
            &request.rma_iovs,
            access,
            header.data,
        ) {
            Ok(target) if kind == Kind::Write => {
                self.open_sink(core, target, kind, true, &request, bytes)?
            }
            Ok(target) => self.serve_read(core, key, target, len),
            Err(cause) => self.reply(Frame::fin(key, Err(cause)), &[], true),
        }
        Ok(())
    }

    fn serve_read(&mut self, core: &mut Core, key: u64, transfer: TransferId, len: usize) {
        self.traffic.bytes_sent += len as u64;
        let remote = self.pipe.remote_descriptor(core, transfer);
        let exposed = !remote.is_empty();
        if exposed {
            self.reply(Frame::new(Kind::RemoteDescriptor, [key, 0], remote.len()), &remote, true);
        } else if len == 0 {
            self.reply(Frame::fin(key, Ok(())), &[], true);
        }
        let source = Source::new(0, if exposed { 0 } else { len }, exposed, exposed);
        self.open_flow(key, Flow { transfer, len, one_sided: true, end: End::Source(source) });
        self.schedule_send(core, key);
    }
}

fn pack(atomic: Atomic) -> u64 {
    atomic.datatype() as u64 | (atomic.op() as u64) << 8 | u64::from(atomic.fetches()) << 16
}

fn unpack(word: u64) -> Option<Atomic> {
    let [datatype, op, fetch, ..] = word.to_le_bytes();
    Atomic::new(Datatype::from_number(datatype.into())?, Op::from_number(op.into())?, fetch != 0)
}
