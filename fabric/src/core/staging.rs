//! Carries GPU buffers through pinned host memory, without waiting for the copies.
#![allow(unsafe_code)]

use std::sync::Arc;

use range_alloc::RangeAllocator;
use smallvec::SmallVec;
use weft_hmem::{Copied, Direction, Registration};
use weft_os::Mapping;

use super::Core;
use super::transfer::device_failure;
use crate::context::staging::{Arena, Block, BlockMemory, Staging};
use crate::link::{Progress, TransferId};
use crate::{Cause, Iov};

/// Blocks start at multiples of this, which copy engines like.
const ALIGNMENT: usize = 256;

/// A copy's context is the key of its block, or this plus its transfer's id if it has no block.
pub(super) const WITHOUT_BLOCK: u64 = 1 << 63;

/// Bytes on their way into or out of GPU memory. Hand it back with [`Core::unstage`].
#[derive(Debug)]
#[must_use]
pub struct Staged(usize);

impl Core<'_> {
    /// Starts bringing up to `len` bytes from `offset` to the host, as far as they are GPU memory.
    /// Returns how many it will be.
    pub fn stage(&mut self, id: TransferId, offset: usize, len: usize) -> (Staged, usize) {
        let len = self.buffer(id).device_len(offset, len);
        let key = self.open_block(id, len, true);
        self.copy_block(key, offset, Direction::FromDevice, false);
        (Staged(key), len)
    }

    /// Starts a copy between `len` bytes at `offset`, in memory of any kind, and `arena` from `at`.
    /// What does not fit the buffer is left out.
    pub fn stage_through(
        &mut self,
        id: TransferId,
        direction: Direction,
        (offset, len): (usize, usize),
        (arena, at): (&Arc<Arena>, usize),
    ) -> Staged {
        self.endpoint.staging.shared_bytes += len as u64;
        let block = Block::new(id, BlockMemory::Lent(arena.clone(), at), len, true);
        let key = self.endpoint.staging.blocks.insert(block);
        self.copy_block(key, offset, direction, false);
        Staged(key)
    }

    /// The staged bytes, or `None` while they are on their way.
    pub fn staged(&mut self, staged: &Staged) -> Option<Result<&[u8], Cause>> {
        let block = &mut self.endpoint.staging.blocks[staged.0];
        (block.copies == 0).then(|| block.outcome.map(|()| &*block.bytes()))
    }

    /// Frees the staged bytes, whether or not they have arrived.
    pub fn unstage(&mut self, staged: Staged) {
        self.endpoint.staging.blocks[staged.0].wanted = false;
        self.endpoint.staging.free_if_unused(staged.0);
    }

    /// [`Core::fill`] for `len` bytes of GPU memory.
    pub(crate) fn fill_device(
        &mut self,
        id: TransferId,
        offset: usize,
        len: usize,
        write: impl FnOnce(&mut [u8]) -> usize,
    ) -> usize {
        let key = self.open_block(id, len, false);
        let block = &mut self.endpoint.staging.blocks[key];
        let written = write(block.bytes()).min(len);
        block.len = written;
        // A socket hands over a long transfer in pieces that are too short for a batch each.
        let transfer = self.transfer(id);
        let is_last = transfer.finished || offset + written >= transfer.expected_len();
        self.copy_block(key, offset, Direction::ToDevice, !is_last);
        written
    }

    fn open_block(&mut self, transfer: TransferId, len: usize, wanted: bool) -> usize {
        if self.endpoint.staging.pool_size > 0 {
            self.open_pool();
        }
        let staging = &mut self.endpoint.staging;
        let size = len.max(1).next_multiple_of(ALIGNMENT);
        let pooled = staging.pool.as_mut().and_then(|(arena, free)| {
            Some(BlockMemory::Pooled(arena.clone(), free.allocate_range(size).ok()?))
        });
        let memory = pooled.unwrap_or_else(|| BlockMemory::Pageable(vec![0; len]));
        staging.blocks.insert(Block::new(transfer, memory, len, wanted))
    }

    #[cold]
    fn open_pool(&mut self) {
        let staging = &mut self.endpoint.staging;
        let size = std::mem::take(&mut staging.pool_size);
        match Mapping::private(size) {
            Ok(memory) => staging.pool = Some((Arena::new(memory), RangeAllocator::new(0..size))),
            Err(error) => self.fell_back("fallback_pageable_staging", error),
        }
    }

    #[cold]
    fn pin(&mut self, arena: Arc<Arena>, near: &Registration) {
        let staging = &mut self.endpoint.staging;
        // SAFETY: the arena keeps the mapping for longer than the pin.
        let pinned =
            unsafe { staging.copier.pin(near, arena.memory.as_ptr(), arena.memory.size()) };
        match &pinned {
            Ok(_) => staging.pinned.push(arena.clone()),
            Err(weft_hmem::Error::Forbidden) => {}
            Err(error) => self.fell_back("fallback_pageable_staging", error),
        }
        arena.pinned.get_or_init(|| pinned.ok());
    }

    /// The pieces of a block make one batch, with those of the blocks that follow if there are `more`.
    fn copy_block(&mut self, key: usize, offset: usize, direction: Direction, more: bool) {
        let Block { transfer: id, len, .. } = self.endpoint.staging.blocks[key];
        let mut done = 0;
        let iovs: SmallVec<[Iov; 2]> = self.buffer(id).iovs(offset, len).collect();
        let (is_scattered, expected_more) = (iovs.len() > 1, self.copier().expect_more(true));
        self.copier().expect_more(expected_more || more || is_scattered);
        for Iov { address, len: part, device } in iovs {
            let arena = self.endpoint.staging.blocks[key].arena().map(|(arena, _)| arena);
            let device = device.filter(|_| arena.is_some());
            if let Some((arena, near)) = arena.zip(device.as_ref())
                && arena.pinned.get().is_none()
            {
                self.pin(arena.clone(), near);
            }
            let Staging { copier, blocks, .. } = &mut self.endpoint.staging;
            let host = blocks[key].start().wrapping_add(done);
            let buffer = &self.endpoint.transfers[id.index()].buffer;
            // SAFETY: the part lies within the block and the piece. A block is not freed, and no
            // operation completes, under a queued copy.
            let copied = unsafe {
                match device {
                    Some(memory) => {
                        copier.copy(&memory, direction, address, host, part, key as u64)
                    }
                    None => {
                        let host = std::slice::from_raw_parts_mut(host, part);
                        let copied = buffer.copy_now(copier, direction, offset + done, host);
                        copied.map(|()| Copied::Done)
                    }
                }
            };
            self.note_copy(key, copied);
            done += part;
        }
        self.copier().expect_more(expected_more);
        if is_scattered && !(expected_more || more) {
            self.copier().flush();
        }
        self.endpoint.staging.free_if_unused(key);
    }

    /// Notes how far a copy of the block with `key` has got.
    fn note_copy(&mut self, key: usize, copied: Result<Copied, weft_hmem::Error>) {
        let block = &mut self.endpoint.staging.blocks[key];
        let transfer = &mut self.endpoint.transfers[block.transfer.index()];
        match copied.map_err(device_failure) {
            Ok(Copied::Done) => {}
            Ok(Copied::Queued) => {
                block.copies += 1;
                transfer.copies += 1;
            }
            Err(cause) => {
                block.outcome = Err(cause);
                transfer.set_error(cause);
            }
        }
    }

    #[inline]
    pub(crate) fn poll_copies(&mut self) -> Progress {
        if self.endpoint.staging.is_idle() { Progress::empty() } else { self.collect_copies(false) }
    }

    pub(crate) fn drain_copies(&mut self) {
        self.collect_copies(true);
    }

    #[inline(never)]
    fn collect_copies(&mut self, wait: bool) -> Progress {
        // The copies of one context mostly end together. Each run of them has a length and an outcome.
        let mut ended = SmallVec::<[(u64, u32, Result<(), Cause>); 8]>::new();
        let copier = &mut self.endpoint.staging.copier;
        let note = |context, result: Result<(), weft_hmem::Error>| match ended.last_mut() {
            Some((last, count, _)) if *last == context && result.is_ok() => *count += 1,
            _ => ended.push((context, 1, result.map_err(device_failure))),
        };
        if wait {
            copier.drain(note)
        } else {
            copier.poll(note)
        };
        let progress = if ended.is_empty() { Progress::empty() } else { Progress::WORKED };
        for (context, count, outcome) in ended {
            let id = match context.checked_sub(WITHOUT_BLOCK) {
                Some(index) => TransferId::new(index as usize),
                None => self.endpoint.staging.end_copies(context as usize, count, outcome),
            };
            let transfer = self.transfer(id);
            transfer.outcome = transfer.outcome.and(outcome);
            transfer.copies -= count;
            self.complete_if_done(id);
        }
        progress
    }
}
