//! Acting on the requests with which the peer opens flows.

use std::mem::MaybeUninit;

use weft_fabric::transport::{Arrival, Core, Envelope, TransferId};
use weft_fabric::{Access, Cause, Header, RmaIov};
use weft_os::RawBytes;

use super::flow::{End, Flow, Source};
use super::frame::{Fields, Kind};
use super::pipe::Pipe;
use super::request::{REQUEST_LIMIT, Receipt, Request};

use super::state::Channel;

/// Room for a copy of a request, which the peer cannot change once it has been checked.
type RequestCopy = [MaybeUninit<u8>; REQUEST_LIMIT];
const UNINIT: RequestCopy = [MaybeUninit::uninit(); _];

impl<P: Pipe> Channel<P> {
    /// The request in `payload` and the bytes that follow it, if the peer may open that flow.
    fn parse_request<'a>(
        &self,
        payload: RawBytes<'a>,
        copy: &'a mut RequestCopy,
    ) -> Result<(Request<'a>, RawBytes<'a>), Cause> {
        self.check_one_sided()?;
        // What follows the request may be long, and is left where it is.
        let len = Request::encoded_len(payload).min(REQUEST_LIMIT);
        let copy = payload.copy_to_uninit(&mut copy[..len]);
        let (request, rest) = Request::parse(copy).ok_or(Cause::Protocol)?;
        if self.flows.contains_key(&request.key) {
            return Err(Cause::Protocol);
        }
        Ok((request, payload.skip(copy.len() - rest.len())))
    }

    pub(super) fn receive_rts(
        &mut self,
        core: &mut Core,
        header: Header,
        payload: RawBytes,
    ) -> Result<(), Cause> {
        let mut copy = UNINIT;
        let (request, first) = self.parse_request(payload, &mut copy)?;
        let Request { key, len, eager_len, receipt, .. } = request;
        self.rx_credits.charge(Envelope::RTS_OVERHEAD.saturating_add(eager_len))?;
        let envelope = Envelope { peer: self.peer, header, len };
        let Arrival { transfer, matched } = core.receive_rts(envelope, eager_len, self.origin(key));
        // How much was sent eagerly depends on timing and on the width of the window. Neither may
        // decide whether the send waits for its receive.
        if !matched && len <= P::LIMITS.eager_len && receipt != Receipt::OnMatch {
            core.fetch_if_unmatched(transfer);
        }
        self.open_sink(core, transfer, Kind::Rts, matched, &request, first)
    }

    pub(super) fn receive_write(
        &mut self,
        core: &mut Core,
        data: Option<u64>,
        payload: RawBytes,
    ) -> Result<(), Cause> {
        let mut copy = UNINIT;
        let (request, first) = self.parse_request(payload, &mut copy)?;
        match self.open_target(core, &request, Access::WRITE, data)? {
            Some(target) => self.open_sink(core, target, Kind::Write, true, &request, first),
            None => Ok(()),
        }
    }

    pub(super) fn receive_read(&mut self, core: &mut Core, payload: RawBytes) -> Result<(), Cause> {
        let mut copy = UNINIT;
        let (request @ Request { key, len, .. }, _) = self.parse_request(payload, &mut copy)?;
        if len == 0 {
            return Err(Cause::Protocol);
        }
        let Some(transfer) = self.open_target(core, &request, Access::READ, None)? else {
            return Ok(());
        };
        self.traffic.bytes_sent += len as u64;
        let remote = self.pipe.remote_descriptor(core, transfer);
        let exposed = !remote.is_empty();
        if exposed {
            self.reply(Fields::RemoteDescriptor { key }, &remote, true);
        }
        let source = Source::new(0, if exposed { 0 } else { len }, exposed, exposed);
        self.open_flow(key, Flow { transfer, len, one_sided: true, end: End::Source(source) });
        self.schedule_send(core, key);
        Ok(())
    }

    /// The memory that a read or write is for. `None` if that is refused, and the peer has been told.
    fn open_target(
        &mut self,
        core: &mut Core,
        request: &Request,
        access: Access,
        data: Option<u64>,
    ) -> Result<Option<TransferId>, Cause> {
        let &Request { key, len, ref rma_iovs, .. } = request;
        if RmaIov::total(rma_iovs) != Some(len) {
            return Err(Cause::Protocol);
        }
        let (peer, origin) = (self.peer, self.origin(key));
        let target = match &request.merged {
            Some(data) => core.open_merged_target(peer, origin, rma_iovs, access, data),
            None => core.open_rma_target(peer, origin, rma_iovs, access, data),
        };
        if let Err(cause) = target {
            self.reply(Fields::Fin { key, status: Err(cause) }, &[], true);
        }
        Ok(target.ok())
    }
}
