//! Packets that stay where a card has put them.
#![allow(unsafe_code)]

use std::ops::Deref;
use std::sync::Arc;

use weft_os::Mapping;

/// The buffer for one packet. A card may use it only while no [`Lent`] has it.
#[derive(Debug)]
pub struct Slot {
    memory: Arc<Mapping>,
    offset: usize,
    len: usize,
}

impl Slot {
    /// Cuts `memory` into slots of `len` bytes.
    pub fn all(memory: Mapping, len: usize) -> Vec<Arc<Self>> {
        let (count, memory) = (memory.size() / len, Arc::new(memory));
        let slot = |index| Arc::new(Self { memory: memory.clone(), offset: index * len, len });
        (0..count).map(slot).collect()
    }

    pub fn address(&self) -> usize {
        self.memory.as_ptr().expose_provenance() + self.offset
    }

    /// # Safety
    ///
    /// The card must not be writing to the slot.
    pub unsafe fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the range is within the mapping, and no other slot has it.
        unsafe { std::slice::from_raw_parts_mut(self.memory.as_ptr().add(self.offset), self.len) }
    }
}

/// A packet in the slot in which it arrived.
#[derive(Clone, Debug)]
pub struct Lent {
    slot: Arc<Slot>,
    len: usize,
}

impl Lent {
    /// # Safety
    ///
    /// The card must not write to the slot while it has another reference than this one.
    pub unsafe fn new(slot: Arc<Slot>, len: usize) -> Self {
        Self { len: len.min(slot.len), slot }
    }
}

impl Deref for Lent {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let Slot { memory, offset, .. } = &*self.slot;
        // SAFETY: the range is within the slot, which nobody writes to while it is lent.
        unsafe { std::slice::from_raw_parts(memory.as_ptr().add(*offset), self.len) }
    }
}
