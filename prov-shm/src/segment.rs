//! The memory that two endpoints share: its layout, and the only code that touches it raw.
//!
//! It has one half for each side: a control block, that side's outgoing ring, and the slots for
//! copies into that side. The peer can write anything anywhere at any time. So every value that
//! decides something is read once, through an atomic, and checked.
#![allow(unsafe_code)]

use std::io;
use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::process::{Resource, getrlimit};
use weft_os::{Mapping, RawBytes};

use crate::ring::{self, LINE};
use crate::sync::{Invalidations, SleepFlags, Slot};

/// How many copies into one side can be shared at once.
pub const SLOTS: usize = 64;

const FIRST_PAGES: usize = 8 << 10;
const HALF: usize = 320 << 10;
const SLOTS_AT: usize = HALF - size_of::<[Slot; SLOTS]>();
const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

/// Keeps what it holds off its neighbours' cache lines, and off the lines prefetched with those.
#[repr(C, align(128))]
struct CachePadded<T>(T);

/// The start of a half.
#[repr(C)]
struct Control {
    /// How far the peer has read this side's ring.
    consumed: CachePadded<AtomicUsize>,
    flags: CachePadded<ControlFlags>,
    cma: CachePadded<CmaControl>,
}

/// What a side tells its peer. It changes seldom, so it stays in the peer's cache.
#[repr(C)]
pub struct ControlFlags {
    pub sleep: SleepFlags,
    pub invalidations: Invalidations,
    /// This side cannot read the peer's memory, so remote descriptors are of no use.
    pub cannot_read: AtomicU32,
}

/// What the peer needs to copy from and to this side's memory, and no other process's.
#[repr(C)]
pub struct CmaControl {
    /// Random. Only a process that maps this segment has it at [`Self::cookie_address`].
    pub cookie: AtomicU64,
    /// Where this side maps this struct.
    pub address: AtomicUsize,
    /// The address of this side's gate, once it has asked for a put.
    pub gate: AtomicUsize,
    /// The number of the peer's last put that is over.
    pub finished: AtomicU64,
}

impl CmaControl {
    /// For the side that it belongs to, before that writes its first frame.
    pub fn publish(&self, cookie: [u8; 8]) {
        self.cookie.store(u64::from_ne_bytes(cookie), Ordering::Relaxed);
        self.address.store(std::ptr::from_ref(self).addr(), Ordering::Relaxed);
    }

    pub fn cookie_address(&self) -> usize {
        self.address.load(Ordering::Relaxed).wrapping_add(offset_of!(Self, cookie))
    }

    pub fn finished_address(&self) -> usize {
        self.address.load(Ordering::Relaxed).wrapping_add(offset_of!(Self, finished))
    }
}

/// One side's half of a segment.
#[derive(Clone)]
pub struct Half {
    start: usize,
    mapping: Arc<Mapping>,
}

/// A segment, as one side sees it.
pub struct Segment {
    pub ours: Half,
    pub theirs: Half,
}

/// Unnamed memory whose size nobody can change.
pub fn sealed_file(len: usize) -> io::Result<OwnedFd> {
    // `ulimit -f` bounds this file too, and the kernel would say so with SIGXFSZ.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len as u64) {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let file = fs::memfd_create("weft", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&file, len as u64)?;
    fs::fcntl_add_seals(&file, SEALS)?;
    Ok(file)
}

/// Refuses a peer's file unless it is sealed at `len` bytes, or the peer could fault us.
pub fn check_sealed(file: impl AsFd, len: usize) -> io::Result<()> {
    let is_sealed = fs::fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SEALS));
    if !is_sealed || fs::fstat(&file)?.st_size != len as i64 {
        return Err(io::ErrorKind::InvalidData.into());
    }
    Ok(())
}

impl Segment {
    /// A new segment for the side that connects, and the descriptor to pass to the other.
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let file = sealed_file(2 * HALF)?;
        Ok((Self::map(&file, 0)?, file))
    }

    /// The segment that the connecting side has passed.
    pub fn attach(file: impl AsFd) -> io::Result<Self> {
        check_sealed(&file, 2 * HALF)?;
        Self::map(file, 1)
    }

    fn map(file: impl AsFd, side: usize) -> io::Result<Self> {
        let mapping = Arc::new(Mapping::shared(file, 2 * HALF)?);
        let half = |side: usize| {
            let start = mapping.as_ptr().expose_provenance() + side * HALF;
            mapping.populate(start..start + FIRST_PAGES)?;
            io::Result::Ok(Half { start, mapping: mapping.clone() })
        };
        Ok(Self { ours: half(side)?, theirs: half(1 - side)? })
    }
}

impl Half {
    #[inline(always)]
    fn at<T>(&self, offset: usize) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.start + offset)
    }

    #[inline(always)]
    fn control(&self) -> &Control {
        // SAFETY: the half starts with an aligned `Control`, which is all atomics.
        unsafe { &*self.at(0) }
    }

    #[inline(always)]
    pub fn flags(&self) -> &ControlFlags {
        &self.control().flags.0
    }

    pub fn cma(&self) -> &CmaControl {
        &self.control().cma.0
    }

    pub fn populate_slots(&self) -> bool {
        self.mapping.populate(self.start + SLOTS_AT..self.start + HALF).is_ok()
    }

    /// The copies whose bytes go to this side.
    pub fn slots(&self) -> &[Slot; SLOTS] {
        // SAFETY: the half ends with the aligned slots, which are all atomics.
        unsafe { &*self.at(SLOTS_AT) }
    }

    #[inline(always)]
    fn in_ring<T>(&self, address: usize, len: usize) -> *mut T {
        debug_assert!(address >= self.start + size_of::<Control>());
        debug_assert!(address + len <= self.start + SLOTS_AT);
        std::ptr::with_exposed_provenance_mut(address)
    }

    #[inline(always)]
    fn word(&self, address: usize) -> &AtomicU64 {
        // SAFETY: the ring asks only for aligned words within itself.
        unsafe { &*self.in_ring(address, 8) }
    }
}

const _: () = assert!(size_of::<Control>().is_multiple_of(LINE) && SLOTS_AT.is_multiple_of(LINE));

impl ring::Memory for Half {
    const START: usize = size_of::<Control>();
    const MIN_END: usize = FIRST_PAGES;
    const MAX_END: usize = SLOTS_AT;

    #[inline(always)]
    fn base(&self) -> usize {
        self.start
    }

    #[inline(always)]
    fn load(&self, address: usize, ordering: Ordering) -> u64 {
        self.word(address).load(ordering)
    }

    #[inline(always)]
    fn store(&self, address: usize, word: u64, ordering: Ordering) {
        self.word(address).store(word, ordering);
    }

    #[inline(always)]
    fn write(&self, address: usize, bytes: &[u8]) {
        // SAFETY: the ring writes only within itself, where the peer is not reading.
        unsafe { RawBytes::from(bytes).copy_to(self.in_ring(address, bytes.len())) }
    }

    #[inline(always)]
    fn read<R>(&self, address: usize, len: usize, reader: impl FnOnce(RawBytes) -> R) -> R {
        // SAFETY: the ring has checked the range, and the mapping outlives the call.
        reader(unsafe { RawBytes::new(self.in_ring(address, len), len) })
    }

    #[inline(always)]
    fn consumed(&self, ordering: Ordering) -> usize {
        self.control().consumed.0.load(ordering)
    }

    #[inline(always)]
    fn set_consumed(&self, offset: usize, ordering: Ordering) {
        self.control().consumed.0.store(offset, ordering);
    }

    #[inline(always)]
    fn prefetch_for_write<const AHEAD: usize>(&self, line: usize) {
        // SAFETY: a prefetch changes nothing and cannot fault.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("prefetchw [{} + {}]", in(reg) line, const AHEAD, options(nostack, preserves_flags, readonly));
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("prfm pstl1keep, [{}, #{}]", in(reg) line, const AHEAD, options(nostack, preserves_flags, readonly));
        }
    }

    #[inline(always)]
    fn prefetch_for_read(&self, line: usize) {
        // SAFETY: a prefetch changes nothing and cannot fault.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("prefetcht0 [{}]", in(reg) line, options(nostack, preserves_flags, readonly));
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, preserves_flags, readonly));
        }
    }

    fn populate(&self, addresses: Range<usize>) -> bool {
        self.mapping.populate(addresses).is_ok()
    }

    fn discard(&self, addresses: Range<usize>) {
        // SAFETY: the segment is only ever read through atomics and raw pointers.
        unsafe { self.mapping.discard(addresses) }
    }
}
