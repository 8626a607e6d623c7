//! The domain's one thread, which does what cannot wait for the application's next call.
//!
//! It answers connections and hang-ups, and sends what a transport has held back. With automatic
//! progress it also takes over an endpoint that the application has left alone. Otherwise it sleeps.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::*};
use std::sync::{Arc, Once, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::lock::Lock;
use super::{EndpointId, State};
use crate::Result;
use crate::transport::{Descriptors, Progress};
use weft_os::{self as os, Waker};

/// An endpoint is attended between one and two ticks after the application's last call.
const TICK: Duration = Duration::from_micros(400);
/// Retries for a peer that takes nothing slow down to this.
const LONGEST_RETRY: Duration = Duration::from_millis(25);
/// Ticking goes on this long after the last reminder, since being woken costs the application more.
const SPARE_TICKS: u32 = 25;
/// How long `exit` waits for other threads to leave the domains.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

/// Nothing is due.
const QUIET: u8 = 0;
/// A pass is due unless the application makes one.
const FRESH: u8 = 1;
/// A tick has gone by since.
const STALE: u8 = 2;
/// A pass could not get rid of all that is owed.
const BLOCKED: u8 = 3;
/// It has been taken over, and there is more to do at once.
const BUSY: u8 = 4;

/// The progress thread's view of one endpoint.
pub(crate) struct ProgressState {
    state: AtomicU8,
    /// Whether it was reminded since the last tick.
    reminded: AtomicBool,
    automatic: bool,
    pub descriptors: Descriptors,
    waker: Arc<Waker>,
}

impl ProgressState {
    /// A pass is due within about a millisecond.
    #[inline]
    pub fn schedule_progress(&self) {
        if !matches!(self.state.load(Relaxed), FRESH | STALE) {
            self.announce(FRESH);
        }
    }

    /// A pass has left something owing.
    pub fn owe(&self) {
        if self.state.load(Relaxed) == QUIET {
            self.announce(BLOCKED);
        }
    }

    /// The application has made a pass.
    #[inline]
    pub fn visited(&self, owing: bool) {
        let next = if owing || self.automatic { FRESH } else { QUIET };
        match self.state.load(Relaxed) {
            state if state == next => {}
            QUIET | BLOCKED if next == FRESH => self.announce(FRESH),
            _ => self.state.store(next, Relaxed),
        }
    }

    /// The application has posted something that needs progress.
    #[inline]
    pub fn notify(&self) {
        if self.automatic {
            self.schedule_progress();
        }
    }

    fn announce(&self, state: u8) {
        self.reminded.store(true, Relaxed);
        // Pairs with the progress thread's arming before it reads the states.
        self.state.store(state, SeqCst);
        self.waker.wake();
    }
}

/// What the thread shares with its domain.
struct Post {
    lock: Arc<Lock<State>>,
    watches: Mutex<Vec<(EndpointId, Arc<ProgressState>)>>,
    waker: Arc<Waker>,
    stopping: AtomicBool,
}

pub(super) struct ProgressThread {
    post: Arc<Post>,
    thread: Option<JoinHandle<()>>,
}

static POSTS: Mutex<Vec<Weak<Post>>> = Mutex::new(Vec::new());

impl ProgressThread {
    pub fn start(lock: Arc<Lock<State>>) -> Result<Self> {
        let (watches, waker) = (Mutex::default(), Arc::new(Waker::new()?));
        let post = Arc::new(Post { lock, watches, waker, stopping: AtomicBool::new(false) });
        if cfg!(fuzzing) {
            // An input must decide all that happens, and another thread's allocations look like leaks.
            return Ok(Self { post, thread: None });
        }
        let thread = os::spawn("weft-attendant", {
            let post = post.clone();
            move || post.run()
        })?;

        static EXIT_HOOK: Once = Once::new();
        EXIT_HOOK.call_once(|| os::at_exit(settle_debts));
        let mut posts = POSTS.lock();
        posts.retain(|post| post.strong_count() > 0);
        posts.push(Arc::downgrade(&post));
        Ok(Self { post, thread: Some(thread) })
    }

    pub fn watch(
        &self,
        id: EndpointId,
        descriptors: Descriptors,
        automatic: bool,
    ) -> Arc<ProgressState> {
        let watch = Arc::new(ProgressState {
            state: AtomicU8::new(FRESH),
            reminded: AtomicBool::new(true),
            automatic,
            descriptors,
            waker: self.post.waker.clone(),
        });
        self.post.watches.lock().push((id, watch.clone()));
        self.post.waker.wake();
        watch
    }

    pub fn unwatch(&self, id: EndpointId) {
        self.post.watches.lock().retain(|(watched, _)| *watched != id);
        self.post.waker.wake();
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        self.post.stopping.store(true, SeqCst);
        match self.thread.take() {
            // A forked child has no such thread.
            thread if self.post.lock.is_inherited() => std::mem::forget(thread),
            thread => {
                self.post.waker.wake();
                thread.map(JoinHandle::join);
            }
        }
    }
}

impl Post {
    fn run(&self) {
        let (mut spare_ticks, mut retry) = (0u32, TICK);
        let mut last_tick = Instant::now();
        loop {
            if spare_ticks == 0 {
                self.waker.arm();
            }
            if self.stopping.load(SeqCst) || os::is_exiting() {
                return;
            }
            let watches = self.watches.lock().clone();
            let any_in = |state| watches.iter().any(|(_, watch)| watch.state.load(SeqCst) == state);
            let ticking = spare_ticks > 0 || any_in(FRESH) || any_in(STALE);
            let timeout = match ticking {
                _ if any_in(BUSY) => Some(Duration::ZERO),
                true => Some(TICK.saturating_sub(last_tick.elapsed())),
                false => any_in(BLOCKED).then_some(retry),
            };
            let mut due = self.sleep(&watches, timeout, spare_ticks == 0);

            if last_tick.elapsed() >= TICK {
                last_tick = Instant::now();
                spare_ticks = spare_ticks.saturating_sub(1);
                for (position, (_, watch)) in watches.iter().enumerate() {
                    if watch.reminded.swap(false, Relaxed) {
                        spare_ticks = SPARE_TICKS;
                    }
                    let aged = watch.state.compare_exchange(FRESH, STALE, Relaxed, Relaxed);
                    due[position] |= matches!(aged, Err(STALE | BLOCKED));
                }
            }
            if due.contains(&true) {
                let due = watches.iter().zip(due).filter_map(|(watch, due)| due.then_some(watch));
                let worked = self.full_poll(due).contains(Progress::WORKED);
                retry = if worked { TICK } else { LONGEST_RETRY.min(2 * retry) };
            }
        }
    }

    /// Sleeps, and says for each endpoint whether one of its descriptors ended that.
    fn sleep(
        &self,
        watches: &[(EndpointId, Arc<ProgressState>)],
        timeout: Option<Duration>,
        on_waker: bool,
    ) -> Vec<bool> {
        let mut sources = Vec::new();
        for (position, (_, watch)) in watches.iter().enumerate() {
            let taken_over =
                watch.automatic && matches!(watch.state.load(Relaxed), QUIET | BLOCKED);
            let Descriptors { control, wake } = &watch.descriptors;
            let fds = if taken_over { wake } else { control };
            sources.extend(fds.iter().map(|fd| (position, fd.as_fd())));
        }
        let fds = sources.iter().map(|(_, fd)| *fd).chain(on_waker.then(|| self.waker.as_fd()));
        let mut due = vec![false; watches.len()];
        for (ready, (position, _)) in os::wait_readable(fds, timeout).zip(&sources) {
            due[*position] |= ready;
        }
        for (due, (_, watch)) in due.iter_mut().zip(watches) {
            *due |= watch.state.load(Relaxed) == BUSY;
        }
        self.waker.disarm();
        due
    }

    fn full_poll<'a>(
        &self,
        due: impl Iterator<Item = &'a (EndpointId, Arc<ProgressState>)>,
    ) -> Progress {
        let mut all = Progress::empty();
        let Ok(mut state) = self.lock.intrude() else { return all };
        let State { endpoints, resources, .. } = &mut *state;
        for (id, watch) in due.filter(|_| !os::is_exiting()) {
            // The endpoint may have closed, and its number been reused, while the lock was awaited.
            let endpoint = endpoints.get_mut(id.index()).filter(|e| Arc::ptr_eq(e.watch(), watch));
            let Some(endpoint) = endpoint else { continue };
            let application_is_near = watch.automatic && watch.state.load(Relaxed) == FRESH;
            let progress = endpoint.full_poll(resources);
            all |= progress;
            if application_is_near {
                continue;
            }
            watch.state.store(
                if progress.contains(Progress::TX_PENDING) { BLOCKED } else { QUIET },
                Relaxed,
            );
            if watch.automatic && !endpoint.arm(resources) {
                watch.state.store(BUSY, Relaxed);
            }
        }
        all
    }
}

/// At exit, sees off what endpoints that were never closed have accepted but still hold.
fn settle_debts() {
    let deadline = Instant::now() + EXIT_TIMEOUT;
    let posts = POSTS.try_lock_for(EXIT_TIMEOUT).map(|posts| posts.clone()).unwrap_or_default();
    for post in posts.iter().filter_map(Weak::upgrade) {
        // Taking the lock also waits for a pass that the progress thread has begun; it begins no other.
        let Some(mut state) = post.lock.intrude_until(deadline) else { continue };
        for (_, endpoint) in &mut state.endpoints {
            endpoint.flush_at_exit();
        }
    }
}
