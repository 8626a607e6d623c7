//! Sending on one connection: the session's stream if it is the main one, and a chunk at a time.

use std::io::IoSlice;
use std::sync::Arc;
use std::time::Instant;

use arrayvec::ArrayVec;
use rustix::io::Errno;
use weft_prov_util::session::Replay;
use weft_prov_util::stream::{Refusals, Wire};
use zerocopy::IntoBytes;

use crate::load::Load;
use crate::memory::Payload;
use crate::record::{ChunkHead, Head};
use crate::threads::{Helper, Job};

/// Less than this is not worth handing to a thread.
pub const SHORTEST_JOB: usize = 32 << 10;

pub struct Connection {
    pub wire: Arc<dyn Wire>,
    pub load: Load,
    pub helper: Option<Helper>,
    /// The flow whose bytes a thread is receiving, and its job.
    pub receiving: Option<(u64, Job)>,
    /// What the wire has yet to take of the record with which a main connection begins.
    resume: ArrayVec<u8, { Head::LEN }>,
    sending: Option<Sending>,
    /// How many bytes the wire has taken in all.
    taken: u64,
    /// Whether the wire has not taken all that it was last given.
    is_blocked: bool,
    pub refusals: Refusals,
    /// Whether nothing more can be sent. Reading then ends too, after what has arrived.
    pub has_failed: bool,
}

/// The chunk that the wire has not taken all of.
struct Sending {
    head: ChunkHead,
    payload: Payload,
    /// On the main connection: the position in the stream at which it goes.
    position: u64,
    /// How much of the head and the payload the wire has taken.
    taken: usize,
    job: Option<Job>,
}

impl Sending {
    fn rest(&self) -> [&[u8]; 2] {
        let in_head = self.taken.min(ChunkHead::LEN);
        [&self.head.as_bytes()[in_head..], &self.payload.bytes()[self.taken - in_head..]]
    }
}

impl Connection {
    /// `is_alike` if it is no lane, or all lanes share a path.
    pub fn new(wire: Arc<dyn Wire>, is_alike: bool, helper: Option<Helper>) -> Self {
        Self {
            wire,
            load: Load::new(is_alike, Instant::now()),
            helper,
            receiving: None,
            resume: ArrayVec::new(),
            sending: None,
            taken: 0,
            is_blocked: false,
            refusals: Refusals::default(),
            has_failed: false,
        }
    }

    /// Makes it a main connection, which carries the stream from `position`.
    pub fn resume_at(&mut self, position: u64) {
        self.resume.extend(Head::resume(position).as_bytes().iter().copied());
    }

    /// Whether it waits for room in its socket.
    #[inline]
    pub fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    /// Whether it has bytes to send besides the stream's.
    #[inline]
    pub fn has_pending(&self) -> bool {
        !self.has_failed && (self.is_blocked || self.sending.is_some())
    }

    /// Whether it can be given a chunk.
    pub fn has_room(&self) -> bool {
        !self.has_failed && !self.has_pending()
    }

    /// The number of the chunk that the wire has not taken all of, and whether that is on loan.
    pub fn sending(&self) -> Option<(u64, bool)> {
        self.sending.as_ref().map(|sending| (sending.head.number(), sending.payload.is_lent()))
    }

    /// How many bytes it will have carried once it has sent `len` more.
    pub fn offset_after(&self, len: usize) -> u64 {
        self.taken + (self.resume.len() + len) as u64
    }

    /// Whether the peer's host has all that comes before such an [offset](Self::offset_after).
    pub fn has_delivered(&self, offset: u64) -> bool {
        offset <= self.taken && self.wire.undelivered() <= self.taken - offset
    }

    /// Takes a chunk, which on the main connection goes at `position`. [`Self::flush`] must follow.
    pub fn begin(&mut self, head: ChunkHead, payload: Payload, position: u64) {
        let helper = self.helper.as_ref().filter(|_| payload.bytes().len() >= SHORTEST_JOB);
        let job = helper.map(|helper| helper.send(head, payload.clone()));
        self.sending = Some(Sending { head, payload, position, taken: 0, job });
    }

    /// Takes the present chunk back from its thread.
    pub fn stop_sending_job(&mut self) {
        let Some(sending) = &mut self.sending else { return };
        let Some(outcome) = sending.job.take().map(|job| job.stop()) else { return };
        sending.taken = outcome.moved;
        self.taken += outcome.moved as u64;
        if sending.rest() == [&[], &[]] {
            self.sending = None;
        }
        self.is_blocked = self.wire.holds_back();
        // Any other failure happens again in the next flush.
        if outcome
            .error
            .is_some_and(|errno| !matches!(errno, Errno::FAULT | Errno::NOBUFS | Errno::NOMEM))
        {
            self.fail();
        }
    }

    /// Gives up the present chunk, if none of it has been sent. True if it has.
    pub fn give_up_chunk(&mut self) -> bool {
        self.stop_sending_job();
        self.sending.take_if(|sending| sending.taken == 0).is_some()
    }

    /// Ends the loan of the present chunk, of which the rest must still be sent.
    pub fn copy_chunk(&mut self) {
        self.stop_sending_job();
        self.sending.iter_mut().for_each(|sending| sending.payload.copy());
    }

    fn fail(&mut self) {
        (self.has_failed, self.is_blocked, self.sending) = (true, false, None);
        self.wire.shut_down();
    }

    /// Sends what the wire takes, with the `stream` if this is the main connection. True if anything
    /// has moved.
    pub fn flush(&mut self, mut stream: Option<&mut Replay>) -> bool {
        let mut moved = false;
        if let Some(Sending { job: Some(job), .. }) = &self.sending {
            if !job.is_over() {
                return false;
            }
            self.stop_sending_job();
            moved = true;
        }
        while !self.has_failed {
            let had_chunk = self.sending.is_some();
            moved |= self.send(stream.as_deref_mut());
            // What was written behind a chunk has had to wait for it.
            if self.is_blocked || !had_chunk {
                break;
            }
        }
        moved
    }

    #[inline]
    fn send(&mut self, stream: Option<&mut Replay>) -> bool {
        let frames = stream.as_deref().map_or([&[][..]; 2], |stream| {
            stream.unsent(self.sending.as_ref().map_or(stream.end(), |sending| sending.position))
        });
        let chunk = self.sending.as_ref().map_or([&[][..]; 2], Sending::rest);
        let mut parts = ArrayVec::<_, 5>::new();
        for part in [&self.resume[..], frames[0], frames[1], chunk[0], chunk[1]] {
            if !part.is_empty() {
                parts.push(IoSlice::new(part));
            }
        }
        if parts.is_empty() && !self.is_blocked {
            return false;
        }
        let (frames_len, chunk_len) =
            (frames[0].len() + frames[1].len(), chunk[0].len() + chunk[1].len());
        let result = self.wire.send(&parts);
        drop(parts);

        self.refusals.record(result);
        let taken = match result {
            Ok(taken) => taken,
            Err(Errno::AGAIN | Errno::INTR | Errno::NOBUFS | Errno::NOMEM) => 0,
            // A buffer that cannot be read is not the link's fault. The copy faults on it, as that of
            // a small message does.
            Err(Errno::FAULT) if self.sending().is_some_and(|(_, is_lent)| is_lent) => {
                self.copy_chunk();
                return self.send(stream);
            }
            Err(_) => {
                self.fail();
                return true;
            }
        };

        self.is_blocked =
            taken < self.resume.len() + frames_len + chunk_len || self.wire.holds_back();
        self.taken += taken as u64;
        let mut left = taken;
        if !self.resume.is_empty() {
            left -= self.resume.drain(..left.min(self.resume.len())).len();
        }
        stream.into_iter().for_each(|stream| stream.advance(left.min(frames_len)));
        if let Some(sending) = &mut self.sending {
            let of_chunk = left.saturating_sub(frames_len);
            sending.taken += of_chunk;
            if of_chunk == chunk_len {
                self.sending = None;
            }
        }
        taken > 0
    }
}
