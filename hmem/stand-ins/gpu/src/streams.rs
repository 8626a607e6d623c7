//! Streams and events. A copy happens as late as it possibly can.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::machine::Machine;
use crate::memory::{Span, overlap};
use crate::objects::{Event, Spin, Stream};
use crate::status::{INVALID_HANDLE, NOT_READY, Result, require};

const NO_STREAM: usize = 0;

impl Machine {
    pub fn create_stream(&mut self, flags: u32, shares_queue: bool, device: u32) -> Result<usize> {
        self.insist(flags == 1, "a blocking stream would wait for the application's kernels")?;
        let id = self.new_id();
        self.streams.insert(
            id,
            Stream {
                shares_queue,
                device,
                queue: VecDeque::new(),
                finished: 0,
                signals: VecDeque::new(),
                launches: VecDeque::new(),
            },
        );
        Ok(id)
    }

    pub fn stream(&mut self, id: usize, device: u32) -> Result<&mut Stream> {
        let is_here = self.streams.get(&id).is_some_and(|stream| stream.device == device);
        self.insist(is_here, "used a stream that is not on the current device")?;
        self.streams.get_mut(&id).ok_or(INVALID_HANDLE)
    }

    pub fn destroy_stream(&mut self, id: usize, device: u32) -> Result {
        let Stream { queue, launches, .. } = self.stream(id, device)?;
        let is_idle = queue.is_empty() && launches.is_empty();
        self.streams.remove(&id);
        self.insist(is_idle, "destroyed a stream with copies queued")
    }

    pub fn create_event(&mut self, device: u32) -> usize {
        let id = self.new_id();
        self.events.insert(id, Event { device, stream: NO_STREAM, position: 0, queried: true });
        id
    }

    fn event(&mut self, id: usize, device: u32) -> Result<&mut Event> {
        let is_here = self.events.get(&id).is_some_and(|event| event.device == device);
        self.insist(is_here, "used an event that is not on the current device")?;
        self.events.get_mut(&id).ok_or(INVALID_HANDLE)
    }

    pub fn destroy_event(&mut self, id: usize, device: u32) -> Result {
        self.event(id, device)?;
        self.events.remove(&id);
        Ok(())
    }

    pub fn record(&mut self, event: usize, stream: usize, device: u32) -> Result {
        let Stream { finished, queue, .. } = self.stream(stream, device)?;
        let position = *finished + queue.len();
        *self.event(event, device)? = Event { device, stream, position, queried: false };
        Ok(())
    }

    /// Has the event wait for the simulated kernel, if one is running.
    pub fn record_all(&mut self, event: usize, device: u32) -> Result {
        self.event(event, device)?.stream = NO_STREAM;
        Ok(())
    }

    /// For a call that on a real GPU waits until every kernel has ended.
    pub fn wait_for_kernels(&mut self) -> Result {
        let is_running = self.is_running_kernel();
        self.insist(!is_running, "waited for a kernel that waits for a message")
    }

    /// Whether the application's kernel leaves no room for another.
    pub fn is_full(&mut self) -> bool {
        self.is_running_kernel() && self.kernel.is_some_and(|kernel| kernel.fills_gpu)
    }

    pub fn is_running_kernel(&mut self) -> bool {
        let Some(Spin { address, value, .. }) = self.kernel else { return false };
        let Ok(region) = self.memory.at(address) else { return false };
        let byte = (region.backing.shadow + (address - region.span.start)) as *const u8;
        // SAFETY: the shadow of a live region is readable.
        self.kernel.take_if(|_| unsafe { byte.read_volatile() } != value).is_none()
    }

    pub fn signal(&mut self, stream: usize, word: usize, value: u32, device: u32) -> Result {
        require(self.memory.at(word)?.cpu_access)?;
        let Stream { finished, queue, signals, .. } = self.stream(stream, device)?;
        signals.push_back((*finished + queue.len(), word, value));
        Ok(())
    }

    /// The first query finds the event not ready; the second makes it so.
    pub fn query(&mut self, id: usize, device: u32) -> Result {
        let event = self.event(id, device)?;
        let Event { stream, position, queried, .. } = *event;
        event.queried = true;
        if stream == NO_STREAM {
            return if self.is_running_kernel() { Err(NOT_READY) } else { Ok(()) };
        }
        if queried { self.run(stream, position, device) } else { Err(NOT_READY) }
    }

    pub fn synchronize(&mut self, stream: usize, device: u32) -> Result {
        match self.run(stream, usize::MAX, device) {
            Err(NOT_READY) => self.insist(false, "waited for a copy that waits for a kernel"),
            other => other,
        }
    }

    pub fn synchronize_all(&mut self, device: u32) -> Result {
        let here = self.streams.iter().filter(|(_, stream)| stream.device == device);
        let ids: Vec<_> = here.map(|(&id, _)| id).collect();
        ids.into_iter().try_for_each(|id| self.synchronize(id, device))
    }

    /// Does the work that an event follows, if its stream still exists.
    pub fn pass(&mut self, id: usize, device: u32) -> Result {
        let Event { stream, position, .. } = *self.event(id, device)?;
        if self.streams.contains_key(&stream) { self.run(stream, position, device) } else { Ok(()) }
    }

    pub fn queue_copy(
        &mut self,
        to: usize,
        from: usize,
        len: usize,
        stream: usize,
        device: u32,
    ) -> Result {
        let (to, from) = (to..to + len, from..from + len);
        self.pieces(&to, device)?;
        self.pieces(&from, device)?;
        let homes = self.homes(&to, &from);
        let is_here = homes == [None, None] || homes.contains(&Some(device));
        self.insist(is_here, "copied device memory on a stream of another device")?;
        self.stream(stream, device)?.queue.push_back((to, from));
        Ok(())
    }

    /// Queues a copy between GPUs that needs no access from one to the other.
    pub fn queue_peer_copy(
        &mut self,
        to: (usize, u32),
        from: (usize, u32),
        len: usize,
        stream: usize,
        device: u32,
    ) -> Result {
        let [to, from] =
            [to, from].map(|(start, device)| self.pieces(&(start..start + len), device));
        let (to, from) = (to?, from?);
        // The simulation finds the bytes at their shadows from any device.
        self.stream(stream, device)?.queue.extend(pair_up(to, from));
        Ok(())
    }

    /// The GPUs whose own memory a copy writes and reads.
    fn homes(&mut self, to: &Span, from: &Span) -> [Option<u32>; 2] {
        [to.start, from.start].map(|address| {
            let region = self.memory.at(address).ok();
            region.filter(|region| region.is_on_device()).map(|region| region.device)
        })
    }

    pub fn is_being_copied(&self, span: &Span) -> bool {
        let mut copies = self.streams.values().flat_map(|stream| &stream.queue);
        copies.any(|(to, from)| overlap(to, span) || overlap(from, span))
    }

    /// Where the simulation finds the bytes that `device` sees at `span`.
    fn pieces(&mut self, span: &Span, device: u32) -> Result<Vec<Span>> {
        require(span.start != 0)?;
        if !overlap(span, &self.memory.arena) {
            return Ok(vec![span.clone()]);
        }
        let (mut pieces, mut next) = (Vec::new(), span.start);
        while next < span.end {
            let region = self.memory.at(next)?;
            require(region.gpu_access[device as usize])?;
            let shadow = region.backing.shadow + (next - region.span.start);
            let len = span.end.min(region.span.end) - next;
            pieces.push(shadow..shadow + len);
            next += len;
        }
        Ok(pieces)
    }

    fn run(&mut self, id: usize, until: usize, device: u32) -> Result {
        if self.stream(id, device)?.shares_queue && self.is_running_kernel() {
            return Err(NOT_READY);
        }
        loop {
            let stream = self.stream(id, device)?;
            while let Some((_, word, value)) =
                stream.signals.pop_front_if(|signal| signal.0 <= stream.finished)
            {
                // SAFETY: the word is open to the CPU, and the program keeps it while it is queued.
                unsafe { AtomicU32::from_ptr(word as *mut u32) }.store(value, Ordering::Release);
            }
            let Some((to, from)) =
                stream.queue.front().filter(|_| stream.finished < until).cloned()
            else {
                return Ok(());
            };
            // The driver makes a copy within a GPU with a kernel.
            if self.homes(&to, &from) == [Some(device); 2] && self.is_full() {
                return Err(NOT_READY);
            }
            let stream = self.stream(id, device)?;
            stream.queue.pop_front();
            stream.finished += 1;
            self.copy(&to, &from, device)?;
        }
    }

    pub fn copy(&mut self, to: &Span, from: &Span, device: u32) -> Result {
        for (to, from) in pair_up(self.pieces(to, device)?, self.pieces(from, device)?) {
            // SAFETY: each is a live shadow, or host memory that the program vouched for.
            unsafe { std::ptr::copy(from.start as *const u8, to.start as *mut u8, to.len()) };
        }
        Ok(())
    }
}

/// Cuts two lists of pieces, which have as many bytes, into pairs of equal length.
fn pair_up(targets: Vec<Span>, sources: Vec<Span>) -> Vec<(Span, Span)> {
    let (mut pairs, mut sources, mut source) = (Vec::new(), sources.into_iter(), 0..0);
    for mut target in targets {
        while !target.is_empty() {
            if source.is_empty() {
                source = sources.next().expect("there are as many bytes");
            }
            let len = source.len().min(target.len());
            pairs.push((target.start..target.start + len, source.start..source.start + len));
            source.start += len;
            target.start += len;
        }
    }
    pairs
}
