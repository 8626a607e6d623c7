//! Allocating, freeing, sharing and page-locking memory.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::sync::Arc;

use crate::machine::Machine;
use crate::memory::{Backing, Handle, Region, Sort, overlap};
use crate::status::{INVALID_CONTEXT, INVALID_VALUE, OUT_OF_MEMORY, Result, require};

impl Machine {
    pub fn place(
        &mut self,
        start: usize,
        backing: Arc<Backing>,
        sort: Sort,
        device: u32,
    ) -> &mut Region {
        let region = Region {
            span: start..start + backing.len,
            backing,
            sort,
            id: self.new_id(),
            device,
            imported: false,
            cpu_access: false,
            gpu_access: std::array::from_fn(|other| match sort {
                Sort::Vmm { .. } => false,
                Sort::Pool(_) => other == device as usize,
                _ => true,
            }),
            synchronous: false,
        };
        self.memory.regions.entry(start).or_insert(region)
    }

    pub fn allocate(&mut self, sort: Sort, len: usize, device: u32) -> Result<usize> {
        let backing = Backing::create(len)?;
        let start = self.memory.reserve(len)?;
        let region = self.place(start, backing, sort, device);
        if !region.is_on_device() {
            region.open_to_cpu();
        }
        Ok(start)
    }

    /// Takes a region out of the address space, reporting whatever still uses it.
    pub fn displace(&mut self, start: usize) -> Result<Region> {
        let region = self.memory.regions.remove(&start).ok_or(INVALID_VALUE)?;
        if self.is_being_copied(&region.span) {
            self.report("misuse", "memory was freed or unmapped under a queued copy");
        }
        if self.gdrcopy_pins.values().any(|(span, _)| overlap(span, &region.span)) {
            self.report("misuse", "memory was freed while gdrcopy had it pinned");
        }
        Ok(region)
    }

    /// Frees an allocation, or closes an import, of a sort that `fits` the call.
    pub fn free(&mut self, start: usize, fits: impl Fn(&Region) -> bool) -> Result {
        let fitting = self.memory.regions.get(&start).is_some_and(fits);
        self.insist(fitting, "freed what this call cannot free")?;
        let region = self.displace(start)?;
        self.memory.reservations.remove(&start);
        if !region.imported && region.backing.file.try_lock().is_err() {
            self.report("free-while-imported", "another process still maps the allocation");
        }
        Ok(())
    }

    pub fn export(&mut self, start: usize, fits: impl Fn(Sort) -> bool) -> Result<Handle> {
        let region = self.memory.at(start)?;
        require(region.span.start == start && !region.imported && fits(region.sort))?;
        Ok(Handle {
            process: std::process::id().into(),
            descriptor: region.backing.file.as_raw_fd() as u64,
            inode: region.backing.inode(),
            ..Handle::default()
        })
    }

    /// Maps another process's allocation, holding a lock that its owner can see.
    pub fn import(&mut self, handle: &Handle, sort: Sort, device: u32) -> Result<usize> {
        require(handle.process != u64::from(std::process::id())).or(Err(INVALID_CONTEXT))?;
        let backing =
            Backing::reopen(&format!("/proc/{}/fd/{}", handle.process, handle.descriptor))?;
        require(backing.inode() == handle.inode && backing.file.try_lock_shared().is_ok())?;
        let start = self.memory.reserve(backing.len)?;
        self.place(start, backing, sort, device).imported = true;
        Ok(start)
    }

    /// A descriptor that stands for a dma-buf of whole pages of GPU memory. Mapping it gives the
    /// bytes from the start of their allocation, and its file offset says where the pages begin.
    pub fn dma_buf(&mut self, start: usize, len: usize) -> Result<i32> {
        const PAGE: usize = 4096;
        let region = self.memory.at(start)?;
        let is_whole = start.is_multiple_of(PAGE) && len.is_multiple_of(PAGE) && len > 0;
        require(is_whole && region.is_on_device())?;
        require(start + len <= region.span.end.next_multiple_of(PAGE))?;
        let link = format!("/proc/self/fd/{}", region.backing.file.as_raw_fd());
        let mut file = File::options().read(true).write(true).open(link).or(Err(OUT_OF_MEMORY))?;
        file.seek(SeekFrom::Start((start - region.span.start) as u64)).or(Err(INVALID_VALUE))?;
        Ok(file.into_raw_fd())
    }

    pub fn lock_pages(&mut self, start: usize, len: usize) -> Result {
        const ALREADY_REGISTERED: i32 = 712;
        let span = start..start + len;
        require(len > 0 && !overlap(&span, &self.memory.arena))?;
        if self.memory.page_locks.values().any(|locked| overlap(locked, &span)) {
            return Err(ALREADY_REGISTERED);
        }
        self.memory.page_locks.insert(start, span);
        Ok(())
    }

    pub fn unlock_pages(&mut self, start: usize) -> Result {
        let span = self.memory.page_locks.remove(&start);
        let is_idle = span.is_some_and(|span| !self.is_being_copied(&span));
        self.insist(is_idle, "unlocked pages that were not locked, or that a queued copy uses")
    }
}
