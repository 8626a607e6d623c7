//! The send queue: which work gets a slot, and when the card hears of it.

use weft_fabric::Cause;
use weft_fabric::transport::{Core, TransferId};

use super::queue::{Operation, Request, Target};
use super::state::{Card, Link};
use super::verbs::Sge;
use super::work::{Posted, Waiting, Work};
use crate::device::{Destination, Event, Outgoing};

/// One link takes at most this part of the slots, so that a peer that is not ready stalls no other.
const LINK_SHARE: usize = 4;

impl Card {
    /// How many more requests `link` may post.
    #[inline]
    pub(super) fn room_for(&self, link: &Link) -> usize {
        let share = self.posted.len() / LINK_SHARE;
        if link.target.is_none() {
            0
        } else {
            self.free.len().min(share.saturating_sub(link.posted))
        }
    }

    /// Copies a packet straight into a slot if it is its turn, and otherwise has it wait.
    #[inline]
    pub(super) fn send_packet(&mut self, index: u32, mut packet: Outgoing, payload: &[u8]) {
        let Some(link) = self.links.get(&index) else { return };
        if link.waiting.is_empty() && self.room_for(link) > 0 && packet.zero_copy.is_none() {
            if let Some(link) = self.count_queued(index) {
                link.counts.sent += 1;
            }
            self.add_packet(index, packet, payload);
        } else {
            packet.bytes.extend_from_slice(payload);
            self.enqueue(index, Waiting::Packet(packet));
        }
    }

    fn count_queued(&mut self, index: u32) -> Option<&mut Link> {
        let link = self.links.get_mut(&index)?;
        // Work can be dropped as well as posted.
        if link.waiting.is_empty() {
            link.counts.sent = link.counts.queued;
        }
        link.counts.queued += 1;
        Some(link)
    }

    pub(super) fn enqueue(&mut self, index: u32, work: Waiting) {
        if let Some(link) = self.count_queued(index) {
            link.waiting_bytes += work.len();
            link.waiting.push_back(work);
            if !std::mem::replace(&mut link.is_active, true) {
                self.active.push_back(index);
            }
        }
    }

    /// Adds what waits for a link to the batch, as far as there are slots. Without `core`, only
    /// packets that have their own bytes go, and the rest is dropped.
    pub(super) fn add_waiting(&mut self, core: Option<&Core>, index: u32) {
        while self.links.get(&index).is_some_and(|link| self.room_for(link) > 0)
            && let Some(link) = self.links.get_mut(&index)
            && let Some(work) = link.waiting.pop_front()
        {
            link.counts.sent += 1;
            link.waiting_bytes -= work.len();
            match (work, core) {
                (Waiting::Packet(packet @ Outgoing { zero_copy: None, .. }), _) => {
                    self.add_packet(index, packet, &[])
                }
                (Waiting::Packet(packet), Some(core)) => self.add_borrowing(core, index, packet),
                (Waiting::Rdma { local, remote, len, is_read }, Some(_)) => {
                    let Some(iov) = self.iov_of(local.transfer, local.offset, len) else {
                        continue;
                    };
                    let operation = if is_read { Operation::Read } else { Operation::Write };
                    let work = Work::Rdma { flow_id: local.flow_id, is_read };
                    self.add(index, None, operation(iov, remote), work, Some(local));
                }
                (_, None) => {}
            }
        }
    }

    /// Up to `len` bytes at `offset` of a transfer's buffer, if the card reaches that.
    pub(super) fn iov_of(
        &mut self,
        transfer: TransferId,
        offset: usize,
        len: usize,
    ) -> Option<Sge> {
        self.reached.get_mut(&transfer)?.iov(&self.adapter, offset, len)
    }

    /// The slot that the next request will take. There must be one.
    pub(super) fn next_slot(&mut self) -> &mut [u8] {
        self.queue.slot(self.free[self.free.len() - 1])
    }

    #[inline]
    fn add_packet(&mut self, index: u32, packet: Outgoing, payload: &[u8]) {
        let len = packet.bytes.len() + payload.len();
        let (own, rest) = self.next_slot()[..len].split_at_mut(packet.bytes.len());
        own.copy_from_slice(&packet.bytes);
        rest.copy_from_slice(payload);
        let work = Work::Packet { packet, copied: payload.len() };
        self.add(index, None, Operation::Send { len, gathered: None }, work, None);
    }

    /// The card gathers a payload that it reaches. Any other is copied, and then borrowed no more.
    fn add_borrowing(&mut self, core: &Core, index: u32, mut packet: Outgoing) {
        let Some(payload) = packet.zero_copy else { return };
        let gathered = self.iov_of(payload.transfer, payload.offset, payload.len);
        let gathered = gathered.filter(|_| self.queue.abilities().gathers);
        if gathered.is_none() {
            packet.zero_copy = None;
            return self.add_packet(index, packet, payload.bytes(core));
        }
        let len = packet.bytes.len();
        self.next_slot()[..len].copy_from_slice(&packet.bytes);
        self.counters.gathered += 1;
        let of = Destination { transfer: payload.transfer, offset: payload.offset, flow_id: 0 };
        let work = Work::Packet { packet, copied: 0 };
        self.add(index, None, Operation::Send { len, gathered }, work, Some(of));
    }

    /// Gives the next slot to a request, which goes to the link's peer unless `to` says otherwise.
    #[inline]
    pub(super) fn add(
        &mut self,
        index: u32,
        to: Option<Target>,
        operation: Operation,
        work: Work,
        of: Option<Destination>,
    ) {
        let Some(link) = self.links.get_mut(&index) else { return };
        let (Some(to), Some(slot)) = (to.or(link.target), self.free.last().copied()) else {
            return;
        };
        let transfer = of.map(|of| of.transfer);
        let pin = transfer.and_then(|transfer| {
            let reached = self.reached.get_mut(&transfer)?;
            reached.posted += 1;
            reached.pin_of(match operation {
                Operation::Send { gathered, .. } => gathered?,
                Operation::Read(local, _) | Operation::Write(local, _) => local,
            })
        });
        link.posted += 1;
        self.free.pop();
        let serial = self.counters.requests + self.batch.len() as u64;
        self.posted[slot] =
            Some(Posted { link: Some(index), work, transfer, pin, serial, is_overdue: false });
        self.batch.push(Request { slot, to, operation });
    }

    /// Hands the batch to the card. False if it was empty.
    #[inline]
    pub(super) fn ring(&mut self) -> bool {
        if self.batch.is_empty() {
            return false;
        }
        self.counters.requests += self.batch.len() as u64;
        self.counters.batches += 1;
        if let Err(error) = self.queue.post(&self.batch) {
            log::warn!("EFA card {} refused requests: {error}", self.queue.adapter.card.name);
            for Request { slot, .. } in std::mem::take(&mut self.batch) {
                if let Some(Posted { link: Some(link), .. }) = self.vacate(slot) {
                    self.events.push_back(Event::Failed { link, cause: Cause::Resources });
                }
            }
        }
        self.batch.clear();
        true
    }

    /// Frees a slot, whose bytes stay until the next request. Returns what had it.
    #[inline]
    pub(super) fn vacate(&mut self, slot: usize) -> Option<Posted> {
        let posted = self.posted[slot].take()?;
        self.free.push(slot);
        if let Some(link) = posted.link.and_then(|index| self.links.get_mut(&index)) {
            link.posted -= 1;
        }
        if let Some(reached) = posted.transfer.and_then(|transfer| self.reached.get_mut(&transfer))
        {
            reached.posted -= 1;
        }
        Some(posted)
    }
}
