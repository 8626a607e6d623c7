//! The layout of the shared memory through which GPU buffers are staged.

/// An arena is cut into this many slots of this size.
pub const SLOTS: usize = u64::BITS as usize;
pub const SLOT: usize = 64 << 10;

/// A bit for each slot that `len` bytes from the start of `first` get, if they fit the arena.
pub fn slots_of(first: usize, len: usize) -> Option<u64> {
    let count = len.div_ceil(SLOT);
    (count > 0 && count <= SLOTS.saturating_sub(first))
        .then(|| u64::MAX >> (SLOTS - count) << first)
}
