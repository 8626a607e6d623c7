//! What the protocol needs of a network: datagrams that arrive once each, in any order.

pub mod card;
mod lent;
pub mod udp;

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use weft_fabric::pinning::Adapter;
use weft_fabric::transport::{Core, Progress, TransferId};
use weft_fabric::{Access, Cause, RmaIov, RmaIovs};
use weft_os::Fd;

use crate::address::{QpAddress, RawAddress};
use lent::Lent;

/// A packet on its way out. The device gives it back in an [`Event`].
#[derive(Debug, Default)]
pub struct Outgoing {
    pub bytes: Vec<u8>,
    /// A payload that follows `bytes`, and is not copied until it must be.
    pub zero_copy: Option<ZeroCopy>,
    /// The flow that waits for it to arrive.
    pub flow_id: Option<u32>,
    /// Whether fenced operations wait for it to arrive.
    pub holds_fences: bool,
    /// How often the peer has not been ready for it.
    pub refusals: u8,
}

/// A run of a transfer's buffer. It is host memory unless the device [gathers](Device::gathers) it.
#[derive(Clone, Copy, Debug)]
pub struct ZeroCopy {
    pub transfer: TransferId,
    pub offset: usize,
    pub len: usize,
}

impl ZeroCopy {
    pub fn bytes<'a>(&self, core: &'a Core) -> &'a [u8] {
        core.buffer(self.transfer).bytes_at(self.offset, self.len).unwrap_or_default()
    }
}

impl Outgoing {
    pub fn len(&self) -> usize {
        self.bytes.len() + self.zero_copy.map_or(0, |zero_copy| zero_copy.len)
    }

    pub fn borrows(&self, transfer: TransferId) -> bool {
        self.zero_copy.is_some_and(|zero_copy| zero_copy.transfer == transfer)
    }
}

/// Where a read puts its bytes or a write takes them, and the flow to which its end is reported.
#[derive(Clone, Copy, Debug)]
pub struct Destination {
    pub transfer: TransferId,
    pub offset: usize,
    pub flow_id: u32,
}

/// What a device knows of a packet's sender.
#[derive(Clone, Copy, Debug)]
pub enum Via {
    Link(u32),
    QpAddress(QpAddress),
    Unknown,
}

/// What has happened at a device.
#[derive(Debug)]
pub enum Event {
    /// A packet has arrived, and lies at `bytes` of the inbox.
    Packet { via: Via, bytes: Range<usize> },
    /// A packet has arrived, and stays in the device's own memory.
    Lent { via: Via, packet: Lent },
    /// The peer's device has the packet.
    Sent { link: u32, packet: Outgoing },
    /// The peer had no room, and nothing was delivered.
    NotReady { link: u32, packet: Outgoing },
    /// A read or a write has ended.
    Read { link: u32, flow_id: u32, outcome: Result<(), Cause> },
    /// Nothing more gets through.
    Failed { link: u32, cause: Cause },
}

impl Event {
    /// The link that it concerns, unless it is a packet.
    pub fn link(&self) -> Option<u32> {
        match *self {
            Self::Packet { .. } | Self::Lent { .. } => None,
            Self::Sent { link, .. }
            | Self::NotReady { link, .. }
            | Self::Read { link, .. }
            | Self::Failed { link, .. } => Some(link),
        }
    }
}

/// What a device is.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    pub address: RawAddress,
    /// The PCI part number of a card.
    pub version: u32,
    /// Whether it can read a peer's memory.
    pub reads: bool,
    /// The room that [`Device::poll`] needs.
    pub inbox: usize,
}

/// What a peer's introduction says of its card.
#[derive(Clone, Copy, Debug)]
pub struct PeerCard {
    pub version: u32,
    pub reads: bool,
}

/// The sizes that suit the way to one peer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Path {
    /// The peer's queue pair, if packets are told apart by that.
    pub qp: Option<QpAddress>,
    /// The longest packet.
    pub mtu: usize,
    /// The longest packet that travels in one piece.
    pub segment: usize,
    /// The most bytes to ask a peer for at once.
    pub window: usize,
}

/// See [`Device::send_counts`].
#[derive(Clone, Copy, Debug, Default)]
pub struct SendCounts {
    pub queued: u64,
    pub sent: u64,
}

/// Which packets the protocol has room for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RxMode {
    #[default]
    All,
    /// Those that overtake no other, if the device can tell.
    InOrder,
    Nothing,
}

/// The two ends of the connection on which a peer was authenticated.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub peer: SocketAddr,
    /// The longest IP packet between them.
    pub mtu: usize,
}

/// Carries packets for one endpoint. No call waits for another process.
pub trait Device: Send {
    fn profile(&self) -> Profile;

    /// The card on which registered memory is pinned. All its links share one doorbell.
    fn adapter(&self) -> Option<&Arc<dyn Adapter>> {
        None
    }

    /// What it can do to a peer's region with no help from the peer's process.
    fn rdma(&self) -> Access {
        Access::empty()
    }

    /// The peer's card, if it has been introduced.
    fn peer_card(&self, _link: u32) -> Option<PeerCard> {
        None
    }

    /// The time, by which back-offs are measured.
    fn now(&self) -> Instant {
        Instant::now()
    }

    /// Opens `link` to the peer with a raw address.
    fn attach(&mut self, link: u32, peer: RawAddress) -> Result<Path, Cause>;

    /// What an authenticated peer needs to know to reach `link`.
    fn introduce(&mut self, link: u32, route: Route) -> Result<Vec<u8>, Cause>;

    /// Opens `link` to the peer that has given this introduction.
    fn connect(&mut self, link: u32, route: Route, introduction: &[u8]) -> Result<Path, Cause>;

    /// Forgets `link`. No event names it afterwards.
    fn detach(&mut self, link: u32);

    /// Queues a packet, to leave at the next [`Self::flush`] that has room for it.
    fn send(&mut self, link: u32, packet: Outgoing);

    /// Like [`Self::send`], for a packet that goes on with `payload`.
    fn send_with(&mut self, link: u32, mut packet: Outgoing, payload: &[u8]) {
        packet.bytes.extend_from_slice(payload);
        self.send(link, packet);
    }

    /// How many bytes a new packet would wait behind. With none, it leaves at the next flush.
    fn backlog(&self, link: u32) -> usize;

    /// How many units have ever been queued for `link`, and how many of them have left this process.
    /// The default suits a device that sends everything at each flush.
    fn send_counts(&self, _link: u32) -> SendCounts {
        SendCounts::default()
    }

    /// Sends what may leave, and acts on timers.
    fn flush(&mut self, core: &mut Core) -> Progress;

    /// The next event. Each poll calls it until there is none, with the same `inbox`.
    fn poll(&mut self, core: &mut Core, inbox: &mut [u8]) -> Option<Event>;

    /// Refuses packets beyond `rx_mode`, so that their senders see "receiver not ready".
    fn set_rx_mode(&mut self, rx_mode: RxMode);

    /// Whether the device itself can read or write the transfer's buffer.
    fn reaches(&mut self, core: &Core, transfer: TransferId, access: Access) -> bool;

    /// Whether it takes zero-copy payloads from the transfer's buffer itself, even from a GPU's.
    fn gathers(&mut self, _core: &Core, _transfer: TransferId) -> bool {
        false
    }

    /// Sees to it that the peer reads no more of an [exposed](Self::expose) buffer once it is
    /// released. False while other transfers need what has to be revoked; call it again later.
    fn withdraw(&mut self, _transfer: TransferId) -> bool {
        true
    }

    /// Starts writing a buffer that the device reaches to `targets`, if it [can](Self::rdma).
    fn write(&mut self, _link: u32, _targets: &[RmaIov], _from: Destination) {
        unreachable!("this device offers no RDMA write");
    }

    /// Lets the peer read a buffer that the device [reaches](Self::reaches).
    fn expose(&mut self, core: &mut Core, link: u32, transfer: TransferId) -> Option<RmaIovs>;

    /// Starts reading `sources` at the peer into a buffer that the device reaches.
    fn read(&mut self, core: &mut Core, link: u32, sources: &[RmaIov], into: Destination);

    /// Has the device put `bytes` into GPU memory that it reaches. False if it cannot now.
    fn read_local(&mut self, _core: &mut Core, _link: u32, _bytes: &[u8], _: Destination) -> bool {
        false
    }

    /// Sees to it that the device itself no longer touches the buffer of a transfer that has failed.
    /// Call it before [`Self::release`], which takes it that the packets under way have arrived.
    fn abandon(&mut self, _transfer: TransferId) {}

    /// Lets go of the transfer's buffer, dropping the packets and reads that still need it.
    fn release(&mut self, link: u32, transfer: TransferId);

    /// When a [`Self::flush`] is next due, even if nothing arrives.
    fn deadline(&self) -> Option<Instant> {
        None
    }

    /// Is called now and then, to fail the links whose requests never end.
    fn check_timeouts(&mut self, _now: Instant) {}

    /// A descriptor that is readable when there are events, once [armed](Self::arm).
    fn descriptor(&self) -> Option<&Fd>;

    /// Prepares for sleep. False if there are events first.
    fn arm(&mut self) -> bool;

    /// The peer gets no answer. Shows it where this device is, in case NAT lies between the two.
    fn probe(&mut self, _link: u32) {}

    /// Since when the peer has acknowledged nothing, although packets are outstanding.
    fn unanswered_since(&self, _link: u32) -> Option<Instant> {
        None
    }

    /// Hands `forward` what the peer may lack, to go over the control connection. Zero-copy
    /// payloads are left out.
    fn unacknowledged(&mut self, link: u32, forward: &mut dyn FnMut(&[u8]));

    /// Takes what the peer has [forwarded](Self::unacknowledged), which fills `inbox` up to `len`.
    fn receive_forwarded(
        &mut self,
        _core: &mut Core,
        link: u32,
        _inbox: &mut [u8],
        len: usize,
    ) -> Option<Event> {
        Some(Event::Packet { via: Via::Link(link), bytes: 0..len })
    }

    /// Gives the packets that depend on this process alone a short while to arrive.
    fn wait_for_sends(&mut self) {}

    /// Reports counters by name.
    fn counters(&self, _report: &mut dyn FnMut(&'static str, u64)) {}
}
