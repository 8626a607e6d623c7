//! Keeps each buffer alive for as long as the core may touch it.
//!
//! The buffer travels in the user's handle, as a [`Request`]. Only the table can take it out again.
//! A request that is dropped sends its buffer to the table, and one that is forgotten leaks it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use parking_lot::Mutex;
use slotmap::{DefaultKey, Key, KeyData, SlotMap};
use weft_fabric::domain::Domain;
use weft_fabric::handle::EndpointHandle;
use weft_fabric::{Addr, Cause, Completion, CompletionFlags, ErrorEntry};

use crate::router::Router;
use crate::{Message, Peer};

/// What the core is doing with a request.
pub(crate) enum Entry {
    /// An operation that cannot be stopped.
    Transfer,
    Receive,
    Probe,
    Claim,
    Region {
        key: u64,
    },
    /// An operation that goes on although its handle is gone.
    Detached(#[expect(dead_code, reason = "kept alive, never read")] Box<dyn Send>),
    /// An operation that a task waits for.
    Awaited(Waker),
    Done(Outcome),
}

pub(crate) type Outcome = Result<Message, Box<ErrorEntry>>;

/// Where dropped requests go. It outlives the endpoint's domain.
#[derive(Default)]
struct Dropped {
    requests: Mutex<Vec<(usize, Box<dyn Send>)>>,
    /// The endpoint is closed, so buffers need not be kept. Changes only under the mutex.
    is_closed: AtomicBool,
    /// Spares the endpoint the mutex while there are none. A hint: the mutex orders the requests.
    any: AtomicBool,
}

pub(crate) struct Request<B: Send + 'static> {
    context: usize,
    held: Option<(B, Arc<Dropped>)>,
}

impl<B: Send + 'static> Request<B> {
    pub fn buffer(&self) -> &B {
        &self.held.as_ref().expect("a request holds its buffer").0
    }

    /// The caller must leave the buffer's memory where it is.
    pub fn buffer_mut(&mut self) -> &mut B {
        &mut self.held.as_mut().expect("a request holds its buffer").0
    }

    /// Takes the buffer without the table. That is for a forked child, where nothing else can touch it.
    pub fn into_inherited_buffer(mut self) -> B {
        self.held.take().expect("a request holds its buffer").0
    }
}

impl<B: Send + 'static> Drop for Request<B> {
    #[inline]
    fn drop(&mut self) {
        #[cold]
        fn hand_in(dropped: &Dropped, context: usize, buffer: Box<dyn Send>) {
            let mut requests = dropped.requests.lock();
            if !dropped.is_closed.load(Relaxed) {
                requests.push((context, buffer));
                dropped.any.store(true, Relaxed);
            }
        }
        if let Some((buffer, dropped)) = self.held.take() {
            hand_in(&dropped, self.context, Box::new(buffer));
        }
    }
}

#[derive(Default)]
pub(crate) struct RequestTable {
    entries: SlotMap<DefaultKey, Entry>,
    dropped: Arc<Dropped>,
    /// References to `dropped` that requests take in turn, so that none changes an atomic count.
    spares: Vec<Arc<Dropped>>,
    /// Whether an operation has ended since this was last cleared.
    pub has_news: bool,
    /// The entries that are detached or awaited. No caller may come back to make progress on them.
    pub unattended: usize,
    /// In a shared endpoint, the buffers to free and the tasks to wake once its lock is released.
    /// Either may run code that uses the endpoint.
    pub ended: Option<Vec<Entry>>,
    pub write_data: Option<WriteData>,
}

/// The completion data of peers' writes, and the requests for it. One of the two is empty.
#[derive(Default)]
pub(crate) struct WriteData {
    arrived: VecDeque<Message>,
    receives: VecDeque<usize>,
}

/// The core knows an entry by its key, which is not given out twice. So a
/// stale completion cannot be taken for that of a live operation.
#[inline(always)]
fn key(context: usize) -> DefaultKey {
    KeyData::from_ffi(context as u64).into()
}

impl RequestTable {
    #[inline(always)]
    pub fn open<B: Send>(&mut self, entry: Entry, buffer: B) -> Request<B> {
        let dropped = self.spares.pop().unwrap_or_else(|| self.dropped.clone());
        let context = self.entries.insert(entry).data().as_ffi() as usize;
        Request { context, held: Some((buffer, dropped)) }
    }

    /// Ends a request whose memory the core no longer has.
    #[inline(always)]
    pub fn close<B: Send>(&mut self, mut request: Request<B>) -> (Entry, B) {
        let entry =
            self.entries.remove(key(self.context(&request))).expect("a request has an entry");
        let (buffer, dropped) = request.held.take().expect("a request holds its buffer until here");
        // It is empty, and a call to drop it would keep the buffer out of registers.
        std::mem::forget(request);
        self.spares.push(dropped);
        (entry, buffer)
    }

    #[inline]
    pub fn assert_owns<B: Send>(&self, request: &Request<B>) {
        let is_ours = matches!(&request.held, Some((_, to)) if Arc::ptr_eq(to, &self.dropped));
        assert!(is_ours, "this handle belongs to another endpoint");
    }

    /// Panics unless the request is one of this table's.
    #[inline]
    pub fn context<B: Send>(&self, request: &Request<B>) -> usize {
        self.assert_owns(request);
        request.context
    }

    #[inline]
    pub fn is_done(&self, context: usize) -> bool {
        matches!(self.entries[key(context)], Entry::Done(_))
    }

    #[inline]
    pub fn succeed(&mut self, completion: Completion) {
        let by_peer = CompletionFlags::REMOTE_WRITE | CompletionFlags::REMOTE_READ;
        if completion.flags.intersects(by_peer) {
            self.keep_data(Message::of(&completion));
        } else {
            self.finish(completion.context, Ok(Message::of(&completion)));
        }
    }

    #[cold]
    fn keep_data(&mut self, write: Message) {
        let Some(WriteData { arrived, receives }) = &mut self.write_data else { return };
        match receives.pop_front() {
            Some(context) => self.finish(context, Ok(write)),
            None => arrived.push_back(write),
        }
    }

    /// Takes `peer` out of the messages that nobody has asked for yet.
    pub fn forget_source(&mut self, peer: Peer) {
        let received = self.entries.values_mut().filter_map(|entry| match entry {
            Entry::Done(Ok(message)) => Some(message),
            _ => None,
        });
        let written = self.write_data.iter_mut().flat_map(|data| &mut data.arrived);
        for message in received.chain(written) {
            message.source.take_if(|source| *source == peer);
        }
    }

    pub fn keeps_write_data(&self) -> bool {
        self.write_data.is_some()
    }

    /// Has the next completion data of a peer's write end the request with `context`.
    pub fn receive_data(&mut self, context: usize) {
        let Some(WriteData { arrived, receives }) = &mut self.write_data else { return };
        match arrived.pop_front() {
            Some(write) => self.finish(context, Ok(write)),
            None => receives.push_back(context),
        }
    }

    /// Whether the request was waiting for such data, and has now been cancelled.
    pub fn cancel_data_receive(&mut self, context: usize) -> bool {
        let Some(WriteData { receives, .. }) = &mut self.write_data else { return false };
        let Some(position) = receives.iter().position(|&other| other == context) else {
            return false;
        };
        receives.remove(position);
        self.finish(context, Err(cancelled(context)));
        true
    }

    #[cold]
    pub fn fail(&mut self, entry: ErrorEntry) {
        let Completion { context, flags, .. } = entry.completion;
        if matches!(self.entries.get(key(context)), Some(Entry::Detached(_)))
            && !flags.contains(CompletionFlags::RECV)
            && entry.cause != Cause::Canceled
        {
            log::warn!("an operation that nobody waits for failed: {entry}");
        }
        self.finish(context, Err(Box::new(entry)));
    }

    #[inline]
    fn finish(&mut self, context: usize, outcome: Outcome) {
        let Some(entry) = self.entries.get_mut(key(context)) else { return };
        match entry {
            Entry::Detached(_) | Entry::Awaited(_) => self.finish_unattended(context, outcome),
            entry @ Entry::Probe => *entry = Entry::Done(outcome),
            entry => (*entry, self.has_news) = (Entry::Done(outcome), true),
        }
    }

    #[inline(never)]
    fn finish_unattended(&mut self, context: usize, outcome: Outcome) {
        let old = std::mem::replace(&mut self.entries[key(context)], Entry::Done(outcome));
        if matches!(old, Entry::Detached(_)) {
            self.entries.remove(key(context));
        }
        self.unattended -= 1;
        self.has_news |= self.ended.is_some();
        self.release(old);
    }

    fn release(&mut self, entry: Entry) {
        if let Some(ended) = &mut self.ended {
            ended.push(entry);
        }
    }

    /// Has the end of an operation that is under way wake `waker`, and no earlier one.
    pub fn wake_when_done(&mut self, context: usize, waker: &Waker) {
        match &mut self.entries[key(context)] {
            Entry::Awaited(known) if known.will_wake(waker) => {}
            entry => match std::mem::replace(entry, Entry::Awaited(waker.clone())) {
                old @ Entry::Awaited(_) => self.release(old),
                _ => self.unattended += 1,
            },
        }
    }

    /// Lets an operation go on without its handle.
    pub fn detach<B: Send>(&mut self, mut request: Request<B>) {
        let context = self.context(&request);
        let (buffer, dropped) = request.held.take().expect("a request holds its buffer until here");
        self.spares.push(dropped);
        match self.hold(context, Box::new(buffer)) {
            Entry::Done(outcome) => self.finish_unattended(context, outcome),
            old => self.release(old),
        }
    }

    /// Makes the entry a detached one, and returns what it was.
    fn hold(&mut self, context: usize, buffer: Box<dyn Send>) -> Entry {
        let old = std::mem::replace(&mut self.entries[key(context)], Entry::Detached(buffer));
        self.unattended += usize::from(!matches!(old, Entry::Awaited(_)));
        old
    }

    /// Ends every operation as cancelled, since the core has let go of all memory.
    pub fn close_all(&mut self) {
        let is_open = |entry: &Entry| !matches!(entry, Entry::Done(_));
        let open = self.entries.iter().filter(|(_, entry)| is_open(entry));
        let open: Vec<_> = open.map(|(key, _)| key.data().as_ffi() as usize).collect();
        open.into_iter().for_each(|context| self.finish(context, Err(cancelled(context))));
        for (_, buffer) in self.stop_keeping_buffers() {
            self.release(Entry::Detached(buffer));
        }
        (self.write_data, self.has_news) = (None, true);
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.dropped.is_closed.load(Relaxed)
    }

    /// Returns those that were kept. Freeing one may drop another handle, which takes the mutex.
    fn stop_keeping_buffers(&self) -> Vec<(usize, Box<dyn Send>)> {
        let mut requests = self.dropped.requests.lock();
        self.dropped.is_closed.store(true, Relaxed);
        std::mem::take(&mut *requests)
    }

    #[inline]
    pub fn has_dropped(&self) -> bool {
        self.dropped.any.load(Relaxed)
    }

    /// Stops what dropped handles stood for, and frees the buffers that the core has let go of.
    #[cold]
    pub fn collect_dropped(
        &mut self,
        domain: &Domain<Router>,
        endpoint: &EndpointHandle<Router>,
    ) -> weft_fabric::Result<()> {
        domain.require_own()?;
        // One at a time: freeing a buffer can panic, and must not take the others with it.
        while let Some((context, buffer)) = self.next_dropped() {
            match self.hold(context, buffer) {
                Entry::Transfer | Entry::Probe | Entry::Detached(_) | Entry::Awaited(_) => {}
                Entry::Receive if self.cancel_data_receive(context) => {}
                // One that has its message already ends by itself.
                Entry::Receive => drop(endpoint.cancel(context)),
                Entry::Claim => drop(endpoint.discard_claimed(context)),
                Entry::Region { key: region } => {
                    domain.close_region(region)?;
                    self.finish_unattended(context, Err(cancelled(context)));
                }
                Entry::Done(outcome) => self.finish_unattended(context, outcome),
            }
        }
        Ok(())
    }

    fn next_dropped(&self) -> Option<(usize, Box<dyn Send>)> {
        let mut requests = self.dropped.requests.lock();
        self.dropped.any.store(requests.len() > 1, Relaxed);
        requests.pop()
    }

    pub fn replace<B: Send>(&mut self, request: &Request<B>, entry: Entry) {
        let context = self.context(request);
        self.entries[key(context)] = entry;
    }

    /// Ends `claim`, and gives its context to `receive`.
    pub fn take_over<B: Send>(
        &mut self,
        mut claim: Request<()>,
        mut receive: Request<B>,
    ) -> Request<B> {
        std::mem::swap(&mut claim.context, &mut receive.context);
        self.replace(&receive, Entry::Transfer);
        self.close(claim);
        receive
    }

    /// The message that a probe found, if it is done and found one.
    pub fn found(&self, context: usize) -> Option<Message> {
        match self.entries[key(context)] {
            Entry::Done(Ok(message)) => Some(message),
            _ => None,
        }
    }
}

impl Drop for RequestTable {
    fn drop(&mut self) {
        drop(self.stop_keeping_buffers());
    }
}

fn cancelled(context: usize) -> Box<ErrorEntry> {
    let (flags, source) = (CompletionFlags::empty(), Addr::UNSPECIFIED);
    let completion = Completion { context, flags, len: 0, buffer: 0, data: 0, tag: 0, source };
    Box::new(ErrorEntry { completion, cause: Cause::Canceled, excess: 0, peer: None })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn completion(context: usize, flags: CompletionFlags) -> Completion {
        Completion { context, flags, len: 0, buffer: 0, data: 0, tag: 0, source: Addr::UNSPECIFIED }
    }

    #[test]
    fn an_access_by_a_peer_completes_no_operation() {
        let mut table = RequestTable::default();
        let receive = table.open(Entry::Receive, vec![0u8; 8]);
        for side in [CompletionFlags::REMOTE_READ, CompletionFlags::REMOTE_WRITE] {
            for context in [0, table.context(&receive)] {
                table.succeed(completion(context, CompletionFlags::ATOMIC | side));
            }
        }
        assert!(!table.is_done(table.context(&receive)));
    }

    #[test]
    fn a_stale_completion_completes_no_later_operation() {
        let mut table = RequestTable::default();
        let earlier = table.open(Entry::Transfer, ());
        let stale = table.context(&earlier);
        table.close(earlier);
        let later = table.open(Entry::Transfer, ());
        table.succeed(completion(stale, CompletionFlags::SEND));
        assert!(!table.is_done(table.context(&later)));
    }
}
