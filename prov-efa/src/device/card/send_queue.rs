//! The send queue: which work gets a slot, and what its completion means.

use std::time::Instant;

use weft_fabric::Cause;
use weft_fabric::transport::Core;

use super::queue::Remote;
use super::verbs::Sge;
use super::work::Work;
use super::{Card, SLOTS_PER_LINK, TIMEOUT};
use crate::address::RawAddress;
use crate::device::Event;

/// The card's numbers for failures.
const BAD_REMOTE_KEY: u32 = 7;
const NO_SUCH_QUEUE_PAIR: u32 = 9;
const NOT_READY: u32 = 10;
const WENT_SILENT: u32 = 13;

impl Card {
    pub(super) fn enqueue(&mut self, index: u32, work: Work) {
        if let Some(link) = self.links.get_mut(&index) {
            if !std::mem::replace(&mut link.is_active, true) {
                self.active.push_back(index);
            }
            if link.waiting.is_empty() {
                link.counts.sent = link.counts.queued;
            }
            link.counts.queued += 1;
            link.waiting_bytes += work.len();
            link.waiting.push_back(work);
        }
    }

    /// Posts what waits for a link, as far as there are slots. Without `core`, zero-copy
    /// packets are dropped.
    pub(super) fn post_waiting(&mut self, core: Option<&Core>, index: u32) -> bool {
        let mut worked = false;
        while let Some(link) =
            self.links.get_mut(&index).filter(|link| link.posted < SLOTS_PER_LINK)
            && let Some(&slot) = self.free.last()
            && let Some(work) = link.waiting.pop_front()
        {
            link.counts.sent += 1;
            link.waiting_bytes -= work.len();
            let (local, remote) = match (&work, core) {
                (&Work::Read { local, remote, .. }, Some(_)) => (local, Some(remote)),
                (Work::Send(packet), _) if core.is_some() || packet.zero_copy.is_none() => {
                    let (own, lent) =
                        self.queue.slot(slot)[..packet.len()].split_at_mut(packet.bytes.len());
                    own.copy_from_slice(&packet.bytes);
                    lent.copy_from_slice(
                        packet
                            .zero_copy
                            .zip(core)
                            .map_or(&[], |(zero_copy, core)| zero_copy.bytes(core)),
                    );
                    (self.queue.iov(slot, packet.len()), None)
                }
                _ => continue,
            };
            let to = link.address;
            self.post(index, to, local, remote, work);
            worked = true;
        }
        worked
    }

    /// Posts `work` in the next free slot.
    pub(super) fn post(
        &mut self,
        index: u32,
        to: RawAddress,
        local: Sge,
        remote: Option<Remote>,
        work: Work,
    ) {
        let (Some(&slot), Some(link)) = (self.free.last(), self.links.get_mut(&index)) else {
            return;
        };
        if let Err(error) = self.queue.post(slot, to, local, remote) {
            log::warn!("the EFA card refused a request: {error}");
            return self.events.push_back(Event::Failed { link: index, cause: Cause::Resources });
        }
        link.posted += 1;
        self.free.pop();
        self.posted[slot] = Some((index, work));
    }

    /// Takes one completion from the card. False if it has none.
    pub(super) fn reap(&mut self) -> bool {
        let Some(completion) = self.queue.poll() else { return false };
        if let Some(posted) = self.posted.get_mut(completion.slot) {
            self.free.push(completion.slot);
            let event = posted
                .take()
                .and_then(|(link, work)| self.complete(link, work, completion.outcome));
            self.events.extend(event);
        } else {
            self.arrived.push_back(completion);
        }
        true
    }

    fn complete(&mut self, link: u32, work: Work, status: Result<(), u32>) -> Option<Event> {
        let state = self.links.get_mut(&link)?;
        state.posted -= 1;
        let outcome = status.map_err(|code| match code {
            BAD_REMOTE_KEY => Cause::Denied,
            NO_SUCH_QUEUE_PAIR => Cause::Disconnected,
            WENT_SILENT => Cause::TimedOut,
            _ => Cause::Unreachable,
        });
        Some(match (work, outcome) {
            (Work::Send(packet), Ok(())) => Event::Sent { link, packet },
            (Work::Send(packet), _) if status == Err(NOT_READY) => Event::NotReady { link, packet },
            // A peer that has closed says so on its control connection, after what it forwards.
            (Work::Send(_), Err(Cause::Disconnected)) if state.has_control => return None,
            (Work::Send(_), Err(cause)) => Event::Failed { link, cause },
            (Work::LocalRead(into), _) => {
                Event::Read { link, flow_id: into.flow_id, outcome: outcome.or(Err(Cause::Device)) }
            }
            (Work::Read { into, .. }, _) => {
                let buffer = self.registered.get_mut(&into.transfer)?;
                (buffer.parts, buffer.outcome) = (buffer.parts - 1, buffer.outcome.and(outcome));
                (buffer.parts == 0).then_some(Event::Read {
                    link,
                    flow_id: into.flow_id,
                    outcome: buffer.outcome,
                })?
            }
        })
    }

    /// Waits until the card has finished all that `matters`.
    pub(super) fn wait_for(&mut self, matters: impl Fn(u32, &Work) -> bool) {
        let deadline = weft_os::deadline_after(TIMEOUT);
        while self.posted.iter().flatten().any(|(link, work)| matters(*link, work))
            && Instant::now() < deadline
        {
            if !self.reap() {
                std::thread::yield_now();
            }
        }
    }
}
