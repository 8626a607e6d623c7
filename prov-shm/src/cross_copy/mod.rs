//! Copies large host buffers straight from one process to the other, with both at work.
//!
//! The source offers its addresses. The sink reads, and sends its own addresses so that the source
//! can write too. A source that is busy elsewhere claims nothing and stalls nothing. Whatever goes
//! wrong, the sink can still have the bytes sent through the ring.

mod claims;
mod syscalls;

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use smallvec::SmallVec;
use weft_fabric::channel::{Frame, Kind, Offer};
use weft_fabric::transport::{Core, TransferId};
use weft_fabric::{Buffer, Cause, IOV_LIMIT};
use zerocopy::{FromBytes, IntoBytes};

use claims::Cut;
pub use syscalls::Credentials;

use crate::segment::{SLOTS, Segment};

/// Shorter buffers get through the ring sooner.
pub const THRESHOLD: usize = 80 << 10;

/// How long a write that the peer's kernel has begun is given to end.
const WRITE_PATIENCE: Duration = Duration::from_millis(200);

/// The first word of an offer, or of a request for help, that names host memory.
const HOST: usize = 1;

/// A buffer in the peer's memory, as pairs of address and length.
struct Remote(SmallVec<[[usize; 2]; 1]>);

/// The sink's side of a copy.
struct Take {
    key: u64,
    transfer: TransferId,
    source: Remote,
    /// The source's count of withdrawals when it made the offer.
    withdrawals: u32,
    cut: Cut,
    /// The chunks that neither side is known to have claimed.
    unclaimed: Range<u16>,
    /// The slot and its generation, if the source was asked to help.
    slot: Option<(usize, u32)>,
    failed: bool,
}

/// The source's side of a copy.
struct Help {
    key: u64,
    sink: Remote,
    cut: Cut,
    slot: usize,
    generation: u32,
}

/// What one step of copying achieved.
pub enum Step {
    Idle,
    Copied,
    /// The flow with this key has all its bytes, or else must pull them.
    Ended(u64, bool),
}

pub struct CrossCopy {
    pid: i32,
    may_read: bool,
    may_write: bool,
    /// A bit for each free slot, once their page is reserved.
    free_slots: Option<u64>,
    generation: u32,
    takes: VecDeque<Take>,
    helps: VecDeque<Help>,
    pub bytes_copied: u64,
}

/// `HOST`, one more word, and the pieces of a host buffer that has few enough.
fn describe(word: usize, buffer: &Buffer, len: usize) -> Option<Offer> {
    let mut bytes = Offer::from_slice([HOST, word].as_bytes());
    for (index, piece) in buffer.pieces(0, len).enumerate() {
        (index < IOV_LIMIT && piece.device.is_none()).then_some(())?;
        bytes.extend_from_slice([piece.address, piece.len].as_bytes());
    }
    Some(bytes)
}

impl Remote {
    /// Reads what [`describe`] wrote.
    fn parse(bytes: &[u8]) -> Option<(usize, Self)> {
        let Ok(([HOST, word], pieces)) = <[usize; 2]>::read_from_prefix(bytes) else { return None };
        let pieces = pieces.chunks(size_of::<[usize; 2]>()).take(IOV_LIMIT);
        Some((
            word,
            Self(pieces.map(|p| FromBytes::read_from_bytes(p).ok()).collect::<Option<_>>()?),
        ))
    }

    /// Calls `copy` with an offset, a remote address and a length until `range` is covered.
    fn copy(
        &self,
        mut range: Range<usize>,
        mut copy: impl FnMut(usize, usize, usize) -> io::Result<usize>,
    ) -> io::Result<()> {
        let mut start = 0usize;
        for &[address, len] in &self.0 {
            let end = start.saturating_add(len);
            while range.start < range.end.min(end) {
                let remote = address.wrapping_add(range.start - start);
                match copy(range.start, remote, range.end.min(end) - range.start)? {
                    0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                    copied => range.start += copied,
                }
            }
            start = end;
        }
        range.is_empty().then_some(()).ok_or(io::ErrorKind::UnexpectedEof.into())
    }
}

/// Whether the kernel will refuse the next copy too, whatever its addresses.
fn is_denial(error: &io::Error) -> bool {
    error
        .raw_os_error()
        .is_some_and(|code| ![libc::EFAULT, libc::ENOMEM, libc::ESRCH].contains(&code))
}

impl CrossCopy {
    pub fn new(segment: &Segment, pid: i32, enabled: bool) -> Self {
        let possible = enabled && pid != 0;
        segment.ours.notices().cannot_read.store((!possible).into(), Relaxed);
        Self {
            pid,
            may_read: possible,
            may_write: possible,
            free_slots: None,
            generation: 0,
            takes: VecDeque::new(),
            helps: VecDeque::new(),
            bytes_copied: 0,
        }
    }

    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.takes.is_empty() && self.helps.is_empty()
    }

    pub fn offer(segment: &Segment, buffer: &Buffer) -> Option<Offer> {
        let is_useful = segment.theirs.notices().cannot_read.load(Relaxed) == 0;
        let withdrawals = segment.ours.notices().withdrawals.load(Relaxed) as usize;
        (is_useful && buffer.len() >= THRESHOLD)
            .then(|| describe(withdrawals, buffer, buffer.len()))?
    }

    /// Begins taking an offer. `ask` sends the request for help.
    pub fn take(
        &mut self,
        segment: &Segment,
        (key, transfer): (u64, TransferId),
        sink: &Buffer,
        (offer, len): (&[u8], usize),
        ask: impl FnOnce(Frame, &[u8]) -> bool,
    ) -> bool {
        let usable = self.may_read && sink.is_host();
        let Some((withdrawals, source)) = Remote::parse(offer).filter(|_| usable) else {
            return false;
        };
        let cut = Cut::of(len);
        let request = describe(len, sink, len).filter(|_| cut.chunks() > 1);
        let slot = request.and_then(|request| {
            let slot = self.free_slot(segment)?;
            self.generation = self.generation.wrapping_add(1);
            segment.ours.slots()[slot].open(self.generation, cut.chunks());
            let word = u64::from(self.generation) << 32 | slot as u64;
            ask(Frame::new(Kind::Own, [key, word], request.len()), &request).then(|| {
                self.free_slots = self.free_slots.map(|free| free & !(1 << slot));
                (slot, self.generation)
            })
        });
        let (withdrawals, unclaimed) = (withdrawals as u32, 0..cut.chunks());
        let take = Take { key, transfer, source, withdrawals, cut, unclaimed, slot, failed: false };
        self.takes.push_back(take);
        true
    }

    fn free_slot(&mut self, segment: &Segment) -> Option<usize> {
        if self.free_slots.is_none() && segment.ours.reserve_slots() {
            self.free_slots = Some(u64::MAX);
        }
        self.free_slots.map(|free| free.trailing_zeros() as usize).filter(|&slot| slot < SLOTS)
    }

    /// The sink asks for help.
    pub fn request_help(&mut self, frame: Frame, payload: &[u8]) -> Result<(), Cause> {
        let (len, sink) = Remote::parse(payload).ok_or(Cause::Protocol)?;
        let (slot, generation) = (frame.words[1] as u32 as usize, (frame.words[1] >> 32) as u32);
        if slot >= SLOTS || len > isize::MAX as usize {
            return Err(Cause::Protocol);
        }
        // The sink reuses a slot only when its copy is over.
        self.helps.retain(|help| help.slot != slot);
        if self.may_write {
            self.helps.push_back(Help {
                key: frame.key(),
                sink,
                cut: Cut::of(len),
                slot,
                generation,
            });
        }
        Ok(())
    }

    /// As the sink: ends a copy that is complete, or else reads a chunk.
    pub fn read_step(&mut self, core: &mut Core, segment: &Segment) -> Step {
        let mut position = 0;
        while let Some(take) = self.takes.get_mut(position) {
            if let Some(chunk) = take.claim(segment) {
                self.read_chunk(core, segment, position, chunk);
                return Step::Copied;
            }
            if let Some(helped) = take.help_outcome(segment) {
                let (key, success) = (take.key, helped && !take.failed);
                let slot = self.takes.remove(position).and_then(|take| take.slot);
                self.free_slots =
                    self.free_slots.map(|free| free | slot.map_or(0, |(at, _)| 1 << at));
                return Step::Ended(key, success);
            }
            position += 1;
        }
        Step::Idle
    }

    fn read_chunk(&mut self, core: &mut Core, segment: &Segment, position: usize, chunk: u16) {
        let take = &mut self.takes[position];
        let is_withdrawn = || {
            // Pairs with the increment in `withdraw_offers`.
            fence(SeqCst);
            segment.theirs.notices().withdrawals.load(Relaxed) != take.withdrawals
        };
        if !self.may_read || is_withdrawn() {
            take.failed = true;
            return;
        }
        let range = take.cut.range(chunk);
        let copied = take.source.copy(range.clone(), |offset, remote, len| {
            let mut result = Ok(0);
            core.fill(take.transfer, offset, len, |window| {
                result = syscalls::read(self.pid, remote, window);
                0
            });
            result
        });
        take.failed = copied.is_err() || is_withdrawn();
        match copied {
            Ok(()) => self.bytes_copied += range.len() as u64,
            Err(error) if is_denial(&error) => {
                self.may_read = false;
                segment.ours.notices().cannot_read.store(1, Relaxed);
                core.fell_back("fallback_double_copy", format_args!("process_vm_readv: {error}"));
            }
            Err(_) => {}
        }
    }

    /// The key of the flow that [`Self::write_step`] would work on.
    pub fn next_to_help(&self) -> Option<u64> {
        self.helps.front().map(|help| help.key)
    }

    /// As the source: writes a chunk of `source`, or forgets the copy if nothing is left to do.
    pub fn write_step(&mut self, segment: &Segment, source: Option<&Buffer>) {
        let Some(help) = self.helps.front() else { return };
        let slot = &segment.theirs.slots()[help.slot];
        let claim = source
            .filter(|_| self.may_write)
            .and_then(|s| Some((s, slot.claim_back(help.generation)?)));
        let Some((source, chunk)) = claim else { return drop(self.helps.pop_front()) };

        let target = &segment.theirs.control().target.0;
        let range = help.cut.range(chunk);
        let copied = help.sink.copy(range.clone(), |offset, remote, len| {
            let bytes = source.bytes_at(offset, len).unwrap_or_default();
            target[0].store(remote, Relaxed);
            target[1].store(bytes.len(), SeqCst);
            // Pairs with `abandon`: either we see the bar, or the kernel sees the length it cleared.
            match segment.theirs.notices().barred.load(SeqCst) {
                0 => syscalls::write(self.pid, bytes, target),
                _ => Ok(0),
            }
        });
        slot.report(copied.is_ok());
        self.may_write = copied.is_ok();
        self.bytes_copied += copied.map_or(0, |()| range.len() as u64);
    }

    /// Ends the peer's access to the buffer of the flow with `key`, or with `None` of every flow.
    pub fn withdraw(&mut self, segment: &Segment, key: Option<u64>, peer_is_gone: bool) {
        let is_meant = |take: &Take| key.is_none_or(|key| key == take.key);
        if key.is_none() || !self.takes.iter().any(is_meant) {
            withdraw_offers(segment);
        }
        let deadline = Instant::now() + if peer_is_gone { Duration::ZERO } else { WRITE_PATIENCE };
        self.takes.retain_mut(|take| {
            if is_meant(take) && take.abandon(segment, deadline) {
                let slot = take.slot.map_or(0, |(at, _)| 1 << at);
                self.free_slots = self.free_slots.map(|free| free | slot);
            }
            !is_meant(take)
        });
    }
}

/// Spoils every offer made so far. Those that were still good get pulled through the ring.
fn withdraw_offers(segment: &Segment) {
    segment.ours.notices().withdrawals.fetch_add(1, SeqCst);
}

impl Take {
    /// The next chunk to read. A copy that has failed claims them all, and reads none.
    fn claim(&mut self, segment: &Segment) -> Option<u16> {
        if self.unclaimed.is_empty() {
            return None;
        }
        if let Some((slot, generation)) = self.slot {
            let end = if self.failed { self.unclaimed.end } else { self.unclaimed.start + 1 };
            let back = segment.ours.slots()[slot].claim_front(generation, end);
            self.unclaimed.end = back.clamp(self.unclaimed.start, self.unclaimed.end);
        }
        if self.failed {
            self.unclaimed.start = self.unclaimed.end;
        }
        self.unclaimed.next()
    }

    /// Once all is claimed: whether the source wrote its share, or `None` while it is at it.
    fn help_outcome(&self, segment: &Segment) -> Option<bool> {
        let share = self.cut.chunks() - self.unclaimed.end;
        self.slot.map_or(Some(true), |(slot, _)| segment.ours.slots()[slot].outcome(share))
    }

    /// Stops the source from writing. True if it has confirmed that.
    fn abandon(&mut self, segment: &Segment, deadline: Instant) -> bool {
        self.failed = true;
        self.claim(segment);
        if self.help_outcome(segment).is_none() {
            // A source that was stopped just before its system call will find nothing to write to.
            segment.ours.notices().barred.store(1, SeqCst);
            segment.ours.control().target.0[1].store(0, SeqCst);
        }
        while self.help_outcome(segment).is_none() && Instant::now() < deadline {
            std::thread::yield_now();
        }
        self.help_outcome(segment).is_some()
    }
}
