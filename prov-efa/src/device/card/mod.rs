//! An EFA card, through its scalable reliable datagrams.
//!
//! Packets are copied through registered slots. A buffer is registered only while it is read.

mod check;
mod queue;
mod send_queue;
mod verbs;
mod work;

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use weft_fabric::hmem::Kind;
use weft_fabric::transport::{Core, Progress, TransferId};
use weft_fabric::{Access, Cause, Iov, RmaIov, RmaIovs};
use weft_os::Fd;

use super::{Destination, Device, Event, Outgoing, Path, Profile, Route, RxMode, SendCounts, Via};
use crate::address::RawAddress;
use crate::packet::DATA_HEADER;
pub use queue::has_card;
use queue::{Completion, Queue, Region, Remote};
use verbs::Sge;
use work::Work;

/// The most slots that one link takes, so that a peer that is not ready stalls no other.
const SLOTS_PER_LINK: usize = 128;

/// A sink asks for this many packets at once.
const CTS_PACKETS: usize = 32;

/// The most completions in a poll.
const COMPLETIONS_PER_POLL: usize = 256;

/// The longest wait for the card to finish what it has begun.
const TIMEOUT: Duration = Duration::from_secs(2);

/// How often a card that cannot wake a sleeper is looked at.
const POLL_PERIOD: Duration = Duration::from_millis(4);

#[derive(Default)]
struct Link {
    address: RawAddress,
    waiting: VecDeque<Work>,
    waiting_bytes: usize,
    counts: SendCounts,
    posted: usize,
    is_active: bool,
    /// Whether it has a control connection, which can forward packets at close.
    has_control: bool,
}

/// A buffer that the card reaches.
struct Registered {
    regions: Vec<Region>,
    /// The parts of its read that have not ended, and how the others did.
    parts: usize,
    outcome: Result<(), Cause>,
}

/// The card of one endpoint.
pub struct Card {
    links: HashMap<u32, Link>,
    /// The links with work that waits.
    active: VecDeque<u32>,
    /// What is posted for each send slot, unless nobody cares any more.
    posted: Vec<Option<(u32, Work)>>,
    free: Vec<usize>,
    /// Packets that have arrived, and receive slots that are not posted.
    arrived: VecDeque<Completion>,
    withheld: Vec<usize>,
    events: VecDeque<Event>,
    /// The completions taken in this poll.
    polled: usize,
    /// Whether receive slots are withheld, so that senders find this end not ready.
    is_full: bool,
    /// False once registering GPU memory has failed.
    reaches_gpus: bool,
    /// Before the queue, so that it drops first.
    registered: HashMap<TransferId, Registered>,
    queue: Queue,
}

impl Card {
    /// The first card of this host, once it has passed its self-check.
    pub fn open() -> io::Result<Option<Box<Self>>> {
        // Loading the libraries takes much of a small stack, so the large frames come after it.
        if has_card() { Self::open_present() } else { Ok(None) }
    }

    #[inline(never)]
    fn open_present() -> io::Result<Option<Box<Self>>> {
        let Some(mut queue) = Queue::open()? else { return Ok(None) };
        check::start(&mut queue)?;
        let slots = 0..queue.abilities.send_slots;
        Ok(Some(Box::new(Self {
            links: HashMap::default(),
            active: VecDeque::new(),
            posted: slots.clone().map(|_| None).collect(),
            free: slots.collect(),
            arrived: VecDeque::new(),
            withheld: Vec::new(),
            events: VecDeque::new(),
            polled: 0,
            is_full: false,
            reaches_gpus: true,
            registered: HashMap::default(),
            queue,
        })))
    }

    fn repost(&mut self) {
        while let Some(&slot) = self.withheld.last().filter(|_| !self.is_full)
            && self.queue.post_receive(slot).is_ok()
        {
            self.withheld.pop();
        }
    }

    fn register(&mut self, iov: &Iov, access: Access) -> Option<Region> {
        let kind = iov.device.as_ref().map(|memory| memory.kind());
        if kind.is_some_and(|kind| kind != Kind::Device || !self.reaches_gpus) {
            return None;
        }
        let region = self.queue.register(iov.address, iov.len, access);
        if let (Some(_), Err(error)) = (kind, &region) {
            log::info!(
                "GPU memory will be staged, because the EFA card does not reach it: {error}"
            );
            self.reaches_gpus = false;
        }
        region.ok()
    }

    /// Up to `len` bytes at `offset` of a registered buffer, as the card names them.
    fn iov(&self, transfer: TransferId, mut offset: usize, len: usize) -> Option<Sge> {
        self.registered.get(&transfer)?.regions.iter().find_map(|region| {
            let rest = region.len.checked_sub(offset).filter(|&rest| rest > 0);
            let address = (region.address + offset) as u64;
            offset = offset.saturating_sub(region.len);
            Some(Sge {
                address,
                len: rest?.min(len).min(self.queue.abilities.longest_read) as u32,
                lkey: region.lkey,
            })
        })
    }
}

impl Device for Card {
    fn profile(&self) -> Profile {
        let card = self.queue.abilities;
        Profile {
            address: card.address,
            version: card.version,
            reads: card.longest_read > 0,
            inbox: card.mtu,
        }
    }

    fn attach(&mut self, link: u32, peer: RawAddress) -> Result<Path, Cause> {
        self.queue.learn(peer.qp.gid).or(Err(Cause::Unreachable))?;
        self.links.entry(link).or_default().address = peer;
        let mtu = self.queue.abilities.mtu;
        Ok(Path { qp: Some(peer.qp), mtu, segment: mtu, window: CTS_PACKETS * (mtu - DATA_HEADER) })
    }

    fn introduce(&mut self, link: u32, _route: Route) -> Result<Vec<u8>, Cause> {
        self.links.entry(link).or_default().has_control = true;
        Ok(self.queue.abilities.address.to_bytes().into())
    }

    fn connect(&mut self, link: u32, _route: Route, introduction: &[u8]) -> Result<Path, Cause> {
        let address =
            RawAddress::from_bytes(introduction).filter(|_| introduction.len() == RawAddress::LEN);
        self.attach(link, address.ok_or(Cause::Unreachable)?)
    }

    fn detach(&mut self, link: u32) {
        self.wait_for(|owner, work| owner == link && !matches!(work, Work::Send(_)));
        self.links.remove(&link);
        self.active.retain(|&other| other != link);
        self.events.retain(|event| event.link() != Some(link));
        self.posted.iter_mut().for_each(|posted| drop(posted.take_if(|(owner, _)| *owner == link)));
    }

    fn send(&mut self, link: u32, packet: Outgoing) {
        self.enqueue(link, Work::Send(packet));
    }

    fn backlog(&self, link: u32) -> usize {
        self.links.get(&link).map_or(usize::MAX, |link| {
            let room = self.free.len().min(SLOTS_PER_LINK.saturating_sub(link.posted));
            if link.waiting.len() < room { 0 } else { link.waiting_bytes + 1 }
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
        let mut progress = Progress::empty();
        for _ in 0..self.active.len() {
            let Some(index) = self.active.pop_front() else { break };
            if self.post_waiting(Some(core), index) {
                progress |= Progress::WORKED;
            }
            match self.links.get_mut(&index) {
                Some(link) if link.waiting.is_empty() => link.is_active = false,
                _ => self.active.push_back(index),
            }
        }
        // A packet that the peer was not ready for comes back, and must then be sent again.
        progress.set(
            Progress::TX_PENDING,
            !self.active.is_empty() || self.free.len() < self.posted.len(),
        );
        progress
    }

    fn poll(&mut self, _core: &mut Core, inbox: &mut [u8]) -> Option<Event> {
        loop {
            if let Some(Completion { slot, outcome, len, from }) = self.arrived.pop_front() {
                inbox[..len].copy_from_slice(&self.queue.slot(slot)[..len]);
                self.withheld.push(slot);
                self.repost();
                if outcome.is_ok() {
                    return Some(Event::Packet {
                        via: from.map_or(Via::Unknown, Via::QpAddress),
                        bytes: 0..len,
                    });
                }
                continue;
            }
            // What a peer sent before it went is received before its link fails.
            let may_wait = matches!(self.events.front(), None | Some(Event::Failed { .. }));
            if may_wait && self.polled < COMPLETIONS_PER_POLL && self.reap() {
                self.polled += 1;
                continue;
            }
            let event = self.events.pop_front();
            self.polled = if event.is_some() { self.polled } else { 0 };
            return event;
        }
    }

    fn set_rx_mode(&mut self, rx_mode: RxMode) {
        self.is_full = rx_mode == RxMode::Nothing;
        self.repost();
    }

    fn reaches(&mut self, core: &Core, transfer: TransferId, access: Access) -> bool {
        if self.registered.contains_key(&transfer) {
            return true;
        }
        let buffer = core.buffer(transfer);
        if !buffer.is_host() && !core.allows_peer_to_peer() {
            return false;
        }
        let regions = buffer.iovs(0, buffer.len()).map(|iov| self.register(&iov, access));
        let Some(regions) = regions.collect() else { return false };
        self.registered.insert(transfer, Registered { regions, parts: 0, outcome: Ok(()) });
        true
    }

    fn expose(&mut self, core: &mut Core, _link: u32, transfer: TransferId) -> Option<RmaIovs> {
        self.reaches(core, transfer, Access::READ).then_some(())?;
        let regions = self.registered[&transfer].regions.iter();
        Some(
            regions
                .map(|region| RmaIov::new(region.address as u64, region.len, region.rkey.into()))
                .collect(),
        )
    }

    fn read(&mut self, _core: &mut Core, link: u32, sources: &[RmaIov], into: Destination) {
        let mut offset = into.offset;
        for source in sources {
            let (start, end) = (offset, offset + source.len.get() as usize);
            while let Some(local) =
                self.iov(into.transfer, offset, end - offset).filter(|_| offset < end)
            {
                let address = source.address.get().wrapping_add((offset - start) as u64);
                let remote = Remote { key: source.key.get() as u32, address };
                self.registered.entry(into.transfer).and_modify(|buffer| buffer.parts += 1);
                self.enqueue(link, Work::Read { local, remote, into });
                offset += local.len as usize;
            }
        }
    }

    fn read_local(&mut self, _core: &mut Core, link: u32, bytes: &[u8], into: Destination) -> bool {
        let local = self
            .iov(into.transfer, into.offset, bytes.len())
            .filter(|local| local.len as usize == bytes.len());
        let (Some(local), Some(&slot)) = (local, self.free.last()) else { return false };
        self.queue.slot(slot)[..bytes.len()].copy_from_slice(bytes);
        let (itself, remote) = (self.queue.abilities.address, self.queue.remote(slot));
        self.post(link, itself, local, Some(remote), Work::LocalRead(into));
        true
    }

    fn release(&mut self, index: u32, transfer: TransferId) {
        self.wait_for(|_, work| work.fills(transfer));
        if let Some(link) = self.links.get_mut(&index) {
            link.waiting.retain(|work| !work.needs(transfer));
            link.waiting_bytes = link.waiting.iter().map(Work::len).sum();
            link.posted -= self
                .posted
                .iter_mut()
                .filter_map(|posted| posted.take_if(|(_, work)| work.needs(transfer)))
                .count();
        }
        self.events.retain(
            |event| !matches!(event, Event::NotReady { packet, .. } if packet.borrows(transfer)),
        );
        self.registered.remove(&transfer);
    }

    fn deadline(&self) -> Option<Instant> {
        self.queue.wake.is_none().then(|| Instant::now() + POLL_PERIOD)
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
            if let Work::Send(Outgoing { bytes, zero_copy: None, .. }) = work {
                forward(&bytes);
            }
        }
    }

    /// Waits for the completion of every packet. One that was refused is left to be forwarded or,
    /// if its link has no control connection, is tried again.
    fn wait_for_sends(&mut self) {
        let deadline = weft_os::deadline_after(TIMEOUT);
        loop {
            self.wait_for(|_, _| true);
            for event in std::mem::take(&mut self.events) {
                match event {
                    Event::NotReady { link, packet } => self.send(link, packet),
                    event => self.events.push_back(event),
                }
            }
            let without_control =
                self.links.iter().filter(|(_, link)| !link.has_control && !link.waiting.is_empty());
            let without_control: Vec<u32> = without_control.map(|(&index, _)| index).collect();
            if without_control.is_empty() || Instant::now() > deadline {
                return;
            }
            without_control.into_iter().for_each(|index| _ = self.post_waiting(None, index));
            std::thread::sleep(POLL_PERIOD);
        }
    }
}
