//! Pinned host memory through which GPU buffers are staged.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use range_alloc::RangeAllocator;
use slab::Slab;
use weft_hmem::{Copier, Pinned};
use weft_os::Mapping;

use crate::Cause;
use crate::link::TransferId;
use crate::settings::Settings;

/// Host memory to stage through. It is pinned when a GPU first copies to or from it.
pub struct Arena {
    /// First, so that it is unpinned before it is unmapped. `None` if it could not be pinned.
    pub(crate) pinned: OnceLock<Option<Pinned>>,
    pub(crate) memory: Mapping,
}

pub struct Staging {
    /// First, so that it has waited for its copies before their memory goes.
    pub copier: Copier,
    /// This endpoint's own arena, and what is free of it.
    pub(crate) pool: Option<(Arc<Arena>, RangeAllocator<usize>)>,
    /// Zero once it is clear that there will be no other pool.
    pub(crate) pool_size: usize,
    pub blocks: Slab<Block>,
    /// The pinned arenas, kept until unpinning them would not block.
    pub(crate) pinned: Vec<Arc<Arena>>,
    /// Bytes of GPU memory fetched from peers since any was offered to one.
    pub inflow: usize,
    /// Bytes that went into or out of transports' arenas.
    pub shared_bytes: u64,
    /// If false, peers and network cards get all GPU memory by staging.
    pub peer_to_peer: bool,
}

pub struct Block {
    pub(crate) transfer: TransferId,
    pub(crate) memory: BlockMemory,
    pub(crate) len: usize,
    /// Copies still queued.
    pub(crate) copies: u32,
    pub(crate) outcome: Result<(), Cause>,
    /// Whether a `Staged` refers to it.
    pub(crate) wanted: bool,
}

pub enum BlockMemory {
    Pooled(Arc<Arena>, Range<usize>),
    /// From this offset in a transport's arena.
    Lent(Arc<Arena>, usize),
    /// For when the pool has no room. Copies then wait, so that a full pool stalls nobody.
    Pageable(Vec<u8>),
}

impl Arena {
    /// An arena of `memory`, all of it.
    pub fn new(memory: Mapping) -> Arc<Self> {
        Arc::new(Self { pinned: OnceLock::new(), memory })
    }
}

impl Block {
    pub fn new(transfer: TransferId, memory: BlockMemory, len: usize, wanted: bool) -> Self {
        Self { transfer, memory, len, copies: 0, outcome: Ok(()), wanted }
    }

    pub fn arena(&self) -> Option<(&Arc<Arena>, usize)> {
        match &self.memory {
            BlockMemory::Pooled(arena, range) => Some((arena, range.start)),
            BlockMemory::Lent(arena, start) => Some((arena, *start)),
            BlockMemory::Pageable(_) => None,
        }
    }

    pub fn start(&mut self) -> *mut u8 {
        if let BlockMemory::Pageable(bytes) = &mut self.memory {
            return bytes.as_mut_ptr();
        }
        let (arena, start) = self.arena().expect("any other block is in an arena");
        assert!(start.saturating_add(self.len) <= arena.memory.size());
        arena.memory.as_ptr().wrapping_add(start)
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the range is mapped and is this block's alone. A peer that writes to a shared
        // arena out of turn garbles only its own traffic, since nothing interprets these bytes.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl Staging {
    pub fn new(settings: &Settings, gpu_calls: bool, peer_to_peer: bool) -> Self {
        let mut copier = Copier::new(&settings.hmem());
        if !gpu_calls {
            copier.forbid_gpu_calls();
        }
        let pool_size = if gpu_calls { settings.gpu_staging } else { 0 };
        Self {
            copier,
            pool: None,
            pool_size,
            blocks: Slab::new(),
            pinned: Vec::new(),
            inflow: 0,
            shared_bytes: 0,
            peer_to_peer: peer_to_peer && settings.peer_to_peer,
        }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.copier.is_idle()
    }

    pub fn counters(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.copier.counters().chain([("bytes_shared_staging", self.shared_bytes)])
    }

    /// This many queued copies of the block with `key` have ended. Returns the block's transfer.
    pub fn end_copies(&mut self, key: usize, count: u32, outcome: Result<(), Cause>) -> TransferId {
        let block = &mut self.blocks[key];
        block.outcome = block.outcome.and(outcome);
        block.copies -= count;
        let transfer = block.transfer;
        self.free_if_unused(key);
        transfer
    }

    pub fn free_if_unused(&mut self, key: usize) {
        if let Block { wanted: false, copies: 0, .. } = self.blocks[key]
            && let (BlockMemory::Pooled(_, range), Some((_, free))) =
                (self.blocks.remove(key).memory, &mut self.pool)
        {
            free.free_range(range);
        }
    }

    /// Unpins the arenas that nobody uses, if that does not block. True if any such is left.
    pub fn release_arenas(&mut self) -> bool {
        let is_unused = |arena: &Arc<Arena>| Arc::strong_count(arena) == 1;
        let would_block = |arena: &Arena| matches!(arena.pinned.get(), Some(Some(pinned)) if pinned.would_block());
        let mut is_blocked = false;
        self.pinned.retain(|arena| {
            is_blocked = is_blocked || (is_unused(arena) && would_block(arena));
            is_blocked || !is_unused(arena)
        });
        self.pinned.iter().any(is_unused)
    }
}
