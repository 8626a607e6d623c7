//! An open connection: cutting its stream into frames, and deciding when a batch leaves.

use std::io::IoSliceMut;
use std::time::Instant;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags};
use weft_fabric::Cause;
use weft_fabric::transport::{Core, Link, PeerId, Progress};
use weft_os::Fd;
use weft_prov_util::batch::Burst;
use weft_prov_util::channel::{Channel, Frame, Kind, Pipe, REQUEST_LIMIT};
use weft_prov_util::stream::bytes_read;
use zerocopy::FromBytes;

use crate::tx::{COPY_LIMIT, TxHalf, WireFrame};

/// The longest payload of any frame but [`Kind::Data`].
const PAYLOAD_LIMIT: usize = TxHalf::LIMITS.eager + REQUEST_LIMIT;

/// The size of the buffer that all connections read into.
pub const SCRATCH: usize = 64 << 10;

/// Read along with a payload that is received in place: the next header, and little enough
/// beyond it that the next payload is not copied twice.
const LOOKAHEAD: usize = 256;

pub struct Connection {
    pub channel: Channel<TxHalf>,
    /// The start of a frame whose end has not come.
    partial: Vec<u8>,
    /// What is still to come of a [`Kind::Data`] frame.
    streaming: Option<Frame>,
    /// Whether the last payload was worth receiving in place, as the next may be.
    was_long: bool,
    burst: Burst,
    /// Whether it is on the transport's list of those to advance.
    pub is_active: bool,
    /// Whether the poller wakes when the socket is writable.
    pub watches_writable: bool,
}

/// What one read found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Read {
    Nothing,
    All,
    /// The buffer was filled, so there may be more.
    Some,
}

impl Connection {
    pub fn new(socket: Fd, peer: PeerId, link: Link) -> Self {
        let channel = Channel::new(TxHalf::new(socket), peer, link);
        Self {
            channel,
            partial: Vec::new(),
            streaming: None,
            was_long: false,
            // The sending half cuts batches by their length in bytes.
            burst: Burst::new(u32::MAX),
            is_active: false,
            watches_writable: false,
        }
    }

    /// Runs a call that posts something. A lone post is sent at once, and one in a burst is held.
    #[inline]
    pub fn post(
        &mut self,
        core: &mut Core,
        has_completion: bool,
        call: impl FnOnce(&mut Channel<TxHalf>, &mut Core) -> bool,
    ) -> bool {
        let sends = self.channel.pipe.sends;
        if !call(&mut self.channel, core) {
            return false;
        }
        let tx = &mut self.channel.pipe;
        if !self.burst.holds(Instant::now(), has_completion) {
            tx.flush();
        }
        if tx.sends != sends {
            self.burst.flushed(Instant::now());
            tx.complete_sent(core);
        }
        if tx.has_pending() || tx.awaits_socket() || self.channel.has_tx_pending() {
            core.schedule_progress();
        }
        true
    }

    pub fn has_work(&self) -> bool {
        let tx = &self.channel.pipe;
        self.channel.has_work() || tx.has_pending() || tx.awaits_socket() || self.burst.is_on()
    }

    /// Sends all that is waiting, as far as the socket takes it.
    pub fn advance(&mut self, core: &mut Core) -> Progress {
        self.burst.end();
        let mut flushed = self.channel.pipe.is_blocked() && self.channel.pipe.flush();
        let mut progress =
            if self.channel.has_work() { self.channel.advance(core) } else { Progress::empty() };
        flushed |= !self.channel.pipe.is_blocked() && self.channel.pipe.flush();
        flushed |= self.channel.pipe.complete_sent(core);
        if flushed {
            progress |= Progress::WORKED;
        }
        if self.channel.pipe.has_pending() {
            progress |= Progress::TX_PENDING;
        }
        progress
    }

    /// Fails every operation and tells the core that the link is gone.
    pub fn close(&mut self, core: &mut Core, cause: Cause) {
        self.channel.pipe.close(core, cause);
        self.channel.close(core, cause);
    }

    /// Makes one system call, and acts on the frames that it brings.
    pub fn read(&mut self, core: &mut Core, scratch: &mut [u8]) -> Result<Read, Cause> {
        if let Some(read) = self.read_in_place(core, scratch)? {
            return Ok(read);
        }
        let kept = self.partial.len();
        let scratch = if self.was_long { &mut scratch[..kept + LOOKAHEAD] } else { scratch };
        let received =
            net::recv(&self.channel.pipe.socket, &mut scratch[kept..], RecvFlags::empty());
        let Some(len) = bytes_read(received.map(|(len, _)| len))? else { return Ok(Read::Nothing) };
        self.was_long = false;
        scratch[..kept].copy_from_slice(&self.partial);
        self.parse(core, &scratch[..kept + len])?;
        Ok(if kept + len == scratch.len() { Read::Some } else { Read::All })
    }

    /// `None` unless the next bytes are payload that has a place to go.
    fn read_in_place(
        &mut self,
        core: &mut Core,
        scratch: &mut [u8],
    ) -> Result<Option<Read>, Cause> {
        let Some(frame) = self.streaming else { return Ok(None) };
        let Some((transfer, offset)) = self.channel.place(frame)? else { return Ok(None) };
        let (mut received, mut room) = (Ok(0), 0);
        let placed = core.fill(transfer, offset, frame.payload_len(), |window| {
            room = window.len();
            let mut parts = [IoSliceMut::new(window), IoSliceMut::new(&mut scratch[..LOOKAHEAD])];
            received = rustix::io::readv(&self.channel.pipe.socket, &mut parts);
            received.map_or(0, |len| len.min(room))
        });
        // A buffer that cannot be written is not the link's fault. The copy that follows faults on it.
        let Some(placed) = placed.filter(|_| received != Err(Errno::FAULT)) else {
            return Ok(None);
        };
        let Some(len) = bytes_read(received)? else { return Ok(Some(Read::Nothing)) };
        let done = self.cut_streaming(frame, placed);
        self.channel.placed(core, done);
        self.parse(core, &scratch[..len - placed])?;
        Ok(Some(if len == room + LOOKAHEAD { Read::Some } else { Read::All }))
    }

    /// The first `len` bytes of `frame` as a frame of their own. The rest is still to come.
    fn cut_streaming(&mut self, frame: Frame, len: usize) -> Frame {
        let (first, rest) = frame.split_at(len);
        self.streaming = (rest.payload_len() > 0).then_some(rest);
        first
    }

    fn parse(&mut self, core: &mut Core, mut bytes: &[u8]) -> Result<(), Cause> {
        while !bytes.is_empty() {
            let (frame, rest) = match self.streaming {
                Some(frame) => {
                    (self.cut_streaming(frame, frame.payload_len().min(bytes.len())), bytes)
                }
                None => {
                    let Ok((wire, rest)) = WireFrame::read_from_prefix(bytes) else { break };
                    let frame = Frame::from(wire);
                    if frame.is(Kind::Data) && frame.payload_len() > rest.len() {
                        (self.streaming, bytes) = (Some(frame), rest);
                        self.was_long = frame.payload_len() > COPY_LIMIT;
                        continue;
                    }
                    if !frame.is(Kind::Data) && frame.payload_len() > PAYLOAD_LIMIT {
                        return Err(Cause::Protocol);
                    }
                    (frame, rest)
                }
            };
            let Some((payload, rest)) = rest.split_at_checked(frame.payload_len()) else { break };
            self.channel.receive(core, frame, payload)?;
            bytes = rest;
        }
        self.partial.clear();
        self.partial.extend_from_slice(bytes);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use weft_fabric::Header;
    use weft_prov_util::channel::Fields;

    use super::*;
    use crate::with_core::with_core;

    /// The rest of a longer one would not fit the buffer that it is read into.
    #[test]
    fn only_a_data_frame_may_be_longer_than_the_limit() {
        with_core(|core, peer, _| {
            for (len, expected) in
                [(PAYLOAD_LIMIT, Ok(())), (PAYLOAD_LIMIT + 1, Err(Cause::Protocol))]
            {
                let socket = Fd::new(std::os::unix::net::UnixStream::pair().unwrap().0.into());
                let mut connection = Connection::new(socket, peer, Link::network(0));
                let frame = Frame::new(Fields::Eager(Header::default()), len);
                let head = [&frame.descriptor.to_le_bytes()[..], &[0; 16]].concat();
                assert_eq!(connection.parse(core, &head), expected);
            }
        });
    }
}
