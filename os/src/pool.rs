//! Values that stay where they are, reached through keys that point straight at them.
//!
//! A pool is to its keys what a slab is to its indices, with two differences. A key stays valid
//! when its pool is merged into another, and it never comes to stand for another value.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The pool of a value that has been removed.
const NO_POOL: u64 = 0;

/// Owns values. Whoever borrows the pool borrows them all.
pub struct Pool<X> {
    /// No other pool ever has it.
    id: u64,
    slots: Vec<Arc<Slot<X>>>,
}

/// Names a value of a [`Pool`].
pub struct Key<X>(Arc<Slot<X>>);

/// Tells a [`Key`] from the others that exist at the same time, without keeping it alive.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct KeyId(usize);

impl KeyId {
    /// That of no key.
    pub const NONE: Self = Self(0);
}

/// Aligned, so that threads on different pools share no cache line.
#[repr(C, align(128))]
struct Slot<X> {
    /// Changes only while that pool is borrowed mutably, so a pool that finds its own id here has
    /// the value to itself.
    pool: AtomicU64,
    value: UnsafeCell<ManuallyDrop<X>>,
}

// SAFETY: a value is only reached through a mutable borrow of its one pool.
unsafe impl<X: Send> Sync for Slot<X> {}

impl<X> Default for Pool<X> {
    fn default() -> Self {
        static IDS: AtomicU64 = AtomicU64::new(NO_POOL + 1);
        Self { id: IDS.fetch_add(1, Relaxed), slots: Vec::new() }
    }
}

impl<X> Pool<X> {
    /// Adds a value.
    pub fn insert(&mut self, value: X) -> Key<X> {
        let value = UnsafeCell::new(ManuallyDrop::new(value));
        Key(self.slots.push_mut(Arc::new(Slot { pool: AtomicU64::new(self.id), value })).clone())
    }

    /// The value of `key`, if it is in this pool.
    #[inline(always)]
    pub fn get_mut(&mut self, key: &Key<X>) -> Option<&mut X> {
        // SAFETY: the value is this pool's, and stays so for as long as the pool is borrowed.
        (key.0.pool.load(Relaxed) == self.id).then(|| unsafe { &mut **key.0.value.get() })
    }

    /// Takes the value of `key` out, if it is in this pool.
    pub fn remove(&mut self, key: &Key<X>) -> Option<X> {
        let position = self.slots.iter().rposition(|slot| Arc::ptr_eq(slot, &key.0))?;
        Some(self.take(position))
    }

    /// Takes over the values of `other`, whose keys now work on this pool.
    pub fn merge(&mut self, mut other: Self) {
        other.slots.iter().for_each(|slot| slot.pool.store(self.id, Relaxed));
        self.slots.append(&mut other.slots);
    }

    /// Whether there is no value.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// The first value.
    #[inline(always)]
    pub fn first_mut(&mut self) -> Option<&mut X> {
        self.iter_mut().next()
    }

    /// Every value.
    #[inline(always)]
    pub fn iter_mut(&mut self) -> impl ExactSizeIterator<Item = &mut X> {
        // SAFETY: each slot is listed once, and its value is this pool's.
        self.slots.iter().map(|slot| unsafe { &mut **slot.value.get() })
    }

    fn take(&mut self, position: usize) -> X {
        let slot = self.slots.remove(position);
        slot.pool.store(NO_POOL, Relaxed);
        // SAFETY: the value was this pool's, and no pool will reach it again.
        unsafe { ManuallyDrop::take(&mut *slot.value.get()) }
    }
}

impl<X> Drop for Pool<X> {
    fn drop(&mut self) {
        (0..self.slots.len()).rev().for_each(|position| drop(self.take(position)));
    }
}

impl<X> Key<X> {
    /// The same for all clones of the key.
    #[inline(always)]
    pub fn id(&self) -> KeyId {
        KeyId(Arc::as_ptr(&self.0).addr())
    }
}

impl<X> Clone for Key<X> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<X> PartialEq for Key<X> {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_works_only_on_the_pool_that_has_its_value() {
        let (mut first, mut second) = (Pool::default(), Pool::default());
        let (one, two) = (first.insert(1), second.insert(2));
        assert_eq!((first.get_mut(&two), second.remove(&one)), (None, None));
        first.merge(second);
        assert_eq!(first.get_mut(&two), Some(&mut 2));
        assert_eq!(first.remove(&one), Some(1));
        first.insert(3);
        assert_eq!(first.get_mut(&one), None);
    }

    #[test]
    fn values_go_with_their_pool_although_keys_remain() {
        let (value, mut pool) = (Arc::new(()), Pool::default());
        let _key = pool.insert(value.clone());
        drop(pool);
        assert_eq!(Arc::strong_count(&value), 1);
    }
}
