//! Making copies with the library's copy calls.
//!
//! Copies that do not conflict are issued to the stream together, in one call if possible, and an
//! event is recorded behind them. When the event has passed, they have completed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::completion_flag::CompletionFlag;
use super::entry::{Entry, Route};
use crate::context::Context;
use crate::driver::{BATCH_LIMIT, Driver, Event, Stream, Transfer};
use crate::error::{Result, log_failure};
use crate::host_memory::HostMemory;

/// A copy through the host that is this long takes more time than the calls that batching saves.
pub(super) const WORTH_ITS_OWN_EVENT: usize = 64 << 10;

/// A completion flag cannot show a failure, so a checkpoint this old has its event queried too.
const FLAG_TIMEOUT: Duration = Duration::from_micros(20);

const BOUNCE_LEN: usize = 1 << 20;

/// A point in the stream.
struct Checkpoint {
    event: Event,
    /// What the completion flag shows from this point on.
    signal: Option<u32>,
    made: Instant,
    /// How many entries lie between the previous checkpoint and this one.
    entries: usize,
}

/// Its owner [synchronizes](Calls::synchronize) it before dropping it.
pub(super) struct Calls {
    context: Arc<Context>,
    /// Taken only by `drop`.
    stream: Option<Stream>,
    spare_events: Vec<Event>,
    flag: Option<CompletionFlag>,
    /// Oldest first.
    checkpoints: VecDeque<Checkpoint>,
    /// The entries that are issued and have no checkpoint behind them.
    unrecorded: usize,
    /// Whether the last of those is a chunk of a long transfer through the host.
    ends_in_chunk: bool,
    /// The transfers that are being issued.
    batch: Vec<Transfer>,
    bounce: Option<HostMemory>,
}

impl Calls {
    pub fn new(context: &Arc<Context>, events: usize) -> Result<Calls> {
        let mut calls = Calls {
            stream: Some(context.with(|driver| driver.create_stream())?),
            flag: CompletionFlag::new(context),
            context: context.clone(),
            spare_events: Vec::new(),
            checkpoints: VecDeque::new(),
            unrecorded: 0,
            ends_in_chunk: false,
            batch: Vec::with_capacity(BATCH_LIMIT),
            bounce: None,
        };
        for _ in 0..events.max(1) {
            calls.spare_events.push(context.with(|driver| driver.create_event())?);
        }
        Ok(calls)
    }

    pub fn stream(&self) -> &Stream {
        self.stream.as_ref().expect("only `drop` takes the stream")
    }

    /// Whether an entry is issued and has not completed.
    pub fn is_busy(&self) -> bool {
        self.unrecorded > 0 || !self.checkpoints.is_empty()
    }

    /// Issues one batch from the front of `entries`, and says how many it has taken. A copy that
    /// is refused fails alone.
    ///
    /// # Safety
    /// Their ranges stay valid until they have completed.
    pub unsafe fn issue(&mut self, entries: &mut [Entry]) -> usize {
        self.batch.clear();
        let mut count = 1;
        for (position, Entry { transfer, route, .. }) in entries.iter().enumerate() {
            // An empty entry goes with the next, which may have taken its place.
            if transfer.len == 0 {
                continue;
            }
            // A batch has no order, so a conflict ends it. The kernel may want the next copy.
            if self.batch.len() == BATCH_LIMIT
                || self.batch.iter().any(|other| other.conflicts_with(transfer))
                || (*route == Route::OwnCall && !self.batch.is_empty())
                || (*route == Route::WithinGpu && entries[0].route != Route::WithinGpu)
            {
                break;
            }
            self.batch.push(*transfer);
            count = position + 1;
            if *route == Route::OwnCall {
                break;
            }
        }

        let (entries, stream) = (&mut entries[..count], self.stream());
        let entered = self.context.with(|driver| {
            // SAFETY: the caller's promise.
            if self.batch.len() > 1 && unsafe { driver.copy_batch(stream, &self.batch) } {
                return Ok(());
            }
            for entry in entries.iter_mut().filter(|entry| entry.transfer.len > 0) {
                // SAFETY: the caller's promise.
                entry.result = unsafe { driver.copy(stream, &entry.transfer) };
            }
            Ok(())
        });
        if entered.is_err() {
            entries.iter_mut().for_each(|entry| entry.result = entered.clone());
        }
        let last = &entries[count - 1];
        self.ends_in_chunk = !last.is_from_peer && last.transfer.len > WORTH_ITS_OWN_EVENT;
        self.unrecorded += count;
        count
    }

    /// Issues a copy within the GPU as copies to the host and back, which need no room for a kernel.
    ///
    /// # Safety
    /// As for [`Self::issue`].
    pub unsafe fn issue_through_host(&mut self, entry: &mut Entry) {
        let bounce =
            self.bounce.take().map_or_else(|| HostMemory::new(&self.context, BOUNCE_LEN), Ok);
        entry.result = bounce.and_then(|bounce| {
            let host = self.bounce.insert(bounce).address();
            let (Transfer { to, from, len, .. }, stream) = (entry.transfer, self.stream());
            let copy = |driver: &dyn Driver, to, from, len| {
                // SAFETY: the caller's promise. The stream is waited for before the buffer is freed.
                unsafe { driver.copy(stream, &Transfer { to, from, len, is_upload: false }) }
            };
            self.context.with(|driver| {
                (0..len).step_by(BOUNCE_LEN).try_for_each(|done| {
                    let part = BOUNCE_LEN.min(len - done);
                    copy(driver, host, from + done, part)?;
                    copy(driver, to + done, host, part)
                })
            })
        });
        self.ends_in_chunk = false;
        self.unrecorded += 1;
    }

    /// Puts a checkpoint behind what is issued, if the pool has an event for it.
    pub fn record(&mut self) -> Result<()> {
        let (Some(stream), 1..) = (&self.stream, self.unrecorded) else { return Ok(()) };
        let Some(event) = self.spare_events.pop() else { return Ok(()) };
        // A signal holds up the next copy for some microseconds, which a pipeline cannot afford.
        let flag = self.flag.as_mut().filter(|_| !self.ends_in_chunk);
        let recorded = self.context.with(|driver| {
            // SAFETY: the stream is waited for before the flag is dropped.
            let signal = flag.and_then(|flag| unsafe { flag.signal(driver, stream) });
            driver.record(&event, stream).map(|()| signal)
        });
        match recorded {
            Ok(signal) => {
                let entries = std::mem::take(&mut self.unrecorded);
                self.checkpoints.push_back(Checkpoint {
                    event,
                    signal,
                    made: Instant::now(),
                    entries,
                });
                Ok(())
            }
            Err(error) => {
                self.spare_events.push(event);
                Err(error)
            }
        }
    }

    /// The number of entries before the oldest checkpoint, if the stream has passed that or has
    /// failed. After a failure they may still be running.
    pub fn poll(&mut self) -> Option<(usize, Result<()>)> {
        let checkpoint = self.checkpoints.front()?;
        let has_passed = match self.flag.as_ref().zip(checkpoint.signal) {
            Some((flag, signal)) if flag.has_reached(signal) => Ok(true),
            Some(_) if checkpoint.made.elapsed() < FLAG_TIMEOUT => Ok(false),
            _ => self.context.with(|driver| driver.query(&checkpoint.event)),
        };
        let checkpoint = self.checkpoints.pop_front_if(|_| has_passed != Ok(false))?;
        self.spare_events.push(checkpoint.event);
        Some((checkpoint.entries, has_passed.map(drop)))
    }

    /// Waits for all that is issued.
    pub fn synchronize(&mut self) -> Result<()> {
        self.spare_events.extend(self.checkpoints.drain(..).map(|checkpoint| checkpoint.event));
        self.unrecorded = 0;
        self.context.with(|driver| driver.synchronize(self.stream()))
    }
}

impl Drop for Calls {
    fn drop(&mut self) {
        log_failure(self.context.with(|driver| {
            self.spare_events.drain(..).for_each(|event| log_failure(driver.destroy_event(event)));
            self.stream.take().map_or(Ok(()), |stream| driver.destroy_stream(stream))
        }));
    }
}
