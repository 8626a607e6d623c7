//! Sleeping until a queue or a counter has news.
//!
//! A sleeper watches its own [`Waker`] and the descriptors of the worker's transports. Traffic wakes
//! it through the descriptors. Another thread wakes it through the waker, when that thread gets to
//! the traffic first or adds an endpoint to the worker.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use weft_os::{DeferredSignals, Waker};

use super::wait_object::WaitObject;
use crate::context::Reports;
use crate::inline::Served;
use crate::link::Progress;
use crate::transport::Transport;
use crate::worker::WorkerLock;
use crate::{Error, Result};

/// Polling goes on this long after the last traffic, as waking up takes about as long.
const SPIN: Duration = Duration::from_micros(30);
/// A wait that traffic keeps from sleeping looks for signals this often.
const SIGNAL_INTERVAL: Duration = Duration::from_micros(200);

/// The inline polls between two looks at the clock.
const POLLS_PER_BURST: u32 = 32;

/// Wakers that no sleeper is using, kept so that a sleep need not open a descriptor.
#[derive(Default)]
pub struct Wakers(Mutex<Vec<Arc<Waker>>>);

/// Polls, and then sleeps, until `check` finds something. `None` if the time ran out first.
///
/// Before a sleep, `check` is given a waker, which it must list with the object that it looks at.
pub(super) fn until<T: Transport, R>(
    lock: &WorkerLock<T>,
    timeout: Option<Duration>,
    wakers: &Wakers,
    mut check: impl FnMut(&mut Reports, Option<&Arc<Waker>>) -> Result<Option<R>>,
) -> Result<Option<R>> {
    // A reply from this host is usually there before the clock would have been read twice.
    let may_spin = timeout != Some(Duration::ZERO);
    if may_spin && let Burst::Found(found) = poll_inline(lock, &mut check)? {
        return Ok(Some(found));
    }
    let mut last_activity = Instant::now();
    let deadline = timeout.and_then(|timeout| last_activity.checked_add(timeout));
    // A signal in the first moments is as good as one before the call, so a short wait is spared
    // the system calls.
    let (mut signals, mut signals_due) = (None, last_activity + SPIN);
    loop {
        let mut worker = lock.lock()?;
        let progress = worker.progress();
        let worked = progress.contains(Progress::WORKED);
        if let Some(found) = check(&mut worker.reports, None)? {
            worker.grant_inline_polls(progress);
            return Ok(Some(found));
        }
        let now = Instant::now();
        if deadline.is_some_and(|deadline| now >= deadline) {
            lock.end_poll(worker, !worked);
            return Ok(None);
        }
        if worked {
            last_activity = now;
        }
        if now >= signals_due {
            signals_due = now + SIGNAL_INTERVAL;
            match &signals {
                None => signals = Some(DeferredSignals::begin()),
                Some(signals) => {
                    // A handler may call in, or never return.
                    drop(worker);
                    if signals.deliver() {
                        return Err(Error::Interrupted);
                    }
                    continue;
                }
            }
        }
        if now - last_activity < SPIN {
            worker.grant_inline_polls(progress);
            lock.end_poll(worker, !worked);
            match poll_inline(lock, &mut check)? {
                Burst::Found(found) => return Ok(Some(found)),
                Burst::Worked => last_activity = now,
                Burst::Idle => {}
            }
            continue;
        }

        let spare = wakers.0.lock().pop();
        let waker = spare.map_or_else(|| Waker::new().map(Arc::new), Ok)?;
        waker.arm();
        let found = check(&mut worker.reports, Some(&waker))?;
        let descriptors = if found.is_none() { worker.arm(&waker) } else { None };
        drop(worker);
        let was_interrupted = descriptors.is_some_and(|descriptors| {
            let fds = descriptors.iter().map(|fd| fd.as_fd()).chain([waker.as_fd()]);
            let signals = signals.get_or_insert_with(DeferredSignals::begin);
            signals.sleep(fds, deadline.map(|deadline| deadline - now))
        });
        waker.disarm();
        wakers.0.lock().push(waker);
        if was_interrupted {
            return Err(Error::Interrupted);
        }
        if found.is_some() {
            return Ok(found);
        }
    }
}

/// How a burst of inline polls has ended.
enum Burst<R> {
    Found(R),
    /// It has served peers, but found nothing.
    Worked,
    Idle,
}

#[inline(always)]
fn poll_inline<T: Transport, R>(
    lock: &WorkerLock<T>,
    check: &mut impl FnMut(&mut Reports, Option<&Arc<Waker>>) -> Result<Option<R>>,
) -> Result<Burst<R>> {
    let mut burst = Burst::Idle;
    let Some(mut worker) = lock.try_lock_inline() else { return Ok(burst) };
    for poll in 0..POLLS_PER_BURST {
        let Ok(served) = worker.progress_inline(poll > 0) else { break };
        // While the lock is held, only frames change what the caller waits for.
        if (poll == 0 || served == Served::Frames)
            && let Some(found) = check(&mut worker.reports, None)?
        {
            return Ok(Burst::Found(found));
        }
        if served == Served::Frames {
            burst = Burst::Worked;
        }
    }
    Ok(burst)
}

/// Arms `object`, unless there is work or `is_quiet` says no. That must list the waker it is given.
pub(super) fn try_wait<T: Transport>(
    lock: &WorkerLock<T>,
    object: &WaitObject,
    is_quiet: impl FnOnce(&mut Reports, &Arc<Waker>) -> Result<bool>,
) -> Result<bool> {
    let mut worker = lock.lock()?;
    object.waker.arm();
    if is_quiet(&mut worker.reports, &object.waker)?
        && let Some(descriptors) = worker.arm(&object.waker)
    {
        object.set_members(descriptors)?;
        return Ok(true);
    }
    // Another thread may be asleep on it, whose wake-up was just read, and must arm it again.
    object.waker.wake();
    Ok(false)
}
