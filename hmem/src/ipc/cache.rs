//! Peers' allocations that stay mapped, since mapping one costs hundreds of microseconds.

use std::sync::Arc;

use foldhash::HashMap;

use crate::driver::Place;
use crate::mapping::Mapping;
use crate::range::AddrRange;

/// Addresses are reused, so they are no part of a key.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    pub peer: u64,
    pub allocation: u64,
    /// Where it is mapped here.
    pub place: Place,
}

struct Entry {
    mapping: Arc<Mapping>,
    /// The allocation's addresses in its own process.
    origin: AddrRange,
    last_use: u64,
    /// Whether it only waits for a moment at which it can be unmapped.
    is_retired: bool,
}

pub(crate) struct Cache {
    entries: HashMap<Key, Entry>,
    limit: usize,
    clock: u64,
}

impl Cache {
    pub fn new(limit: usize) -> Cache {
        Cache { entries: HashMap::default(), limit, clock: 0 }
    }

    pub fn get(&mut self, key: &Key) -> Option<Arc<Mapping>> {
        let entry = self.entries.get_mut(key)?;
        self.clock += 1;
        (entry.last_use, entry.is_retired) = (self.clock, false);
        Some(entry.mapping.clone())
    }

    /// Like [`Self::get`], except that an entry which is retired stays so, and is not found.
    pub fn get_kept(&mut self, key: &Key) -> Option<Arc<Mapping>> {
        self.entries.get(key).filter(|entry| !entry.is_retired)?;
        self.get(key)
    }

    /// Keeps `mapping` if it fits the limit, at the cost of those least recently used.
    /// True if that retired any.
    pub fn insert(&mut self, key: Key, origin: AddrRange, mapping: Arc<Mapping>) -> bool {
        let room = self.limit.checked_sub(mapping.mapped.range.len);
        let mut bytes = self.bytes();
        let is_crowded = room.is_some_and(|room| bytes > room);
        while room.is_some_and(|room| bytes > room) {
            let kept = self.entries.values_mut().filter(|entry| !entry.is_retired);
            let Some(oldest) = kept.min_by_key(|entry| entry.last_use) else { break };
            oldest.is_retired = true;
            bytes -= oldest.mapping.mapped.range.len;
        }
        self.clock += 1;
        let entry = Entry { mapping, origin, last_use: self.clock, is_retired: room.is_none() };
        self.entries.insert(key, entry);
        is_crowded
    }

    /// Retires the entries that `unwanted` picks by key and origin, and says if there were any.
    pub fn retire(&mut self, unwanted: impl Fn(&Key, AddrRange) -> bool) -> bool {
        let picked = self.entries.iter_mut().filter(|(key, entry)| unwanted(key, entry.origin));
        picked.map(|(_, entry)| entry.is_retired = true).count() > 0
    }

    /// Unmaps the retired entries that nothing reads. False if a running kernel was in the way.
    pub fn close_retired(&mut self) -> bool {
        let mut asked = HashMap::default();
        self.entries.retain(|key, Entry { mapping, is_retired, .. }| {
            !*is_retired
                || Arc::strong_count(mapping) > 1
                || *asked.entry(key.place).or_insert_with(|| mapping.context.is_busy() == Ok(true))
        });
        !asked.into_values().any(|is_busy| is_busy)
    }

    pub fn count(&self) -> usize {
        self.entries.len()
    }

    pub fn bytes(&self) -> usize {
        let kept = self.entries.values().filter(|entry| !entry.is_retired);
        kept.map(|entry| entry.mapping.mapped.range.len).sum()
    }
}
