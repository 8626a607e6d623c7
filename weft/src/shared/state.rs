//! The lock around a shared endpoint, sleeping beside it, and the driver thread.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::thread::{self, Thread};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use weft_fabric::handle::{QueueHandle, Wakers};

use crate::requests::Entry;
use crate::router::Router;
use crate::wait::RETRY_DELAY;
use crate::{Endpoint, Error};

/// What the handles share with the driver thread.
pub(super) struct State {
    endpoint: Mutex<Endpoint>,
    queue: QueueHandle<Router>,
    wakers: Wakers,
    /// Rises when operations have ended. It changes under the mutex, and a sleeper reads it under the
    /// queue's lock, which the wake-up that follows a change takes too.
    endings: AtomicU64,
    /// The threads that are in [`Locked::sleep`]. It rises under the mutex.
    sleepers: AtomicU32,
    forks: u32,
}

/// Keeps the endpoint open. The driver thread has none.
pub(super) struct Owner {
    pub state: Arc<State>,
    driver: Thread,
    /// The endpoints that listen or connect on its behalf, and close with it.
    dependants: Mutex<Vec<Weak<Owner>>>,
}

/// The locked endpoint. Unlocking passes on the news of whatever has ended meanwhile.
pub(super) struct Locked<'a> {
    state: &'a State,
    /// Taken only when it is dropped.
    guard: Option<MutexGuard<'a, Endpoint>>,
}

impl Owner {
    pub fn new(mut endpoint: Endpoint) -> Result<Self, Error> {
        endpoint.requests.ended = Some(Vec::new());
        let state = Arc::new(State {
            queue: endpoint.queue.clone(),
            endpoint: Mutex::new(endpoint),
            wakers: Wakers::default(),
            endings: AtomicU64::new(0),
            sleepers: AtomicU32::new(0),
            forks: weft_os::watch_forks(),
        });
        let driven = state.clone();
        let driver = weft_os::spawn("weft-driver", move || driven.drive()).map_err(Error::Os)?;
        Ok(Self { state, driver: driver.thread().clone(), dependants: Mutex::default() })
    }

    pub fn add_dependant(&self, other: &Arc<Self>) -> Result<(), Error> {
        let _open = self.state.lock_open()?;
        let mut dependants = self.dependants.lock();
        dependants.retain(|dependant| dependant.strong_count() > 0);
        dependants.push(Arc::downgrade(other));
        Ok(())
    }

    /// Unlocks, and has the driver see to the operations that no thread waits for.
    pub fn leave_to_driver(&self, endpoint: Locked) {
        let is_needed = endpoint.requests.unattended > 0;
        drop(endpoint);
        if is_needed {
            self.driver.unpark();
        }
    }

    pub fn close(&self) {
        let Ok(mut endpoint) = self.state.lock_open() else { return };
        // If this fails, the core may still have the buffers, so no operation may end.
        if endpoint.domain.close_endpoint(&endpoint.core).is_ok() {
            // What had completed keeps its outcome.
            let _ = endpoint.progress();
            endpoint.requests.close_all();
        }
        drop(endpoint);
        self.driver.unpark();
        let dependants = std::mem::take(&mut *self.dependants.lock());
        dependants.iter().filter_map(Weak::upgrade).for_each(|dependant| dependant.close());
    }
}

impl Drop for Owner {
    /// In a forked child this does nothing, and the vanished driver's reference keeps the state.
    fn drop(&mut self) {
        self.close();
    }
}

impl State {
    /// Fails in a forked child, where the mutex may be held by a thread that is gone.
    #[inline]
    pub fn lock(&self) -> Result<Locked<'_>, Error> {
        self.require_own()?;
        Ok(Locked { state: self, guard: Some(self.endpoint.lock()) })
    }

    #[inline]
    pub fn require_own(&self) -> Result<(), Error> {
        if self.forks == weft_os::forks() { Ok(()) } else { Err(Error::Inherited) }
    }

    #[inline]
    pub fn lock_open(&self) -> Result<Locked<'_>, Error> {
        let endpoint = self.lock()?;
        if endpoint.requests.is_closed() { Err(Error::Closed) } else { Ok(endpoint) }
    }

    fn drive(&self) {
        while let Ok(mut endpoint) = self.lock_open()
            && !weft_os::is_exiting()
        {
            if endpoint.requests.unattended > 0 && endpoint.progress().is_err() {
                drop(endpoint);
                thread::sleep(RETRY_DELAY);
            } else if endpoint.requests.unattended > 0 {
                endpoint.sleep(None);
            } else {
                drop(endpoint);
                thread::park();
            }
        }
    }
}

impl Locked<'_> {
    /// Unlocks, and makes progress until there is a completion to read, another thread has read one,
    /// or the time is up. It may return sooner, and says whether it was interrupted by something else.
    pub fn sleep(mut self, timeout: Option<Duration>) -> bool {
        let State { queue, wakers, endings, sleepers, .. } = self.state;
        let must_wake = self.publish();
        let seen = endings.load(Relaxed);
        sleepers.fetch_add(1, Relaxed);
        self.unlock(must_wake);
        let has_news = || endings.load(Relaxed) != seen;
        let was_interrupted = match queue.read_blocking(0, timeout, wakers, has_news, |_| {}) {
            Ok(_) => false,
            Err(weft_fabric::Error::Interrupted) => !has_news(),
            Err(_) => {
                thread::sleep(RETRY_DELAY);
                false
            }
        };
        sleepers.fetch_sub(1, Relaxed);
        was_interrupted
    }

    /// Records that operations have ended, if any have. True if a sleeper must then be woken.
    #[inline]
    fn publish(&mut self) -> bool {
        let State { endings, sleepers, .. } = self.state;
        std::mem::take(&mut self.requests.has_news) && {
            endings.store(endings.load(Relaxed) + 1, Relaxed);
            sleepers.load(Relaxed) > 0
        }
    }

    #[inline]
    fn unlock(&mut self, must_wake: bool) {
        if must_wake || self.requests.ended.as_ref().is_some_and(|ended| !ended.is_empty()) {
            self.unlock_and_wake(must_wake);
        } else {
            self.guard = None;
        }
    }

    #[inline(never)]
    fn unlock_and_wake(&mut self, must_wake: bool) {
        let ended = self.requests.ended.as_mut().map(std::mem::take);
        self.guard = None;
        if must_wake {
            // It fails only where no other thread can have entered.
            let _ = self.state.queue.wake();
        }
        for entry in ended.into_iter().flatten() {
            if let Entry::Awaited(waker) = entry {
                waker.wake();
            }
        }
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.guard.is_some() {
            let must_wake = self.publish();
            self.unlock(must_wake);
        }
    }
}

impl Deref for Locked<'_> {
    type Target = Endpoint;

    #[inline]
    fn deref(&self) -> &Endpoint {
        self.guard.as_ref().expect("it is locked")
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Endpoint {
        self.guard.as_mut().expect("it is locked")
    }
}
