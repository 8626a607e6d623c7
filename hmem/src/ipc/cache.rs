//! Peers' allocations that stay mapped, since mapping one costs hundreds of microseconds.

use std::sync::Arc;

use foldhash::HashMap;

use crate::context::Context;
use crate::driver::{Mapped, Place, Route};
use crate::error::carry_on;
use crate::span::Span;

/// A peer's allocation, mapped until the cache, every import and every queued copy let go of it.
#[derive(Debug)]
pub(crate) struct Mapping {
    pub context: Arc<Context>,
    pub route: Route,
    pub mapped: Mapped,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: a queued copy would hold a reference.
        carry_on(self.context.with(|driver| unsafe { driver.close(self.route, self.mapped) }));
    }
}

/// Addresses are reused, so they are no part of a key.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub peer: u64,
    pub allocation: u64,
    /// Where it is mapped here.
    pub place: Place,
}

struct Entry {
    mapping: Arc<Mapping>,
    /// The allocation's addresses in its own process.
    origin: Span,
    last_use: u64,
}

pub(super) struct Cache {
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
        entry.last_use = self.clock;
        Some(entry.mapping.clone())
    }

    /// Keeps `mapping` if it fits the limit, at the cost of those least recently used.
    pub fn insert(&mut self, key: Key, origin: Span, mapping: Arc<Mapping>) {
        let Some(room) = self.limit.checked_sub(mapping.mapped.span.len) else { return };
        let mut bytes = self.bytes();
        while bytes > room {
            let oldest = self.entries.iter().min_by_key(|(_, entry)| entry.last_use);
            let oldest = oldest.map(|(key, _)| *key);
            let Some(entry) = oldest.and_then(|key| self.entries.remove(&key)) else { break };
            bytes -= entry.mapping.mapped.span.len;
        }
        self.clock += 1;
        self.entries.insert(key, Entry { mapping, origin, last_use: self.clock });
    }

    /// Drops the entries that `unwanted` picks by key and origin, and says if there were any.
    pub fn remove(&mut self, unwanted: impl Fn(&Key, Span) -> bool) -> bool {
        let before = self.entries.len();
        self.entries.retain(|key, entry| !unwanted(key, entry.origin));
        self.entries.len() < before
    }

    pub fn bytes(&self) -> usize {
        self.entries.values().map(|entry| entry.mapping.mapped.span.len).sum()
    }
}
