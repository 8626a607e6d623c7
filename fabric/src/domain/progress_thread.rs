//! The domain's one thread, which does what cannot wait for the application's next call.
//!
//! It answers connections and hang-ups, and sends what a transport has held back. With automatic
//! progress it also takes over an endpoint that the application has left alone. Otherwise it sleeps.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use weft_os::{self as os, Descriptors, Waker};

use super::exit::{self, FlushAtExit};
use crate::Result;
use crate::handle::EndpointHandle;
use crate::link::Progress;
use crate::progress_state::{Need, ProgressState};
use crate::transport::Transport;

/// Under manual progress, the thread polls an endpoint between one and two ticks after the application's last call.
const TICK: Duration = Duration::from_micros(400);
/// Retries for a peer that takes nothing slow down to this.
const LONGEST_RETRY: Duration = Duration::from_millis(25);
/// Ticking goes on this long after the last request, since waking the thread costs the caller more.
const SPARE_TICKS: u32 = 25;

pub struct ProgressThread<T> {
    shared: Arc<Shared<T>>,
    thread: Option<JoinHandle<()>>,
}

/// What the thread shares with its domain.
struct Shared<T> {
    endpoints: Mutex<Vec<Arc<Watched<T>>>>,
    waker: Arc<Waker>,
    is_stopping: AtomicBool,
    forks: u32,
}

struct Watched<T> {
    endpoint: EndpointHandle<T>,
    state: Arc<ProgressState>,
}

impl<T: Transport> ProgressThread<T> {
    pub fn start() -> Result<Self> {
        let shared = Arc::new(Shared {
            endpoints: Mutex::default(),
            waker: Arc::new(Waker::new()?),
            is_stopping: AtomicBool::new(false),
            forks: os::forks(),
        });
        if cfg!(fuzzing) {
            // An input must decide all that happens, and another thread's allocations look like leaks.
            return Ok(Self { shared, thread: None });
        }
        let thread = os::spawn("weft-progress", {
            let shared = shared.clone();
            move || shared.run()
        })?;
        exit::register(Arc::downgrade(&shared) as _);
        Ok(Self { shared, thread: Some(thread) })
    }

    /// The state for an endpoint that is about to be watched.
    pub fn new_state(
        &self,
        descriptors: Descriptors,
        takeover: Option<Duration>,
    ) -> Result<Arc<ProgressState>> {
        ProgressState::new(descriptors, takeover, self.shared.waker.clone()).map(Arc::new)
    }

    pub fn watch(&self, endpoint: EndpointHandle<T>, state: Arc<ProgressState>) {
        self.shared.endpoints.lock().push(Arc::new(Watched { endpoint, state }));
        self.shared.waker.wake();
    }

    pub fn unwatch(&self, endpoint: &EndpointHandle<T>) {
        self.shared.endpoints.lock().retain(|watched| watched.endpoint.key != endpoint.key);
        self.shared.waker.wake();
    }
}

impl<T> Drop for ProgressThread<T> {
    fn drop(&mut self) {
        self.shared.is_stopping.store(true, SeqCst);
        self.shared.waker.wake();
        self.thread.take().map(JoinHandle::join);
    }
}

impl<T: Transport> Shared<T> {
    fn run(&self) {
        let (mut spare_ticks, mut retry) = (0u32, TICK);
        let (mut last_tick, mut is_prompt) = (Instant::now(), false);
        loop {
            if spare_ticks == 0 {
                self.waker.arm();
            }
            if self.is_stopping.load(SeqCst) || os::is_exiting() {
                return;
            }
            let endpoints = self.endpoints.lock().clone();
            if !is_prompt && endpoints.iter().any(|watched| watched.state.is_automatic) {
                os::prefer_prompt_wake_ups();
                is_prompt = true;
            }
            let any_has = |need| endpoints.iter().any(|watched| watched.state.need() == need);
            let timeout = if any_has(Need::Busy) {
                Some(Duration::ZERO)
            } else if spare_ticks > 0 || endpoints.iter().any(|watched| watched.state.needs_ticks())
            {
                Some(TICK.saturating_sub(last_tick.elapsed()))
            } else {
                any_has(Need::Blocked).then_some(retry)
            };
            let mut due = self.sleep(&endpoints, timeout, spare_ticks == 0);

            if last_tick.elapsed() >= TICK {
                last_tick = Instant::now();
                spare_ticks = spare_ticks.saturating_sub(1);
                for (due, watched) in due.iter_mut().zip(&endpoints) {
                    if watched.state.was_notified.swap(false, Relaxed) {
                        spare_ticks = SPARE_TICKS;
                    }
                    *due |= watched.state.tick();
                }
            }
            if due.contains(&true) {
                let due = endpoints.iter().zip(due).filter(|&(_, due)| due);
                let progress: Progress = due.map(|(watched, _)| watched.poll()).collect();
                let worked = progress.contains(Progress::WORKED);
                retry = if worked { TICK } else { LONGEST_RETRY.min(2 * retry) };
            }
        }
    }

    /// Sleeps, and says for each endpoint whether it needs a poll now.
    fn sleep(
        &self,
        endpoints: &[Arc<Watched<T>>],
        timeout: Option<Duration>,
        on_waker: bool,
    ) -> Vec<bool> {
        let mut sources = Vec::new();
        for (position, Watched { state, .. }) in endpoints.iter().map(Arc::as_ref).enumerate() {
            let is_taken_over =
                state.is_served() && matches!(state.need(), Need::None | Need::Blocked);
            let Descriptors { control, wake } = &state.descriptors;
            let fds = if is_taken_over { wake } else { control };
            sources.extend(fds.iter().map(|fd| (position, fd.as_fd(), false)));
            sources
                .extend(state.watchdog.iter().map(|watchdog| (position, watchdog.as_fd(), true)));
        }
        let fds = sources.iter().map(|(_, fd, _)| *fd).chain(on_waker.then(|| self.waker.as_fd()));
        let readable = os::wait_readable(fds, timeout).into_iter().flatten();
        let mut due: Vec<_> = endpoints.iter().map(|w| w.state.need() == Need::Busy).collect();
        for (is_readable, &(position, _, is_watchdog)) in readable.zip(&sources) {
            due[position] |=
                is_readable && (!is_watchdog || endpoints[position].state.has_expired());
        }
        self.waker.disarm();
        due
    }
}

impl<T: Transport> Watched<T> {
    fn poll(&self) -> Progress {
        let Self { endpoint, state } = self;
        let polled = endpoint.visit(|endpoint, reports| {
            if os::is_exiting() {
                return Progress::empty();
            }
            let application_is_polling = state.is_automatic && state.need() == Need::Scheduled;
            let progress = endpoint.full_poll(reports);
            if !application_is_polling {
                let tx_pending = progress.contains(Progress::TX_PENDING);
                state.set_need(if tx_pending { Need::Blocked } else { Need::None });
                if state.is_served() && !endpoint.arm(reports) {
                    state.set_need(Need::Busy);
                }
            }
            progress
        });
        polled.ok().flatten().unwrap_or_default()
    }
}

impl<T: Transport> FlushAtExit for Shared<T> {
    fn flush(&self, deadline: Instant) -> bool {
        if self.forks != os::forks() {
            return true;
        }
        let mut is_done = true;
        let endpoints = self.endpoints.try_lock_until(deadline).map(|all| all.clone());
        for Watched { endpoint, .. } in endpoints.iter().flatten().map(Arc::as_ref) {
            // Locking also waits for a poll that the thread has begun, and it begins no other.
            if let Ok(mut worker) = endpoint.worker.lock_unbiased(Some(deadline))
                && let Some(endpoint) = worker.endpoints.get_mut(&endpoint.key)
            {
                endpoint.print_closing_line();
                is_done &= endpoint.transport.flush_at_exit();
            }
        }
        is_done
    }
}
