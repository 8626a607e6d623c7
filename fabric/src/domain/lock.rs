//! A lock that costs its usual user no atomic read-modify-write.
//!
//! Under `FI_THREAD_DOMAIN` the application makes one data call at a time, so those calls need
//! only be kept apart from rare *intruders*: control calls and the progress thread. The usual user
//! announces itself with a plain store. An non-owner pays for both: it has the kernel run a memory
//! barrier on every thread of the process, which turns the pair into Dekker's algorithm.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::*, compiler_fence};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use rustix::thread::{MembarrierCommand, membarrier};

use crate::{Error, Result};
use weft_os as os;

const INHERITED: Error = Error::State("the domain belongs to the parent process");

/// A gate that no process passes.
const SHUT: u32 = u32::MAX;

/// Whether the application makes data calls on a domain from several threads at once.
#[derive(Clone, Copy, Debug)]
pub struct Threading {
    serialized: bool,
}

impl Threading {
    /// It may: every call takes a mutex.
    pub const SAFE: Self = Self { serialized: false };

    /// It does not.
    ///
    /// # Safety
    ///
    /// No two threads may be between [`Domain::enter`](super::Domain::enter) and the drop of its
    /// guard at once, nor in the calls that read or wait.
    pub const unsafe fn serialized() -> Self {
        Self { serialized: true }
    }
}

pub(super) struct Lock<T> {
    /// The usual user holds the lock.
    inside: AtomicBool,
    /// The usual user may do without the mutex while this equals [`os::forks`].
    gate: AtomicU32,
    biased: bool,
    forks: u32,
    mutex: Mutex<()>,
    value: UnsafeCell<T>,
}

// SAFETY: only one guard exists at a time, so the value moves between threads but is not shared.
unsafe impl<T: Send> Sync for Lock<T> {}

/// Sole access to a domain's state.
pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
    mutex: Option<MutexGuard<'a, ()>>,
}

impl<T> Lock<T> {
    pub fn new(value: T, threading: Threading) -> Self {
        let biased =
            threading.serialized && membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
        Self {
            inside: AtomicBool::new(false),
            gate: AtomicU32::new(if biased { os::forks() } else { SHUT }),
            biased,
            forks: os::forks(),
            mutex: Mutex::new(()),
            value: UnsafeCell::new(value),
        }
    }

    #[inline(always)]
    pub fn enter(&self) -> Result<Guard<'_, T>> {
        if let Some(guard) = self.enter_at_once() {
            return Ok(guard);
        }
        let Some(mutex) = self.lock_mutex() else { return Err(INHERITED) };
        Ok(Guard { lock: self, mutex: Some(mutex) })
    }

    #[inline(always)]
    pub fn enter_at_once(&self) -> Option<Guard<'_, T>> {
        self.inside.store(true, Relaxed);
        // Pairs with the barrier in `intrude`.
        compiler_fence(SeqCst);
        let guard = Guard { lock: self, mutex: None };
        // Acquire: pairs with the release in the guard's drop.
        (self.gate.load(Acquire) == os::forks()).then_some(guard)
    }

    pub fn intrude(&self) -> Result<Guard<'_, T>> {
        if self.is_inherited() {
            return Err(INHERITED);
        }
        let guard = Guard { lock: self, mutex: Some(self.mutex.lock()) };
        self.evict_usual_user(None);
        Ok(guard)
    }

    /// For `exit`, which a signal handler may have called from inside the lock.
    pub fn intrude_until(&self, deadline: Instant) -> Option<Guard<'_, T>> {
        if self.is_inherited() {
            return None;
        }
        let guard = Guard { lock: self, mutex: Some(self.mutex.try_lock_until(deadline)?) };
        self.evict_usual_user(Some(deadline)).then_some(guard)
    }

    fn evict_usual_user(&self, deadline: Option<Instant>) -> bool {
        if !self.biased {
            return true;
        }
        self.gate.store(SHUT, SeqCst);
        if membarrier(MembarrierCommand::PrivateExpedited).is_err() {
            // A seccomp filter has come since. No store stays unseen for this long.
            thread::sleep(Duration::from_millis(1));
        }
        // Acquire: pairs with the release in the guard's drop.
        while self.inside.load(Acquire) {
            if deadline.is_some_and(|deadline| Instant::now() > deadline) {
                return false;
            }
            thread::yield_now();
        }
        true
    }

    /// Whether this is a forked child's copy, which may have been in use by a thread that is gone.
    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        self.forks != os::forks()
    }

    #[inline(never)]
    fn lock_mutex(&self) -> Option<MutexGuard<'_, ()>> {
        (!self.is_inherited()).then(|| self.mutex.lock())
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.mutex {
            Some(_) if self.lock.biased => self.lock.gate.store(self.lock.forks, Release),
            Some(_) => {}
            None => self.lock.inside.store(false, Release),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_intruder_never_meets_the_usual_user() {
        const INTRUSIONS: u64 = 2000;
        // SAFETY: only this thread enters.
        let lock = Lock::new(0u64, unsafe { Threading::serialized() });
        let slowly_add_one = |mut count: Guard<u64>| {
            let before = std::hint::black_box(*count);
            (0..20).for_each(|_| std::hint::spin_loop());
            *count = before + 1;
        };
        let mut entries = 0;
        thread::scope(|scope| {
            let intruder = scope
                .spawn(|| (0..INTRUSIONS).for_each(|_| slowly_add_one(lock.intrude().unwrap())));
            while !intruder.is_finished() {
                slowly_add_one(lock.enter().unwrap());
                entries += 1;
            }
        });
        assert_eq!(*lock.enter().unwrap(), entries + INTRUSIONS);
    }
}
