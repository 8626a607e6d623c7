//! A lock that is biased to the thread that uses it, and that can be joined with another.
//!
//! While one thread takes the lock again and again, it becomes the *bias owner*, and then locks
//! with plain loads and stores. Any other thread takes a mutex and revokes the bias, which costs it
//! a barrier on all threads of the process. Threads that alternate simply use the mutex.

#![allow(unsafe_code)]

mod bias;
#[cfg(test)]
mod tests;

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering::*};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

pub use bias::LockError;
use bias::{BiasedMutex, OwnerSlot};

use crate::barrier;
use crate::fork::{forks, watch_forks};

/// A handle to a value behind a lock. Clones share the value, as do locks that were joined.
pub struct Lock<T> {
    /// `first`, or a node that it forwards to. Either way `first` keeps it alive.
    current: AtomicPtr<Node<T>>,
    first: Arc<Node<T>>,
}

/// Aligned, so that threads on different locks share no cache line.
#[repr(align(128))]
struct Node<T> {
    mutex: BiasedMutex,
    value: UnsafeCell<ManuallyDrop<T>>,
    /// Where the value has gone. It is set under the mutex, and the node is never biased again.
    forward: OnceLock<Arc<Node<T>>>,
    /// Two nodes are locked in this order, and the younger is joined into the older.
    age: u64,
    forks: u32,
}

// SAFETY: only one guard exists at a time, so the value moves between threads but is not shared.
unsafe impl<T: Send> Sync for Node<T> {}

/// Sole access to the value of a [`Lock`].
pub struct Guard<'a, T> {
    node: &'a Node<T>,
    /// `None` if the mutex is held.
    owner: Option<&'a OwnerSlot>,
    /// The thread that locked must be the one to unlock.
    _not_send: PhantomData<*mut T>,
}

/// A [`Guard`] of the bias owner, which unlocks without a branch.
pub struct BiasGuard<'a, T> {
    node: &'a Node<T>,
    owner: &'a OwnerSlot,
    _not_send: PhantomData<*mut T>,
}

impl<T> Lock<T> {
    /// An unbiased lock.
    pub fn new(value: T) -> Self {
        static AGES: AtomicU64 = AtomicU64::new(0);
        barrier::register();
        let first = Arc::new(Node {
            mutex: BiasedMutex::new(),
            value: UnsafeCell::new(ManuallyDrop::new(value)),
            forward: OnceLock::new(),
            age: AGES.fetch_add(1, Relaxed),
            forks: watch_forks(),
        });
        Self { current: AtomicPtr::new(Arc::as_ptr(&first).cast_mut()), first }
    }

    /// Locks if the calling thread is the bias owner. It makes no call and never waits.
    #[inline(always)]
    pub fn try_lock_biased(&self) -> Option<BiasGuard<'_, T>> {
        let node = self.node();
        let owner = node.mutex.try_lock_biased()?;
        Some(BiasGuard { node, owner, _not_send: PhantomData })
    }

    /// Locks, and counts towards making the calling thread the bias owner.
    #[inline(always)]
    pub fn lock(&self) -> Result<Guard<'_, T>, LockError> {
        match self.try_lock_biased() {
            Some(guard) => Ok(guard.into()),
            None => self.lock_and_count(),
        }
    }

    #[inline(never)]
    fn lock_and_count(&self) -> Result<Guard<'_, T>, LockError> {
        let guard = self.lock_mutex(None)?;
        // SAFETY: the guard holds the mutex.
        unsafe { guard.node.mutex.count_acquisition() };
        Ok(guard)
    }

    /// Locks for a thread that only visits. The bias owner gets its bias back with its next call.
    pub fn lock_unbiased(&self, deadline: Option<Instant>) -> Result<Guard<'_, T>, LockError> {
        self.try_lock_biased().map_or_else(|| self.lock_mutex(deadline), |guard| Ok(guard.into()))
    }

    /// Whether this is a forked child's copy, which may have been in use by a thread that is gone.
    pub fn is_inherited(&self) -> bool {
        self.first.forks != forks()
    }

    #[inline(always)]
    fn node(&self) -> &Node<T> {
        // SAFETY: `first` keeps it alive. Acquire: pairs with the release in `newest_node`.
        unsafe { &*self.current.load(Acquire) }
    }

    fn newest_node(&self) -> &Node<T> {
        let mut node = self.node();
        while let Some(next) = node.forward.get() {
            self.current.store(Arc::as_ptr(next).cast_mut(), Release);
            node = next;
        }
        node
    }

    fn lock_mutex(&self, deadline: Option<Instant>) -> Result<Guard<'_, T>, LockError> {
        loop {
            let guard = self.newest_node().lock_mutex(deadline)?;
            if guard.node.forward.get().is_none() {
                return Ok(guard);
            }
        }
    }

    fn newest_arc(&self) -> &Arc<Node<T>> {
        let nodes = std::iter::successors(Some(&self.first), |node| node.forward.get());
        nodes.last().unwrap_or(&self.first)
    }
}

impl<T: Default> Lock<T> {
    /// Makes two locks one, whose value `merge` makes of the two. The caller must hold neither.
    pub fn join(&self, other: &Self, merge: impl FnOnce(&mut T, T)) -> Result<(), LockError> {
        loop {
            let mut nodes = [self.newest_arc(), other.newest_arc()];
            nodes.sort_by_key(|node| node.age);
            let [older, younger] = nodes;
            if Arc::ptr_eq(older, younger) {
                return Ok(());
            }
            let (mut kept, mut absorbed) = (older.lock_mutex(None)?, younger.lock_mutex(None)?);
            // Otherwise another thread has joined one of them meanwhile.
            if older.forward.get().is_none() && younger.forward.set(older.clone()).is_ok() {
                merge(&mut kept, std::mem::take(&mut absorbed));
                return Ok(());
            }
        }
    }
}

impl<T> Clone for Lock<T> {
    fn clone(&self) -> Self {
        Self { current: AtomicPtr::new(self.current.load(Acquire)), first: self.first.clone() }
    }
}

impl<T> Node<T> {
    fn lock_mutex(&self, deadline: Option<Instant>) -> Result<Guard<'_, T>, LockError> {
        if self.forks != forks() {
            return Err(LockError::Inherited);
        }
        self.mutex.lock(deadline)?;
        Ok(Guard { node: self, owner: None, _not_send: PhantomData })
    }
}

impl<T> Drop for Node<T> {
    fn drop(&mut self) {
        // In a forked child the value may be half changed, or wait for threads that are gone.
        if self.forks == forks() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(self.value.get_mut()) };
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.node.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard.
        unsafe { &mut *self.node.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.owner {
            Some(owner) => owner.unlock(),
            // SAFETY: a guard without a slot holds the mutex.
            None => unsafe { self.node.mutex.unlock() },
        }
    }
}

impl<'a, T> From<BiasGuard<'a, T>> for Guard<'a, T> {
    #[inline(always)]
    fn from(guard: BiasGuard<'a, T>) -> Self {
        let guard = ManuallyDrop::new(guard);
        Self { node: guard.node, owner: Some(guard.owner), _not_send: PhantomData }
    }
}

impl<T> Deref for BiasGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.node.value.get() }
    }
}

impl<T> DerefMut for BiasGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard.
        unsafe { &mut *self.node.value.get() }
    }
}

impl<T> Drop for BiasGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.owner.unlock();
    }
}
