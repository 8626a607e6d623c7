//! One stream on one device, and the copies on their way through it.
//!
//! A copy is first *gathered* into a run of copies that do not conflict. The run is *issued* to
//! the stream, in one call if possible, and *marked* by an event. When the event has passed, its
//! copies have *landed* and wait to be reported. The effect is that of copying in order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::Result;
use crate::beacon::Beacon;
use crate::context::Context;
use crate::driver::{Event, Stream, Transfer};
use crate::error::carry_on;
use crate::ipc::Mapping;
use crate::span::Span;

/// The most copies in a run. A longer one would keep the peer waiting for the first of them.
pub(crate) const RUN_LIMIT: usize = 32;

/// A copy this long takes more time than the calls that batching would save.
const WORTH_ITS_OWN_EVENT: usize = 64 << 10;

/// A beacon cannot show a failure, so a mark this old has its event queried too.
const BEACON_PATIENCE: Duration = Duration::from_micros(20);

/// A point in the stream.
struct Mark {
    event: Event,
    /// What the beacon shows from this point on.
    signal: Option<u32>,
    made: Instant,
    /// How many entries lie between the previous mark and this one.
    count: usize,
}

/// A copy that has not been reported.
struct Entry {
    ticket: u64,
    transfer: Transfer,
    result: Result<()>,
    /// Keeps a peer's memory mapped while the copy reads it.
    import: Option<Arc<Mapping>>,
}

pub(crate) struct Lane {
    context: Arc<Context>,
    /// Taken only by `drop`.
    stream: Option<Stream>,
    spare_events: Vec<Event>,
    beacon: Option<Beacon>,
    /// Oldest first.
    marks: VecDeque<Mark>,
    /// Oldest first. The counts below are of leading entries: `landed <= marked <= issued`.
    entries: VecDeque<Entry>,
    landed: usize,
    marked: usize,
    issued: usize,
    /// The transfers of the entries that are not yet issued.
    run: Vec<Transfer>,
}

impl Lane {
    pub fn new(context: Arc<Context>, events: usize) -> Result<Lane> {
        let stream = context.with(|driver| driver.create_stream())?;
        let mut lane = Lane {
            beacon: Beacon::new(&context),
            context,
            stream: Some(stream),
            spare_events: Vec::new(),
            marks: VecDeque::new(),
            entries: VecDeque::new(),
            landed: 0,
            marked: 0,
            issued: 0,
            run: Vec::with_capacity(RUN_LIMIT),
        };
        for _ in 0..events.max(1) {
            lane.spare_events.push(lane.context.with(|driver| driver.create_event())?);
        }
        Ok(lane)
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    fn stream(&self) -> &Stream {
        self.stream.as_ref().expect("the stream lives as long as the lane")
    }

    /// The copies that may not have landed.
    pub fn unfinished(&self) -> impl Iterator<Item = &Transfer> {
        self.entries.range(self.landed..).map(|entry| &entry.transfer)
    }

    /// Whether a copy into `span` may not have landed.
    pub fn will_write(&self, span: Span) -> bool {
        self.unfinished().any(|copy| copy.written().overlaps(span))
    }

    /// Queues a copy. A lone or long one starts at once; others wait for company or a poll.
    ///
    /// # Safety
    /// Both ranges stay valid until the ticket is reported or the lane is dropped.
    pub unsafe fn push(&mut self, transfer: Transfer, ticket: u64, import: Option<Arc<Mapping>>) {
        let is_alone = self.entries.len() == self.landed;
        // A batch has no order, so a conflict ends the run.
        if self.run.iter().any(|other| other.conflicts_with(&transfer)) {
            self.issue();
        }
        self.run.push(transfer);
        // Within the GPU even a long copy takes less time than its calls.
        let is_slow = import.is_none() && transfer.len >= WORTH_ITS_OWN_EVENT;
        self.entries.push_back(Entry { ticket, transfer, result: Ok(()), import });
        if is_alone || is_slow || self.run.len() >= RUN_LIMIT {
            self.flush();
        }
    }

    /// Starts what is gathered.
    pub fn flush(&mut self) {
        self.issue();
        self.mark();
    }

    /// Hands the run to the stream. A copy that is refused fails alone.
    fn issue(&mut self) {
        let (Some(stream), false) = (&self.stream, self.run.is_empty()) else { return };
        let entered = self.context.with(|driver| {
            // SAFETY: promised to `push`.
            if self.run.len() > 1 && unsafe { driver.copy_batch(stream, &self.run) } {
                return Ok(());
            }
            for entry in self.entries.range_mut(self.issued..) {
                // SAFETY: promised to `push`.
                entry.result = unsafe { driver.copy(stream, &entry.transfer) };
            }
            Ok(())
        });
        if entered.is_err() {
            self.entries.range_mut(self.issued..).for_each(|entry| entry.result = entered.clone());
        }
        self.run.clear();
        self.issued = self.entries.len();
    }

    /// Puts a mark behind what is issued, if the pool has an event for it.
    fn mark(&mut self) {
        let (Some(stream), true) = (&self.stream, self.marked < self.issued) else { return };
        let Some(event) = self.spare_events.pop() else { return };
        let last = &self.entries[self.issued - 1];
        let is_chunk = last.import.is_none() && last.transfer.len > WORTH_ITS_OWN_EVENT;
        // A signal holds up the next copy for some microseconds, which a pipeline cannot afford.
        let beacon = self.beacon.as_mut().filter(|_| !is_chunk);
        let recorded = self.context.with(|driver| {
            // SAFETY: `drop` waits for the stream.
            let signal = beacon.and_then(|beacon| unsafe { beacon.signal(driver, stream) });
            driver.record(&event, stream).map(|()| signal)
        });
        match recorded {
            Ok(signal) => {
                let count = self.issued - self.marked;
                self.marks.push_back(Mark { event, signal, made: Instant::now(), count });
                self.marked = self.issued;
            }
            Err(error) => {
                log::warn!("waiting for GPU copies, since {error}");
                self.spare_events.push(event);
                self.wait();
            }
        }
    }

    fn has_passed(&self, mark: &Mark) -> Result<bool> {
        match self.beacon.as_ref().zip(mark.signal) {
            Some((beacon, signal)) if beacon.has_shown(signal) => Ok(true),
            Some(_) if mark.made.elapsed() < BEACON_PATIENCE => Ok(false),
            _ => self.context.with(|driver| driver.has_passed(&mark.event)),
        }
    }

    /// Starts what is gathered and notes what has landed. Blocks only after a failure.
    pub fn advance(&mut self) {
        self.flush();
        while let Some(mark) = self.marks.front() {
            match self.has_passed(mark) {
                Ok(false) => break,
                Ok(true) => {
                    self.landed += mark.count;
                    self.spare_events.extend(self.marks.pop_front().map(|mark| mark.event));
                    self.mark();
                }
                Err(error) => {
                    let covered = self.entries.range_mut(self.landed..self.landed + mark.count);
                    covered.for_each(|entry| entry.result = Err(error.clone()));
                    // Even a failed copy is reported only once nothing can touch its buffers.
                    self.wait();
                }
            }
        }
    }

    /// Waits until every copy has landed.
    pub fn wait(&mut self) {
        if self.landed < self.entries.len() {
            self.issue();
            // The entries carry any error.
            let _ = self.synchronize();
        }
    }

    /// Copies after everything queued, and waits.
    ///
    /// # Safety
    /// Both ranges are valid.
    pub unsafe fn copy_now(&mut self, transfer: &Transfer) -> Result<()> {
        self.issue();
        // SAFETY: the caller's promise. Part of a refused copy may be queued, so always wait.
        let queued = self.context.with(|driver| unsafe { driver.copy(self.stream(), transfer) });
        queued.and(self.synchronize())
    }

    fn synchronize(&mut self) -> Result<()> {
        let result = self.context.with(|driver| driver.synchronize(self.stream()));
        for entry in self.entries.range_mut(self.landed..self.issued) {
            entry.import = None;
            if entry.result.is_ok() {
                entry.result = result.clone();
            }
        }
        self.spare_events.extend(self.marks.drain(..).map(|mark| mark.event));
        (self.landed, self.marked) = (self.issued, self.issued);
        result
    }

    /// The ticket and outcome of the oldest copy, if it has landed.
    pub fn take_landed(&mut self) -> Option<(u64, Result<()>)> {
        self.landed = self.landed.checked_sub(1)?;
        self.marked -= 1;
        self.issued -= 1;
        self.entries.pop_front().map(|entry| (entry.ticket, entry.result))
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.wait();
        self.entries.drain(..).for_each(|entry| carry_on(entry.result));
        carry_on(self.context.with(|driver| {
            self.spare_events.drain(..).for_each(|event| carry_on(driver.destroy_event(event)));
            self.stream.take().map_or(Ok(()), |stream| driver.destroy_stream(stream))
        }));
    }
}
