//! Cancelling: a receive that has no message, an operation that has not started, or a send whose
//! bytes wait here for a receive.
//!
//! Only the receiver knows whether such a send has been matched, so it is asked. If it does not
//! answer, the send ends all the same: fi_endpoint(3) promises that within a bounded time.

use std::time::{Duration, Instant};

use crate::context::transfer::Transfer;
use crate::context::tx::{Cancelling, Class, Queues};
use crate::core::Core;
use crate::link::{Cancel, Progress, TransferId};
use crate::transport::Transport;
use crate::{Cause, Error, Result};

/// How long a receiver has to answer.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(500);

impl Core<'_> {
    /// Cancels one operation with `context`: a receive if there is one, and the oldest that can be.
    pub(crate) fn cancel(&mut self, transport: &mut dyn Transport, context: usize) -> Result<()> {
        let mut work = self.endpoint.deferred_work.iter();
        let context =
            work.rfind(|(_, work)| work.context == context).map_or(context, |(&id, _)| id);
        if self.cancel_receive(context) {
            return Ok(());
        }
        while let Some(id) = self.take_cancellable(context) {
            if self.cancel_waiting(id) || self.cancel_started(transport, id) {
                self.notify();
                return Ok(());
            }
        }
        Err(Error::NotFound)
    }

    pub(crate) fn cancel_receive(&mut self, context: usize) -> bool {
        for is_tagged in [false, true] {
            let queue = &mut self.posted(is_tagged).queue;
            let found = queue.find_by_id(context, |(_, posted)| Some(posted.request.context));
            if let Some((pattern, receive)) = found.map(|position| queue.take(position)) {
                self.fail_taken(is_tagged, pattern, receive, Cause::Canceled);
                return true;
            }
        }
        false
    }

    /// Each operation is tried once: what cannot be cancelled now never can be.
    fn take_cancellable(&mut self, context: usize) -> Option<TransferId> {
        if self.endpoint.tx.cancellable.is_none() {
            self.split_waiting_groups();
            self.endpoint.tx.cancellable = Some(Default::default());
            let open: Vec<_> = self.endpoint.transfers.iter().map(|(index, _)| index).collect();
            open.into_iter().for_each(|index| self.list_cancellable(TransferId::new(index)));
        }
        let cancellable = self.endpoint.tx.cancellable.as_mut()?;
        let (&oldest, _) = cancellable.range((context, 0)..=(context, u64::MAX)).next()?;
        cancellable.remove(&oldest)
    }

    /// Ends an operation if it is in its peer's backlog.
    fn cancel_waiting(&mut self, id: TransferId) -> bool {
        let (class, transfers) = (Class::of(self.action(id)), &self.endpoint.transfers);
        let Transfer { peer, sequence, .. } = transfers[id.index()];
        let backlog = &mut self.endpoint.peers[peer].backlog;
        let Some(Queues { fenced, messages, one_sided }) = backlog.queues.as_deref_mut() else {
            return false;
        };
        let sequence_of = |other: &TransferId| transfers[other.index()].sequence;
        let removed = [fenced, messages, one_sided].map(|queue| {
            let position = queue.binary_search_by_key(&sequence, sequence_of);
            position.is_ok_and(|position| queue.remove(position).is_some())
        });
        // Finishing counts it out, and one behind a fence was never counted in.
        let [was_fenced, ..] = removed;
        *backlog.released(class) += u32::from(was_fenced);
        if removed.contains(&true) {
            self.finish(id, Err(Cause::Canceled));
        }
        removed.contains(&true)
    }

    pub(crate) fn cancel_started(&mut self, transport: &mut dyn Transport, id: TransferId) -> bool {
        let &mut Transfer { cancel_handle, sequence, .. } = self.transfer(id);
        let is_asked =
            cancel_handle.is_some_and(|handle| transport.cancel(self, handle, Cancel::Ask));
        if is_asked {
            let deadline = Instant::now() + ANSWER_TIMEOUT;
            self.endpoint.tx.cancelling.push_back(Cancelling { transfer: id, sequence, deadline });
            self.schedule_progress();
        }
        is_asked
    }

    /// Ends the sends whose receivers have not answered in time. Call it after a poll.
    #[cold]
    pub(crate) fn expire_cancels(&mut self, transport: &mut dyn Transport) -> Progress {
        let (now, mut progress) = (Instant::now(), Progress::empty());
        while let Some(&Cancelling { transfer, sequence, deadline }) =
            self.endpoint.tx.cancelling.front()
        {
            let open = self.endpoint.transfers.get(transfer.index());
            match open.filter(|open| open.sequence == sequence).and_then(|open| open.cancel_handle)
            {
                Some(_) if now < deadline => return progress | Progress::TX_PENDING,
                Some(handle) if transport.cancel(self, handle, Cancel::Force) => {
                    progress = Progress::WORKED | Progress::TX_PENDING
                }
                _ => {}
            }
            self.endpoint.tx.cancelling.pop_front();
        }
        progress
    }
}
