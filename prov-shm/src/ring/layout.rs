//! How frames lie in a ring, and what a ring needs of its memory.

use std::ops::Range;
use std::sync::atomic::Ordering;

use weft_os::RawBytes;

/// The size of a cache line.
pub const LINE: usize = 64;

/// The sequence word and the frame's two words.
pub const HEADER: usize = 24;

/// The longest payload of a frame that takes one line.
pub const LINE_PAYLOAD: usize = LINE - HEADER;

const _: () = assert!(LINE_PAYLOAD == weft_fabric::SMALL_MESSAGE);

/// The descriptor of a jump, whose first word is the offset of the next frame. Its length fits no
/// ring, so the consumer's bounds check catches jumps too.
pub const JUMP: u32 = u32::MAX;

/// The whole lines that a frame takes up.
#[inline(always)]
pub fn footprint(payload_len: usize) -> usize {
    if payload_len <= LINE_PAYLOAD { LINE } else { (HEADER + payload_len).next_multiple_of(LINE) }
}

#[inline(always)]
pub fn sequence_word(sequence: u32, descriptor: u32) -> u64 {
    u64::from(descriptor) << 32 | u64::from(sequence)
}

/// The memory of one ring.
///
/// Each side works with addresses in its own process, and tells the other offsets from
/// [`Self::base`]. The ring passes only addresses from `START` to `MAX_END`, except to prefetch.
pub trait Memory {
    /// The offset of the first line.
    const START: usize;
    /// Where a new or trimmed ring ends. Up to here there are always pages.
    const MIN_END: usize;
    /// Where a fully grown ring ends.
    const MAX_END: usize;

    fn base(&self) -> usize;

    fn load(&self, address: usize, ordering: Ordering) -> u64;
    fn store(&self, address: usize, word: u64, ordering: Ordering);
    fn write(&self, address: usize, bytes: &[u8]);
    fn read<R>(&self, address: usize, len: usize, reader: impl FnOnce(RawBytes) -> R) -> R;

    /// The offset that the consumer has come to.
    fn consumed(&self, ordering: Ordering) -> usize;
    fn set_consumed(&self, offset: usize, ordering: Ordering);

    fn prefetch_for_write<const AHEAD: usize>(&self, _address: usize) {}
    fn prefetch_for_read(&self, _address: usize) {}

    /// Backs a range with pages. False if there are none.
    fn populate(&self, addresses: Range<usize>) -> bool;
    /// Gives back the pages that lie wholly within a range.
    fn discard(&self, addresses: Range<usize>);
}
