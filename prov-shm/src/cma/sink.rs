//! The side of a copy that reads, from the front.

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use smallvec::SmallVec;
use weft_fabric::Buffer;
use weft_fabric::transport::{Core, TransferId};
use weft_prov_util::channel::{Fields, Frame, GetRequest};

use super::Cma;
use super::claims::Chunking;
use super::remote::{Remote, describe};
use super::syscalls::Reads;
use crate::segment::{SLOTS, Segment};

/// One system call reads for this many copies, or for fewer that reach this many bytes.
const BATCH: usize = 8;
const BATCH_BYTES: usize = 256 << 10;

/// How long a write that the peer's kernel has begun is given to end.
const WRITE_PATIENCE: Duration = Duration::from_millis(200);

pub struct Get {
    key: u64,
    transfer: TransferId,
    source: Remote,
    /// The source's count of invalidations when it made the offer.
    invalidations: u32,
    chunking: Chunking,
    /// The chunks that neither side is known to have claimed.
    unclaimed: Range<u16>,
    /// The slot and its generation, if the source was asked to help.
    slot: Option<(usize, u32)>,
    failed: bool,
}

/// Whether the kernel will refuse the next copy too, whatever its addresses.
fn is_denial(error: &io::Error) -> bool {
    error
        .raw_os_error()
        .is_some_and(|code| ![libc::EFAULT, libc::ENOMEM, libc::ESRCH].contains(&code))
}

impl Cma {
    /// Begins taking an offer. `ask` sends the request for help.
    pub fn start_get(
        &mut self,
        segment: &Segment,
        &GetRequest { key, sink: transfer, remote, len, is_mutual }: &GetRequest,
        sink: &Buffer,
        send_request: impl FnOnce(Frame, &[u8]) -> bool,
    ) -> bool {
        let usable = self.may_read && sink.is_host();
        let Some((invalidations, source)) = Remote::parse(remote).filter(|_| usable) else {
            return false;
        };
        // A source that has as much to read itself would be little help, and each chunk costs.
        let chunking =
            if is_mutual && len <= BATCH_BYTES { Chunking::whole(len) } else { Chunking::of(len) };
        let request = (chunking.chunks() > 1).then(|| describe(len, sink, len)).flatten();
        let slot = request.and_then(|request| {
            let slot = self.free_slot(segment)?;
            self.generation = self.generation.wrapping_add(1);
            segment.ours.slots()[slot].open(self.generation, chunking.chunks());
            let value = u64::from(self.generation) << 32 | slot as u64;
            send_request(Frame::new(Fields::Transport { key, value }, request.len()), &request)
                .then(|| {
                    self.free_slots = self.free_slots.map(|free| free & !(1 << slot));
                    (slot, self.generation)
                })
        });
        let (invalidations, unclaimed) = (invalidations as u32, 0..chunking.chunks());
        let get =
            Get { key, transfer, source, invalidations, chunking, unclaimed, slot, failed: false };
        self.gets.push_back(get);
        true
    }

    fn free_slot(&mut self, segment: &Segment) -> Option<usize> {
        if self.free_slots.is_none() && segment.ours.reserve_slots() {
            self.free_slots = Some(u64::MAX);
        }
        self.free_slots.map(|free| free.trailing_zeros() as usize).filter(|&slot| slot < SLOTS)
    }

    /// Reads a chunk each of the next few copies. False if there was none.
    pub fn get_step(&mut self, core: &mut Core, segment: &Segment) -> bool {
        let invalidations = || segment.theirs.flags().invalidations.load(Relaxed);
        let (mut reads, mut batch) = (Reads::default(), SmallVec::<[usize; BATCH]>::new());
        // The source's halves come last, as each that changes hands must also change caches.
        for own_half in [true, false] {
            for (position, get) in self.gets.iter_mut().enumerate() {
                get.failed |= !self.may_read || get.invalidations != invalidations();
                let Some(chunk) = get.claim(segment, own_half) else { continue };
                let sink = core.buffer(get.transfer);
                let add = |offset, from, len| Ok(reads.add(from, sink, offset, len));
                get.failed = get.source.copy(get.chunking.range(chunk), add).is_err();
                batch.push(position);
                if !own_half || batch.len() == BATCH || reads.len() >= BATCH_BYTES {
                    break;
                }
            }
            if !batch.is_empty() {
                break;
            }
        }
        if batch.is_empty() {
            return false;
        }

        let len = reads.len();
        let read = reads.run(self.pid);
        // Pairs with the increment in `invalidate_descriptors`.
        fence(SeqCst);
        for position in batch {
            let get = &mut self.gets[position];
            get.failed |= read.is_err() || get.invalidations != invalidations();
        }
        match read {
            Ok(()) => self.bytes_copied += len as u64,
            Err(error) if is_denial(&error) => {
                self.may_read = false;
                segment.ours.flags().cannot_read.store(1, Relaxed);
                core.fell_back("fallback_double_copy", format_args!("process_vm_readv: {error}"));
            }
            Err(_) => {}
        }
        true
    }

    /// Forgets the next copy that is over. Returns the key of its flow, and whether
    /// that has all its bytes or must pull them.
    pub fn pop_finished(&mut self, segment: &Segment) -> Option<(u64, bool)> {
        let begun = self.gets.iter().enumerate().take_while(|(_, get)| get.is_begun());
        let (position, put_chunks) =
            begun.filter_map(|(position, get)| Some((position, get.outcome(segment)?))).next()?;
        let get = self.gets.remove(position)?;
        self.free_slots = self.free_slots.map(|free| free | get.slot_bit());
        Some((get.key, put_chunks && !get.failed))
    }

    pub(super) fn is_getting(&self, key: u64) -> bool {
        self.gets.iter().any(|get| get.key == key)
    }

    /// Gives up the copy for the flow with `key`, or with `None` all of them.
    pub(super) fn cancel_gets(&mut self, segment: &Segment, key: Option<u64>, peer_is_gone: bool) {
        let deadline = Instant::now() + if peer_is_gone { Duration::ZERO } else { WRITE_PATIENCE };
        self.gets.retain_mut(|get| {
            let is_meant = key.is_none_or(|key| key == get.key);
            if is_meant && get.cancel(segment, deadline) {
                self.free_slots = self.free_slots.map(|free| free | get.slot_bit());
            }
            !is_meant
        });
    }
}

impl Get {
    fn slot_bit(&self) -> u64 {
        self.slot.map_or(0, |(slot, _)| 1 << slot)
    }

    fn is_begun(&self) -> bool {
        self.unclaimed.start > 0 || self.unclaimed.is_empty()
    }

    /// The next chunk to read, if need be only of the sink's `own_half`. A copy that has failed
    /// claims them all, and reads none.
    fn claim(&mut self, segment: &Segment, own_half: bool) -> Option<u16> {
        let is_shared = self.slot.is_some() && !self.failed;
        let is_past_half = is_shared && self.unclaimed.start >= self.chunking.chunks().div_ceil(2);
        if self.unclaimed.is_empty() || (own_half && is_past_half) {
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

    /// Whether the source wrote all that the sink has not read, or `None` while it is not over.
    fn outcome(&self, segment: &Segment) -> Option<bool> {
        match self.slot {
            Some((slot, _)) => {
                segment.ours.slots()[slot].outcome(self.chunking.chunks() - self.unclaimed.start)
            }
            None => self.unclaimed.is_empty().then_some(true),
        }
    }

    /// Stops the source from writing. True if it has confirmed that.
    fn cancel(&mut self, segment: &Segment, deadline: Instant) -> bool {
        self.failed = true;
        self.claim(segment, false);
        if self.outcome(segment).is_none() {
            // A source that was stopped just before its system call will find nothing to write to.
            segment.ours.flags().writes_disabled.store(1, SeqCst);
            segment.ours.control().target.0[1].store(0, SeqCst);
        }
        while self.outcome(segment).is_none() && Instant::now() < deadline {
            std::thread::yield_now();
        }
        self.outcome(segment).is_some()
    }
}
