//! The data calls: posting operations and reading what became of them.

use std::time::{Duration, Instant};

use super::{CounterId, Domain, EndpointId, Guard, QueueId, Source, State};
use crate::atomic::Atomic;
use crate::transport::{Progress, Put};
use crate::{
    Action, Addr, Buffer, Completion, CompletionLevel, Count, Error, ErrorEntry, Header,
    INJECT_LIMIT, OpFlags, Operation, Probe, Receive, Result, Selector,
};

/// A reader that finds completions waiting skips progress, but not more often than this in a row.
const MOST_SKIPS: u32 = 64;

/// Idle passes between offers of the core to others: while they take it, and while they do not.
const PATIENCE: std::ops::RangeInclusive<u32> = 4..=2048;

/// A yield that took this long may have let another poller run. One that took longer gave a whole time
/// slice to someone who computes, which is too dear to do at the first idle moment.
const SWITCH: std::ops::Range<Duration> = Duration::from_micros(1)..Duration::from_micros(300);

/// What reading a completion queue found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Polled {
    /// This many completions, which may be none.
    Read(usize),
    /// An error entry is next; take it with [`State::take_error`].
    Error,
}

/// Keeps pollers from starving posters when there are more of both than cores.
#[derive(Default)]
pub(super) struct YieldBackoff {
    skips: u32,
    idle_passes: u32,
    patience: u32,
    preemptions: i64,
}

impl State {
    /// Sends a message.
    #[inline(always)]
    #[expect(clippy::too_many_arguments, reason = "an `Operation` is built only off the fast path")]
    pub fn send(
        &mut self,
        endpoint: EndpointId,
        to: Addr,
        header: Header,
        level: CompletionLevel,
        buffer: Buffer,
        context: usize,
        options: OpFlags,
    ) -> Result<()> {
        let sent =
            buffer.as_bytes().filter(|_| level == CompletionLevel::Inject).is_some_and(|payload| {
                self.send_at_once(endpoint, to, &header, payload, context, options)
            });
        if sent {
            return Ok(());
        }
        let action = Action::Send { header, level };
        self.post(endpoint, Operation { to, action, buffer, context, options })
    }

    /// The usual case of [`Self::send`] at [`CompletionLevel::Inject`]: copies a small message out and
    /// completes it. False if anything stands in the way, and then nothing has happened.
    #[inline(always)]
    pub fn send_at_once(
        &mut self,
        endpoint: EndpointId,
        to: Addr,
        header: &Header,
        payload: &[u8],
        context: usize,
        options: OpFlags,
    ) -> bool {
        let (endpoint, resources) = (&mut self.endpoints[endpoint.index()], &mut self.resources);
        (payload.len() <= INJECT_LIMIT || !options.contains(OpFlags::INJECT))
            && endpoint.send_at_once(resources, to, header, payload, context, options)
    }

    /// The usual case of [`Self::post`] for a small write. False if anything stands in the way,
    /// and then nothing has happened.
    #[inline(always)]
    pub fn put_at_once(&mut self, endpoint: EndpointId, to: Addr, put: &Put) -> bool {
        self.endpoints[endpoint.index()].put_at_once(&mut self.resources, to, put)
    }

    /// Starts an operation of any kind.
    pub fn post(&mut self, endpoint: EndpointId, operation: Operation) -> Result<()> {
        self.endpoints[endpoint.index()].post(&mut self.resources, operation)
    }

    /// Copies an atomic's operands and compare values into the form that [`Action`] takes.
    pub fn gather_operands(
        &mut self,
        endpoint: EndpointId,
        atomic: Atomic,
        operands: &Buffer,
        compare: &Buffer,
    ) -> Result<Box<[u8]>> {
        self.endpoints[endpoint.index()].gather_operands(atomic, [operands, compare])
    }

    /// Posts a receive for the oldest message that `selector` accepts.
    #[inline(always)]
    pub fn receive(
        &mut self,
        endpoint: EndpointId,
        selector: Selector,
        receive: Receive,
    ) -> Result<()> {
        let Some(receive) = self.receive_at_once(endpoint, &selector, receive) else {
            return Ok(());
        };
        self.endpoints[endpoint.index()].receive(&mut self.resources, selector, receive)
    }

    /// The usual case of [`Self::receive`]: no message waits. Otherwise hands the receive back.
    #[inline(always)]
    pub fn receive_at_once(
        &mut self,
        endpoint: EndpointId,
        selector: &Selector,
        receive: Receive,
    ) -> Option<Receive> {
        self.endpoints[endpoint.index()].receive_at_once(selector, receive)
    }

    /// Looks for a message that has arrived. The answer is a completion or an error entry.
    pub fn probe(
        &mut self,
        endpoint: EndpointId,
        selector: Selector,
        probe: Probe,
        context: usize,
    ) -> Result<()> {
        self.endpoints[endpoint.index()].probe(&mut self.resources, selector, probe, context)
    }

    /// Receives the message that was claimed under the receive's context.
    pub fn receive_claimed(&mut self, endpoint: EndpointId, receive: Receive) -> Result<()> {
        self.endpoints[endpoint.index()].receive_claimed(&mut self.resources, receive)
    }

    /// Drops the message that was claimed under `context`.
    pub fn discard_claimed(&mut self, endpoint: EndpointId, context: usize) -> Result<()> {
        self.endpoints[endpoint.index()].discard_claimed(&mut self.resources, context)
    }

    /// Cancels a receive that has no message yet. It ends in an error entry.
    pub fn cancel(&mut self, endpoint: EndpointId, context: usize) -> Result<()> {
        self.endpoints[endpoint.index()].cancel(&mut self.resources, context)
    }

    /// Takes the next entry of a queue if it is an error entry.
    pub fn take_error(&mut self, queue: QueueId) -> Option<ErrorEntry> {
        self.resources.queues[queue.index()].pop_error()
    }

    #[inline(always)]
    pub(super) fn driven_by(&self, source: Source) -> &[EndpointId] {
        match source {
            Source::Queue(id) => &self.resources.queues[id.index()].endpoints,
            Source::Counter(id) => &self.resources.counters[id.index()].endpoints,
        }
    }

    /// One pass over the endpoints that report to `source`.
    #[inline(always)]
    pub(super) fn progress(&mut self, source: Source) -> Progress {
        if let &[only] = self.driven_by(source) {
            return self.endpoints[only.index()].progress(&mut self.resources);
        }
        self.progress_several(source)
    }

    #[inline(never)]
    fn progress_several(&mut self, source: Source) -> Progress {
        let (mut progress, mut position) = (Progress::empty(), 0);
        while let Some(&id) = self.driven_by(source).get(position) {
            progress |= self.endpoints[id.index()].progress(&mut self.resources);
            position += 1;
        }
        progress
    }

    #[inline(always)]
    pub(super) fn pop(&mut self, id: QueueId, most: usize, each: impl FnMut(Completion)) -> Polled {
        let queue = &mut self.resources.queues[id.index()];
        let count = queue.pop(most, each);
        if count == 0 && queue.error_is_next() { Polled::Error } else { Polled::Read(count) }
    }
}

impl Domain {
    /// Makes progress, and hands `each` up to `most` completions.
    #[inline(always)]
    pub fn read(
        &self,
        queue: QueueId,
        most: usize,
        each: impl FnMut(Completion),
    ) -> Result<Polled> {
        let mut state = self.enter()?;
        let State { resources, yield_backoff, .. } = &mut *state;
        let waiting = &mut resources.queues[queue.index()];
        if (1..=waiting.len()).contains(&most)
            && yield_backoff.skips < MOST_SKIPS
            && !waiting.error_is_next()
        {
            (yield_backoff.skips, yield_backoff.idle_passes) = (yield_backoff.skips + 1, 0);
            return Ok(Polled::Read(waiting.pop(most, each)));
        }
        yield_backoff.skips = 0;
        let worked = state.progress(Source::Queue(queue)).contains(Progress::WORKED);
        let polled = state.pop(queue, most, each);
        // An error entry counts as idle, since that is all that a caller who peeks in a loop sees.
        self.pace(state, !worked && !matches!(polled, Polled::Read(1..)));
        Ok(polled)
    }

    /// Makes progress, and reads a counter.
    pub fn read_counter(&self, counter: CounterId) -> Result<Count> {
        let mut state = self.enter()?;
        let idle = !state.progress(Source::Counter(counter)).contains(Progress::WORKED);
        let count = state.resources.counters[counter.index()].count();
        self.pace(state, idle);
        Ok(count)
    }

    /// Runs a data call. A caller that is told to try again is as good as polling.
    #[inline(always)]
    pub fn call(&self, call: impl FnOnce(&mut State) -> Result<()>) -> Result<()> {
        let mut state = self.enter()?;
        let result = call(&mut state);
        if matches!(result, Err(Error::Again)) {
            self.pace(state, true);
        }
        result
    }

    #[inline(always)]
    pub(super) fn pace(&self, mut state: Guard<State>, idle: bool) {
        let yield_backoff = &mut state.yield_backoff;
        yield_backoff.idle_passes = if idle { yield_backoff.idle_passes + 1 } else { 0 };
        if yield_backoff.idle_passes > yield_backoff.patience {
            drop(state);
            self.offer_core();
        }
    }

    #[cold]
    fn offer_core(&self) {
        let start = Instant::now();
        std::thread::yield_now();
        let preemptions = SWITCH.contains(&start.elapsed()).then(weft_os::preemptions);
        if let Ok(mut state) = self.enter() {
            let YieldBackoff { idle_passes, patience, preemptions: known, .. } =
                &mut state.yield_backoff;
            // A busy kernel can take as long without running anyone else.
            let was_taken = preemptions.is_some_and(|now| std::mem::replace(known, now) != now);
            let next = if was_taken { *patience / 8 } else { *patience * 4 };
            (*idle_passes, *patience) = (0, next.clamp(*PATIENCE.start(), *PATIENCE.end()));
        }
    }
}
