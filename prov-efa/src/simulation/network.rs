//! A simulated device: seeded delay, reordering and refusals, on virtual time.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use weft_fabric::transport::{Core, Progress, TransferId};
use weft_fabric::{Access, Cause, RmaIov, RmaIovs};
use weft_os::Fd;

use crate::address::{QpAddress, RawAddress};
use crate::device::{Destination, Device, Event, Outgoing, Path, Profile, Route, RxMode, Via};

/// How the network behaves.
#[derive(Clone, Copy, Debug)]
pub struct FaultModel {
    /// The longest that anything takes, in microseconds.
    pub delay: u64,
    /// The percentages of packets that find the receiver not ready, and of host buffers that
    /// cannot be registered.
    pub not_ready: u8,
    pub unregistrable: u8,
    pub mtu: usize,
    pub window: usize,
    pub reads: bool,
    pub reaches_gpus: bool,
}

impl Default for FaultModel {
    fn default() -> Self {
        Self {
            delay: 20,
            not_ready: 0,
            unregistrable: 0,
            mtu: 8928,
            window: 284_672,
            reads: true,
            reaches_gpus: false,
        }
    }
}

enum Scheduled {
    Packet(Via, Vec<u8>),
    Event(Event),
    /// Bytes that a read has brought, and the link that hears of it.
    Read(u32, Destination, Option<Vec<u8>>),
}

#[derive(Default)]
struct Node {
    timeline: BTreeMap<(Instant, u64), Scheduled>,
    /// Copies of the buffers that peers may read, by key.
    exposed: HashMap<u64, Vec<u8>>,
    is_full: bool,
}

/// What the devices of one simulation share.
pub struct Network {
    pub now: Instant,
    pub faults: FaultModel,
    random: fastrand::Rng,
    nodes: Vec<Node>,
    serial: u64,
}

impl Network {
    pub fn new(nodes: usize, faults: FaultModel, seed: u64) -> Arc<Mutex<Self>> {
        let (random, nodes) =
            (fastrand::Rng::with_seed(seed), (0..nodes).map(|_| Node::default()).collect());
        Arc::new(Mutex::new(Self { now: Instant::now(), faults, random, nodes, serial: 0 }))
    }

    pub fn address(node: usize) -> RawAddress {
        RawAddress { qp: QpAddress { gid: [1; 16], qpn: node as u16 }, connid: 100 + node as u32 }
    }

    /// Has `packet` reach `to` at once, as if `from` had sent it.
    pub fn forge(&mut self, from: usize, to: usize, packet: &[u8]) {
        let via = Via::QpAddress(Self::address(from).qp);
        self.schedule(
            to,
            self.now,
            Scheduled::Packet(via, packet[..packet.len().min(self.faults.mtu)].into()),
        );
    }

    fn after(&mut self, start: Instant) -> Instant {
        start + Duration::from_micros(self.random.u64(..=self.faults.delay))
    }

    fn chance(&mut self, percent: u8) -> bool {
        self.random.u8(..100) < percent
    }

    fn schedule(&mut self, node: usize, time: Instant, scheduled: Scheduled) {
        self.serial += 1;
        self.nodes[node].timeline.insert((time, self.serial), scheduled);
    }
}

/// One node's device.
pub struct Simulated {
    network: Arc<Mutex<Network>>,
    node: usize,
    peers: HashMap<u32, usize>,
    queued: Vec<(u32, Outgoing)>,
    in_flight: usize,
}

impl Simulated {
    pub fn new(network: Arc<Mutex<Network>>, node: usize) -> Self {
        Self { network, node, peers: HashMap::new(), queued: Vec::new(), in_flight: 0 }
    }

    fn network(&self) -> MutexGuard<'_, Network> {
        self.network.lock().expect("no thread has panicked")
    }

    fn schedule_read(&self, link: u32, into: Destination, bytes: Option<Vec<u8>>) {
        let network = &mut *self.network();
        let time = network.after(network.now);
        network.schedule(self.node, time, Scheduled::Read(link, into, bytes));
    }

    /// Drops what would be reported later, if it is `unwanted`.
    fn cancel(&mut self, unwanted: impl Fn(&Scheduled) -> bool) {
        let mut network = self.network();
        let timeline = &mut network.nodes[self.node].timeline;
        timeline.retain(|_, scheduled| !unwanted(scheduled));
        let in_flight =
            timeline.values().filter(|scheduled| matches!(scheduled, Scheduled::Event(_))).count();
        drop(network);
        self.in_flight = in_flight;
    }
}

impl Device for Simulated {
    fn profile(&self) -> Profile {
        let FaultModel { reads, mtu, .. } = self.network().faults;
        Profile { address: Network::address(self.node), version: 0xEFA1, reads, inbox: mtu }
    }

    fn now(&self) -> Instant {
        self.network().now
    }

    fn attach(&mut self, link: u32, peer: RawAddress) -> Result<Path, Cause> {
        let (node, FaultModel { mtu, window, .. }) = (peer.qp.qpn.into(), self.network().faults);
        (node < self.network().nodes.len()).then_some(()).ok_or(Cause::Unreachable)?;
        self.peers.insert(link, node);
        Ok(Path { qp: Some(peer.qp), mtu, segment: mtu, window })
    }

    fn introduce(&mut self, _link: u32, _route: Route) -> Result<Vec<u8>, Cause> {
        Err(Cause::Unreachable)
    }

    fn connect(&mut self, _link: u32, _route: Route, _introduction: &[u8]) -> Result<Path, Cause> {
        Err(Cause::Unreachable)
    }

    fn detach(&mut self, link: u32) {
        self.queued.retain(|(other, _)| *other != link);
        self.cancel(|scheduled| match scheduled {
            Scheduled::Event(event) => event.link() == Some(link),
            Scheduled::Read(other, ..) => *other == link,
            Scheduled::Packet(..) => false,
        });
    }

    fn send(&mut self, link: u32, packet: Outgoing) {
        self.queued.push((link, packet));
    }

    fn backlog(&self, _link: u32) -> usize {
        (self.queued.len() + self.in_flight).saturating_sub(16) * (32 << 10)
    }

    fn flush(&mut self, core: &mut Core) -> Progress {
        let queued = std::mem::take(&mut self.queued);
        self.in_flight += queued.len();
        let network = &mut *self.network();
        for (link, packet) in queued {
            assert!(packet.len() <= network.faults.mtu, "a packet is too long");
            let (to, arrival) = (self.peers[&link], network.after(network.now));
            let event = if network.nodes[to].is_full || network.chance(network.faults.not_ready) {
                Event::NotReady { link, packet }
            } else {
                let bytes = [
                    &packet.bytes[..],
                    packet.zero_copy.map_or(&[][..], |zero_copy| zero_copy.bytes(core)),
                ]
                .concat();
                // A card does not always know who sent a packet that says so itself.
                let is_known = bytes[0] < 64 || bytes[2] & 1 == 0 || network.chance(50);
                let via = if is_known {
                    Via::QpAddress(Network::address(self.node).qp)
                } else {
                    Via::Unknown
                };
                network.schedule(to, arrival, Scheduled::Packet(via, bytes));
                Event::Sent { link, packet }
            };
            let time = network.after(arrival);
            network.schedule(self.node, time, Scheduled::Event(event));
        }
        Progress::empty()
    }

    fn poll(&mut self, core: &mut Core, inbox: &mut [u8]) -> Option<Event> {
        let scheduled = {
            let Network { now, nodes, .. } = &mut *self.network();
            nodes[self.node].timeline.first_entry().filter(|first| first.key().0 <= *now)?.remove()
        };
        Some(match scheduled {
            Scheduled::Packet(via, bytes) => {
                inbox[..bytes.len()].copy_from_slice(&bytes);
                Event::Packet { via, bytes: 0..bytes.len() }
            }
            Scheduled::Event(event) => {
                self.in_flight -= 1;
                event
            }
            Scheduled::Read(link, into, bytes) => {
                let outcome = bytes.map(|bytes| core.store(into.transfer, into.offset, &bytes));
                Event::Read { link, flow_id: into.flow_id, outcome: outcome.ok_or(Cause::Denied) }
            }
        })
    }

    fn set_rx_mode(&mut self, rx_mode: RxMode) {
        self.network().nodes[self.node].is_full = rx_mode == RxMode::Nothing;
    }

    fn reaches(&mut self, core: &Core, transfer: TransferId, _: Access) -> bool {
        let network = &mut *self.network();
        if core.buffer(transfer).is_host() {
            !network.chance(network.faults.unregistrable)
        } else {
            network.faults.reaches_gpus
        }
    }

    /// In two parts, as for a buffer of two pieces.
    fn expose(&mut self, core: &mut Core, _link: u32, transfer: TransferId) -> Option<RmaIovs> {
        self.reaches(core, transfer, Access::READ).then_some(())?;
        let (len, key) = (core.buffer(transfer).len(), transfer.index() as u64);
        let mut bytes = vec![0; len];
        core.load(transfer, 0, &mut bytes).ok()?;
        self.network().nodes[self.node].exposed.insert(key, bytes);
        Some(
            [(0, len / 3), (len / 3, len - len / 3)]
                .map(|(at, len)| RmaIov::new(at as u64, len, key))
                .into_iter()
                .collect(),
        )
    }

    fn read(&mut self, _core: &mut Core, link: u32, sources: &[RmaIov], into: Destination) {
        let network = self.network();
        let exposed = &network.nodes[self.peers[&link]].exposed;
        let part = |rma_iov: &RmaIov| {
            exposed
                .get(&rma_iov.key.get())?
                .get(rma_iov.address.get() as usize..)?
                .get(..rma_iov.len.get() as usize)
        };
        let bytes =
            sources.iter().map(part).collect::<Option<Vec<_>>>().map(|parts| parts.concat());
        drop(network);
        self.schedule_read(link, into, bytes);
    }

    fn read_local(&mut self, _core: &mut Core, link: u32, bytes: &[u8], into: Destination) -> bool {
        self.schedule_read(link, into, Some(bytes.into()));
        true
    }

    fn release(&mut self, _link: u32, transfer: TransferId) {
        self.queued.retain(|(_, packet)| !packet.borrows(transfer));
        self.network().nodes[self.node].exposed.remove(&(transfer.index() as u64));
        self.cancel(|scheduled| match scheduled {
            Scheduled::Event(Event::NotReady { packet, .. }) => packet.borrows(transfer),
            Scheduled::Read(_, into, _) => into.transfer == transfer,
            _ => false,
        });
    }

    fn descriptor(&self) -> Option<&Fd> {
        None
    }

    fn arm(&mut self) -> bool {
        false
    }

    fn unacknowledged(&mut self, _link: u32, _forward: &mut dyn FnMut(&[u8])) {}
}
