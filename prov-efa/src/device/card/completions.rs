//! What the card's completions mean, and the deadlines of those that tell too little or never come.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use weft_fabric::{CardStatus, Cause};

use super::queue::Completion;
use super::state::{Awaited, Card};
use super::work::{Posted, Work};
use crate::device::{Event, Via};

/// The most completions that are taken from the card at once.
const COMPLETION_BATCH: usize = 32;

/// The longest wait for the card to finish what it has begun.
pub const FINISH_TIMEOUT: Duration = Duration::from_secs(2);

/// How long a peer whose queue pair is gone has to say so on its control connection.
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(1);

impl Card {
    /// Takes a batch of completions from the card, and returns how many.
    #[inline]
    pub(super) fn reap(&mut self) -> usize {
        let count = self.queue.poll(COMPLETION_BATCH, &mut self.completions);
        while let Some(completion) = self.completions.pop_front() {
            match completion {
                Completion::Request { slot, status } => self.complete(slot, status),
                Completion::Packet { from, packet } => {
                    let via = from.map_or(Via::Unknown, Via::QpAddress);
                    self.arrived.push_back(Event::Lent { via, packet });
                }
                // Nothing tells whose packet it was, and that peer's messages now have a hole.
                Completion::ReceiveFailed(status) => {
                    let links: Vec<u32> = self.links.keys().copied().collect();
                    links.into_iter().for_each(|link| self.fail(link, "a receive", status));
                }
            }
        }
        count
    }

    fn complete(&mut self, slot: usize, status: Result<(), u32>) {
        let Some(Posted { link: Some(link), work, transfer, .. }) = self.vacate(slot) else {
            return;
        };
        let event = match (work, status.map_err(|number| (number, CardStatus::new(number)))) {
            (Work::Packet { packet, .. }, Ok(())) => Event::Sent { link, packet },
            // Its transfer has ended, so nobody waits for the payload.
            (Work::Packet { packet, .. }, Err(_))
                if packet.zero_copy.is_some() && transfer.is_none() =>
            {
                Event::Sent { link, packet }
            }
            (Work::Packet { mut packet, copied }, Err((_, CardStatus::NotReady))) => {
                let own = packet.bytes.len();
                packet.bytes.extend_from_slice(&self.queue.slot(slot)[own..own + copied]);
                Event::NotReady { link, packet }
            }
            (Work::Packet { .. }, Err((number, _))) => return self.fail(link, "a send", number),
            _ if transfer.is_none() => return,
            (Work::LocalRead { flow_id, .. }, outcome) => Event::Read {
                link,
                flow_id,
                outcome: outcome.map_err(|(_, status)| Cause::Card(status)),
            },
            (
                Work::Rdma { flow_id, .. },
                outcome @ (Ok(()) | Err((_, CardStatus::BadRemoteKey))),
            ) => {
                let Some(reached) = transfer.and_then(|id| self.reached.get_mut(&id)) else {
                    return;
                };
                reached.parts -= 1;
                reached.outcome =
                    reached.outcome.and(outcome.map_err(|(_, status)| Cause::Card(status)));
                if reached.parts > 0 {
                    return;
                }
                Event::Read { link, flow_id, outcome: reached.outcome }
            }
            (Work::Rdma { is_read, .. }, Err((number, _))) => {
                return self.fail(link, if is_read { "a read" } else { "a write" }, number);
            }
        };
        self.events.push_back(event);
    }

    /// Something of the link's is lost, so the link must end.
    #[cold]
    fn fail(&mut self, index: u32, what: &str, number: u32) {
        let Some(link) = self.links.get_mut(&index).filter(|link| !link.has_failed) else { return };
        link.has_failed = true;
        let cause = Cause::Card(CardStatus::new(number));
        let is_gone = cause.general() == Cause::Disconnected;
        let (card, peer) =
            (&self.queue.adapter.card.name, link.target.map(|target| target.address));
        log::log!(
            if is_gone { log::Level::Info } else { log::Level::Warn },
            "EFA card {card}: {what} on the link to {} ended with vendor_err {number}: {cause}",
            peer.unwrap_or_default()
        );
        // A peer that closes forwards its last packets on the control connection first.
        if is_gone && link.has_control {
            self.failing.push_back((
                Instant::now() + GOODBYE_TIMEOUT.min(self.timeout),
                index,
                cause,
            ));
        } else {
            self.events.push_back(Event::Failed { link: index, cause });
        }
    }

    /// The failure of a link whose peer's queue pair is gone, while the peer has said nothing.
    #[cold]
    pub(super) fn overdue_failure(&mut self) -> Option<Event> {
        let (_, link, cause) = self.failing.pop_front_if(|(at, ..)| *at <= Instant::now())?;
        log::warn!(
            "EFA card {}: a peer is still connected, and yet: {cause}",
            self.queue.adapter.card.name
        );
        Some(Event::Failed { link, cause })
    }

    /// Fails the links whose oldest request has been that for the whole timeout, however many later
    /// ones have completed.
    pub(super) fn fail_stalled_links(&mut self, now: Instant) {
        if self.free.len() == self.posted.len() {
            return;
        }
        self.ring();
        while self.reap() > 0 {}
        let mut oldest = HashMap::default();
        for &Posted { link, serial, .. } in self.posted.iter().flatten() {
            let least = oldest.entry(link).or_insert(serial);
            *least = serial.min(*least);
        }
        // The lost requests of links that have ended keep their slots.
        let slot = self.free.is_empty().then_some(Awaited::Slot(self.counters.requests));
        for (&index, link) in self.links.iter_mut().filter(|(_, link)| !link.has_failed) {
            let completion = oldest.get(&Some(index)).copied().map(Awaited::Completion);
            let awaited = completion.or(slot.filter(|_| !link.waiting.is_empty()));
            link.awaited.take_if(|(known, _)| Some(*known) != awaited);
            let Some(awaited) = awaited else { continue };
            let (_, since) = *link.awaited.get_or_insert((awaited, now));
            if now.saturating_duration_since(since) >= self.timeout {
                let card = &self.queue.adapter.card.name;
                log::warn!("EFA card {card} has not completed a request within FI_WEFT_TIMEOUT");
                link.has_failed = true;
                let of_link =
                    self.posted.iter_mut().flatten().filter(|posted| posted.link == Some(index));
                of_link.for_each(|posted| posted.is_overdue = true);
                self.events.push_back(Event::Failed { link: index, cause: Cause::TimedOut });
            }
        }
    }

    /// Waits until the card has finished all that `matters`. If it does not, the memory that it might
    /// still read or write is taken away from it.
    pub(super) fn wait_for(&mut self, matters: impl Fn(&Posted) -> bool) {
        self.ring();
        let deadline = weft_os::deadline_after(FINISH_TIMEOUT);
        let is_awaited =
            |posted: &Posted| posted.link.is_some() && !posted.is_overdue && matters(posted);
        while self.posted.iter().flatten().any(is_awaited) {
            let is_late = Instant::now() > deadline;
            if self.reap() > 0 {
                continue;
            }
            if is_late {
                // All the others have had as long.
                self.posted.iter_mut().flatten().for_each(|posted| posted.is_overdue = true);
            }
            std::thread::yield_now();
        }
        let unfinished = self.posted.iter().flatten().filter(|posted| matters(posted));
        unfinished.flat_map(|posted| &posted.pin).for_each(|pin| pin.revoke());
    }
}
