//! Keeps each buffer alive for as long as the core may touch it.
//!
//! The buffer travels in the user's handle, as a [`Request`]. Only the table can take it out again.
//! A request that is dropped sends its buffer to the table, and one that is forgotten leaks it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use slotmap::{DefaultKey, Key, KeyData, SlotMap};
use weft_fabric::domain::Domain;
use weft_fabric::handle::EndpointHandle;
use weft_fabric::{Completion, CompletionFlags, ErrorEntry};

use crate::Message;
use crate::router::Router;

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
        // A libfabric peer's access can carry data, which completes nothing that began here.
        if !completion
            .flags
            .intersects(CompletionFlags::REMOTE_WRITE | CompletionFlags::REMOTE_READ)
        {
            self.finish(completion.context, Ok(Message::of(&completion)));
        }
    }

    #[cold]
    pub fn fail(&mut self, entry: ErrorEntry) {
        let Completion { context, flags, .. } = entry.completion;
        if matches!(self.entries.get(key(context)), Some(Entry::Detached(_)))
            && !flags.contains(CompletionFlags::RECV)
        {
            log::warn!("an operation that nobody waits for failed: {entry}");
        }
        self.finish(context, Err(Box::new(entry)));
    }

    #[inline]
    fn finish(&mut self, context: usize, outcome: Outcome) {
        let Some(entry) = self.entries.get_mut(key(context)) else { return };
        match entry {
            Entry::Detached(_) => drop(self.entries.remove(key(context))),
            entry @ Entry::Probe => *entry = Entry::Done(outcome),
            entry => (*entry, self.has_news) = (Entry::Done(outcome), true),
        }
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
            match std::mem::replace(&mut self.entries[key(context)], Entry::Detached(buffer)) {
                Entry::Transfer | Entry::Probe | Entry::Detached(_) => {}
                // One that has its message already ends by itself.
                Entry::Receive => drop(endpoint.cancel(context)),
                Entry::Claim => drop(endpoint.discard_claimed(context)),
                Entry::Region { key: region } => {
                    domain.close_region(region)?;
                    self.entries.remove(key(context));
                }
                Entry::Done(_) => drop(self.entries.remove(key(context))),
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
        let mut requests = self.dropped.requests.lock();
        self.dropped.is_closed.store(true, Relaxed);
        let buffers = std::mem::take(&mut *requests);
        // Freeing a buffer may drop another handle, which takes the mutex.
        drop(requests);
        drop(buffers);
    }
}

#[cfg(test)]
mod tests {
    use weft_fabric::Addr;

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
