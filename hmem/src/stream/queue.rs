//! Batching the copies on one GPU, and keeping their order.
//!
//! A copy is *gathered*, then *issued* to the copy calls or to the kernel, and then has *completed*
//! and waits to be reported. Each of the two keeps the order of what it is given, and only one of
//! them has copies at a time. So the effect is that of copying in order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::calls::{Calls, WORTH_ITS_OWN_EVENT};
use super::entry::{Entry, Route};
use super::launcher::{Launcher, Outcome};
use super::reachable::Reachable;
use crate::context::Context;
use crate::counters::KernelCounters;
use crate::driver::cuda::kernel::LIST_LIMIT;
use crate::driver::{BATCH_LIMIT, Driver, Stream, Transfer};
use crate::error::{Error, Result, log_failure};
use crate::kind::Iface;
use crate::mapping::Mapping;
use crate::range::AddrRange;

/// While a launch is on the GPU, copies gather for this long before the next one follows it.
const LAUNCH_INTERVAL: Duration = Duration::from_micros(30);

/// Copies that wait for others which were announced do so until they have this many bytes, or for
/// this long.
const HOLD_BYTES: usize = 1 << 20;
const HOLD_TIME: Duration = Duration::from_micros(300);

/// Other copies to and from the host start once there are this many.
const STAGING_BATCH: usize = 32;

/// A copy engine makes a longer copy as fast as the kernel would, and takes no SM for it.
const KERNEL_LIMIT: usize = 256 << 10;

/// An upload of up to this takes all its time for the call, and none for the bytes.
const SHORT_UPLOAD: usize = 4 << 10;

enum Kernel {
    NotLoaded,
    Ready(Box<Launcher>),
    Unavailable,
}

/// What to do with the next gathered copies.
enum Step {
    Wait,
    Call,
    CallThroughHost,
    /// Launch this many entries, whose copy calls would take this long.
    Launch(usize, Duration),
}

pub(crate) struct CopyStream {
    context: Arc<Context>,
    calls: Calls,
    kernel: Kernel,
    reachable: Reachable,
    /// Oldest first. The two counts are of leading entries, and `completed <= issued`.
    entries: VecDeque<Entry>,
    completed: usize,
    issued: usize,
    /// How many entries have ever been reported.
    reported: u64,
    /// The peers' memory that they read, each with the number of the last entry in a row that does.
    imports: VecDeque<(Arc<Mapping>, u64)>,
    /// Covers all that the entries write.
    written: AddrRange,
    /// Since when the gathered copies have been [held](Self::hold), and how many bytes they have.
    held: Option<(Instant, usize)>,
    /// The transfers of the next launch.
    list: Vec<Transfer>,
    pub counters: KernelCounters,
}

impl CopyStream {
    pub fn new(context: Arc<Context>, events: usize) -> Result<CopyStream> {
        let is_cuda = context.place().iface == Iface::Cuda;
        Ok(CopyStream {
            calls: Calls::new(&context, events)?,
            context,
            kernel: if is_cuda { Kernel::NotLoaded } else { Kernel::Unavailable },
            reachable: Reachable::default(),
            entries: VecDeque::new(),
            completed: 0,
            issued: 0,
            reported: 0,
            imports: VecDeque::new(),
            written: AddrRange::default(),
            held: None,
            list: Vec::new(),
            counters: KernelCounters::default(),
        })
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// Whether every copy has completed.
    pub fn is_idle(&self) -> bool {
        self.completed == self.entries.len()
    }

    /// The copies that may not have completed.
    pub fn unfinished(&self) -> impl Iterator<Item = &Transfer> {
        self.entries.range(self.completed..).map(|entry| &entry.transfer)
    }

    /// Whether a copy into `range` may not have completed.
    pub fn will_write(&self, range: AddrRange) -> bool {
        self.written.overlaps(range) && self.unfinished().any(|copy| copy.written().overlaps(range))
    }

    /// Gathers a copy, which takes `route` if the kernel can reach its memory. It starts when a
    /// batch is full, or with the next [flush](Self::flush).
    ///
    /// # Safety
    /// Both ranges stay valid until the id is reported or the copy stream is dropped.
    pub unsafe fn push(
        &mut self,
        transfer: Transfer,
        route: Route,
        id: u64,
        import: Option<&Arc<Mapping>>,
    ) {
        let is_unsuited = route.allows_kernel() && !self.suits_kernel(&transfer, route);
        let route = if is_unsuited { Route::Calls } else { route };
        if self.is_idle() {
            self.written = AddrRange::default();
        }
        self.written = self.written.hull(transfer.written());
        self.drop_if_overwritten(&transfer);

        let (is_from_peer, number) = (import.is_some(), self.reported + self.entries.len() as u64);
        match (import, self.imports.back_mut()) {
            (Some(import), Some((last, user))) if Arc::ptr_eq(import, last) => *user = number,
            _ => self.imports.extend(import.map(|import| (import.clone(), number))),
        }
        self.entries.push_back(Entry { id, transfer, route, result: Ok(()), is_from_peer });
        let is_full = match &mut self.held {
            // Within the GPU even a long copy takes less time than its calls.
            _ if is_from_peer => self.gathered().is_multiple_of(LIST_LIMIT),
            Some((_, bytes)) => {
                *bytes += transfer.len;
                *bytes >= HOLD_BYTES || self.gathered().is_multiple_of(BATCH_LIMIT)
            }
            None => {
                transfer.len >= WORTH_ITS_OWN_EVENT || self.gathered().is_multiple_of(STAGING_BATCH)
            }
        };
        if is_full {
            self.release();
        }
    }

    /// Says whether a flush leaves the gathered copies, and the next one, to wait for more.
    pub fn hold(&mut self, holds: bool) {
        self.held = holds.then(|| self.held.unwrap_or_else(|| (Instant::now(), 0)));
    }

    /// Flushes even what is held.
    pub fn release(&mut self) {
        self.held = None;
        self.flush();
    }

    fn gathered(&self) -> usize {
        self.entries.len() - self.issued
    }

    fn suits_kernel(&mut self, transfer: &Transfer, route: Route) -> bool {
        let is_wanted = route == Route::WithinGpu || transfer.len <= KERNEL_LIMIT;
        let queued = self.reported..self.reported + self.entries.len() as u64;
        is_wanted
            && !matches!(self.kernel, Kernel::Unavailable)
            && self.reachable.covers(&self.context, transfer.read(), queued.clone())
            && self.reachable.covers(&self.context, transfer.written(), queued)
    }

    /// Of two short uploads in a row to the same place, such as a flag or a counter, only the
    /// second leaves a trace. The first is reported along with it.
    fn drop_if_overwritten(&mut self, next: &Transfer) {
        if self.gathered() > 0
            && let Some(Entry { transfer: last, .. }) = self.entries.back_mut()
            && (last.is_upload && next.is_upload && next.len <= SHORT_UPLOAD)
            && last.written() == next.written()
        {
            (last.to, last.from, last.len) = (0, 0, 0);
        }
    }

    /// Starts what is gathered, unless it has to wait for earlier copies or will soon have company.
    pub fn flush(&mut self) {
        self.held.take_if(|(since, _)| since.elapsed() >= HOLD_TIME);
        if self.held.is_none() {
            self.issue(false);
        }
        if let Err(error) = self.calls.record() {
            log::warn!("waiting for GPU copies, since {error}");
            self.wait();
        }
    }

    fn issue(&mut self, is_urgent: bool) {
        while self.gathered() > 0 {
            match self.choose(is_urgent) {
                Step::Wait => return,
                Step::Launch(entries, cost) => self.launch(entries, cost),
                Step::Call => {
                    let gathered = &mut self.entries.make_contiguous()[self.issued..];
                    // SAFETY: promised to `push`.
                    self.issued += unsafe { self.calls.issue(gathered) };
                }
                Step::CallThroughHost => {
                    // SAFETY: promised to `push`.
                    unsafe { self.calls.issue_through_host(&mut self.entries[self.issued]) };
                    if self.counters.bounced == 0 {
                        log::warn!(
                            "IPC copies go through the host while the GPU is too busy for the copy kernel"
                        );
                    }
                    self.counters.bounced += 1;
                    self.issued += 1;
                }
            }
        }
    }

    fn choose(&mut self, is_urgent: bool) -> Step {
        let (route, gathered) = (self.entries[self.issued].route, self.gathered());
        if let Kernel::Ready(launcher) = &mut self.kernel
            && launcher.is_busy()
        {
            let is_due = is_urgent
                || gathered >= LIST_LIMIT
                || launcher.last_launch.elapsed() >= LAUNCH_INTERVAL;
            if !route.allows_kernel() || !is_due || launcher.is_full() || launcher.is_blocked() {
                return Step::Wait;
            }
            let (entries, cost) = self.make_list();
            return if self.list.is_empty() { Step::Wait } else { Step::Launch(entries, cost) };
        }

        let (entries, cost) = self.make_list();
        let is_within_gpu = route == Route::WithinGpu;
        if self.list.is_empty() || (!is_within_gpu && self.list.len() < 2) {
            return Step::Call;
        }
        self.load_kernel();
        let takes_kernel = match &mut self.kernel {
            Kernel::Unavailable => return Step::Call,
            Kernel::NotLoaded => false,
            Kernel::Ready(launcher) => {
                (is_within_gpu || launcher.estimator.choose_kernel(cost)) && !launcher.is_blocked()
            }
        };
        match takes_kernel {
            true if self.calls.is_busy() => Step::Wait,
            true => Step::Launch(entries, cost),
            false if is_within_gpu => Step::CallThroughHost,
            false => Step::Call,
        }
    }

    /// Lists the gathered copies that one launch can make. Returns the number of their entries,
    /// and what their copy calls would take.
    fn make_list(&mut self) -> (usize, Duration) {
        self.list.clear();
        let (mut read, mut written) = (AddrRange::default(), AddrRange::default());
        let (mut entries, mut cost) = (0, 0);
        for (position, entry @ Entry { transfer, .. }) in
            self.entries.range(self.issued..).enumerate()
        {
            if transfer.len == 0 {
                continue;
            }
            (read, written) = (read.hull(transfer.read()), written.hull(transfer.written()));
            let is_hazard = |other: &Transfer| other.reads_or_is_read(transfer);
            if !entry.route.allows_kernel()
                || self.list.len() == LIST_LIMIT
                || (read.overlaps(written) && self.list.iter().chain([transfer]).any(is_hazard))
            {
                break;
            }
            self.list.push(*transfer);
            (entries, cost) = (position + 1, cost + entry.cost_without_kernel());
        }
        (entries, Duration::from_nanos(cost))
    }

    fn load_kernel(&mut self) {
        if matches!(self.kernel, Kernel::NotLoaded) {
            match Launcher::new(&self.context) {
                Ok(launcher) => {
                    self.kernel = launcher.map(Box::new).map_or(Kernel::NotLoaded, Kernel::Ready)
                }
                Err(error) => self.give_up_kernel(&error),
            }
        }
    }

    fn launch(&mut self, entries: usize, cost: Duration) {
        let Kernel::Ready(launcher) = &mut self.kernel else { return };
        // SAFETY: promised to `push`, which has found the ranges reachable.
        match unsafe { launcher.launch(&self.list, entries, cost) } {
            Ok(()) => {
                self.counters.launches += 1;
                self.issued += entries;
            }
            Err(error) => {
                self.wait_for_launches();
                self.give_up_kernel(&error);
            }
        }
    }

    fn give_up_kernel(&mut self, reason: &Error) {
        let level = if reason.is_unsupported() { log::Level::Info } else { log::Level::Warn };
        log::log!(level, "GPU copies are made without the copy kernel: {reason}");
        self.kernel = Kernel::Unavailable;
    }

    /// Starts what is gathered and notes what has completed. Blocks only after a failure.
    pub fn advance(&mut self) {
        self.flush();
        while self.poll_calls() || self.poll_launches() {
            self.flush();
        }
    }

    /// True if that completed any copy.
    fn poll_calls(&mut self) -> bool {
        let Some((entries, result)) = self.calls.poll() else { return false };
        if result.is_ok() {
            self.completed += entries;
        } else {
            let covered = self.entries.range_mut(self.completed..self.completed + entries);
            covered.for_each(|entry| entry.result = result.clone());
            // Even a failed copy is reported only once nothing can touch its buffers. The entries
            // carry any further error.
            let _ = self.synchronize();
        }
        true
    }

    /// True if a launch has had its outcome.
    fn poll_launches(&mut self) -> bool {
        let Kernel::Ready(launcher) = &mut self.kernel else { return false };
        match launcher.poll() {
            None => return false,
            Some(Outcome::Done(entries)) => {
                let done = self.entries.range(self.completed..self.completed + entries);
                done.for_each(|entry| self.counters.count(entry.transfer.len));
                self.completed += entries;
            }
            // No copy of a launch reads what another writes, so making one again does no harm.
            Some(Outcome::Revoked) => {
                self.counters.revocations += 1;
                self.issued = self.completed;
            }
            Some(Outcome::Failed(error)) => {
                let failed = self.entries.range_mut(self.completed..self.issued);
                failed.for_each(|entry| entry.result = Err(error.clone()));
                self.completed = self.issued;
            }
        }
        true
    }

    fn wait_for_launches(&mut self) {
        while matches!(&self.kernel, Kernel::Ready(launcher) if launcher.is_busy()) {
            if !self.poll_launches() {
                std::hint::spin_loop();
            }
        }
    }

    /// Returns once every copy has completed or is with the copy calls.
    fn issue_all(&mut self) {
        self.held = None;
        loop {
            self.issue(true);
            if self.gathered() > 0 && self.calls.is_busy() {
                // The entries carry any error.
                let _ = self.synchronize();
            }
            self.wait_for_launches();
            if self.gathered() == 0 {
                return;
            }
        }
    }

    /// Waits until every copy has completed.
    pub fn wait(&mut self) {
        self.issue_all();
        if self.calls.is_busy() {
            // The entries carry any error.
            let _ = self.synchronize();
        }
    }

    /// Has `copy` queue a copy call after everything else, and waits.
    pub fn copy_now(
        &mut self,
        copy: impl FnOnce(&dyn Driver, &Stream) -> Result<()>,
    ) -> Result<()> {
        self.issue_all();
        // Part of a refused copy may be queued, so always wait.
        let queued = self.context.with(|driver| copy(driver, self.calls.stream()));
        queued.and(self.synchronize())
    }

    /// Waits for the copy calls.
    fn synchronize(&mut self) -> Result<()> {
        let result = self.calls.synchronize();
        for entry in self.entries.range_mut(self.completed..self.issued) {
            if entry.result.is_ok() {
                entry.result = result.clone();
            }
        }
        self.completed = self.issued;
        result
    }

    /// Lets go of the peers' memory that the completed copies have read.
    pub fn release_imports(&mut self) {
        let completed = self.reported + self.completed as u64;
        while self.imports.pop_front_if(|(_, user)| *user < completed).is_some() {}
    }

    /// Hands `done` the id and the outcome of each copy that has completed. Returns their number.
    pub fn report(&mut self, done: &mut impl FnMut(u64, Result<()>)) -> usize {
        self.release_imports();
        let count = std::mem::take(&mut self.completed);
        self.issued -= count;
        self.reported += count as u64;
        self.entries.drain(..count).for_each(|entry| done(entry.id, entry.result));
        count
    }
}

impl Drop for CopyStream {
    fn drop(&mut self) {
        self.wait();
        self.entries.drain(..).for_each(|entry| log_failure(entry.result));
    }
}
