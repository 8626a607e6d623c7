//! The end of a flow that wants the bytes.

use weft_fabric::Cause;
use weft_fabric::transport::{Core, TransferId};
use weft_os::RawBytes;

use super::flow::{End, Flow, Phase, Sink};
use super::frame::{Fields, Frame, Kind, is_from_peer, mirror};
use super::pipe::{GetRequest, Pipe};
use super::request::{Receipt, Request};
use super::state::Channel;

impl<P: Pipe> Channel<P> {
    fn sink(&mut self, key: u64) -> Option<(TransferId, usize, &mut Sink)> {
        match self.flows.get_mut(&key)? {
            Flow { transfer, len, end: End::Sink(sink), .. } => Some((*transfer, *len, sink)),
            _ => None,
        }
    }

    pub(super) fn open_sink(
        &mut self,
        core: &mut Core,
        transfer: TransferId,
        kind: Kind,
        matched: bool,
        request: &Request,
        first: RawBytes,
    ) -> Result<(), Cause> {
        let &Request { key, len, eager_len, receipt, remote, .. } = request;
        let is_held = eager_len < len || receipt == Receipt::OnMatch;
        let phase =
            if is_held && !matched { Phase::Unmatched(remote.into()) } else { Phase::Receiving };
        let sends_fin = is_held || receipt == Receipt::OnDelivery;
        let sink =
            Sink { received: first.len(), sends_fin, phase, ..Sink::awaiting_reply(eager_len) };
        let one_sided = kind == Kind::Write;
        self.open_flow(key, Flow { transfer, len, one_sided, end: End::Sink(sink) });
        if first.len() > eager_len {
            return Err(Cause::Protocol);
        }
        if is_held && matched {
            self.request_rest(core, key, remote);
        }
        self.traffic.bytes_received += first.len() as u64;
        core.store(transfer, 0, first);
        self.end_if_received(core, key);
        Ok(())
    }

    /// See [`Transport::resume`](weft_fabric::transport::Transport::resume).
    pub fn resume(&mut self, core: &mut Core, key: u64) {
        if let Some((_, _, sink @ Sink { phase: Phase::Unmatched(_), .. })) = self.sink(key)
            && let Phase::Unmatched(remote) = std::mem::replace(&mut sink.phase, Phase::Receiving)
        {
            self.request_rest(core, key, &remote);
            self.end_if_received(core, key);
        }
    }

    pub(super) fn receive_remote_descriptor(
        &mut self,
        core: &mut Core,
        key: u64,
        remote: &[u8],
    ) -> Result<(), Cause> {
        match self.sink(key) {
            Some((
                _,
                _,
                sink @ Sink { received: 0, sends_fin: false, phase: Phase::Receiving, .. },
            )) if !is_from_peer(key) => {
                (sink.goal, sink.sends_fin) = (0, true);
                self.request_rest(core, key, remote);
                Ok(())
            }
            Some(_) => Err(Cause::Protocol),
            None => Ok(()),
        }
    }

    /// Gets the bytes that were not sent eagerly, as far as the buffer has room for them.
    fn request_rest(&mut self, core: &mut Core, key: u64, remote: &[u8]) {
        let Some((transfer, len, &mut Sink { goal, .. })) = self.sink(key) else { return };
        let wanted = len.min(core.buffer(transfer).len());
        if wanted <= goal {
            return;
        }
        let get = GetRequest {
            key,
            sink: transfer,
            remote,
            len: wanted,
            is_mutual: self.exposed_sources > 0,
        };
        let is_getting = goal == 0 && !remote.is_empty() && self.pipe.start_get(core, &get);
        match self.sink(key) {
            Some((_, _, sink)) if is_getting => sink.phase = Phase::Getting(wanted),
            _ => self.send_cts(key, wanted),
        }
    }

    fn send_cts(&mut self, key: u64, wanted: usize) {
        if let Some((_, _, sink)) = self.sink(key) {
            (sink.goal, sink.phase) = (wanted, Phase::Receiving);
            self.reply(Fields::Cts { key, end: wanted as u64 }, &[], false);
        }
    }

    /// The transport has ended a [get](Pipe::start_get), with or without `success`.
    pub fn finish_get(&mut self, core: &mut Core, key: u64, success: bool) {
        let Some((_, _, sink)) = self.sink(key) else { return };
        let Phase::Getting(wanted) = sink.phase else { return };
        if success {
            sink.phase = Phase::Receiving;
            self.traffic.bytes_received += wanted as u64;
            self.end_if_received(core, key);
        } else {
            self.send_cts(key, wanted);
        }
    }

    /// Where the payload of a [`Kind::Data`] frame goes: its transfer and offset. `None` if the
    /// flow has failed, and the bytes are to be dropped. Follow with [`Self::placed`].
    pub fn place(&mut self, frame: Frame) -> Result<Option<(TransferId, usize)>, Cause> {
        let Some(Fields::Data { key, offset }) = frame.fields() else {
            return Err(Cause::Protocol);
        };
        let Some(flow) = self.flows.get(&mirror(key)) else { return Ok(None) };
        let offset = offset as usize;
        match &flow.end {
            End::Sink(sink)
                if frame.payload_len() <= sink.goal.saturating_sub(offset.max(sink.received)) =>
            {
                Ok(Some((flow.transfer, offset)))
            }
            _ => Err(Cause::Protocol),
        }
    }

    /// The payload of `frame` has been stored where [`Self::place`] said.
    pub fn placed(&mut self, core: &mut Core, frame: Frame) {
        self.traffic.bytes_received += frame.payload_len() as u64;
        if let Some((_, _, sink)) = self.sink(frame.key()) {
            sink.received += frame.payload_len();
            self.end_if_received(core, frame.key());
        }
    }

    pub(super) fn receive_data(
        &mut self,
        core: &mut Core,
        frame: Frame,
        payload: RawBytes,
    ) -> Result<(), Cause> {
        if let Some((transfer, offset)) = self.place(frame)? {
            core.store(transfer, offset, payload);
            self.placed(core, frame);
        }
        Ok(())
    }

    fn end_if_received(&mut self, core: &mut Core, key: u64) {
        if let Some((_, _, sink @ Sink { phase: Phase::Receiving, .. })) = self.sink(key)
            && sink.received == sink.goal
        {
            sink.phase = Phase::CopyingToDevice;
            if !self.end_if_copied(core, key) {
                self.device_copies.push(key);
                self.busy = true;
            }
        }
    }

    fn end_if_copied(&mut self, core: &mut Core, key: u64) -> bool {
        let Some(&Flow { transfer, one_sided, end: End::Sink(Sink { sends_fin, .. }), .. }) =
            self.flows.get(&key)
        else {
            return true;
        };
        let fin = core.landed(transfer).filter(|_| sends_fin);
        if sends_fin && fin.is_none() {
            return false;
        }
        self.end_flow(core, key, Ok(()));
        if let Some(status) = fin {
            self.reply(Fields::Fin { key, status }, &[], one_sided && is_from_peer(key));
        }
        true
    }

    pub(super) fn end_copied_sinks(&mut self, core: &mut Core) -> bool {
        let mut device_copies = std::mem::take(&mut self.device_copies);
        let before = device_copies.len();
        device_copies.retain(|&key| !self.end_if_copied(core, key));
        self.device_copies = device_copies;
        self.device_copies.len() < before
    }
}
