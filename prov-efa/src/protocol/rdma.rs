//! Reads and writes that the card carries out, with no help from the target's process.
//!
//! Weft's keys are not the card's. So the first operation on a region asks the target for the card's
//! key, which the target gives only if its own checks pass. Later ones use the answer that was kept.
//! Closing the region revokes the card's key. Whenever a key is refused or missing, the operation
//! travels as packets, and the target decides as it does on any transport.
//!
//! A target that counts accesses or gets completion data is told once the bytes have moved.

use std::time::Duration;

use weft_fabric::pinning::PinError;
use weft_fabric::transport::{Core, TransferId};
use weft_fabric::{Access, Action, Cause, RemoteRegion, RmaIov, RmaIovs};

use super::context::Context;
use super::flow::{End, Flow, Purpose, RdmaStep};
use super::peer::Peer;
use crate::device::Destination;
use crate::packet::{Body, Features};

/// The most answers that are kept for one peer.
const KEPT_KEYS: usize = 4096;

/// How long a refusal is kept. Nothing tells when its key passes to another region.
const REFUSAL_LIFETIME: Duration = Duration::from_secs(1);

/// What a read or a write does at its target.
struct Request {
    access: Access,
    rma_iovs: RmaIovs,
    data: Option<u64>,
}

impl Request {
    fn of(core: &Core, transfer: TransferId) -> Self {
        let (access, rma_iovs, data) = match core.action(transfer) {
            Action::Write { rma_iovs, data } => (Access::WRITE, rma_iovs.clone(), *data),
            Action::Read { rma_iovs } => (Access::READ, rma_iovs.clone(), None),
            _ => unreachable!("only reads and writes go by RDMA"),
        };
        Self { access, rma_iovs, data }
    }

    /// An empty range touches nothing, and may have any key.
    fn ranges(&self) -> impl Iterator<Item = &RmaIov> {
        self.rma_iovs.iter().filter(|rma_iov| rma_iov.len != 0)
    }

    fn spans_regions(&self) -> bool {
        self.ranges().zip(self.ranges().skip(1)).any(|(one, next)| one.key != next.key)
    }
}

impl Peer {
    /// Starts a read or a write, by RDMA if it can be and otherwise as packets.
    pub(super) fn start_rma(
        &mut self,
        cx: &mut Context,
        transfer: TransferId,
    ) -> Result<(), Cause> {
        let request = Request::of(cx.core, transfer);
        if !self.suits_rdma(cx, transfer, &request) {
            return self.start_as_packets(cx, transfer, request);
        }
        if self.is_weft() {
            if self.keys.len() >= KEPT_KEYS {
                self.keys.retain(|_, answer| answer.is_none());
            }
            for key in request.ranges().map(|rma_iov| rma_iov.key.get()) {
                let is_outdated = |(region, at): (RemoteRegion, _)| {
                    !region.access.contains(request.access)
                        && cx.device.now() - at >= REFUSAL_LIFETIME
                };
                if self.keys.get(&key).is_none_or(|answer| answer.is_some_and(is_outdated)) {
                    self.keys.insert(key, None);
                    self.send_control(cx, Body::KeyRequest { key });
                }
            }
        }
        let (id, len) = (self.new_id(), cx.core.buffer(transfer).len());
        let flow = Flow::new(transfer, len, Purpose::Ours, End::Rdma(RdmaStep::AwaitingKeys));
        self.open_flow(id, Flow { is_held_by_device: true, ..flow });
        self.move_bytes(cx, id);
        Ok(())
    }

    fn start_as_packets(
        &mut self,
        cx: &mut Context,
        transfer: TransferId,
        Request { access, rma_iovs, data }: Request,
    ) -> Result<(), Cause> {
        if access == Access::WRITE {
            return self.start_write(cx, transfer, rma_iovs, data);
        }
        self.start_read(cx, transfer, rma_iovs);
        Ok(())
    }

    fn suits_rdma(&self, cx: &mut Context, transfer: TransferId, request: &Request) -> bool {
        let is_write = request.access == Access::WRITE;
        let is_offered = match (self.is_weft(), is_write) {
            // The card checks each key alone, and a write that is denied must change no region.
            (true, true) if request.spans_regions() => false,
            (true, _) => self.features.contains(Features::READS_SOURCES),
            (false, false) => self.features.contains(Features::RDMA_READ),
            // Only a Weft target can be told of a write afterwards.
            (false, true) => self.features.contains(Features::RDMA_WRITE) && request.data.is_none(),
        };
        // One packet is as quick, unless it would take a copy to or from a GPU.
        let buffer = cx.core.buffer(transfer);
        let pays =
            buffer.len() > self.capacity().packet || (!buffer.is_host() && request.data.is_none());
        is_offered
            && pays
            && cx.device.rdma().contains(request.access)
            && cx.device.reaches(
                cx.core,
                transfer,
                if is_write { Access::READ } else { Access::WRITE },
            )
    }

    /// Has the card carry out the flow `id`, unless it waits for a key.
    fn move_bytes(&mut self, cx: &mut Context, id: u32) {
        let transfer = self.flows[&id].transfer;
        let request = Request::of(cx.core, transfer);
        if request.ranges().any(|rma_iov| self.keys.get(&rma_iov.key.get()) == Some(&None)) {
            return;
        }
        let Some((ranges, reported)) = self.translate(&request) else {
            return self.restart_as_packets(cx, id);
        };
        let ours = Destination { transfer, offset: 0, flow_id: id };
        if request.access == Access::WRITE {
            cx.device.write(self.index, &ranges, ours);
        } else {
            cx.device.read(cx.core, self.index, &ranges, ours);
        }
        self.set_step(id, RdmaStep::Moving { reported });
    }

    /// The request's ranges as the peer's card knows them, and the serial of a region whose owner
    /// must be told of the access.
    fn translate(&mut self, request: &Request) -> Option<(RmaIovs, Option<u64>)> {
        if !self.is_weft() {
            let fit = request.ranges().all(|rma_iov| u32::try_from(rma_iov.key.get()).is_ok());
            return fit.then(|| (request.rma_iovs.clone(), None));
        }
        let (mut ranges, mut reported) = (RmaIovs::new(), None);
        for rma_iov in request.ranges() {
            let key = rma_iov.key.get();
            let (region, _) = (*self.keys.get(&key)?)?;
            region.access.contains(request.access).then_some(())?;
            let Some(range) = region.translate(rma_iov) else {
                // The key may be another region's by now.
                self.keys.remove(&key);
                return None;
            };
            ranges.push(range);
            if request.data.is_some() || region.counted.contains(request.access) {
                reported = Some(region.serial);
            }
        }
        Some((ranges, reported))
    }

    fn set_step(&mut self, id: u32, step: RdmaStep) {
        self.flows.entry(id).and_modify(|flow| flow.end = End::Rdma(step));
    }

    fn restart_as_packets(&mut self, cx: &mut Context, id: u32) {
        let Some(transfer) = self.remove_flow(cx, id) else { return };
        if let Err(cause) = self.start_as_packets(cx, transfer, Request::of(cx.core, transfer)) {
            cx.device.release(self.index, transfer);
            cx.core.finish(transfer, Err(cause));
        }
    }

    /// The card has ended the flow `id`. It fails only if the peer's card refuses a key or a range.
    pub(super) fn rdma_ended(&mut self, cx: &mut Context, id: u32, outcome: Result<(), Cause>) {
        let Flow { transfer, len, end: End::Rdma(RdmaStep::Moving { reported }), .. } =
            self.flows[&id]
        else {
            return;
        };
        let request = Request::of(cx.core, transfer);
        if outcome.is_err() && self.is_weft() {
            for key in request.ranges().map(|rma_iov| rma_iov.key.get()) {
                if self.keys.get(&key).is_some_and(Option::is_some) {
                    self.keys.remove(&key);
                }
            }
            return self.restart_as_packets(cx, id);
        }
        if outcome.is_ok() {
            cx.common.counters.count_rdma(&mut self.traffic, request.access, len);
        }
        if outcome.is_ok()
            && let Some(serial) = reported
        {
            let Request { access, rma_iovs, data } = request;
            self.send_control(cx, Body::Accessed { send_id: id, access, rma_iovs, serial, data });
            self.set_step(id, RdmaStep::Reported);
        } else {
            self.end_flow(cx, id, outcome);
        }
    }

    pub(super) fn receive_key(
        &mut self,
        cx: &mut Context,
        key: u64,
        region: RemoteRegion,
        may_keep: bool,
    ) -> Result<(), Cause> {
        let Some(answer @ None) = self.keys.get_mut(&key) else { return Err(Cause::Protocol) };
        *answer = Some((region, cx.device.now()));
        let waits = |flow: &Flow| matches!(flow.end, End::Rdma(RdmaStep::AwaitingKeys));
        let mut waiting: Vec<u32> =
            self.flows.iter().filter(|(_, flow)| waits(flow)).map(|(&id, _)| id).collect();
        waiting.sort_unstable();
        waiting.into_iter().for_each(|id| self.move_bytes(cx, id));
        if !may_keep {
            self.keys.remove(&key);
        }
        Ok(())
    }

    pub(super) fn serve_key_request(&mut self, cx: &mut Context, key: u64) -> Result<(), Cause> {
        self.check_one_sided(cx)?;
        let adapter = cx.device.adapter().ok_or(PinError::Unsupported);
        let (region, may_keep) =
            match adapter.and_then(|adapter| cx.core.share_region(key, adapter)) {
                Ok(region) => (region, true),
                Err(error) => (RemoteRegion::default(), error == PinError::Unsupported),
            };
        self.longest_shared = self.longest_shared.max(region.len);
        self.send_control(cx, Body::KeyResponse { key, region, may_keep });
        Ok(())
    }

    /// Reports what the peer's card has done, as if its bytes had come in packets.
    pub(super) fn serve_accessed(
        &mut self,
        cx: &mut Context,
        send_id: u32,
        access: Access,
        (rma_iovs, serial): (&[RmaIov], u64),
        data: Option<u64>,
    ) -> Result<(), Cause> {
        self.check_one_sided(cx)?;
        // The region may be gone, so no more than this can be checked.
        if rma_iovs.iter().any(|rma_iov| rma_iov.len.get() > self.longest_shared as u64) {
            return Err(Cause::Protocol);
        }
        cx.core.report_adapter_access(self.id, (rma_iovs, serial), access, data);
        self.send_control(cx, Body::Receipt { send_id, msg_id: 0 });
        Ok(())
    }
}
