//! The protocol between a lock's bias owner and all other threads.
//!
//! The owner marks its slot, then checks that it still has the bias. Another thread takes the bias
//! away, then checks the slot. That is Dekker's algorithm, and the other thread supplies the fences
//! of both sides by [`barrier::on_all_threads`].

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::*, compiler_fence};
use std::time::Instant;
use std::{ptr, thread};

use parking_lot::RawMutex;
use parking_lot::lock_api::{GuardNoSend, RawMutex as _, RawMutexTimed as _};

use crate::barrier;
use crate::fork::thread_id;

/// Acquisitions in a row that earn the bias. Losing it costs about as much as these do.
pub(super) const STREAK: u32 = 256;

/// Added to a slot's thread id while that thread holds the lock. No thread id has this bit.
const LOCKED: usize = 1;

/// The owner of a lock that has none. No thread has this id.
static NOBODY: OwnerSlot = OwnerSlot(AtomicUsize::new(0));

/// Why a lock could not be taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockError {
    /// It was made by the parent of this forked process.
    Inherited,
    /// The deadline has passed.
    TimedOut,
    /// Another thread has the bias, and the kernel refuses every way of revoking it.
    NoBarrier,
}

/// The id of one thread, which alone writes it. Each owner has its own slot, because a former
/// owner that was preempted may still mark it.
#[repr(align(128))]
pub(super) struct OwnerSlot(AtomicUsize);

pub(super) struct BiasedMutex {
    /// [`NOBODY`], or one of the slots in the history. It changes only under the mutex.
    owner: AtomicPtr<OwnerSlot>,
    mutex: RawMutex,
    /// Guarded by the mutex.
    history: UnsafeCell<History>,
}

#[derive(Default)]
struct History {
    last_thread: usize,
    streak: u32,
    /// Whether the holder of the mutex gets the bias when it unlocks. Any sooner, and it could
    /// lock a second time.
    is_bias_due: bool,
    /// One for each thread that has had the bias. Shared, so that each stays where it is.
    slots: Vec<Arc<OwnerSlot>>,
}

impl OwnerSlot {
    #[inline(always)]
    pub fn unlock(&self) {
        // Release: pairs with the acquire in `revoke_bias`.
        self.0.store(self.0.load(Relaxed) - LOCKED, Release);
    }
}

impl BiasedMutex {
    pub fn new() -> Self {
        let owner = AtomicPtr::new(ptr::from_ref(&NOBODY).cast_mut());
        Self { owner, mutex: RawMutex::INIT, history: UnsafeCell::default() }
    }

    /// The caller's slot, which it must unlock, if it has the bias and does not hold the lock yet.
    #[inline(always)]
    pub fn try_lock_biased(&self) -> Option<&OwnerSlot> {
        let slot = self.owner();
        if slot.0.load(Relaxed) != thread_id() {
            return None;
        }
        slot.0.store(slot.0.load(Relaxed) + LOCKED, Relaxed);
        // Pairs with the barrier in `revoke_bias`.
        compiler_fence(SeqCst);
        if !ptr::eq(self.owner(), slot) {
            std::hint::cold_path();
            slot.unlock();
            return None;
        }
        Some(slot)
    }

    /// Takes the mutex, and the bias from whoever has it.
    pub fn lock(&self, deadline: Option<Instant>) -> Result<(), LockError> {
        match deadline {
            None => self.mutex.lock(),
            Some(deadline) => self.mutex.try_lock_until(deadline).ok_or(LockError::TimedOut)?,
        };
        // SAFETY: the mutex has just been taken.
        self.revoke_bias(deadline).inspect_err(|_| unsafe { self.unlock() })
    }

    /// # Safety
    ///
    /// The caller must hold the mutex.
    #[inline(never)]
    pub unsafe fn unlock(&self) {
        // SAFETY: the caller holds the mutex.
        let history = unsafe { &mut *self.history.get() };
        if std::mem::take(&mut history.is_bias_due) {
            self.grant_bias(&mut history.slots);
        }
        // SAFETY: the caller holds the mutex.
        unsafe { self.mutex.unlock(GuardNoSend::new()) };
    }

    fn grant_bias(&self, slots: &mut Vec<Arc<OwnerSlot>>) {
        let me = thread_id();
        let slot = match slots.iter().find(|slot| slot.0.load(Relaxed) == me) {
            Some(slot) => slot,
            None => slots.push_mut(Arc::new(OwnerSlot(AtomicUsize::new(me)))),
        };
        self.owner.store(Arc::as_ptr(slot).cast_mut(), Release);
    }

    /// Gives the caller the bias for its next acquisition, if it has had a long enough streak.
    ///
    /// # Safety
    ///
    /// The caller must hold the mutex.
    pub unsafe fn count_acquisition(&self) {
        // SAFETY: the caller holds the mutex.
        let history = unsafe { &mut *self.history.get() };
        let me = thread_id();
        history.streak = if history.last_thread == me { STREAK.min(history.streak + 1) } else { 1 };
        history.last_thread = me;
        history.is_bias_due = history.streak == STREAK && barrier::is_available();
    }

    #[inline(always)]
    fn owner(&self) -> &OwnerSlot {
        // SAFETY: slots live as long as `self`. Acquire: pairs with the release in `grant_bias`.
        unsafe { &*self.owner.load(Acquire) }
    }

    fn revoke_bias(&self, deadline: Option<Instant>) -> Result<(), LockError> {
        let slot = self.owner();
        if ptr::eq(slot, &NOBODY) {
            return Ok(());
        }
        let previous = self.owner.swap(ptr::from_ref(&NOBODY).cast_mut(), SeqCst);
        let wait = || {
            if slot.0.load(Relaxed) != thread_id() {
                barrier::on_all_threads().map_err(|_| LockError::NoBarrier)?;
            }
            // Acquire: pairs with the release in `OwnerSlot::unlock`.
            while slot.0.load(Acquire) & LOCKED != 0 {
                if deadline.is_some_and(|deadline| Instant::now() > deadline) {
                    return Err(LockError::TimedOut);
                }
                thread::yield_now();
            }
            Ok(())
        };
        // The owner may be inside still, so the next thread must wait for it too.
        wait().inspect_err(|_| self.owner.store(previous, Release))
    }
}
