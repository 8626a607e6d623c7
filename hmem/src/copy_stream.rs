//! One stream on one device, and the copies on their way through it.
//!
//! A copy first joins a *batch* of copies that do not conflict. The batch is *issued* to the
//! stream, in one call if possible, and an event is *recorded* behind it. When the event has
//! passed, its copies have *completed* and wait to be reported. The effect is that of copying in
//! order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::completion_flag::CompletionFlag;
use crate::context::Context;
use crate::driver::{BATCH_LIMIT, Event, Stream, Transfer};
use crate::error::{Result, log_failure};
use crate::mapping::Mapping;
use crate::range::AddrRange;

/// A copy this long takes more time than the calls that batching would save.
const WORTH_ITS_OWN_EVENT: usize = 64 << 10;

/// A completion flag cannot show a failure, so a checkpoint this old has its event queried too.
const FLAG_TIMEOUT: Duration = Duration::from_micros(20);

/// A point in the stream.
struct Checkpoint {
    event: Event,
    /// What the completion flag shows from this point on.
    signal: Option<u32>,
    made: Instant,
    /// How many entries lie between the previous checkpoint and this one.
    count: usize,
}

/// A copy that has not been reported.
struct Entry {
    id: u64,
    transfer: Transfer,
    result: Result<()>,
    /// Keeps a peer's memory mapped while the copy reads it.
    import: Option<Arc<Mapping>>,
}

pub(crate) struct CopyStream {
    context: Arc<Context>,
    /// Taken only by `drop`.
    stream: Option<Stream>,
    spare_events: Vec<Event>,
    flag: Option<CompletionFlag>,
    /// Oldest first.
    checkpoints: VecDeque<Checkpoint>,
    /// Oldest first. The counts below are of leading entries: `completed <= recorded <= issued`.
    entries: VecDeque<Entry>,
    completed: usize,
    recorded: usize,
    issued: usize,
    /// The transfers of the entries that are not yet issued.
    batch: Vec<Transfer>,
}

impl CopyStream {
    pub fn new(context: Arc<Context>, events: usize) -> Result<CopyStream> {
        let stream = context.with(|driver| driver.create_stream())?;
        let mut stream = CopyStream {
            flag: CompletionFlag::new(&context),
            context,
            stream: Some(stream),
            spare_events: Vec::new(),
            checkpoints: VecDeque::new(),
            entries: VecDeque::new(),
            completed: 0,
            recorded: 0,
            issued: 0,
            batch: Vec::with_capacity(BATCH_LIMIT),
        };
        for _ in 0..events.max(1) {
            stream.spare_events.push(stream.context.with(|driver| driver.create_event())?);
        }
        Ok(stream)
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    fn stream(&self) -> &Stream {
        self.stream.as_ref().expect("only `drop` takes the stream")
    }

    /// The copies that may not have completed.
    pub fn unfinished(&self) -> impl Iterator<Item = &Transfer> {
        self.entries.range(self.completed..).map(|entry| &entry.transfer)
    }

    /// Whether a copy into `range` may not have completed.
    pub fn will_write(&self, range: AddrRange) -> bool {
        self.unfinished().any(|copy| copy.written().overlaps(range))
    }

    /// Queues a copy. A lone or long one starts at once; others wait for a full batch or a poll.
    ///
    /// # Safety
    /// Both ranges stay valid until the id is reported or the copy stream is dropped.
    pub unsafe fn push(&mut self, transfer: Transfer, id: u64, import: Option<Arc<Mapping>>) {
        let is_alone = self.entries.len() == self.completed;
        // A batch has no order, so a conflict ends it.
        if self.batch.iter().any(|other| other.conflicts_with(&transfer)) {
            self.issue();
        }
        self.batch.push(transfer);
        // Within the GPU even a long copy takes less time than its calls.
        let is_slow = import.is_none() && transfer.len >= WORTH_ITS_OWN_EVENT;
        self.entries.push_back(Entry { id, transfer, result: Ok(()), import });
        if is_alone || is_slow || self.batch.len() >= BATCH_LIMIT {
            self.flush();
        }
    }

    /// Starts what is gathered.
    pub fn flush(&mut self) {
        self.issue();
        self.record();
    }

    /// Hands the batch to the stream. A copy that is refused fails alone.
    fn issue(&mut self) {
        let (Some(stream), false) = (&self.stream, self.batch.is_empty()) else { return };
        let entered = self.context.with(|driver| {
            // SAFETY: promised to `push`.
            if self.batch.len() > 1 && unsafe { driver.copy_batch(stream, &self.batch) } {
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
        self.batch.clear();
        self.issued = self.entries.len();
    }

    /// Puts a checkpoint behind what is issued, if the pool has an event for it.
    fn record(&mut self) {
        let (Some(stream), true) = (&self.stream, self.recorded < self.issued) else { return };
        let Some(event) = self.spare_events.pop() else { return };
        let last = &self.entries[self.issued - 1];
        let is_chunk = last.import.is_none() && last.transfer.len > WORTH_ITS_OWN_EVENT;
        // A signal holds up the next copy for some microseconds, which a pipeline cannot afford.
        let flag = self.flag.as_mut().filter(|_| !is_chunk);
        let recorded = self.context.with(|driver| {
            // SAFETY: `drop` waits for the stream.
            let signal = flag.and_then(|flag| unsafe { flag.signal(driver, stream) });
            driver.record(&event, stream).map(|()| signal)
        });
        match recorded {
            Ok(signal) => {
                let count = self.issued - self.recorded;
                self.checkpoints.push_back(Checkpoint {
                    event,
                    signal,
                    made: Instant::now(),
                    count,
                });
                self.recorded = self.issued;
            }
            Err(error) => {
                log::warn!("waiting for GPU copies, since {error}");
                self.spare_events.push(event);
                self.wait();
            }
        }
    }

    fn query(&self, checkpoint: &Checkpoint) -> Result<bool> {
        match self.flag.as_ref().zip(checkpoint.signal) {
            Some((flag, signal)) if flag.has_reached(signal) => Ok(true),
            Some(_) if checkpoint.made.elapsed() < FLAG_TIMEOUT => Ok(false),
            _ => self.context.with(|driver| driver.query(&checkpoint.event)),
        }
    }

    /// Starts what is gathered and notes what has completed. Blocks only after a failure.
    pub fn advance(&mut self) {
        self.flush();
        while let Some(checkpoint) = self.checkpoints.front() {
            match self.query(checkpoint) {
                Ok(false) => break,
                Ok(true) => {
                    self.completed += checkpoint.count;
                    self.spare_events
                        .extend(self.checkpoints.pop_front().map(|checkpoint| checkpoint.event));
                    self.record();
                }
                Err(error) => {
                    let covered =
                        self.entries.range_mut(self.completed..self.completed + checkpoint.count);
                    covered.for_each(|entry| entry.result = Err(error.clone()));
                    // Even a failed copy is reported only once nothing can touch its buffers.
                    self.wait();
                }
            }
        }
    }

    /// Waits until every copy has completed.
    pub fn wait(&mut self) {
        if self.completed < self.entries.len() {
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
        for entry in self.entries.range_mut(self.completed..self.issued) {
            entry.import = None;
            if entry.result.is_ok() {
                entry.result = result.clone();
            }
        }
        self.spare_events.extend(self.checkpoints.drain(..).map(|checkpoint| checkpoint.event));
        (self.completed, self.recorded) = (self.issued, self.issued);
        result
    }

    /// The id and outcome of the oldest copy, if it has completed.
    pub fn take_completed(&mut self) -> Option<(u64, Result<()>)> {
        self.completed = self.completed.checked_sub(1)?;
        self.recorded -= 1;
        self.issued -= 1;
        self.entries.pop_front().map(|entry| (entry.id, entry.result))
    }
}

impl Drop for CopyStream {
    fn drop(&mut self) {
        self.wait();
        self.entries.drain(..).for_each(|entry| log_failure(entry.result));
        log_failure(self.context.with(|driver| {
            self.spare_events.drain(..).for_each(|event| log_failure(driver.destroy_event(event)));
            self.stream.take().map_or(Ok(()), |stream| driver.destroy_stream(stream))
        }));
    }
}
