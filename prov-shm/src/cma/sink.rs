//! The side of a copy that wants the bytes. It gets chunks from the front.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;
use weft_fabric::Buffer;
use weft_fabric::transport::{Core, TransferId};
use weft_os::Fd;
use weft_prov_util::channel::{Fields, Frame, GetRequest};

use super::chunking::Chunking;
use super::gate::{Gate, Writer};
use super::remote::{Remote, describe};
use super::syscalls::Reads;
use crate::segment::{SLOTS, Segment};

/// One system call reads for this many copies, or for fewer that reach this many bytes.
const BATCH: usize = 8;
const BATCH_BYTES: usize = 256 << 10;
/// It also ends at this many iovecs, so that one more copy stays within the kernel's 1,024.
const BATCH_IOVECS: usize = 512;

pub struct Sink {
    pid: i32,
    may_read: bool,
    /// Opened for the first put request. Once it is closed, the sink reads everything itself.
    gate: Option<Gate>,
    /// A bit for each free slot.
    free_slots: u64,
    generation: u32,
    gets: VecDeque<Get>,
    pub bytes_read: u64,
}

struct Get {
    key: u64,
    transfer: TransferId,
    source: Remote,
    /// The source's count of invalidations when it made the descriptor.
    invalidations: u32,
    chunking: Chunking,
    /// The chunks that neither side is known to have claimed.
    unclaimed: Range<u16>,
    /// The slot and its generation, if the source was asked to put.
    slot: Option<(usize, u32)>,
    failed: bool,
}

/// Whether the kernel will refuse the next copy too, whatever its addresses.
fn is_denial(error: &io::Error) -> bool {
    error
        .raw_os_error()
        .is_some_and(|code| ![libc::EFAULT, libc::ENOMEM, libc::ESRCH].contains(&code))
}

impl Sink {
    pub fn new(pid: i32, may_read: bool) -> Self {
        let gets = VecDeque::new();
        Self { pid, may_read, gate: None, free_slots: u64::MAX, generation: 0, gets, bytes_read: 0 }
    }

    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.gets.is_empty()
    }

    pub fn is_getting(&self, key: u64) -> bool {
        self.gets.iter().any(|get| get.key == key)
    }

    /// Begins a copy into `sink`, unless CMA cannot make it. `send` sends the put request.
    pub fn start_get(
        &mut self,
        segment: &Segment,
        &GetRequest { key, sink: transfer, remote, len, is_mutual }: &GetRequest,
        sink: &Buffer,
        send: impl FnOnce(Frame, &[u8]) -> bool,
    ) -> bool {
        let usable = self.may_read && sink.is_host();
        let Some((invalidations, source)) = Remote::parse(remote).filter(|_| usable) else {
            return false;
        };
        // A source that has as much to read itself would put little, and each chunk has a cost.
        let chunking =
            if is_mutual && len <= BATCH_BYTES { Chunking::whole(len) } else { Chunking::of(len) };
        let request = (chunking.chunks() > 1).then(|| describe(len, sink, len)).flatten();
        let slot = request.and_then(|request| {
            let slot = self.free_slot(segment)?;
            self.generation = self.generation.wrapping_add(1);
            segment.ours.slots()[slot].open(self.generation, chunking.chunks());
            let value = u64::from(self.generation) << 32 | slot as u64;
            send(Frame::new(Fields::Transport { key, value }, request.len()), &request).then(|| {
                self.free_slots &= !(1 << slot);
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
        if self.gate.is_none() && segment.ours.populate_slots() {
            let gate = self.gate.insert(Gate::open().ok()?);
            segment.ours.cma().gate.store(gate.address(), Relaxed);
        }
        let is_open = self.gate.as_ref().is_some_and(|gate| !gate.is_closed());
        Some(self.free_slots.trailing_zeros() as usize).filter(|&slot| is_open && slot < SLOTS)
    }

    /// Reads a chunk each of the next few copies. False if there was none.
    pub fn get_step(&mut self, core: &mut Core, segment: &Segment) -> bool {
        let invalidations = &segment.theirs.flags().invalidations;
        let (mut reads, mut batch) = (Reads::default(), SmallVec::<[usize; BATCH]>::new());
        // The source's halves come last, since a chunk that the other side copied last time is
        // still in that side's cache.
        for own_half in [true, false] {
            for (position, get) in self.gets.iter_mut().enumerate() {
                get.failed |= !self.may_read || get.invalidations != invalidations.count();
                let Some(chunk) = get.claim(segment, own_half) else { continue };
                let sink = core.buffer(get.transfer);
                let add = |offset, from, len| Ok(reads.add(from, sink, offset, len));
                get.failed = get.source.copy(get.chunking.range(chunk), add).is_err();
                batch.push(position);
                let is_full = reads.len() >= BATCH_BYTES || reads.iovecs() >= BATCH_IOVECS;
                if !own_half || batch.len() == BATCH || is_full {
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
        let read = reads.run(self.pid, segment.theirs.cma());
        for position in batch {
            let get = &mut self.gets[position];
            get.failed |= read.is_err() || !invalidations.is_still(get.invalidations);
        }
        match read {
            Ok(()) => self.bytes_read += len as u64,
            Err(error) if is_denial(&error) => {
                self.may_read = false;
                segment.ours.flags().cannot_read.store(1, Relaxed);
                core.fell_back("fallback_double_copy", format_args!("process_vm_readv: {error}"));
            }
            Err(_) => {}
        }
        true
    }

    /// Forgets the next copy that is over. Returns the key of its flow, and whether it succeeded.
    pub fn pop_finished(&mut self, segment: &Segment) -> Option<(u64, bool)> {
        let mut begun = self.gets.iter().enumerate().take_while(|(_, get)| get.is_begun());
        let (position, puts_succeeded) =
            begun.find_map(|(position, get)| Some((position, get.outcome(segment)?)))?;
        let get = self.gets.remove(position)?;
        self.free_slots |= get.slot_bit();
        Some((get.key, puts_succeeded && !get.failed))
    }

    /// Gives up the copy for the flow with `key`, or with `None` all of them. On return the source
    /// cannot write into their buffers.
    pub fn cancel(&mut self, segment: &Segment, socket: &Fd, key: Option<u64>) {
        let is_meant = |get: &Get| key.is_none_or(|key| key == get.key);
        for get in self.gets.iter_mut().filter(|get| is_meant(get)) {
            get.failed = true;
            get.claim(segment, false);
        }
        let has_reported =
            || self.gets.iter().all(|get| !is_meant(get) || get.outcome(segment).is_some());
        if let Some(gate) = &mut self.gate
            && !has_reported()
        {
            let finished = &segment.ours.cma().finished;
            gate.close(&Writer { pid: self.pid, socket, finished }, has_reported);
        }
        // A slot that the source has yet to report in is never opened again, as the gate is closed.
        self.gets.retain(|get| {
            self.free_slots |= if is_meant(get) { get.slot_bit() } else { 0 };
            !is_meant(get)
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
            let (slot, count) =
                (&segment.ours.slots()[slot], if self.failed { u16::MAX } else { 1 });
            self.unclaimed = slot.claim_front(generation, self.unclaimed.clone(), count);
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
}
