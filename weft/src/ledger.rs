//! Keeps each buffer alive for as long as the core may touch it.
//!
//! The buffer travels in the user's handle, as a [`Loan`]. Only the ledger can take it out again.
//! A loan that is dropped sends its buffer to the ledger, and one that is forgotten leaks it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use slab::Slab;
use weft_fabric::domain::{EndpointId, State};
use weft_fabric::{Completion, CompletionFlags, Fault};

use crate::Message;

/// What the core is doing with a loan.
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
    Orphan(#[expect(dead_code, reason = "kept alive, never read")] Box<dyn Send>),
    Done(Outcome),
}

pub(crate) type Outcome = Result<Message, Box<Fault>>;

/// Where dropped loans go. It outlives the endpoint's domain.
#[derive(Default)]
struct Dropped {
    loans: Mutex<Vec<(usize, Box<dyn Send>)>>,
    /// The endpoint is closed, so buffers need not be kept. Changes only under the mutex.
    is_closed: AtomicBool,
    /// Spares the endpoint the mutex while there are none. A hint: the mutex orders the loans.
    any: AtomicBool,
}

pub(crate) struct Loan<B: Send + 'static> {
    context: usize,
    held: Option<(B, Arc<Dropped>)>,
}

impl<B: Send + 'static> Drop for Loan<B> {
    #[inline]
    fn drop(&mut self) {
        #[cold]
        fn hand_in(dropped: &Dropped, context: usize, buffer: Box<dyn Send>) {
            let mut loans = dropped.loans.lock();
            if !dropped.is_closed.load(Relaxed) {
                loans.push((context, buffer));
                dropped.any.store(true, Relaxed);
            }
        }
        if let Some((buffer, dropped)) = self.held.take() {
            hand_in(&dropped, self.context, Box::new(buffer));
        }
    }
}

#[derive(Default)]
pub(crate) struct Ledger {
    /// Indexed by the context that the core knows.
    entries: Slab<Entry>,
    dropped: Arc<Dropped>,
    /// References to `dropped` that loans take in turn, so that none changes an atomic count.
    spares: Vec<Arc<Dropped>>,
    /// Whether an operation has ended since this was last cleared.
    pub has_news: bool,
}

impl Ledger {
    #[inline(always)]
    pub fn open<B: Send>(&mut self, entry: Entry, buffer: B) -> Loan<B> {
        let dropped = self.spares.pop().unwrap_or_else(|| self.dropped.clone());
        Loan { context: self.entries.insert(entry), held: Some((buffer, dropped)) }
    }

    /// Ends a loan whose memory the core no longer has.
    #[inline(always)]
    pub fn close<B: Send>(&mut self, mut loan: Loan<B>) -> (Entry, B) {
        let entry = self.entries.remove(self.context(&loan));
        let (buffer, dropped) = loan.held.take().expect("a loan holds its buffer until here");
        // It is empty, and a call to drop it would keep the buffer out of registers.
        std::mem::forget(loan);
        self.spares.push(dropped);
        (entry, buffer)
    }

    #[inline]
    pub fn assert_owns<B: Send>(&self, loan: &Loan<B>) {
        let is_ours = matches!(&loan.held, Some((_, to)) if Arc::ptr_eq(to, &self.dropped));
        assert!(is_ours, "this handle belongs to another endpoint");
    }

    /// Panics unless the loan is one of this ledger's.
    #[inline]
    pub fn context<B: Send>(&self, loan: &Loan<B>) -> usize {
        self.assert_owns(loan);
        loan.context
    }

    #[inline]
    pub fn is_done(&self, context: usize) -> bool {
        matches!(self.entries[context], Entry::Done(_))
    }

    #[inline]
    pub fn succeed(&mut self, completion: Completion) {
        // A libfabric peer's write can carry data, which completes nothing that began here.
        if !completion.flags.contains(CompletionFlags::REMOTE_WRITE) {
            self.finish(completion.context, Ok(Message::of(&completion)));
        }
    }

    #[cold]
    pub fn fail(&mut self, fault: Fault) {
        let Completion { context, flags, .. } = fault.completion;
        if matches!(self.entries[context], Entry::Orphan(_))
            && !flags.contains(CompletionFlags::RECV)
        {
            log::warn!("an operation that nobody waits for failed: {fault}");
        }
        self.finish(context, Err(Box::new(fault)));
    }

    #[inline]
    fn finish(&mut self, context: usize, outcome: Outcome) {
        match &mut self.entries[context] {
            Entry::Orphan(_) => drop(self.entries.remove(context)),
            entry @ Entry::Probe => *entry = Entry::Done(outcome),
            entry => (*entry, self.has_news) = (Entry::Done(outcome), true),
        }
    }

    #[inline]
    pub fn has_dropped_loans(&self) -> bool {
        self.dropped.any.load(Relaxed)
    }

    /// Stops what dropped handles stood for, and frees the buffers that the core has let go of.
    #[cold]
    pub fn collect_dropped(&mut self, state: &mut State, endpoint: EndpointId) {
        // One at a time: freeing a buffer can panic, and must not take the others with it.
        while let Some((context, buffer)) = self.next_dropped() {
            match std::mem::replace(&mut self.entries[context], Entry::Orphan(buffer)) {
                Entry::Transfer | Entry::Probe | Entry::Orphan(_) => {}
                // One that has its message already ends by itself.
                Entry::Receive => drop(state.cancel(endpoint, context)),
                Entry::Claim => drop(state.discard_claimed(endpoint, context)),
                Entry::Region { key } => {
                    state.close_region(key);
                    self.entries.remove(context);
                }
                Entry::Done(_) => drop(self.entries.remove(context)),
            }
        }
    }

    fn next_dropped(&self) -> Option<(usize, Box<dyn Send>)> {
        let mut loans = self.dropped.loans.lock();
        self.dropped.any.store(loans.len() > 1, Relaxed);
        loans.pop()
    }

    pub fn replace<B: Send>(&mut self, loan: &Loan<B>, entry: Entry) {
        let context = self.context(loan);
        self.entries[context] = entry;
    }

    /// Ends `claim`, and gives its context to `receive`.
    pub fn take_over<B: Send>(&mut self, mut claim: Loan<()>, mut receive: Loan<B>) -> Loan<B> {
        std::mem::swap(&mut claim.context, &mut receive.context);
        self.replace(&receive, Entry::Transfer);
        self.close(claim);
        receive
    }

    /// The message that a probe found, if it is done and found one.
    pub fn found(&self, context: usize) -> Option<Message> {
        match self.entries[context] {
            Entry::Done(Ok(message)) => Some(message),
            _ => None,
        }
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        let mut loans = self.dropped.loans.lock();
        self.dropped.is_closed.store(true, Relaxed);
        let buffers = std::mem::take(&mut *loans);
        // Freeing a buffer may drop another handle, which takes the mutex.
        drop(loans);
        drop(buffers);
    }
}
