//! A channel over the connections of a session: when a batch leaves, and when the peer is told what
//! has arrived. It is given its connections, and opens none.

use std::time::Instant;

use weft_fabric::Cause;
use weft_fabric::transport::{Core, Link, PeerId, Progress};
use weft_prov_util::batch::Burst;
use weft_prov_util::channel::Channel;

use crate::connection::Connection;
use crate::pipe::SessionPipe;
use crate::reader::{Context, Failure, Read, Reader, Received, return_loans};

/// The stream is acknowledged after this many bytes, or after so many once the link is at rest.
const ACK_AFTER: u64 = 128 << 10;
const ACK_AT_REST: u64 = 4 << 10;

pub struct Protocol {
    pub channel: Channel<SessionPipe>,
    /// By slot.
    readers: Vec<Reader>,
    received: Received,
    /// The position up to which the peer has been told that the stream has come.
    acknowledged: u64,
    burst: Burst,
    holds_fences: bool,
}

impl Protocol {
    pub fn new(peer: PeerId, link: Link) -> Self {
        Self {
            channel: Channel::new(SessionPipe::default(), peer, link),
            readers: Vec::new(),
            received: Received::default(),
            acknowledged: 0,
            // The pipe cuts batches by their length in bytes.
            burst: Burst::new(u32::MAX),
            holds_fences: false,
        }
    }

    /// Puts a connection into `slot`, in place of any that is there.
    pub fn attach(&mut self, slot: usize, connection: Connection) {
        self.detach(slot);
        self.readers.resize_with(self.readers.len().max(slot + 1), Reader::default);
        self.channel.pipe.attach(slot, connection);
    }

    pub fn detach(&mut self, slot: usize) {
        self.channel.pipe.detach(slot);
        if let Some(reader) = self.readers.get_mut(slot) {
            *reader = Reader::default();
        }
    }

    /// Runs a call that posts something. A lone post is sent at once, and one in a burst is held.
    #[inline]
    pub fn post(
        &mut self,
        core: &mut Core,
        has_completion: bool,
        call: impl FnOnce(&mut Channel<SessionPipe>, &mut Core) -> bool,
    ) -> bool {
        let SessionPipe { flushes, unannounced, .. } = self.channel.pipe;
        if !call(&mut self.channel, core) {
            return false;
        }
        let pipe = &mut self.channel.pipe;
        if pipe.unannounced > unannounced && self.burst.is_on() {
            // The time went into a lane's system call, and was no gap between posts.
            self.burst.flushed(Instant::now());
        } else if !self.burst.holds(Instant::now(), has_completion) && pipe.has_unsent() {
            pipe.flush();
        }
        if pipe.flushes != flushes {
            self.burst.flushed(Instant::now());
            pipe.complete_sent(core);
        }
        if pipe.has_work() || pipe.wants_alarm || self.channel.has_tx_pending() {
            core.schedule_progress();
        }
        true
    }

    #[inline]
    fn needs_ack(&self, after: u64) -> bool {
        self.received.has_new_chunks || self.received.position - self.acknowledged >= after
    }

    /// Whether [`Self::advance`] has anything to try.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.channel.has_work()
            || self.channel.pipe.has_work()
            || self.burst.is_on()
            || self.needs_ack(ACK_AFTER)
    }

    /// Sends all that is waiting, as far as the connections take it.
    pub fn advance(&mut self, core: &mut Core) -> Result<Progress, Cause> {
        self.burst.end();
        if self.needs_ack(ACK_AFTER) {
            self.acknowledge()?;
        }
        let mut moved = self.channel.pipe.flush_blocked();
        if self.holds_fences != self.channel.pipe.has_copies() {
            self.hold_fences(core, !self.holds_fences);
            moved = true;
        }
        if !self.channel.pipe.returned.is_empty() {
            return_loans(&mut self.channel, core);
            moved = true;
        }
        let mut progress =
            if self.channel.has_work() { self.channel.advance(core) } else { Progress::empty() };
        moved |= self.channel.pipe.flush_new();
        moved |= self.channel.pipe.complete_sent(core);
        if moved {
            progress |= Progress::WORKED;
        }
        if self.channel.pipe.has_pending() {
            progress |= Progress::TX_PENDING;
        }
        Ok(progress)
    }

    fn acknowledge(&mut self) -> Result<(), Cause> {
        (self.acknowledged, self.received.has_new_chunks) = (self.received.position, false);
        self.channel.pipe.write_ack(self.acknowledged, self.received.chunks)
    }

    /// A fenced operation could overtake a chunk whose send has completed from a copy.
    fn hold_fences(&mut self, core: &mut Core, holds: bool) {
        match (std::mem::replace(&mut self.holds_fences, holds), holds) {
            (false, true) => core.hold_fences(self.channel.peer()),
            (true, false) => core.release_fences(self.channel.peer()),
            _ => {}
        }
    }

    /// Frees what both sides keep of a burst that is over. Call it now and then.
    pub fn trim(&mut self) -> Result<(), Cause> {
        self.channel.pipe.trim();
        if self.needs_ack(ACK_AT_REST) { self.acknowledge() } else { Ok(()) }
    }

    /// Makes one system call at most on a connection, and acts on what that brings.
    #[inline]
    pub fn read(
        &mut self,
        core: &mut Core,
        slot: usize,
        scratch: &mut [u8],
    ) -> Result<Read, Failure> {
        let Some(reader) = self.readers.get_mut(slot) else { return Ok(Read::Nothing) };
        let (channel, received) = (&mut self.channel, &mut self.received);
        reader.read(&mut Context { core, channel, received, slot }, scratch)
    }

    /// Whether what arrives on a connection can be taken now.
    pub fn can_read(&self, slot: usize) -> bool {
        self.channel.pipe.connection(slot).is_some_and(|it| it.receiving.is_none())
            && !self.readers[slot].is_stalled(&self.received)
    }

    /// Whether a connection is to be read although its socket may not say so.
    #[inline]
    pub fn is_read_due(&self, slot: usize) -> bool {
        self.channel.pipe.connection(slot).is_some_and(|connection| match &connection.receiving {
            Some((_, job)) => job.is_over(),
            None => connection.wire.has_unread() && self.can_read(slot),
        })
    }

    /// Whether any chunk is on its way, in either direction.
    pub fn has_chunks(&self) -> bool {
        self.channel.pipe.has_chunks() || self.readers.iter().any(Reader::is_in_chunk)
    }

    /// Whether [`Self::advance`] must run once more before the link can rest.
    #[inline]
    pub fn is_unsettled(&self) -> bool {
        self.holds_fences != self.channel.pipe.has_copies()
    }

    /// Lets go of every buffer, and writes the last frames.
    pub fn say_closing(&mut self) {
        self.channel.pipe.recall_all();
        // The threads end with the endpoint.
        for connection in self.channel.pipe.connections.iter_mut().flatten() {
            connection.helper = None;
            connection.stop_sending_job();
        }
        self.channel.pipe.is_closing = true;
        if self.received.has_new_chunks {
            let _ = self.acknowledge();
        }
        self.channel.say_closing();
    }

    /// Fails every operation and tells the core that the link is gone.
    pub fn close(&mut self, core: &mut Core, cause: Cause) {
        (0..self.readers.len()).for_each(|slot| self.detach(slot));
        self.hold_fences(core, false);
        self.channel.pipe.fail_held(core, cause);
        self.channel.close(core, cause);
    }
}
