//! The card as the protocol sees it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use weft_fabric::pinning::{Adapter, PinnedIov};
use weft_fabric::transport::{Core, Progress, TransferId};
use weft_fabric::{Access, Cause, RmaIov, RmaIovs};
use weft_os::Fd;

use super::completions::FINISH_TIMEOUT;
use super::queue::{Operation, Remote};
use super::state::{Card, Reached};
use super::work::{Posted, Waiting, Work};
use crate::address::RawAddress;
use crate::device::{
    Destination, Device, Event, Outgoing, Path, PeerCard, Profile, Route, RxMode, SendCounts,
};
use crate::packet::{DATA_HEADER, RMA_IOV_LIMIT};

/// A sink asks for this many packets at once. The sender idles for a round trip between windows.
const CTS_PACKETS: usize = 128;

/// The most completions in a poll.
const COMPLETIONS_PER_POLL: usize = 256;

/// How often a card that cannot wake a sleeper is looked at.
const POLL_PERIOD: Duration = Duration::from_millis(4);

impl Card {
    /// Queues the parts of a read or a write, each within one piece at either end.
    fn start_rdma(&mut self, link: u32, remotes: &[RmaIov], of: Destination, is_read: bool) {
        let (mut offset, longest) = (of.offset, self.queue.abilities().longest_rdma);
        for remote in remotes {
            let (start, end) = (offset, offset + remote.len.get() as usize);
            while offset < end
                && let Some(reached) = self.reached.get_mut(&of.transfer)
                && let Some(iov) = reached.iov(&self.adapter, offset, longest.min(end - offset))
            {
                let address = remote.address.get().wrapping_add((offset - start) as u64);
                let remote = Remote { key: remote.key.get() as u32, address };
                reached.parts += 1;
                let (local, len) = (Destination { offset, ..of }, iov.len as usize);
                self.enqueue(link, Waiting::Rdma { local, remote, len, is_read });
                offset += len;
            }
        }
    }

    #[inline]
    fn post_receives(&mut self) {
        if !self.is_full
            && let Err(error) = self.queue.post_receives()
        {
            log::warn!("EFA card {} refused receives: {error}", self.queue.adapter.card.name);
        }
    }
}

impl Device for Card {
    fn profile(&self) -> Profile {
        let card = self.queue.abilities();
        let reads = card.rdma.contains(Access::READ);
        Profile { address: self.queue.address, version: card.version, reads, inbox: card.mtu }
    }

    fn adapter(&self) -> Option<&Arc<dyn Adapter>> {
        Some(&self.adapter)
    }

    fn rdma(&self) -> Access {
        self.queue.abilities().rdma
    }

    fn attach(&mut self, link: u32, peer: RawAddress) -> Result<Path, Cause> {
        let target = self.queue.target(peer).map_err(|error| {
            log::warn!("EFA card {} cannot address {peer}: {error}", self.queue.adapter.card.name);
            Cause::Unreachable
        })?;
        self.links.entry(link).or_default().target = Some(target);
        let mtu = self.queue.abilities().mtu;
        let packets = CTS_PACKETS.min(self.queue.send_depth / 4);
        Ok(Path { qp: Some(peer.qp), mtu, segment: mtu, window: packets * (mtu - DATA_HEADER) })
    }

    fn introduce(&mut self, link: u32, _route: Route) -> Result<Vec<u8>, Cause> {
        self.links.entry(link).or_default().has_control = true;
        let card = self.queue.abilities();
        let (version, rdma) =
            (card.version.to_le_bytes(), u32::from(card.rdma.bits()).to_le_bytes());
        Ok([&self.queue.address.to_bytes()[..], &version, &rdma].concat())
    }

    fn connect(&mut self, link: u32, _route: Route, introduction: &[u8]) -> Result<Path, Cause> {
        let (Some(address), Some(&[v0, v1, v2, v3, rdma, _, _, _])) =
            (RawAddress::from_bytes(introduction), introduction.get(RawAddress::LEN..))
        else {
            return Err(Cause::Unreachable);
        };
        let reads = Access::from_bits_truncate(rdma).contains(Access::READ);
        let version = u32::from_le_bytes([v0, v1, v2, v3]);
        self.links.entry(link).or_default().peer_card = Some(PeerCard { version, reads });
        self.attach(link, address)
    }

    fn peer_card(&self, link: u32) -> Option<PeerCard> {
        self.links.get(&link)?.peer_card
    }

    fn detach(&mut self, link: u32) {
        self.wait_for(|posted| posted.link == Some(link) && posted.pin.is_some());
        self.links.remove(&link);
        self.active.retain(|&other| other != link);
        self.failing.retain(|&(_, other, _)| other != link);
        self.events.retain(|event| event.link() != Some(link));
        for posted in self.posted.iter_mut().flatten() {
            posted.link.take_if(|other| *other == link);
        }
    }

    #[inline]
    fn send(&mut self, link: u32, packet: Outgoing) {
        self.send_packet(link, packet, &[]);
    }

    #[inline]
    fn send_with(&mut self, link: u32, packet: Outgoing, payload: &[u8]) {
        self.send_packet(link, packet, payload);
    }

    fn backlog(&self, link: u32) -> usize {
        self.links.get(&link).map_or(usize::MAX, |link| {
            if link.waiting.len() < self.room_for(link) { 0 } else { link.waiting_bytes + 1 }
        })
    }

    fn send_counts(&self, link: u32) -> SendCounts {
        match self.links.get(&link) {
            // Work can be dropped as well as posted.
            Some(link) if link.waiting.is_empty() => {
                SendCounts { sent: link.counts.queued, ..link.counts }
            }
            Some(link) => link.counts,
            None => SendCounts::default(),
        }
    }

    fn flush(&mut self, core: &mut Core) -> Progress {
        for _ in 0..self.active.len() {
            let Some(index) = self.active.pop_front() else { break };
            self.add_waiting(Some(core), index);
            match self.links.get_mut(&index) {
                Some(link) if link.waiting.is_empty() => link.is_active = false,
                _ => self.active.push_back(index),
            }
        }
        let mut progress = if self.ring() { Progress::WORKED } else { Progress::empty() };
        // A packet that the peer was not ready for comes back, and must then be sent again.
        let is_idle = self.active.is_empty()
            && self.free.len() == self.posted.len()
            && self.events.is_empty()
            && self.arrived.is_empty();
        progress.set(Progress::TX_PENDING, !is_idle);
        progress
    }

    fn poll(&mut self, _core: &mut Core, _inbox: &mut [u8]) -> Option<Event> {
        self.current = None;
        loop {
            if let Some(event) = self.arrived.pop_front() {
                if let Event::Lent { packet, .. } = &event {
                    self.current = Some(packet.clone());
                }
                return Some(event);
            }
            self.post_receives();
            // What a peer sent before it went is received before its link fails.
            let may_wait = matches!(self.events.front(), None | Some(Event::Failed { .. }));
            if may_wait
                && self.polled < COMPLETIONS_PER_POLL
                && let count @ 1.. = self.reap()
            {
                self.polled += count;
                continue;
            }
            if let Some(event) = self.events.pop_front() {
                return Some(event);
            }
            self.polled = 0;
            return if self.failing.is_empty() { None } else { self.overdue_failure() };
        }
    }

    fn set_rx_mode(&mut self, rx_mode: RxMode) {
        self.is_full = rx_mode == RxMode::Nothing;
        self.post_receives();
    }

    fn reaches(&mut self, core: &Core, transfer: TransferId, access: Access) -> bool {
        if self.reached.contains_key(&transfer) {
            return true;
        }
        let pieces = core.pinned(transfer, &self.adapter).filter(|pieces| {
            !pieces.is_empty() && pieces.iter().all(|piece| piece.pin.access.contains(access))
        });
        let Some(pieces) = pieces else { return false };
        self.reached.insert(transfer, Reached { pieces, posted: 0, parts: 0, outcome: Ok(()) });
        true
    }

    fn gathers(&mut self, core: &Core, transfer: TransferId) -> bool {
        self.queue.abilities().gathers && self.reaches(core, transfer, Access::READ)
    }

    fn expose(&mut self, core: &mut Core, _link: u32, transfer: TransferId) -> Option<RmaIovs> {
        self.reaches(core, transfer, Access::READ).then_some(())?;
        let pieces = self.reached[&transfer].pieces.iter();
        let rma_iov =
            |piece: &PinnedIov| Some(RmaIov::new(piece.address, piece.len, piece.pin.rkey?.into()));
        (pieces.len() <= RMA_IOV_LIMIT).then(|| pieces.map(rma_iov).collect())?
    }

    fn withdraw(&mut self, transfer: TransferId) -> bool {
        let pieces =
            self.reached.get_mut(&transfer).into_iter().flat_map(|reached| &mut reached.pieces);
        pieces.fold(true, |are_revoked, piece| piece.withdraw() & are_revoked)
    }

    fn read(&mut self, _core: &mut Core, link: u32, sources: &[RmaIov], into: Destination) {
        self.start_rdma(link, sources, into, true);
    }

    fn write(&mut self, link: u32, targets: &[RmaIov], from: Destination) {
        self.start_rdma(link, targets, from, false);
    }

    fn read_local(&mut self, _core: &mut Core, link: u32, bytes: &[u8], into: Destination) -> bool {
        let local = self.iov_of(into.transfer, into.offset, bytes.len());
        let local = local.filter(|local| local.len as usize == bytes.len());
        let (Some(local), false) = (local, self.free.is_empty()) else { return false };
        // A packet that had to wait for its turn is no longer in its slot.
        let source =
            self.current.clone().filter(|packet| packet.as_ptr_range().contains(&bytes.as_ptr()));
        let start = if source.is_some() {
            bytes.as_ptr()
        } else {
            let slot = self.next_slot();
            slot[..bytes.len()].copy_from_slice(bytes);
            slot.as_ptr()
        };
        let work = Work::LocalRead { flow_id: into.flow_id, _source: source };
        let read = Operation::Read(local, self.queue.remote(start));
        self.add(link, Some(self.itself), read, work, Some(into));
        true
    }

    fn abandon(&mut self, transfer: TransferId) {
        if self.reached.get(&transfer).is_some_and(|reached| reached.posted > 0) {
            self.wait_for(|posted| posted.transfer == Some(transfer));
        }
    }

    fn release(&mut self, index: u32, transfer: TransferId) {
        if self.reached.get(&transfer).is_some_and(|reached| reached.posted > 0) {
            // The completion of a packet may come after the peer's answer, and need not be awaited.
            let uses_it = |posted: &Posted| posted.transfer == Some(transfer);
            self.wait_for(|posted| uses_it(posted) && !matches!(posted.work, Work::Packet { .. }));
            let unfinished = self.posted.iter_mut().flatten().filter(|posted| uses_it(posted));
            unfinished.for_each(|posted| posted.transfer = None);
        }
        self.reached.remove(&transfer);

        // The packets that are dropped are given back, so that the protocol's counts stay right.
        for event in &mut self.events {
            if let Event::NotReady { link, packet } = event
                && packet.borrows(transfer)
            {
                *event = Event::Sent { link: *link, packet: std::mem::take(packet) };
            }
        }
        let Some(link) = self.links.get_mut(&index) else { return };
        if link.waiting.iter().any(|work| work.needs(transfer)) {
            for work in std::mem::take(&mut link.waiting) {
                if !work.needs(transfer) {
                    link.waiting.push_back(work);
                    continue;
                }
                link.waiting_bytes -= work.len();
                if let Waiting::Packet(packet) = work {
                    self.events.push_back(Event::Sent { link: index, packet });
                }
            }
        }
    }

    fn deadline(&self) -> Option<Instant> {
        let next_look = self.queue.wake.is_none().then(|| Instant::now() + POLL_PERIOD);
        next_look.or(self.failing.front().map(|&(at, ..)| at))
    }

    fn check_timeouts(&mut self, now: Instant) {
        self.fail_stalled_links(now);
    }

    fn descriptor(&self) -> Option<&Fd> {
        self.queue.wake.as_ref()
    }

    fn arm(&mut self) -> bool {
        self.queue.arm();
        self.events.is_empty() && self.arrived.is_empty()
    }

    fn unacknowledged(&mut self, link: u32, forward: &mut dyn FnMut(&[u8])) {
        let Some(link) = self.links.get_mut(&link) else { return };
        link.waiting_bytes = 0;
        for work in link.waiting.drain(..) {
            if let Waiting::Packet(Outgoing { bytes, zero_copy: None, .. }) = work {
                forward(&bytes);
            }
        }
    }

    /// Waits for the completion of every packet. One that was refused is left to be forwarded or,
    /// if its link has no control connection, is tried again.
    fn wait_for_sends(&mut self) {
        let deadline = weft_os::deadline_after(FINISH_TIMEOUT);
        loop {
            self.wait_for(|_| true);
            for event in std::mem::take(&mut self.events) {
                match event {
                    Event::NotReady { link, packet } => self.enqueue(link, Waiting::Packet(packet)),
                    event => self.events.push_back(event),
                }
            }
            let without_control =
                self.links.iter().filter(|(_, link)| !link.has_control && !link.waiting.is_empty());
            let without_control: Vec<u32> = without_control.map(|(&index, _)| index).collect();
            if without_control.is_empty() || Instant::now() > deadline {
                return;
            }
            without_control.into_iter().for_each(|index| self.add_waiting(None, index));
            self.ring();
            std::thread::sleep(POLL_PERIOD);
        }
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        report("efa_card_requests", self.counters.requests);
        report("efa_card_batches", self.counters.batches);
        report("efa_card_gathered", self.counters.gathered);
    }
}
