//! Posting to a shared receive context, which looks through the endpoints that use it.

use weft_os::Key;

use super::state::Worker;
use crate::context::rx::{PostedReceive, SharedRx};
use crate::core::Core;
use crate::matcher::Pattern;
use crate::transport::Transport;
use crate::{Addr, Error, Probe, Receive, Result, Selector};

const UNUSED: Error = Error::State("no enabled endpoint uses the shared receive context");

impl<T: Transport> Worker<T> {
    /// Calls `visit` for each endpoint of the context until it gives an answer.
    fn find_member<R>(
        &mut self,
        key: &Key<SharedRx>,
        mut visit: impl FnMut(&mut Core, &mut T) -> Option<R>,
    ) -> Option<R> {
        let turn = self.reports.shared_rx.get_mut(key)?.turn;
        for positions in [turn..usize::MAX, 0..turn] {
            let all = self.endpoints.iter_mut().enumerate();
            for (position, endpoint) in all.take(positions.end).skip(positions.start) {
                if endpoint.state.rx.shared.as_ref() == Some(key)
                    && let (mut core, transport) = endpoint.split(&mut self.reports)
                    && let Some(answer) = visit(&mut core, transport)
                {
                    self.reports.shared_rx.get_mut(key)?.turn = position;
                    return Some(answer);
                }
            }
        }
        None
    }

    /// The source that a receive from `from` is for. Connections have no address vector, so a
    /// context that only they use ignores it.
    fn shared_source(&mut self, key: &Key<SharedRx>, from: Addr) -> Result<Addr> {
        if from == Addr::UNSPECIFIED {
            return Ok(from);
        }
        let mut has_connection = false;
        let av = self.find_member(key, |core, _| {
            has_connection |= core.phase().is_some();
            core.phase().is_none().then(|| core.endpoint.av.clone())
        });
        match av {
            Some(av) => av.get(from).map(|_| av.context_bits().split(from).0),
            None if has_connection => Ok(Addr::UNSPECIFIED),
            None => Ok(from),
        }
    }

    pub fn receive_shared(
        &mut self,
        key: &Key<SharedRx>,
        mut selector: Selector,
        receive: Receive,
    ) -> Result<()> {
        weft_os::require_memory()?;
        selector.from = self.shared_source(key, selector.from)?;
        let is_tagged = selector.is_tagged();
        let shared = self.reports.shared_rx.get_mut(key).ok_or(UNUSED)?;
        let mut left = Some(PostedReceive::new(receive, &mut shared.multi_receives));
        self.find_member(key, |core, transport| {
            if !core.endpoint.rx.queues(is_tagged).unexpected.queue.is_empty() {
                let pattern = core.pattern(&selector).ok()?;
                left = core.match_unexpected(transport, is_tagged, pattern, left.take()?);
            }
            left.is_none().then_some(())
        });
        let shared = self.reports.shared_rx.get_mut(key).ok_or(UNUSED)?;
        match left {
            Some(receive) => {
                let from = Some(selector.from).filter(|&from| from != Addr::UNSPECIFIED);
                let pattern = Pattern::of(&selector, from.map(SharedRx::sender));
                shared.posted(is_tagged).queue.push((pattern, receive));
            }
            // A peek leaves the turn alone, so that a receive after it gets what it saw.
            None => shared.turn += 1,
        }
        Ok(())
    }

    pub fn probe_shared(
        &mut self,
        key: &Key<SharedRx>,
        mut selector: Selector,
        probe: Probe,
        context: usize,
    ) -> Result<()> {
        selector.from = self.shared_source(key, selector.from)?;
        let found = self.find_member(key, |core, transport| {
            let has_message = core.has_message(&selector);
            core.endpoint.rx.has_missed_probe |= !has_message;
            has_message.then(|| core.probe(transport, selector, probe, context))
        });
        let miss = |core: &mut Core, transport: &mut T| {
            Some(core.probe(transport, selector, probe, context))
        };
        found.or_else(|| self.find_member(key, miss)).unwrap_or(Err(UNUSED))
    }

    /// Calls `take` for the endpoint that holds the message which was claimed under `context`.
    pub fn with_claimed(
        &mut self,
        key: &Key<SharedRx>,
        context: usize,
        take: impl FnOnce(&mut Core, &mut T) -> Result<()>,
    ) -> Result<()> {
        let mut take = Some(take);
        let taken = self.find_member(key, |core, transport| {
            let take = take.take_if(|_| core.endpoint.rx.claimed.contains_key(&context))?;
            Some(take(core, transport))
        });
        taken.unwrap_or(Err(Error::Invalid("no message was claimed with this context")))
    }

    /// The error entry goes to the queue of any endpoint of the context.
    pub fn cancel_shared(&mut self, key: &Key<SharedRx>, context: usize) -> Result<()> {
        match self.find_member(key, |core, _| Some(core.cancel_receive(context))) {
            Some(true) => Ok(()),
            Some(false) => Err(Error::NotFound),
            None => Err(UNUSED),
        }
    }
}
