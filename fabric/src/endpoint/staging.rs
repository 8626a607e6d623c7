//! Carries GPU buffers through pinned host memory, without waiting for the copies.
#![allow(unsafe_code)]

use std::ops::Range;

use range_alloc::RangeAllocator;
use slab::Slab;
use smallvec::SmallVec;
use weft_hmem::{Copied, Copier, Direction, Pinned};

use super::transfer::device_failure;
use super::{Core, TransferId};
use crate::Cause;
use crate::os::Mapping;
use crate::settings::Settings;
use crate::transport::Progress;

/// Blocks start at multiples of this, which copy engines like.
const ALIGNMENT: usize = 256;

/// Bytes on their way out of GPU memory. Hand it back with [`Core::unstage`].
#[derive(Debug)]
#[must_use]
pub struct Staged(usize);

pub(super) struct Staging {
    /// First, so that it has waited for its copies before the pool goes.
    pub copier: Copier,
    pool: Option<Pool>,
    /// Zero once it is clear that there will be no pool.
    pool_size: usize,
    /// Each block's key is the ticket of its copy.
    blocks: Slab<Block>,
}

struct Pool {
    _pinned: Pinned,
    memory: Mapping,
    free: RangeAllocator<usize>,
}

struct Block {
    transfer: TransferId,
    memory: BlockMemory,
    len: usize,
    /// `None` while the copy is queued.
    outcome: Option<Result<(), Cause>>,
    /// Whether a [`Staged`] refers to it.
    wanted: bool,
}

enum BlockMemory {
    Pooled(Range<usize>),
    /// For when the pool has no room. Copies then wait, so that a full pool stalls nobody.
    Pageable(Vec<u8>),
}

impl Staging {
    pub fn new(settings: &Settings, gpu_calls: bool) -> Self {
        let mut copier = Copier::new(&settings.hmem());
        if !gpu_calls {
            copier.forbid_gpu_calls();
        }
        let pool_size = if gpu_calls { settings.gpu_staging } else { 0 };
        Self { copier, pool: None, pool_size, blocks: Slab::new() }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.copier.is_idle()
    }

    fn bytes(&mut self, key: usize) -> &mut [u8] {
        let block = &mut self.blocks[key];
        match (&mut block.memory, &self.pool) {
            // SAFETY: the range is within the pool and is this block's alone.
            (BlockMemory::Pooled(range), Some(pool)) => unsafe {
                std::slice::from_raw_parts_mut(pool.memory.as_ptr().add(range.start), block.len)
            },
            (BlockMemory::Pooled(_), None) => unreachable!("the pool outlives its blocks"),
            (BlockMemory::Pageable(bytes), _) => &mut bytes[..block.len],
        }
    }

    fn free_if_unused(&mut self, key: usize) {
        if let Block { wanted: false, outcome: Some(_), .. } = self.blocks[key]
            && let (BlockMemory::Pooled(range), Some(pool)) =
                (self.blocks.remove(key).memory, &mut self.pool)
        {
            pool.free.free_range(range);
        }
    }
}

impl Core<'_> {
    /// Starts bringing up to `len` bytes at `offset`, which is in GPU memory, to the host.
    /// Returns how many it will be.
    pub fn stage(&mut self, id: TransferId, offset: usize, len: usize) -> (Staged, usize) {
        let len = self.buffer(id).piece_at(offset).map_or(0, |piece| piece.len.min(len));
        let key = self.open_block(id, offset, len, true);
        self.copy_block(key, offset, Direction::FromDevice);
        (Staged(key), len)
    }

    /// The staged bytes, or `None` while they are on their way.
    pub fn staged(&mut self, staged: &Staged) -> Option<Result<&[u8], Cause>> {
        let outcome = self.endpoint.staging.blocks[staged.0].outcome?;
        Some(outcome.map(|()| &*self.endpoint.staging.bytes(staged.0)))
    }

    /// Frees the staged bytes, whether or not they have arrived.
    pub fn unstage(&mut self, staged: Staged) {
        self.endpoint.staging.blocks[staged.0].wanted = false;
        self.endpoint.staging.free_if_unused(staged.0);
    }

    /// [`Core::fill`] for `len` bytes that lie within one piece of GPU memory.
    pub(super) fn fill_device(
        &mut self,
        id: TransferId,
        offset: usize,
        len: usize,
        write: impl FnOnce(&mut [u8]) -> usize,
    ) -> usize {
        let key = self.open_block(id, offset, len, false);
        let written = write(self.endpoint.staging.bytes(key)).min(len);
        self.endpoint.staging.blocks[key].len = written;
        self.copy_block(key, offset, Direction::ToDevice);
        written
    }

    fn open_block(
        &mut self,
        transfer: TransferId,
        offset: usize,
        len: usize,
        wanted: bool,
    ) -> usize {
        if self.endpoint.staging.pool.is_none() && self.endpoint.staging.pool_size > 0 {
            self.open_pool(transfer, offset);
        }
        let staging = &mut self.endpoint.staging;
        let size = len.max(1).next_multiple_of(ALIGNMENT);
        let range = staging.pool.as_mut().and_then(|pool| pool.free.allocate_range(size).ok());
        let memory = range.map_or_else(|| BlockMemory::Pageable(vec![0; len]), BlockMemory::Pooled);
        staging.blocks.insert(Block { transfer, memory, len, outcome: None, wanted })
    }

    #[cold]
    fn open_pool(&mut self, transfer: TransferId, offset: usize) {
        let Some(near) = self.buffer(transfer).piece_at(offset).and_then(|p| p.device) else {
            return;
        };
        let Staging { copier, pool, pool_size, .. } = &mut self.endpoint.staging;
        let size = std::mem::take(pool_size);
        let opened = Mapping::private(size).map_err(crate::Error::from).and_then(|memory| {
            // SAFETY: the pool keeps the mapping for longer than the pin.
            let pinned = unsafe { copier.pin(&near, memory.as_ptr(), size) }?;
            Ok(Pool { _pinned: pinned, memory, free: RangeAllocator::new(0..size) })
        });
        match opened {
            Ok(opened) => *pool = Some(opened),
            Err(error) => self.fell_back("fallback_pageable_staging", error),
        }
    }

    fn copy_block(&mut self, key: usize, offset: usize, direction: Direction) {
        let staging = &mut self.endpoint.staging;
        let bytes = staging.bytes(key);
        let host = (bytes.as_mut_ptr(), bytes.len());
        let Staging { copier, blocks, .. } = staging;
        let block = &mut blocks[key];
        let transfer = &mut self.endpoint.transfers[block.transfer.index()];
        let copied = match &mut block.memory {
            _ if block.len == 0 => Ok(Copied::Done),
            // SAFETY: a block is not freed until its copy has an outcome.
            BlockMemory::Pooled(_) => unsafe {
                transfer.buffer.copy_later(copier, direction, offset, host, key as u64)
            },
            BlockMemory::Pageable(bytes) => {
                let bytes = &mut bytes[..block.len];
                transfer.buffer.copy_now(copier, direction, offset, bytes).map(|()| Copied::Done)
            }
        };
        match copied {
            Ok(Copied::Queued) => transfer.copies += 1,
            Ok(Copied::Done) => self.record_copy(key, Ok(())),
            Err(error) => self.record_copy(key, Err(error)),
        }
    }

    fn record_copy(&mut self, key: usize, result: Result<(), weft_hmem::Error>) {
        let block = &mut self.endpoint.staging.blocks[key];
        let outcome = *block.outcome.insert(result.map_err(device_failure));
        if let Err(cause) = outcome {
            self.endpoint.transfers[block.transfer.index()].spoil(cause);
        }
        self.endpoint.staging.free_if_unused(key);
    }

    #[inline]
    pub(super) fn poll_copies(&mut self) -> Progress {
        if self.endpoint.staging.is_idle() { Progress::empty() } else { self.collect_copies(false) }
    }

    pub(super) fn drain_copies(&mut self) {
        self.collect_copies(true);
    }

    #[inline(never)]
    fn collect_copies(&mut self, wait: bool) -> Progress {
        let mut ended = SmallVec::<[_; 8]>::new();
        let copier = &mut self.endpoint.staging.copier;
        let note = |ticket, result| ended.push((ticket as usize, result));
        if wait {
            copier.drain(note)
        } else {
            copier.poll(note)
        };
        let progress = if ended.is_empty() { Progress::empty() } else { Progress::WORKED };
        for (key, result) in ended {
            let id = self.endpoint.staging.blocks[key].transfer;
            self.record_copy(key, result);
            self.transfer(id).copies -= 1;
            self.complete_if_done(id);
        }
        progress
    }
}
