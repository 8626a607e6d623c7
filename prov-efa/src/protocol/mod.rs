//! EFA RDM version 4 as state machines, with no I/O and no clock of their own.
//!
//! The transport [adds](Protocol::add) a link, [opens](Protocol::open) it once the device has a
//! path, and passes the core's calls to its [`Peer`]. Each poll gives the device's events to
//! [`Protocol::handle`] and then calls [`Protocol::advance`].
//!
//! An operation that outlasts its packet is a *flow*, from a source to a sink.

mod cancel;
mod choice;
mod context;
mod counters;
mod device_copy;
mod flow;
mod flow_table;
mod initiate;
mod peer;
mod pool;
mod rdma;
mod reorder;
mod serve;
mod sink;
mod source;

use std::time::Instant;

use foldhash::HashMap;
use slab::Slab;
use weft_fabric::Cause;
use weft_fabric::transport::{Core, Link, PeerId, Progress, Reach, Stall, Traffic};

pub use choice::Rules;
pub use context::Context;
use context::{Common, DeviceCopies};
use counters::Counters;
pub use peer::Peer;
use pool::Pool;

use crate::address::{QpAddress, RawAddress};
use crate::device::{Device, Event, Path, Profile, RxMode, Via};
use crate::packet::{Packet, Sender};

/// One endpoint's side of the protocol.
pub struct Protocol {
    peers: Slab<Box<Peer>>,
    /// The links at each queue pair. Their connection ids tell them apart.
    links_by_qp: HashMap<QpAddress, Vec<u32>>,
    /// The links that have something to do in [`Self::advance`].
    active: Vec<u32>,
    /// Whether unknown senders become peers by giving their raw address.
    accepts_raw_peers: bool,
    rx_mode: RxMode,
    /// Past the unexpected limit, with senders that know no credits.
    overflow: Option<Overflow>,
    common: Common,
}

struct Overflow {
    /// Since when nothing has been received to make room.
    since: Instant,
    /// What unexpected messages took up at the last poll, and what they may.
    used: usize,
    allowed: usize,
}

impl Protocol {
    /// An endpoint without peers. `seed` varies its back-offs.
    pub fn new(profile: Profile, rules: Rules, accepts_raw_peers: bool, seed: u64) -> Self {
        let common = Common {
            profile,
            rules,
            pool: Pool::default(),
            copies: DeviceCopies::default(),
            early_bytes: 0,
            exposed_sources: 0,
            unmetered: false,
            random: fastrand::Rng::with_seed(seed),
            counters: Counters::default(),
        };
        let (peers, links_by_qp, active, rx_mode) = Default::default();
        Self { peers, links_by_qp, active, accepts_raw_peers, rx_mode, overflow: None, common }
    }

    /// The number that the next link will get.
    pub fn vacant(&self) -> u32 {
        self.peers.vacant_key() as u32
    }

    /// The numbers of all links.
    pub fn links(&self) -> Vec<u32> {
        self.peers.iter().map(|(index, _)| index as u32).collect()
    }

    /// Whether there is any link.
    pub fn has_links(&self) -> bool {
        !self.peers.is_empty()
    }

    /// Adds a link, which is busy until it is open.
    pub fn add(&mut self, peer: PeerId) -> u32 {
        let index = self.vacant();
        self.peers.insert(Box::new(Peer::new(peer, index, &self.common.rules)));
        index
    }

    /// Lets a link receive. Each end puts its own connection id in its packets.
    pub fn open(&mut self, index: u32, path: Path, our_connid: u32, their_connid: u32) {
        let ours = RawAddress { connid: our_connid, ..self.common.profile.address };
        self.peers[index as usize].open(path, ours, their_connid);
        if let Some(qp) = path.qp {
            self.links_by_qp.entry(qp).or_default().push(index);
        }
    }

    /// Opens a link to the peer with a raw address, whose features are yet to be learnt.
    pub fn open_raw(
        &mut self,
        device: &mut dyn Device,
        address: RawAddress,
        peer: impl FnOnce(Link) -> PeerId,
    ) -> Result<u32, Cause> {
        let path = device.attach(self.vacant(), address)?;
        let index = self.add(peer(Link::network(self.vacant())));
        self.open(index, path, self.common.profile.address.connid, address.connid);
        self.peers[index as usize].begin(false);
        Ok(index)
    }

    /// Ends a link, and all that is tied to it.
    #[cold]
    pub fn close(&mut self, core: &mut Core, device: &mut dyn Device, index: u32, cause: Cause) {
        let peer = self.peers.remove(index as usize);
        self.active.retain(|&other| other != index);
        if let Some(qp) = peer.path.qp
            && let Some(links) = self.links_by_qp.get_mut(&qp)
        {
            links.retain(|&other| other != index);
            if links.is_empty() {
                self.links_by_qp.remove(&qp);
            }
        }
        peer.close(&mut Context { core, device, common: &mut self.common }, cause);
    }

    /// Runs `call` on a link's peer.
    #[inline]
    pub fn with<T>(
        &mut self,
        core: &mut Core,
        device: &mut dyn Device,
        index: u32,
        call: impl FnOnce(&mut Peer, &mut Context) -> T,
    ) -> T {
        let peer = &mut self.peers[index as usize];
        let result = call(peer, &mut Context { core, device, common: &mut self.common });
        if !peer.is_active && peer.has_work() {
            peer.is_active = true;
            self.active.push(index);
        }
        result
    }

    /// Acts on an event. An error names a link that must be closed.
    #[inline]
    pub fn handle(
        &mut self,
        core: &mut Core,
        device: &mut dyn Device,
        event: Event,
        inbox: &[u8],
    ) -> Result<(), (u32, Cause)> {
        match event {
            Event::Packet { via, bytes } => return self.receive(core, device, via, &inbox[bytes]),
            Event::Lent { via, packet } => return self.receive(core, device, via, &packet),
            Event::Sent { link, packet } => {
                self.with(core, device, link, |peer, cx| peer.sent(cx, packet))
            }
            Event::NotReady { link, packet } => {
                self.with(core, device, link, |peer, cx| peer.refused(cx, packet))
            }
            Event::Read { link, flow_id, outcome } => {
                self.with(core, device, link, |peer, cx| peer.read_ended(cx, flow_id, outcome))
            }
            Event::Failed { link, cause } => return Err((link, cause)),
        }
        Ok(())
    }

    #[inline]
    fn receive(
        &mut self,
        core: &mut Core,
        device: &mut dyn Device,
        via: Via,
        bytes: &[u8],
    ) -> Result<(), (u32, Cause)> {
        let (packet, index) = match (Packet::parse(bytes), via) {
            (Some(packet), Via::Link(index)) => (packet, index),
            (None, Via::Link(index)) => return Err((index, Cause::Protocol)),
            (Some(packet), _) => match self.identify(core, device, via, packet.from) {
                Some(index) => (packet, index),
                None => return Ok(()),
            },
            // To go on would leave a hole in the peer's messages.
            (None, Via::QpAddress(qp)) => match self.links_by_qp.get(&qp).map(Vec::as_slice) {
                Some(&[index]) => return Err((index, Cause::Protocol)),
                _ => return Ok(()),
            },
            (None, Via::Unknown) => return Ok(()),
        };
        let result = self.with(core, device, index, |peer, cx| peer.receive(cx, packet, bytes));
        self.update_rx_mode(core, device);
        result.map_err(|cause| (index, cause))
    }

    /// The link of a packet's sender. One with another connection id is another endpoint.
    fn identify(
        &mut self,
        core: &mut Core,
        device: &mut dyn Device,
        via: Via,
        from: Sender,
    ) -> Option<u32> {
        let qp = match (via, from) {
            (Via::QpAddress(qp), _) | (_, Sender::Address(RawAddress { qp, .. })) => qp,
            // A card may not know a sender whose address handle is new. Connection ids are random.
            (_, Sender::Connid(connid)) => {
                let is_sender =
                    |peer: &Peer| peer.path.qp.is_some() && peer.has_connid(Some(connid));
                return self
                    .peers
                    .iter()
                    .find(|(_, peer)| is_sender(peer))
                    .map(|(index, _)| index as u32);
            }
            (_, Sender::Unnamed) => return None,
        };
        let links = self.links_by_qp.get(&qp).into_iter().flatten().copied();
        let known = links.rev().find(|&index| self.peers[index as usize].has_connid(from.connid()));
        match from {
            Sender::Address(address)
                if known.is_none() && self.accepts_raw_peers && address.qp == qp =>
            {
                self.open_raw(device, address, |link| core.link_opened(address.into(), link)).ok()
            }
            _ => known,
        }
    }

    /// Holds back senders that are not bound by credits.
    #[inline]
    fn update_rx_mode(&mut self, core: &Core, device: &mut dyn Device) {
        let (used, limit) = core.unexpected_usage();
        let allowed = self.overflow.as_ref().map_or(limit, |overflow| overflow.allowed);
        let rx_mode = if self.common.unmetered && used > allowed {
            RxMode::Nothing
        } else if self.common.early_bytes > limit / 8 {
            RxMode::InOrder
        } else {
            RxMode::All
        };
        if std::mem::replace(&mut self.rx_mode, rx_mode) != rx_mode {
            device.set_rx_mode(rx_mode);
        }
    }

    /// Asks the core whether a receive is stalled behind the senders that are held back.
    #[cold]
    fn on_overflow(&mut self, core: &mut Core, now: Instant) -> Progress {
        let ((used, limit), mut progress) = (core.unexpected_usage(), Progress::empty());
        self.overflow.take_if(|overflow| used < overflow.used);
        if used <= limit {
            return progress;
        }
        let overflow = self.overflow.get_or_insert(Overflow { since: now, used, allowed: limit });
        overflow.used = used;
        if used <= overflow.allowed {
            return progress;
        }
        for (_, peer) in &self.peers {
            match core.on_stall(peer.id, now - overflow.since) {
                Stall::Hold => {}
                Stall::AskAgain => progress = Progress::TX_PENDING,
                Stall::Grant => overflow.allowed = used + limit / 8,
            }
        }
        progress
    }

    /// Sends what is waiting, as far as the device has room.
    #[inline]
    pub fn advance(&mut self, core: &mut Core, device: &mut dyn Device) -> Progress {
        let mut progress = Progress::empty();
        if self.rx_mode == RxMode::Nothing || self.overflow.is_some() {
            progress = self.on_overflow(core, device.now());
        }
        self.update_rx_mode(core, device);
        let mut cx = Context { core, device, common: &mut self.common };
        cx.flush_copies();
        self.active.retain(|&index| {
            let peer = &mut self.peers[index as usize];
            progress |= peer.advance(&mut cx);
            peer.is_active = peer.has_work();
            peer.is_active
        });
        progress
    }

    /// Has the device send what is queued, and completes the sends that have then left.
    #[inline]
    pub fn flush(&mut self, core: &mut Core, device: &mut dyn Device) -> Progress {
        let mut progress = device.flush(core);
        for &index in &self.active {
            let held = &mut self.peers[index as usize].held;
            if !held.is_empty() && held.complete(core, device.send_counts(index).sent) {
                progress |= Progress::WORKED;
            }
        }
        progress
    }

    /// Reports what has passed on each link.
    pub fn link_traffic(&self, report: &mut dyn FnMut(PeerId, Reach, Traffic)) {
        self.peers.iter().for_each(|(_, peer)| report(peer.id, Reach::Network, peer.traffic));
    }

    /// Reports counters by name.
    pub fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.common.counters.report(report);
    }

    /// When the first back-off ends.
    pub fn deadline(&self) -> Option<Instant> {
        self.active.iter().filter_map(|&index| self.peers[index as usize].backoff.until()).min()
    }

    /// Gives the device every packet that is held back, since no poll may follow.
    pub fn resend_refused(&mut self, device: &mut dyn Device) {
        self.peers.iter_mut().for_each(|(_, peer)| peer.resend(device));
    }
}
