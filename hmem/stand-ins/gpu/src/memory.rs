//! Simulated allocations.
//!
//! The bytes live in a memfd, which the simulation reaches through a *shadow* mapping. The address
//! that the program gets lies in an arena with no access, unless the CPU is meant to touch it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::status::{DEVICES, INVALID_VALUE, OUT_OF_MEMORY, Result, require};

pub type Span = Range<usize>;

pub const GRANULE: usize = 2 << 20;
/// valgrind refuses to reserve 64 GiB of address space.
pub const CAPACITY: usize = 32 << 30;
const NAME: &str = "simulated-gpu";
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const HOLE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

pub fn overlap(a: &Span, b: &Span) -> bool {
    a.start < b.end && b.start < a.end
}

/// The bytes of an allocation.
pub struct Backing {
    pub file: File,
    pub shadow: usize,
    pub len: usize,
}

impl Backing {
    pub fn create(len: usize) -> Result<Arc<Backing>> {
        let file = File::from(memfd_create(NAME, MemfdFlags::CLOEXEC).or(Err(OUT_OF_MEMORY))?);
        file.set_len(len as u64).or(Err(OUT_OF_MEMORY))?;
        Backing::of(file)
    }

    /// Opens the file behind a `/proc` link anew, so that it has a lock of its own.
    pub fn reopen(link: &str) -> Result<Arc<Backing>> {
        require(fs::read_link(link).is_ok_and(|name| name.to_string_lossy().contains(NAME)))?;
        Backing::of(File::options().read(true).write(true).open(link).or(Err(INVALID_VALUE))?)
    }

    fn of(file: File) -> Result<Arc<Backing>> {
        let len = file.metadata().or(Err(INVALID_VALUE))?.len() as usize;
        // SAFETY: the kernel picks the address.
        let shadow = unsafe { mm::mmap(0 as _, len, READ_WRITE, MapFlags::SHARED, &file, 0) };
        Ok(Arc::new(Backing { shadow: shadow.or(Err(INVALID_VALUE))? as usize, file, len }))
    }

    pub fn inode(&self) -> u64 {
        self.file.metadata().map_or(0, |metadata| metadata.ino())
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        let _ = self.file.unlock();
        // SAFETY: the shadow is reached only through a live region.
        unsafe { mm::munmap(self.shadow as _, self.len) }.expect("the shadow was mapped");
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Sort {
    Device,
    Managed,
    Pinned,
    Pool(usize),
    Vmm { on_host: bool, shareable: bool },
}

/// An allocation at an address.
pub struct Region {
    pub span: Span,
    pub backing: Arc<Backing>,
    pub sort: Sort,
    pub id: usize,
    pub device: u32,
    pub imported: bool,
    pub cpu_access: bool,
    pub gpu_access: [bool; DEVICES as usize],
    pub synchronous: bool,
}

impl Region {
    pub fn is_on_device(&self) -> bool {
        matches!(self.sort, Sort::Device | Sort::Pool(_) | Sort::Vmm { on_host: false, .. })
    }

    pub fn open_to_cpu(&mut self) {
        let (flags, file) = (MapFlags::SHARED | MapFlags::FIXED, &self.backing.file);
        // SAFETY: the range is this region's part of the arena.
        unsafe { mm::mmap(self.span.start as _, self.span.len(), READ_WRITE, flags, file, 0) }
            .expect("the arena can be remapped");
        self.cpu_access = true;
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let (start, len) = (self.span.start as _, self.span.len());
        // SAFETY: the range is this region's part of the arena.
        unsafe { mm::mmap_anonymous(start, len, ProtFlags::empty(), HOLE | MapFlags::FIXED) }
            .expect("the arena can be remapped");
    }
}

/// What an IPC handle holds.
#[repr(C)]
#[derive(Default)]
pub struct Handle {
    pub process: u64,
    pub descriptor: u64,
    pub inode: u64,
    pub reserved: [u64; 5],
}

impl Handle {
    /// Writes to a C handle, which is plain bytes and so need not be aligned.
    pub fn store(self, output: *mut Handle) {
        // SAFETY: the C caller passes 64 writable bytes.
        unsafe { output.write_unaligned(self) }
    }

    pub fn load(input: *const Handle) -> Handle {
        // SAFETY: the C caller passes 64 readable bytes.
        unsafe { input.read_unaligned() }
    }
}

/// The address space. Each map is keyed by start address.
pub struct Memory {
    pub arena: Span,
    pub reservations: BTreeMap<usize, usize>,
    pub regions: BTreeMap<usize, Region>,
    pub page_locks: BTreeMap<usize, Span>,
}

impl Default for Memory {
    fn default() -> Memory {
        // SAFETY: the kernel picks the address.
        let start =
            unsafe { mm::mmap_anonymous(0 as _, CAPACITY + GRANULE, ProtFlags::empty(), HOLE) };
        let start = (start.expect("there is address space") as usize).next_multiple_of(GRANULE);
        let (reservations, regions, page_locks) = Default::default();
        Memory { arena: start..start + CAPACITY, reservations, regions, page_locks }
    }
}

impl Memory {
    /// Takes the lowest free addresses.
    pub fn reserve(&mut self, len: usize) -> Result<usize> {
        require((1..=CAPACITY).contains(&len))?;
        let (len, mut start) = (len.next_multiple_of(GRANULE), self.arena.start);
        for (&taken, &taken_len) in &self.reservations {
            if taken - start >= len {
                break;
            }
            start = taken + taken_len;
        }
        require(start + len <= self.arena.end).or(Err(OUT_OF_MEMORY))?;
        self.reservations.insert(start, len);
        Ok(start)
    }

    pub fn at(&mut self, address: usize) -> Result<&mut Region> {
        let region = self.regions.range_mut(..=address).next_back().map(|(_, region)| region);
        region.filter(|region| region.span.contains(&address)).ok_or(INVALID_VALUE)
    }

    pub fn is_page_locked(&self, address: usize) -> bool {
        self.page_locks.values().any(|span| span.contains(&address))
    }

    pub fn free_bytes(&self) -> usize {
        CAPACITY - self.reservations.values().sum::<usize>()
    }
}
