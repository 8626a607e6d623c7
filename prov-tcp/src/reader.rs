//! Cutting what a connection brings into frames and chunks, and giving the channel each one once.
//!
//! A chunk may overtake the frame that opens its flow, since the two take different connections. Its
//! lane is then *stalled*, and is read no further until that frame has come.

use std::io::IoSliceMut;

use rustix::io::Errno;
use weft_fabric::Cause;
use weft_fabric::transport::Core;
use weft_prov_util::channel::{Channel, Frame, Pipe};
use weft_prov_util::stream::{Loss, bytes_read};
use zerocopy::FromBytes;

use crate::chunks::Arrived;
use crate::connection::SHORTEST_JOB;
use crate::memory::Window;
use crate::pipe::{MAIN, SessionPipe};
use crate::record::{ChunkHead, Head, Record};

/// The size of the buffer that all connections read into.
pub const SCRATCH: usize = 128 << 10;

/// The longest payload of a frame.
const PAYLOAD_LIMIT: usize = SessionPipe::COPY_LIMIT;
const _: () =
    assert!(SessionPipe::LIMITS.eager + weft_prov_util::channel::REQUEST_LIMIT <= PAYLOAD_LIMIT);

/// Read along with a chunk on the main connection: the next heads, and little enough beyond them
/// that the next payload is not copied twice.
const LOOKAHEAD: usize = 256;

/// What has come from the peer, on any connection.
#[derive(Default)]
pub struct Received {
    /// The position up to which the stream has.
    pub position: u64,
    pub chunks: Arrived,
    /// Whether a chunk has, since the peer was last told.
    pub has_new_chunks: bool,
}

/// What one read found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Read {
    Nothing,
    All,
    /// There may be more.
    Some,
}

/// Why a connection can be read no further.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The session can go on without it.
    Lost(Loss),
    /// The session is over.
    Fatal(Cause),
}

impl From<Cause> for Failure {
    fn from(cause: Cause) -> Self {
        Self::Fatal(cause)
    }
}

impl From<Loss> for Failure {
    fn from(loss: Loss) -> Self {
        Self::Lost(loss)
    }
}

/// How far one connection has been read.
#[derive(Default)]
pub struct Reader {
    /// The start of a record whose end has not come.
    partial: Vec<u8>,
    /// Where in the stream the next frame begins, once a main connection has said so.
    position: Option<u64>,
    chunk: Option<Incoming>,
    /// Whether the last record was a chunk, as the next may be.
    was_chunk: bool,
}

/// A chunk whose payload is still coming.
#[derive(Clone, Copy)]
struct Incoming {
    head: ChunkHead,
    /// The part that has not come.
    rest: Frame,
    /// Whether the kernel has refused to write to its buffer.
    has_faulted: bool,
}

/// What a read acts on.
pub struct Context<'a, 'b> {
    pub core: &'a mut Core<'b>,
    pub channel: &'a mut Channel<SessionPipe>,
    pub received: &'a mut Received,
    pub slot: usize,
}

impl Context<'_, '_> {
    #[inline]
    fn receive(&self, parts: &mut [IoSliceMut]) -> Result<usize, Errno> {
        self.channel
            .pipe
            .connection(self.slot)
            .map_or(Err(Errno::AGAIN), |it| it.wire.receive(parts))
    }

    /// Where the next bytes of `chunk` go. `None` if another copy of it has arrived, or its flow has ended.
    fn place(
        &mut self,
        chunk: &Incoming,
    ) -> Result<Option<(weft_fabric::transport::TransferId, usize)>, Cause> {
        match self.received.chunks.contains(chunk.head.number()) {
            true => Ok(None),
            false => self.channel.place(chunk.rest),
        }
    }
}

impl Reader {
    #[inline]
    pub fn is_stalled(&self, received: &Received) -> bool {
        self.chunk.is_some_and(|chunk| chunk.head.after() > received.position)
    }

    pub fn is_in_chunk(&self) -> bool {
        self.chunk.is_some()
    }

    /// Makes one system call at most, and acts on what that brings.
    #[inline]
    pub fn read(&mut self, cx: &mut Context, scratch: &mut [u8]) -> Result<Read, Failure> {
        if self.chunk.is_some()
            && let Some(read) = self.read_payload(cx, scratch)?
        {
            return Ok(read);
        }
        let (kept, left) = (self.partial.len(), self.chunk.map_or(0, |it| it.rest.payload_len()));
        let end = match (cx.slot, self.was_chunk) {
            (MAIN, false) => scratch.len(),
            (MAIN, true) => scratch.len().min(kept + left + LOOKAHEAD),
            // Not a byte of the next payload, which may have no place yet.
            _ => scratch.len().min(left + ChunkHead::LEN),
        };
        let received = cx.receive(&mut [IoSliceMut::new(&mut scratch[kept..end])]);
        let Some(len) = bytes_read(received)? else { return Ok(Read::Nothing) };
        self.was_chunk = false;
        scratch[..kept].copy_from_slice(&self.partial);
        self.parse(cx, &scratch[..kept + len])?;
        Ok(if kept + len == end { Read::Some } else { Read::All })
    }

    /// `None` if the payload cannot be received in place.
    #[inline(never)]
    fn read_payload(
        &mut self,
        cx: &mut Context,
        scratch: &mut [u8],
    ) -> Result<Option<Read>, Failure> {
        if self.is_stalled(cx.received) {
            return Ok(Some(Read::Nothing));
        }
        if let Some(read) = self.collect_job(cx)? {
            return Ok(Some(read));
        }
        let Some(chunk) = self.chunk.filter(|chunk| !chunk.has_faulted) else { return Ok(None) };
        let Some((transfer, offset)) = cx.place(&chunk)? else { return Ok(None) };
        let (left, pipe) = (chunk.rest.payload_len(), &mut cx.channel.pipe);
        let Some(connection) = &mut pipe.connections[cx.slot] else { return Ok(None) };
        if let Some(helper) = &connection.helper
            && let Some(window) =
                cx.core.window(transfer, offset, left).filter(|it| it.len() >= SHORTEST_JOB)
        {
            pipe.totals.by_threads += window.len() as u64;
            connection.receiving = Some((chunk.rest.key(), helper.receive(Window::new(window))));
            return Ok(Some(Read::All));
        }

        let lookahead = if cx.slot == MAIN { LOOKAHEAD } else { ChunkHead::LEN };
        let (mut received, mut room) = (Ok(0), 0);
        let placed = cx.core.fill(transfer, offset, left, |window| {
            room = window.len();
            let mut parts = [IoSliceMut::new(window), IoSliceMut::new(&mut scratch[..lookahead])];
            received = connection.wire.receive(&mut parts);
            received.map_or(0, |len| len.min(room))
        });
        // A buffer that cannot be written is not the link's fault. The copy that follows faults on it.
        let Some(placed) = placed.filter(|_| received != Err(Errno::FAULT)) else {
            return Ok(None);
        };
        let Some(len) = bytes_read(received)? else { return Ok(Some(Read::Nothing)) };
        self.advance_chunk(cx, placed)?;
        self.parse(cx, &scratch[..len - placed])?;
        Ok(Some(if len == room + lookahead { Read::Some } else { Read::All }))
    }

    /// Takes over from a thread that has been receiving. `None` if none has.
    fn collect_job(&mut self, cx: &mut Context) -> Result<Option<Read>, Failure> {
        let Some(connection) = cx.channel.pipe.connection_mut(cx.slot) else { return Ok(None) };
        let Some((_, job)) = connection.receiving.take_if(|(_, job)| job.is_over()) else {
            return Ok(connection.receiving.is_some().then_some(Read::Nothing));
        };
        let outcome = job.stop();
        match (outcome.error, &mut self.chunk) {
            (Some(Errno::FAULT), Some(chunk)) => chunk.has_faulted = true,
            (Some(_), _) => return Err(Loss::Broken.into()),
            (None, _) => {}
        }
        self.advance_chunk(cx, outcome.moved)?;
        Ok(Some(Read::Some))
    }

    /// `len` more bytes of the chunk have come. The channel counts it only once it is whole, because
    /// the next connection would send all of it again.
    fn advance_chunk(&mut self, cx: &mut Context, len: usize) -> Result<(), Cause> {
        let Some(chunk) = &mut self.chunk else { return Ok(()) };
        (_, chunk.rest) = chunk.rest.split_at(len);
        let Some(Incoming { head, .. }) = self.chunk.take_if(|it| it.rest.payload_len() == 0)
        else {
            return Ok(());
        };
        let (number, frame) = (head.number(), head.frame());
        cx.received.has_new_chunks = true;
        cx.channel.pipe.totals.bulk += frame.payload_len() as u64;
        if !cx.received.chunks.contains(number) {
            cx.received.chunks.insert(number);
            if frame.payload_len() > 0 && cx.channel.place(frame)?.is_some() {
                cx.channel.placed(cx.core, frame);
            }
        }
        Ok(())
    }

    #[inline]
    fn parse(&mut self, cx: &mut Context, mut bytes: &[u8]) -> Result<(), Cause> {
        while !bytes.is_empty() {
            if self.chunk.is_some() {
                bytes = self.store(cx, bytes)?;
                continue;
            }
            let Ok((head, rest)) = Head::read_from_prefix(bytes) else { break };
            let (record, len) = (head.record(), head.payload_len());
            if let Record::Chunk = record {
                let Ok((head, rest)) = ChunkHead::read_from_prefix(bytes) else { break };
                self.begin_chunk(cx, head)?;
                bytes = rest;
                continue;
            }
            if len > PAYLOAD_LIMIT || cx.slot != MAIN {
                return Err(Cause::Protocol);
            }
            let Some((payload, rest)) = rest.split_at_checked(len) else { break };
            bytes = rest;
            self.apply(cx, record, payload)?;
        }
        self.partial.clear();
        self.partial.extend_from_slice(bytes);
        Ok(())
    }

    #[inline(always)]
    fn apply(&mut self, cx: &mut Context, record: Record, payload: &[u8]) -> Result<(), Cause> {
        let Some(start) = self.position else {
            return match record {
                Record::Resume { position }
                    if position <= cx.received.position && payload.is_empty() =>
                {
                    self.position = Some(position);
                    Ok(())
                }
                _ => Err(Cause::Protocol),
            };
        };
        let end = start + (Head::LEN + payload.len()) as u64;
        self.position = Some(end);
        if start != cx.received.position {
            // An earlier connection has brought it.
            return if end <= cx.received.position { Ok(()) } else { Err(Cause::Protocol) };
        }
        cx.received.position = end;
        match record {
            Record::Frame(frame) => cx.channel.receive(cx.core, frame, payload),
            Record::Ack { position, next_chunk } => {
                Self::receive_ack(cx, position, next_chunk, payload)
            }
            Record::Resume { .. } | Record::Chunk => Err(Cause::Protocol),
        }
    }

    #[inline(never)]
    fn receive_ack(cx: &mut Context, position: u64, next: u64, bits: &[u8]) -> Result<(), Cause> {
        let later = match bits {
            [] => 0,
            _ => u128::from_le_bytes(bits.try_into().map_err(|_| Cause::Protocol)?),
        };
        cx.channel.pipe.receive_ack(position, Arrived { next, later })?;
        // At once, so that the end of a read is known before a message that the reader sent after it.
        return_loans(cx.channel, cx.core);
        Ok(())
    }

    #[inline(never)]
    fn begin_chunk(&mut self, cx: &mut Context, head: ChunkHead) -> Result<(), Cause> {
        cx.received.chunks.check(head.number())?;
        self.chunk = Some(Incoming { head, rest: head.frame(), has_faulted: false });
        self.was_chunk = true;
        if cx.slot == MAIN && self.is_stalled(cx.received) {
            return Err(Cause::Protocol);
        }
        self.advance_chunk(cx, 0)
    }

    /// Copies the bytes of the chunk with which `bytes` begin, and returns the others.
    #[inline(never)]
    fn store<'a>(&mut self, cx: &mut Context, bytes: &'a [u8]) -> Result<&'a [u8], Cause> {
        let chunk = self.chunk.filter(|_| !self.is_stalled(cx.received)).ok_or(Cause::Protocol)?;
        let (payload, rest) = bytes.split_at(bytes.len().min(chunk.rest.payload_len()));
        if let Some((transfer, offset)) = cx.place(&chunk)? {
            cx.core.store(transfer, offset, payload);
        }
        self.advance_chunk(cx, payload.len())?;
        Ok(rest)
    }
}

/// Tells the channel of the loans that its pipe has done with, oldest first.
pub fn return_loans(channel: &mut Channel<SessionPipe>, core: &mut Core) {
    let mut returned = std::mem::take(&mut channel.pipe.returned);
    for (key, offset, len) in returned.drain(..) {
        channel.loan_returned(core, key, offset, len);
    }
    channel.pipe.returned = returned;
}
