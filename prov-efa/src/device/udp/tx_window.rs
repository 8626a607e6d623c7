//! The sending half of a link: what is unacknowledged, what is lost, and what may go next.
//!
//! A datagram is lost once the peer has seen a stamp three later than its own, but not it. When
//! the peer is silent, only a probe with a new stamp goes, so a peer that is merely slow to poll
//! causes no retransmission and no smaller window.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use arrayvec::ArrayVec;
use weft_fabric::transport::TransferId;
use zerocopy::{Immutable, IntoBytes};

use super::congestion::{Congestion, OVERHEAD, RoundTrip};
use super::wire::{Header, Kind, NOT_READY, ReadRequest, SPAN, is_after};
use crate::backoff::Backoff;
use crate::device::{Outgoing, SendCounts, ZeroCopy};

/// How many later transmissions may overtake a datagram that is not lost.
const REORDERING: u32 = 3;

/// A datagram that has its sequence number.
pub struct Entry {
    pub kind: Kind,
    pub prefix: ArrayVec<u8, { size_of::<ReadRequest>() }>,
    pub payload: Payload,
    /// The length of the whole datagram.
    pub len: usize,
    /// The packet, in the entry that has the last of it.
    pub packet: Option<Outgoing>,
    state: State,
    stamp: u32,
    is_repeat: bool,
}

/// Where the bytes after the prefix are.
pub enum Payload {
    Nothing,
    /// In the packet, which the last of the `following` entries has. Zero-copy bytes follow it.
    Part {
        bytes: Range<usize>,
        following: usize,
    },
    ZeroCopy(ZeroCopy),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Waiting,
    InFlight,
    Acked,
}

impl Entry {
    pub fn new(
        kind: Kind,
        prefix: &(impl IntoBytes + Immutable),
        payload: Payload,
        packet: Option<Outgoing>,
    ) -> Self {
        let prefix: ArrayVec<_, _> = prefix.as_bytes().try_into().expect("no prefix is longer");
        let mut entry = Self {
            kind,
            prefix,
            payload,
            len: 0,
            packet,
            state: State::Waiting,
            stamp: 0,
            is_repeat: false,
        };
        let part = if let Payload::Part { bytes, .. } = &entry.payload { bytes.len() } else { 0 };
        entry.len = Header::LEN
            + entry.prefix.len()
            + part
            + entry.zero_copy().map_or(0, |zero_copy| zero_copy.len);
        entry
    }

    #[inline]
    pub fn zero_copy(&self) -> Option<ZeroCopy> {
        match self.payload {
            Payload::ZeroCopy(zero_copy) => Some(zero_copy),
            _ => self.packet.as_ref()?.zero_copy,
        }
    }

    fn cost(&self) -> usize {
        self.len + OVERHEAD
    }
}

/// A datagram to send now.
#[derive(Clone, Copy)]
pub struct Transmission {
    pub sequence: u32,
    pub stamp: u32,
    pub requests_ack: bool,
}

pub struct TxWindow {
    entries: VecDeque<Entry>,
    /// The sequence number of the first entry.
    first: u32,
    /// How many entries have ever been acknowledged and removed.
    removed: u64,
    /// How many entries have been sent at least once.
    sent: usize,
    lost: VecDeque<u32>,
    /// The cost of the entries in flight, and of those that wait.
    in_flight: usize,
    waiting: usize,
    stamp: u32,
    /// What has been sent since an acknowledgement was last asked for.
    bytes_since_ack_request: usize,
    /// Whether a flow waits for the acknowledgement of any of that.
    awaited: bool,
    /// A stamp whose echo will give the round trip.
    timed: Option<(u32, Instant)>,
    /// Losses up to this stamp have been answered by a smaller window.
    recovery: u32,
    congestion: Congestion,
    round_trip: RoundTrip,
    backoff: Backoff,
    probes: u32,
    probe_at: Option<Instant>,
    pub unanswered_since: Option<Instant>,
    pub retransmissions: u64,
}

impl TxWindow {
    /// For datagrams of up to `datagram` bytes, to a socket that holds `room`.
    pub fn new(datagram: usize, room: usize) -> Self {
        Self {
            entries: VecDeque::new(),
            first: 0,
            removed: 0,
            sent: 0,
            lost: VecDeque::new(),
            in_flight: 0,
            waiting: 0,
            stamp: 0,
            bytes_since_ack_request: 0,
            awaited: false,
            timed: None,
            recovery: 0,
            congestion: Congestion::new(datagram, room),
            round_trip: RoundTrip::default(),
            backoff: Backoff::default(),
            probes: 0,
            probe_at: None,
            unanswered_since: None,
            retransmissions: 0,
        }
    }

    #[inline]
    pub fn push(&mut self, entry: Entry) {
        self.waiting += entry.cost();
        self.entries.push_back(entry);
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn has_waiting(&self) -> bool {
        self.waiting > 0
    }

    /// See [`Device::send_counts`](crate::device::Device::send_counts).
    #[inline]
    pub fn send_counts(&self) -> SendCounts {
        // A datagram that waits to go again may be the oldest.
        let sent = if self.has_waiting() && !self.lost.is_empty() { 0 } else { self.sent };
        SendCounts {
            queued: self.removed + self.entries.len() as u64,
            sent: self.removed + sent as u64,
        }
    }

    /// See [`Device::backlog`](crate::device::Device::backlog).
    #[inline]
    pub fn backlog(&self) -> usize {
        let by_number = (self.entries.len() + 1).saturating_sub(SPAN) * OVERHEAD;
        by_number.max((self.in_flight + self.waiting + 1).saturating_sub(self.congestion.window()))
    }

    #[inline]
    pub fn entry(&self, sequence: u32) -> &Entry {
        &self.entries[sequence.wrapping_sub(self.first) as usize]
    }

    /// The entry's own bytes, which come after its prefix and before any zero-copy bytes.
    #[inline]
    pub fn bytes(&self, sequence: u32) -> &[u8] {
        let Payload::Part { bytes, following } = &self.entry(sequence).payload else { return &[] };
        let packet = self.entry(sequence.wrapping_add(*following as u32)).packet.as_ref();
        packet.map_or(&[], |packet| &packet.bytes[bytes.clone()])
    }

    /// The sequence numbers that the peer may lack.
    pub fn unacknowledged(&self) -> impl Iterator<Item = u32> {
        let numbers = (0..self.entries.len()).map(|index| self.first.wrapping_add(index as u32));
        numbers.filter(|&sequence| self.entry(sequence).state != State::Acked)
    }

    /// The sequence number that may be sent next.
    #[inline]
    pub fn peek(&mut self) -> Option<u32> {
        if self.waiting == 0
            || self.in_flight >= self.congestion.window()
            || self.backoff.until().is_some()
        {
            return None;
        }
        while let Some(&sequence) = self.lost.front() {
            match self.entries.get(sequence.wrapping_sub(self.first) as usize) {
                Some(entry) if entry.state == State::Waiting => return Some(sequence),
                _ => self.lost.pop_front(),
            };
        }
        while self.entries.get(self.sent).is_some_and(|entry| entry.state == State::Acked) {
            self.sent += 1;
        }
        (self.sent < self.entries.len().min(SPAN))
            .then(|| self.first.wrapping_add(self.sent as u32))
    }

    /// Counts what [`Self::peek`] has named as sent.
    #[inline]
    pub fn transmit(&mut self, sequence: u32, now: Instant) -> Transmission {
        self.stamp = self.stamp.wrapping_add(1);
        let index = sequence.wrapping_sub(self.first) as usize;
        let entry = &mut self.entries[index];
        (entry.state, entry.stamp, entry.is_repeat) =
            (State::InFlight, self.stamp, index < self.sent);
        if entry.is_repeat {
            self.lost.pop_front();
        } else {
            self.sent += 1;
        }
        self.awaited |=
            entry.is_repeat || entry.packet.as_ref().is_some_and(|packet| packet.flow_id.is_some());
        self.in_flight += entry.cost();
        self.waiting -= entry.cost();
        self.bytes_since_ack_request += entry.cost();
        // Everything else is acknowledged by whatever the peer sends anyway, or at the next probe.
        let requests_ack = self.bytes_since_ack_request
            >= self.congestion.window().min(SPAN * OVERHEAD) / 4
            || (self.peek().is_none() && (self.awaited || self.waiting > 0));
        if requests_ack {
            (self.bytes_since_ack_request, self.awaited) = (0, false);
            self.timed.get_or_insert((self.stamp, now));
        }
        self.unanswered_since.get_or_insert(now);
        self.probe_at = Some(now + self.round_trip.probe_timeout(self.probes));
        Transmission { sequence, stamp: self.stamp, requests_ack }
    }

    /// Has a datagram in flight sent again.
    pub fn requeue(&mut self, sequence: u32) {
        let entry = &mut self.entries[sequence.wrapping_sub(self.first) as usize];
        entry.state = State::Waiting;
        self.in_flight -= entry.cost();
        self.waiting += entry.cost();
        self.lost.push_back(sequence);
    }

    /// When [`Self::tick`] next has something to do.
    pub fn deadline(&self) -> Option<Instant> {
        self.backoff.until().or(self.probe_at)
    }

    /// Acts on the time. Returns the stamp of a probe, if one is due.
    #[inline]
    pub fn tick(&mut self, now: Instant) -> Option<u32> {
        if !self.backoff.expire(now) || self.probe_at? > now {
            return None;
        }
        self.probes += 1;
        self.probe_at = Some(now + self.round_trip.probe_timeout(self.probes));
        self.stamp = self.stamp.wrapping_add(REORDERING);
        self.timed.get_or_insert((self.stamp, now));
        Some(self.stamp)
    }

    /// Records that the peer has the entry at `index`. False if that was known.
    fn mark_acked(&mut self, index: usize) -> bool {
        let entry = &mut self.entries[index];
        match std::mem::replace(&mut entry.state, State::Acked) {
            State::Acked => return false,
            State::Waiting => self.waiting -= entry.cost(),
            State::InFlight => self.in_flight -= entry.cost(),
        }
        if is_after(entry.stamp, self.recovery) {
            self.congestion.on_ack(entry.cost());
        }
        true
    }

    /// Acts on what a datagram acknowledges. Only one with a `bitmap` tells what is missing.
    /// Packets are `done` with once all before them are.
    #[inline]
    pub fn acknowledge(
        &mut self,
        header: &Header,
        bitmap: Option<&[u8]>,
        now: Instant,
        random: &mut fastrand::Rng,
        mut done: impl FnMut(Outgoing),
    ) {
        let (count, echo) = (header.ack.get().wrapping_sub(self.first) as usize, header.echo.get());
        if count > self.entries.len() || is_after(echo, self.stamp) {
            return;
        }
        if let Some((stamp, sent_at)) = self.timed.take_if(|(stamp, _)| !is_after(*stamp, echo))
            && (bitmap.is_some() || stamp == echo)
        {
            self.round_trip.sample(now.saturating_duration_since(sent_at));
        }
        let mut moved = count > 0;
        self.removed += count as u64;
        for _ in 0..count {
            self.mark_acked(0);
            self.entries.pop_front().and_then(|entry| entry.packet).map(&mut done);
        }
        (self.first, self.sent) = (header.ack.get(), self.sent.saturating_sub(count));
        if moved {
            self.backoff.reset();
        }
        let not_ready = header.flags & NOT_READY != 0;
        if let Some(bitmap) = bitmap {
            for index in 0..self.entries.len().min(8 * bitmap.len()) {
                moved |= bitmap[index / 8] >> (index % 8) & 1 == 1 && self.mark_acked(index);
            }
            self.find_losses(echo, not_ready);
            self.probes = 0;
        }
        if not_ready && !self.is_empty() {
            self.backoff.begin(now, random);
        }
        self.bytes_since_ack_request = self.bytes_since_ack_request.min(self.in_flight);
        if moved || not_ready {
            self.probes = 0;
            self.unanswered_since = (!self.is_empty()).then_some(now);
            self.probe_at = self.unanswered_since.map(|now| now + self.round_trip.probe_timeout(0));
        }
        // Kept near, so that comparing with it stays right when the stamps wrap.
        if self.is_empty() || self.stamp.wrapping_sub(self.recovery) > 1 << 30 {
            self.recovery = self.stamp;
        }
    }

    fn find_losses(&mut self, echo: u32, was_not_ready: bool) {
        for index in 0..self.sent {
            let entry = &self.entries[index];
            let is_overtaken = !is_after(entry.stamp.wrapping_add(REORDERING), echo);
            match entry.state {
                State::InFlight if is_overtaken => {
                    if !was_not_ready && is_after(entry.stamp, self.recovery) {
                        self.recovery = self.stamp;
                        self.congestion.on_loss();
                    }
                    self.retransmissions += 1;
                    self.requeue(self.first.wrapping_add(index as u32));
                }
                // All that follow were sent later still.
                State::InFlight if !entry.is_repeat => break,
                _ => {}
            }
        }
    }

    /// Empties the datagrams that borrow from `transfer`.
    pub fn invalidate(&mut self, transfer: TransferId) {
        for entry in &mut self.entries {
            if entry.zero_copy().is_some_and(|zero_copy| zero_copy.transfer == transfer) {
                let freed = entry.len - Header::LEN;
                match entry.state {
                    State::Waiting => self.waiting -= freed,
                    State::InFlight => self.in_flight -= freed,
                    State::Acked => {}
                }
                (entry.kind, entry.payload, entry.len) =
                    (Kind::Void, Payload::Nothing, Header::LEN);
                entry.prefix.clear();
                if let Some(packet) = &mut entry.packet {
                    (packet.zero_copy, packet.flow_id) = (None, None);
                }
            }
        }
    }
}
