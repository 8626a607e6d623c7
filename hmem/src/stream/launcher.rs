//! Making copies with the kernel, and taking them back if it does not get to run.
//!
//! The application's kernels may fill the GPU until a message arrives, so a launch that waits too
//! long is *revoked*. Each launch has two words in host memory for that. The kernel sets its state
//! to "running" and then reads the revocation; the host sets the revocation and then reads the
//! state. So either the host sees that the kernel runs, or the kernel copies nothing.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use super::estimator::Estimator;
use crate::context::Context;
use crate::driver::Transfer;
use crate::driver::cuda::kernel::KernelStream;
use crate::error::{Error, Result, log_failure};
use crate::host_memory::HostMemory;

// The states of a launch.
const QUEUED: u32 = 0;
const RUNNING: u32 = 1;
const DONE: u32 = 2;
const SKIPPED: u32 = 3;

/// The bytes of host memory for each launch, and where in them its revocation is.
const STATUS_LEN: usize = 128;
const REVOCATION: usize = 64;

/// The most launches that are on the GPU at once.
const LAUNCH_LIMIT: usize = 32;

/// A launch gets this long to start, and longer if its copies would take longer without it.
const LEAST_TIMEOUT: Duration = Duration::from_millis(1);

/// The state cannot show a failure, so the stream is asked this often.
const QUERY_INTERVAL: Duration = Duration::from_micros(50);

/// What has become of the oldest launch.
pub(super) enum Outcome {
    /// It has made its copies, which are this many entries.
    Done(usize),
    /// Neither it nor a later one will touch any memory, so their copies are still to be made.
    Revoked,
    /// The same, except that they may have made some of their copies, and the stream has failed.
    Failed(Error),
}

struct Launch {
    entries: usize,
    /// What its copies would take without the kernel.
    cost: Duration,
    /// Where its status is.
    offset: usize,
}

pub(super) struct Launcher {
    context: Arc<Context>,
    /// Taken only by `drop`.
    stream: Option<KernelStream>,
    statuses: HostMemory,
    /// Oldest first.
    launches: VecDeque<Launch>,
    /// How many there have ever been.
    launched: usize,
    pub last_launch: Instant,
    last_query: Instant,
    /// Since when nothing of ours has been ahead of the oldest launch, and when that was last seen
    /// not to have started.
    waiting: (Instant, Instant),
    /// Whether the oldest launch found the stream idle, so that its wait says how busy the GPU is.
    is_first: bool,
    /// Whether the stream has yet to pass a revoked launch.
    is_revoked: bool,
    pub estimator: Estimator,
}

impl Launcher {
    /// `None` while the kernel cannot be loaded, because the GPU is busy.
    pub fn new(context: &Arc<Context>) -> Result<Option<Launcher>> {
        let create = || context.with(|_| KernelStream::create());
        let stream = match create()? {
            // Finding the GPU idle loads the kernel.
            None if !context.is_busy()? => create()?,
            stream => stream,
        };
        let Some(stream) = stream else { return Ok(None) };
        let statuses = match HostMemory::new(context, LAUNCH_LIMIT * STATUS_LEN) {
            Ok(statuses) => statuses,
            Err(error) => return context.with(|_| stream.destroy()).and(Err(error)),
        };
        let now = Instant::now();
        Ok(Some(Launcher {
            context: context.clone(),
            stream: Some(stream),
            statuses,
            launches: VecDeque::new(),
            launched: 0,
            last_launch: now,
            last_query: now,
            waiting: (now, now),
            is_first: false,
            is_revoked: false,
            estimator: Estimator::default(),
        }))
    }

    fn stream(&self) -> &KernelStream {
        self.stream.as_ref().expect("only `drop` takes the stream")
    }

    fn state(&self, launch: &Launch) -> &AtomicU32 {
        self.statuses.word(launch.offset)
    }

    fn revocation(&self, launch: &Launch) -> &AtomicU32 {
        self.statuses.word(launch.offset + REVOCATION)
    }

    /// Whether a launch has yet to have its [outcome](Self::poll).
    pub fn is_busy(&self) -> bool {
        !self.launches.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.launches.len() == LAUNCH_LIMIT
    }

    /// Whether a new launch would queue behind a revoked one.
    pub fn is_blocked(&mut self) -> bool {
        if self.is_revoked && !self.is_busy() {
            self.is_revoked = self.context.with(|_| self.stream().is_idle()) != Ok(true);
        }
        self.is_revoked
    }

    /// Launches the `transfers` of this many `entries`. The launcher is neither full nor blocked.
    ///
    /// # Safety
    /// As for [`KernelStream::launch`], until the launch has had its outcome.
    pub unsafe fn launch(
        &mut self,
        transfers: &[Transfer],
        entries: usize,
        cost: Duration,
    ) -> Result<()> {
        let launch = Launch { entries, cost, offset: self.launched % LAUNCH_LIMIT * STATUS_LEN };
        // The call below orders these.
        self.state(&launch).store(QUEUED, Relaxed);
        self.revocation(&launch).store(0, Relaxed);
        let status = self.statuses.address() + launch.offset;
        // SAFETY: the caller's promise, and `drop` waits for the stream.
        self.context.with(|_| unsafe { self.stream().launch(transfers, status) })?;

        self.last_launch = Instant::now();
        if !self.is_busy() {
            self.waiting = (self.last_launch, self.last_launch);
            (self.last_query, self.is_first) = (self.last_launch, true);
        }
        self.launches.push_back(launch);
        self.launched += 1;
        Ok(())
    }

    /// The outcome of the oldest launch, if it has one.
    pub fn poll(&mut self) -> Option<Outcome> {
        let (oldest, now) = (self.launches.front()?, Instant::now());
        if self.state(oldest).load(Relaxed) != DONE && now >= self.last_query + QUERY_INTERVAL {
            self.last_query = now;
            if let Err(error) = self.context.with(|_| self.stream().is_idle()) {
                return Some(self.fail(error));
            }
        }

        // Pairs with the fences in the kernel.
        match self.state(oldest).load(SeqCst) {
            DONE => {
                let (since, until) = std::mem::replace(&mut self.waiting, (now, now));
                self.record_wait(until - since);
                self.launches.pop_front().map(|launch| Outcome::Done(launch.entries))
            }
            QUEUED | SKIPPED if self.is_revoked => {
                self.launches.clear();
                Some(Outcome::Revoked)
            }
            QUEUED => {
                self.waiting.1 = now;
                self.revoke_if_overdue(now - self.waiting.0);
                None
            }
            _ => None,
        }
    }

    fn record_wait(&mut self, wait: Duration) {
        if std::mem::take(&mut self.is_first) {
            self.estimator.record_wait(wait);
        }
    }

    fn revoke_if_overdue(&mut self, wait: Duration) {
        if wait > LEAST_TIMEOUT && wait > self.launches.iter().map(|launch| launch.cost).sum() {
            self.revoke();
            self.record_wait(wait);
        }
    }

    fn revoke(&mut self) {
        // The newest first, so that none runs after an earlier one was skipped.
        self.launches.iter().rev().for_each(|launch| self.revocation(launch).store(1, SeqCst));
        self.is_revoked = true;
    }

    /// The error may have been the call's alone, with the stream going on.
    #[cold]
    fn fail(&mut self, error: Error) -> Outcome {
        self.revoke();
        if self.launches.iter().any(|launch| self.state(launch).load(SeqCst) == RUNNING) {
            log_failure(self.context.with(|_| self.stream().synchronize()));
        }
        self.launches.clear();
        Outcome::Failed(error)
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        log_failure(
            self.context.with(|_| self.stream.take().map_or(Ok(()), KernelStream::destroy)),
        );
    }
}
