//! One link: who is at its other end, what they can do, and the packets that go there.

use std::collections::VecDeque;
use std::time::Instant;

use foldhash::HashMap;
use weft_fabric::transport::{Link, PeerId, Progress, Traffic};
use weft_fabric::{Cause, RemoteRegion, RmaIovs};
use weft_prov_util::batch::HeldSends;
use weft_prov_util::credit::{RxCredits, TxCredits};
use weft_prov_util::release::Release;

use super::choice::Rules;
use super::context::Context;
use super::flow::{End, Flow};
use super::reorder::Reorder;
use crate::address::RawAddress;
use crate::backoff::Backoff;
use crate::device::{Device, Outgoing, Path};
use crate::packet::{Body, Features, Form, Message, Packet, Sender};

/// The widest window of credit.
const CREDIT_WINDOW: usize = 4 << 20;

/// The first generation of cards, which reads only from its own kind.
const FIRST_CARD: u32 = 0xEFA0;

/// How far a link has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum PeerState {
    /// The peer may not be able to receive yet.
    Connecting,
    /// Only what every peer understands may be sent.
    AwaitingHandshake,
    /// Its features are known.
    Ready,
}

/// The state of one link.
pub struct Peer {
    pub id: PeerId,
    pub(super) index: u32,
    pub(super) path: Path,
    /// Whether it is on the protocol's list of those to advance.
    pub(super) is_active: bool,
    pub(super) state: PeerState,
    pub(super) features: Features,
    /// Whether its handshake or its introduction has said what they are.
    pub(super) knows_features: bool,
    /// How the card reaches the peer's regions, by their keys, and when it said so. `None` while the answer is due.
    pub(super) keys: HashMap<u64, Option<(RemoteRegion, Instant)>>,
    /// The length of the longest region that the peer's card has been given a key to.
    pub(super) longest_shared: usize,
    /// What this end calls itself on this link.
    ours: RawAddress,
    their_connid: u32,
    /// Whether the peer was authenticated, and so always names itself.
    authenticated: bool,
    handshake_sent: bool,
    /// Whether a request has gone, which the peer will answer with its handshake.
    pub(super) has_sent_request: bool,
    pub(super) next_msg_id: u32,
    pub(super) reorder: Reorder,
    pub(super) tx_credits: TxCredits,
    pub(super) rx_credits: RxCredits,
    pub(super) flows: HashMap<u32, Flow>,
    pub(super) next_flow: u32,
    /// The sinks that more requests may be for, by message id.
    pub(super) unfinished: HashMap<u32, u32>,
    /// Sources with bytes to send.
    pub(super) send_queue: VecDeque<u32>,
    /// Whether another packet has gone since one of those last sent.
    pub(super) data_is_due: bool,
    /// Sinks that wait for GPU copies.
    pub(super) device_copies: Vec<u32>,
    /// Sends that are to be cancelled by force, once the device can let go of them.
    pub(super) forced_cancels: Vec<u32>,
    /// How many flows have [`Purpose::Ours`](super::flow::Purpose::Ours), and how many `Theirs`.
    pub(super) our_one_sided: usize,
    pub(super) their_one_sided: usize,
    /// The peer's flows that have failed before its handshake said whether it can be told.
    pub(super) pending_errors: Vec<(u32, Cause)>,
    /// Sends whose packets the device has not sent yet.
    pub(super) held: HeldSends,
    pub(super) backoff: Backoff,
    /// Packets that wait for the back-off to end.
    pub(super) refused: VecDeque<Outgoing>,
    /// Packets that the device has not given back.
    outstanding: usize,
    /// Those of them that hold fences.
    unacked_requests: usize,
    pub release: Release,
    pub(super) traffic: Traffic,
}

impl Peer {
    pub(super) fn new(id: PeerId, index: u32, rules: &Rules) -> Self {
        Self {
            id,
            index,
            path: Path::default(),
            traffic: Traffic::default(),
            is_active: false,
            state: PeerState::Connecting,
            features: Features::empty(),
            knows_features: false,
            keys: HashMap::default(),
            longest_shared: 0,
            ours: RawAddress::default(),
            their_connid: 0,
            authenticated: true,
            handshake_sent: false,
            has_sent_request: false,
            next_msg_id: rules.first_msg_id,
            reorder: Reorder::new(rules.first_msg_id),
            tx_credits: TxCredits::default(),
            rx_credits: RxCredits::default(),
            flows: HashMap::default(),
            next_flow: 0,
            unfinished: HashMap::default(),
            send_queue: VecDeque::new(),
            data_is_due: false,
            device_copies: Vec::new(),
            forced_cancels: Vec::new(),
            our_one_sided: 0,
            their_one_sided: 0,
            pending_errors: Vec::new(),
            held: HeldSends::default(),
            backoff: Backoff::default(),
            refused: VecDeque::new(),
            outstanding: 0,
            unacked_requests: 0,
            release: Release::new(id, Link::network(index)),
        }
    }

    pub(super) fn open(&mut self, path: Path, ours: RawAddress, their_connid: u32) {
        (self.path, self.ours, self.their_connid) = (path, ours, their_connid);
    }

    /// The peer can receive. One that was `authenticated` is known to have Weft's extensions.
    #[inline]
    pub fn begin(&mut self, authenticated: bool) {
        if self.state != PeerState::Connecting {
            return;
        }
        self.authenticated = authenticated;
        self.features = if authenticated { Features::WEFT } else { Features::empty() };
        self.state = if authenticated { PeerState::Ready } else { PeerState::AwaitingHandshake };
    }

    pub(super) fn has_connid(&self, connid: Option<u32>) -> bool {
        connid.map_or(!self.authenticated, |connid| connid == self.their_connid)
    }

    /// Whether both ends have Weft's extensions.
    #[inline]
    pub(super) fn is_weft(&self) -> bool {
        self.features.contains(Features::WEFT)
    }

    /// Whether messages to it need credit. Until its handshake says, they might.
    #[inline]
    pub(super) fn is_metered(&self) -> bool {
        self.is_weft() || self.state != PeerState::Ready
    }

    /// How packets name this end: in full, until the peer is sure to know it.
    #[inline]
    pub(super) fn sender(&self) -> Sender {
        let is_known =
            self.state == PeerState::Ready && !self.features.contains(Features::CONSTANT_HEADER);
        if is_known { Sender::Connid(self.ours.connid) } else { Sender::Address(self.ours) }
    }

    /// A packet with the headers of `body`, for `len` bytes to be added.
    #[inline]
    pub(super) fn packet(&self, cx: &mut Context, body: &Body, len: usize) -> Outgoing {
        let mut bytes = cx.common.pool.take();
        body.encode(self.sender(), len, &mut bytes);
        Outgoing { bytes, ..Outgoing::default() }
    }

    /// Counts a packet that is about to go to the device.
    #[inline]
    pub(super) fn count_outgoing(&mut self) {
        self.outstanding += 1;
        self.data_is_due = true;
    }

    /// Like [`Self::packet`], for a request that is about to go to the device. A send may complete
    /// before its packets have arrived, and a fenced write must not overtake them.
    #[inline]
    pub(super) fn request(&mut self, cx: &mut Context, body: &Body, len: usize) -> Outgoing {
        if self.unacked_requests == 0 {
            cx.core.hold_fences(self.id);
        }
        self.unacked_requests += 1;
        self.count_outgoing();
        Outgoing { holds_fences: true, ..self.packet(cx, body, len) }
    }

    #[inline]
    pub(super) fn send(&mut self, cx: &mut Context, body: &Body, payload: &[u8]) {
        let packet = self.packet(cx, body, payload.len());
        self.count_outgoing();
        cx.device.send_with(self.index, packet, payload);
    }

    pub(super) fn send_control(&mut self, cx: &mut Context, body: Body) {
        self.send(cx, &body, &[]);
    }

    /// Sends a write of nothing, which provokes a handshake, and fails if the peer is gone.
    pub fn probe(&mut self, cx: &mut Context) {
        if self.outstanding == 0 && !self.authenticated {
            self.has_sent_request = true;
            let form = Form::Eager { receipt: None };
            self.send_control(cx, Body::Write { rma_iovs: RmaIovs::new(), data: None, form });
        }
    }

    pub(super) fn sent(&mut self, cx: &mut Context, packet: Outgoing) {
        self.outstanding = self.outstanding.saturating_sub(1);
        if packet.holds_fences {
            self.unacked_requests -= 1;
            if self.unacked_requests == 0 {
                cx.core.release_fences(self.id);
            }
        }
        if packet.refusals > 0 {
            self.backoff.reset();
        }
        cx.common.pool.give(packet.bytes);
        if let Some(id) = packet.flow_id {
            self.acknowledged(cx, id);
        }
    }

    /// A first refusal may be chance. A second one pauses the link.
    pub(super) fn refused(&mut self, cx: &mut Context, mut packet: Outgoing) {
        cx.common.counters.not_ready += 1;
        if packet.refusals > 0 {
            self.backoff.begin(cx.device.now(), &mut cx.common.random);
        }
        packet.refusals = packet.refusals.saturating_add(1);
        self.refused.push_back(packet);
    }

    pub(super) fn resend(&mut self, device: &mut dyn Device) {
        self.refused.drain(..).for_each(|packet| device.send(self.index, packet));
    }

    /// Acts on a packet, which was parsed from `bytes`.
    #[inline]
    pub(super) fn receive(
        &mut self,
        cx: &mut Context,
        packet: Packet,
        bytes: &[u8],
    ) -> Result<(), Cause> {
        // It may have overtaken its sender's `Ready` control message.
        self.begin(true);
        if !std::mem::replace(&mut self.handshake_sent, true) {
            let (features, device_version) = (cx.common.features(), cx.common.profile.version);
            self.send_control(cx, Body::Handshake { features, device_version });
        }
        let payload = packet.payload;
        self.traffic.bytes_received += payload.len() as u64;
        match packet.body {
            Body::Message(message) if message.after_nack => {
                self.receive_after_nack(cx, &message, payload)
            }
            Body::Message(Message { msg_id, .. })
            | Body::Atomic { msg_id, .. }
            | Body::Cancel { msg_id, .. } => self.receive_in_order(cx, msg_id, packet, bytes),
            Body::Write { rma_iovs, data, form } => {
                self.serve_write(cx, &rma_iovs, data, &form, payload)
            }
            Body::Read { rma_iovs, recv_id, window, short } => {
                self.serve_read(cx, &rma_iovs, recv_id, window, short)
            }
            Body::Cts { send_id, recv_id, window, .. } => {
                self.receive_matched(cx, send_id);
                self.receive_cts(send_id, recv_id, window)
            }
            Body::Data { recv_id, offset } => self.receive_data(cx, recv_id, offset, payload),
            Body::ReadResponse { send_id, recv_id } => {
                self.receive_response(cx, recv_id, send_id, payload)
            }
            Body::AtomicResponse { recv_id } => self.receive_response(cx, recv_id, 0, payload),
            Body::EndOfRead { send_id, .. } | Body::Receipt { send_id, .. } => {
                self.receive_confirmation(cx, send_id)
            }
            Body::ReadNack { send_id, .. } => self.receive_read_nack(cx, send_id),
            Body::PeerError { id, errno } => {
                self.receive_error(cx, id, errno);
                Ok(())
            }
            Body::Matched { send_id } => {
                self.receive_matched(cx, send_id);
                Ok(())
            }
            Body::Credit(grant) => {
                self.tx_credits.top_up(grant);
                Ok(())
            }
            Body::KeyRequest { key } => self.serve_key_request(cx, key),
            Body::KeyResponse { key, region, may_keep } => {
                self.receive_key(cx, key, region, may_keep)
            }
            Body::Accessed { send_id, access, rma_iovs, serial, data } => {
                self.serve_accessed(cx, send_id, access, (&rma_iovs, serial), data)
            }
            Body::Handshake { features, device_version } => {
                self.learn_features(cx, features, device_version);
                self.state = PeerState::Ready;
                for (id, cause) in std::mem::take(&mut self.pending_errors) {
                    self.send_error(cx, id, cause);
                }
                Ok(())
            }
        }
    }

    pub(super) fn learn_features(&mut self, cx: &Context, mut features: Features, version: u32) {
        let ours = cx.common.profile;
        if !ours.reads || (ours.version == FIRST_CARD) != (version == FIRST_CARD) {
            features -= Features::RDMA_READ | Features::RDMA_WRITE | Features::READS_SOURCES;
        }
        (self.features, self.knows_features) = (features - cx.common.rules.withheld, true);
    }

    /// Whether the peer's device has all that was started here, and no flow is open.
    pub fn is_idle(&self) -> bool {
        self.state == PeerState::Ready && self.unacked_requests == 0 && self.flows.is_empty()
    }

    #[inline]
    pub(super) fn has_work(&self) -> bool {
        let is_idle = self.send_queue.is_empty()
            && self.device_copies.is_empty()
            && self.forced_cancels.is_empty()
            && self.refused.is_empty()
            && self.held.is_empty();
        !is_idle || self.backoff.until().is_some() || (self.rx_credits.is_due() && self.is_weft())
    }

    pub(super) fn advance(&mut self, cx: &mut Context) -> Progress {
        let (mut worked, mut progress) = (self.end_copied_sinks(cx), Progress::empty());
        if self.rx_credits.is_due() && self.is_weft() {
            let mut granted = None;
            let send = |grant| granted.replace(grant).is_none();
            progress =
                self.rx_credits.grant(cx.core, self.id, CREDIT_WINDOW, || cx.device.now(), send);
            granted.into_iter().for_each(|grant| self.send_control(cx, Body::Credit(grant)));
        }
        if !self.forced_cancels.is_empty() {
            worked |= self.force_cancels(cx);
            // What they wait for may be another endpoint's, and then wakes nobody here.
            progress |= Progress::TX_PENDING;
        }
        if self.backoff.until().is_none() || self.backoff.expire(cx.device.now()) {
            self.resend(cx.device);
            worked |= self.send_queued(cx);
        }
        progress.set(Progress::WORKED, worked);
        progress
    }

    pub(super) fn close(mut self, cx: &mut Context, cause: Cause) {
        for id in self.flows.keys().copied().collect::<Vec<_>>() {
            // A message that is all here is still received, though its sender will not hear of it.
            let outcome = if self.flows[&id].has_arrived() { Ok(()) } else { Err(cause) };
            // A peer that read on would get whatever the application puts into the buffer next.
            if let Flow { transfer, end: End::Source(ref source), .. } = self.flows[&id]
                && source.exposed
            {
                cx.device.withdraw(transfer);
            }
            self.end_flow(cx, id, outcome);
        }
        self.held.close(cx.core, cx.device.send_counts(self.index).sent, cause);
        if self.unacked_requests > 0 {
            cx.core.release_fences(self.id);
        }
        cx.common.early_bytes -= self.reorder.bytes();
        cx.device.detach(self.index);
        cx.core.keep_traffic(self.id, Link::network(self.index), self.traffic);
        self.release.closed(cx.core, cause);
    }
}
