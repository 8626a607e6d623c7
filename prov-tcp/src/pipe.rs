//! The sending side of a session: many small frames in one system call, and long payloads uncopied.
//!
//! Frames are copied into the stream, and kept until they are acknowledged. A long payload is lent
//! instead, and cut into chunks. It is returned when the peer has acknowledged them, so sending it
//! again costs no copy.

use std::time::{Duration, Instant};

use weft_fabric::transport::{Core, TransferId};
use weft_fabric::{Cause, CompletionLevel};
use weft_prov_util::batch::{HeldSend, HeldSends};
use weft_prov_util::channel::{Frame, Limits, Loan, Pipe};
use weft_prov_util::session::Replay;
use zerocopy::IntoBytes;

use crate::chunks::{Arrived, Chunk, Unacknowledged};
use crate::connection::Connection;
use crate::load;
use crate::memory::Payload;
use crate::record::{ChunkHead, Head};

/// The slot of the main connection. Each lane has that of its number.
pub const MAIN: usize = 0;

/// A batch is sent once it is this long.
const BATCH: usize = 60 << 10;

/// While the socket is full, frames are still taken until this much waits.
const WAITING_LIMIT: usize = 128 << 10;

/// The most bytes that are kept for replay: of frames, and again of chunks that have been copied.
pub const REPLAY_LIMIT: usize = 4 << 20;

/// A send whose bytes lie unread on the peer's host for this long is completed from a copy.
pub const COPY_AFTER: Duration = Duration::from_millis(20);

/// A payload up to this long stays on the main connection, where it shares a system call with its
/// request, unless the next small message would then wait for more than so many seconds.
const SHORT_PAYLOAD: usize = 128 << 10;
const LONGEST_DELAY: f64 = 2e-3;

/// In a burst, the requests of short payloads that take lanes are sent after so many bytes of those.
const REQUEST_BATCH: usize = 512 << 10;

/// The most bytes of chunks outstanding on the main connection while lanes are expected.
const BEFORE_LANES: usize = 1 << 20;

pub struct SessionPipe {
    stream: Replay,
    /// By slot.
    pub connections: Vec<Option<Connection>>,
    /// Whether the main connection cannot take the stream for now, or there is none.
    is_stuck: bool,
    held: HeldSends,
    /// The position up to which earlier main connections have sent the stream, and whether the
    /// peer's host had all of that.
    sent_before: (u64, bool),
    chunks: Unacknowledged,
    /// Whether any of them may be without a connection.
    has_unassigned: bool,
    /// The bytes of those whose sends have completed already.
    copied_bytes: usize,
    /// The flow, offset and length of the loans that the channel has yet to be told of.
    pub returned: Vec<(u64, usize, usize)>,
    /// Whether [`Self::copy_overdue`] is to be called after [`COPY_AFTER`].
    pub wants_alarm: bool,
    pub expects_lanes: bool,
    /// Whether it takes frames beyond its limits, because only the last ones are left.
    pub is_closing: bool,
    /// A count of the flushes of the main connection, which wraps.
    pub flushes: u32,
    /// The bytes that lanes have been given since the last of them.
    pub unannounced: usize,
    pub totals: Totals,
}

/// Bytes of chunks.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    /// Those sent and received.
    pub bulk: u64,
    /// Those given to lanes.
    pub on_lanes: u64,
    /// Those that threads were given to send or to receive.
    pub by_threads: u64,
}

impl std::ops::AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.bulk += other.bulk;
        self.on_lanes += other.on_lanes;
        self.by_threads += other.by_threads;
    }
}

impl Default for SessionPipe {
    fn default() -> Self {
        Self {
            stream: Replay::default(),
            connections: vec![None],
            is_stuck: true,
            held: HeldSends::default(),
            sent_before: (0, true),
            chunks: Unacknowledged::default(),
            has_unassigned: false,
            copied_bytes: 0,
            returned: Vec::new(),
            wants_alarm: false,
            expects_lanes: false,
            is_closing: false,
            flushes: 0,
            unannounced: 0,
            totals: Totals::default(),
        }
    }
}

/// Its connections.
impl SessionPipe {
    #[inline]
    pub fn connection(&self, slot: usize) -> Option<&Connection> {
        self.connections.get(slot)?.as_ref()
    }

    #[inline]
    pub fn connection_mut(&mut self, slot: usize) -> Option<&mut Connection> {
        self.connections.get_mut(slot)?.as_mut()
    }

    #[inline]
    fn lanes(&self) -> impl Iterator<Item = (usize, &Connection)> {
        let lanes = self.connections.iter().enumerate().skip(1);
        lanes.filter_map(|(slot, lane)| Some((slot, lane.as_ref().filter(|it| !it.has_failed)?)))
    }

    /// Puts a connection into an empty slot.
    pub fn attach(&mut self, slot: usize, mut connection: Connection) {
        if slot == MAIN {
            connection.resume_at(self.stream.rewind());
            self.is_stuck = false;
        }
        self.connections.resize_with(self.connections.len().max(slot + 1), || None);
        self.connections[slot] = Some(connection);
    }

    /// Drops a connection. What it may not have delivered goes on another.
    pub fn detach(&mut self, slot: usize) {
        let Some(connection) = self.connection(slot) else { return };
        if slot == MAIN {
            let sent = self.transmitted();
            self.sent_before = (sent, sent == self.stream.sent() && connection.wire.is_delivered());
            self.is_stuck = true;
            self.stream.rewind();
        }
        self.unassign_chunks(slot);
        self.connections[slot] = None;
        while self.connections.len() > 1 && self.connections.pop_if(|it| it.is_none()).is_some() {}
    }

    fn unassign_chunks(&mut self, slot: usize) {
        for number in self.chunks.numbers() {
            if self.chunks.get(number).is_some_and(|chunk| chunk.slot == Some(slot)) {
                self.unassign(number);
            }
        }
    }

    fn unassign(&mut self, number: u64) {
        let Some(chunk) = self.chunks.get(number) else { return };
        if let Some(connection) = chunk.slot.take().and_then(|slot| self.connections[slot].as_mut())
        {
            connection.load.outstanding -= chunk.len;
        }
        self.has_unassigned = true;
    }
}

/// Its stream.
impl SessionPipe {
    /// Whether frames wait that a connection could take.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.connection(MAIN).is_some_and(|main| {
            main.has_pending() || (self.stream.waiting() > 0 && !main.has_failed)
        })
    }

    /// Whether any connection has bytes to send.
    #[inline]
    pub fn has_pending(&self) -> bool {
        self.has_unsent() || self.lanes().any(|(_, lane)| lane.has_pending())
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        self.has_pending()
            || !self.held.is_empty()
            || self.has_unassigned
            || !self.returned.is_empty()
    }

    /// Whether a send waits for the kernel to send bytes that it has taken.
    pub fn awaits_kernel(&self) -> bool {
        self.held.may_complete(self.stream.sent())
    }

    /// Sends what waits for the main connection. True if it took any of that.
    #[inline]
    pub fn flush(&mut self) -> bool {
        let Some(main) = &mut self.connections[MAIN] else { return false };
        (self.flushes, self.unannounced) = (self.flushes.wrapping_add(1), 0);
        let moved = main.flush(Some(&mut self.stream));
        self.is_stuck = main.is_blocked() || main.has_failed;
        moved
    }

    /// Goes on with what found no room before. True if anything has moved.
    #[inline]
    pub fn flush_blocked(&mut self) -> bool {
        let mut moved = self.is_stuck && self.flush();
        for slot in 1..self.connections.len() {
            moved |=
                self.connection(slot).is_some_and(Connection::has_pending) && self.flush_slot(slot);
        }
        moved | (self.has_unassigned && self.send_unassigned(true))
    }

    /// Sends the frames that have been written since, unless the connection was full a moment ago.
    #[inline]
    pub fn flush_new(&mut self) -> bool {
        !self.is_stuck && self.stream.waiting() > 0 && self.flush()
    }

    fn flush_slot(&mut self, slot: usize) -> bool {
        let Some(lane) = self.connections[slot].as_mut().filter(|_| slot != MAIN) else {
            return self.flush();
        };
        let moved = lane.flush(None);
        if lane.has_failed {
            self.unassign_chunks(slot);
        }
        moved
    }

    /// Has `send` complete once all that has been written is on its way.
    #[inline]
    pub fn hold(&mut self, send: HeldSend) {
        self.held.push(self.stream.end(), send);
    }

    /// Completes the sends whose bytes are on their way. True if there were any.
    #[inline]
    pub fn complete_sent(&mut self, core: &mut Core) -> bool {
        let taken = self.stream.sent().max(self.stream.acknowledged());
        self.held.may_complete(taken) && self.held.complete(core, self.transmitted())
    }

    /// Ends every send that is held.
    pub fn fail_held(&mut self, core: &mut Core, cause: Cause) {
        self.held.close(core, self.transmitted().max(self.sent_before.0), cause);
    }

    /// The position up to which the stream would arrive even if this process ended.
    #[inline]
    fn transmitted(&self) -> u64 {
        let unsent = self.connection(MAIN).map_or(u64::MAX, |main| main.wire.unsent());
        self.stream.sent().saturating_sub(unsent).max(self.stream.acknowledged())
    }

    /// Tells the peer what has arrived. That needs no room, or two full sides would wait for each
    /// other. So it fails if the peer goes on sending and never acknowledges anything itself.
    pub fn write_ack(
        &mut self,
        position: u64,
        Arrived { next, later }: Arrived,
    ) -> Result<(), Cause> {
        let bits = &later.to_le_bytes()[..if later == 0 { 0 } else { size_of_val(&later) }];
        self.stream.append(Head::ack(position, next, bits.len()).as_bytes());
        self.stream.append(bits);
        if self.stream.kept() > 2 * REPLAY_LIMIT { Err(Cause::Protocol) } else { Ok(()) }
    }

    /// Acts on what the peer says has arrived.
    pub fn receive_ack(&mut self, position: u64, arrived: Arrived) -> Result<(), Cause> {
        self.stream.acknowledge(position)?;
        if arrived.next > self.chunks.numbers().end {
            return Err(Cause::Protocol);
        }
        let mut now = None;
        for number in self.chunks.numbers().filter(|&number| arrived.contains(number)) {
            self.let_go(number);
            let Some(Chunk { key, offset, len, payload, slot, .. }) = self.chunks.remove(number)
            else {
                continue;
            };
            if let Some(connection) = slot.and_then(|slot| self.connection_mut(slot)) {
                connection.load.deliver(len, *now.get_or_insert_with(Instant::now));
            }
            match payload {
                Payload::Lent(_) => self.returned.push((key, offset, len)),
                Payload::Copied(_) => self.copied_bytes -= len,
                Payload::Void => {}
            }
        }
        Ok(())
    }

    /// Frees the memory of a burst that is over.
    pub fn trim(&mut self) {
        self.stream.trim();
    }
}

/// Its chunks.
impl SessionPipe {
    #[inline]
    pub fn has_chunks(&self) -> bool {
        !self.chunks.is_empty()
    }

    /// Whether a send has completed whose bytes the peer may not have taken yet.
    #[inline]
    pub fn has_copies(&self) -> bool {
        self.copied_bytes > 0
    }

    /// The connection for the `len` bytes at `offset` of a payload, and how many of them it is to have.
    fn choose(&mut self, offset: usize, len: usize, now: Instant) -> Option<(usize, usize)> {
        self.connections.iter_mut().flatten().for_each(|connection| connection.load.refresh(now));
        let lanes = self.lanes().count();
        if let Some(main) = self.connection(MAIN).filter(|main| main.has_room()) {
            let suits = match lanes {
                0 => !self.expects_lanes || main.load.outstanding + len <= BEFORE_LANES,
                _ => offset + len <= SHORT_PAYLOAD && main.load.finish(now) <= LONGEST_DELAY,
            };
            if suits {
                return Some((MAIN, len));
            }
        }
        let slot =
            load::choose(self.lanes().map(|(slot, it)| (slot, &it.load, it.has_room())), now)?;
        Some((slot, if lanes == 1 { len } else { self.connection(slot)?.load.chunk_len(len, now) }))
    }

    fn send_chunk(&mut self, number: u64, slot: usize, now: Instant) {
        if let Some(&mut Chunk { offset, len, .. }) =
            self.chunks.get(number).filter(|_| slot != MAIN)
        {
            // The peer cannot take the chunk before the request that it belongs to.
            if offset + len > SHORT_PAYLOAD || self.unannounced >= REQUEST_BATCH {
                self.flush_new();
            } else {
                self.unannounced += len;
            }
        }
        let (Some(chunk), Some(connection)) =
            (self.chunks.get(number), &mut self.connections[slot])
        else {
            return;
        };
        let frames = if slot == MAIN { self.stream.waiting() } else { 0 };
        chunk.slot = Some(slot);
        chunk.end = connection.offset_after(frames + ChunkHead::LEN + chunk.payload.bytes().len());
        connection.load.add(chunk.len, now);
        connection.begin(chunk.head(number), chunk.payload.clone(), self.stream.end());
        self.totals.on_lanes += if slot == MAIN { 0 } else { chunk.len as u64 };
        self.totals.by_threads += if connection.helper.is_some() { chunk.len as u64 } else { 0 };
        self.flush_slot(slot);
    }

    /// Finds connections for the chunks that have lost theirs. True if any has got one.
    #[cold]
    fn send_unassigned(&mut self, with_loans: bool) -> bool {
        let (now, mut moved) = (Instant::now(), false);
        self.has_unassigned = false;
        for number in self.chunks.numbers() {
            let Some(chunk) = self.chunks.get(number).filter(|chunk| chunk.slot.is_none()) else {
                continue;
            };
            let (offset, len) = (chunk.offset, chunk.len);
            let slot = match with_loans {
                true => self.choose(offset, len, now).map(|(slot, _)| slot),
                false if chunk.payload.is_lent() => None,
                // A link that lingers reads no acknowledgement and opens no lane, so it awaits neither.
                false => (0..self.connections.len())
                    .find(|&slot| self.connection(slot).is_some_and(Connection::has_room)),
            };
            match slot {
                Some(slot) => {
                    self.send_chunk(number, slot, now);
                    moved = true;
                }
                None => self.has_unassigned = true,
            }
        }
        moved
    }

    /// Sees to it that no connection reads the loan of a chunk any more.
    fn let_go(&mut self, number: u64) {
        for slot in 0..self.connections.len() {
            if let Some(connection) = self.connection_mut(slot)
                && connection.sending() == Some((number, true))
            {
                match connection.give_up_chunk() {
                    true => self.unassign(number),
                    false => connection.copy_chunk(),
                }
                if self.connection(slot).is_some_and(|connection| connection.has_failed) {
                    self.unassign_chunks(slot);
                }
            }
        }
    }

    fn recall_where(&mut self, is_meant: impl Fn(u64) -> bool) {
        for number in self.chunks.numbers() {
            if self.chunks.get(number).is_some_and(|it| is_meant(it.key) && it.payload.is_lent()) {
                self.let_go(number);
                self.chunks.get(number).into_iter().for_each(|chunk| chunk.payload = Payload::Void);
            }
        }
        self.returned.retain(|&(key, ..)| !is_meant(key));
        self.stop_receiving_jobs(is_meant);
    }

    fn stop_receiving_jobs(&self, is_meant: impl Fn(u64) -> bool) {
        let jobs = self.connections.iter().flatten().filter_map(|it| it.receiving.as_ref());
        jobs.filter(|(key, _)| is_meant(*key)).for_each(|(_, job)| _ = job.stop());
    }

    /// Lets go of the memory of every flow.
    pub fn recall_all(&mut self) {
        self.recall_where(|_| true);
    }

    /// Copies and returns the loans that only wait for the peer to poll, so that a send does not.
    /// Says when to come back.
    pub fn copy_overdue(&mut self, now: Instant) -> Option<Duration> {
        let mut next: Option<Duration> = None;
        let transmitted = if self.has_chunks() { self.transmitted() } else { 0 };
        for number in self.chunks.numbers() {
            let Some(chunk) = self.chunks.get(number).filter(|it| it.payload.is_lent()) else {
                continue;
            };
            let Some(age) = chunk.awaited_since.map(|since| now - since) else { continue };
            let connection = chunk.slot.and_then(|slot| self.connections[slot].as_ref());
            if age >= COPY_AFTER
                && self.copied_bytes + chunk.len <= REPLAY_LIMIT
                && connection.is_some_and(|it| !it.has_failed && it.has_delivered(chunk.end))
                // On the main connection, the frames before it have gone ahead of it.
                && (chunk.slot == Some(MAIN) || chunk.after <= transmitted)
            {
                chunk.payload.copy();
                self.copied_bytes += chunk.len;
                self.returned.push((chunk.key, chunk.offset, chunk.len));
            } else {
                next = Some(next.map_or(age, |next| next.min(age)).max(COPY_AFTER));
            }
        }
        next
    }

    /// Sends what can be sent without touching any buffer of the application's. False if frames are
    /// stuck behind a loan that is half sent.
    pub fn flush_without_loans(&mut self) -> bool {
        self.stop_receiving_jobs(|_| true);
        let mut is_free = true;
        for slot in 0..self.connections.len() {
            let Some(connection) = self.connection_mut(slot) else { continue };
            if let Some((number, true)) = connection.sending()
                && connection.give_up_chunk()
            {
                self.unassign(number);
            }
            match self.connection(slot).and_then(Connection::sending) {
                Some((_, true)) => is_free &= slot != MAIN || self.stream.waiting() == 0,
                _ => _ = self.flush_slot(slot),
            }
        }
        if self.has_unassigned {
            self.send_unassigned(false);
        }
        is_free
    }

    /// Whether the peer's host has every frame, and every chunk whose send has completed.
    pub fn is_delivered(&self) -> bool {
        let end = self.stream.end();
        let has_stream = self.stream.acknowledged() == end
            || self.sent_before == (end, true)
            || (self.stream.sent() == end
                && self.connection(MAIN).is_some_and(|it| it.wire.is_delivered()));
        let has_chunk = |(number, chunk): (u64, &Chunk)| {
            let connection = chunk.slot.and_then(|slot| self.connection(slot));
            !matches!(chunk.payload, Payload::Copied(_))
                || connection.is_some_and(|it| {
                    it.sending() != Some((number, false)) && it.wire.is_delivered()
                })
        };
        has_stream && self.chunks.iter().all(has_chunk)
    }
}

impl Pipe for SessionPipe {
    const LIMITS: Limits = Limits {
        eager: 16 << 10,
        chunk: 1 << 20,
        eager_len: 1 << 20,
        window: 4 << 20,
        receipt_from: CompletionLevel::Transmit,
    };

    const COPY_LIMIT: usize = 32 << 10;

    #[inline]
    fn write(&mut self, frame: Frame, parts: [&[u8]; 2]) -> bool {
        let is_full = self.stream.kept() >= REPLAY_LIMIT
            || (self.is_stuck && self.stream.waiting() >= WAITING_LIMIT);
        if is_full && !self.is_closing {
            return false;
        }
        self.stream.append(Head::of_frame(frame).as_bytes());
        for part in parts {
            if !part.is_empty() {
                self.stream.append(part);
            }
        }
        if self.stream.waiting() >= BATCH && !self.is_stuck {
            self.flush();
        }
        true
    }

    fn lend(&mut self, Loan { key, offset, bytes, completes }: Loan) -> usize {
        if self.has_unassigned || self.chunks.is_full() {
            return 0;
        }
        let now = Instant::now();
        let Some((slot, len)) = self.choose(offset, bytes.len(), now) else { return 0 };
        let (after, payload) = (self.stream.end(), Payload::lent(&bytes[..len]));
        let awaited_since = completes.then_some(now);
        let number = self.chunks.push(Chunk {
            key,
            offset,
            len,
            after,
            payload,
            slot: None,
            end: 0,
            awaited_since,
        });
        self.wants_alarm |= completes;
        self.totals.bulk += len as u64;
        self.send_chunk(number, slot, now);
        len
    }

    #[inline]
    fn recall(&mut self, key: u64) {
        self.recall_where(|other| other == key);
    }

    #[inline]
    fn finish_send(&mut self, _core: &mut Core, send: TransferId) {
        self.hold(HeldSend::Transfer(send));
    }
}
