//! Starting operations: at once where possible, otherwise in order from a backlog per peer.

use std::collections::VecDeque;

use weft_hmem::Direction;

use super::peers::Peer;
use super::transfer::Role;
use super::{Core, Endpoint, PeerId, TransferId};
use crate::atomic::{ATOMIC_LIMIT, Atomic};
use crate::domain::Resources;
use crate::transport::{Busy, Link, Progress, Transport};
use crate::{
    Action, Addr, Buffer, Cause, Completion, CompletionFlags, Error, Event, Header, INJECT_LIMIT,
    IOV_LIMIT, OpFlags, Operation, Result, RmaIov,
};
use weft_os as os;

/// The most operations that wait for one peer before the caller is told to try again.
pub const BACKLOG_LIMIT: usize = 16384;

/// Messages and one-sided operations queue apart, so that a receiver with no room for more
/// messages still serves RMA. These arrays are indexed by [`Action::is_one_sided`].
#[derive(Default)]
pub(super) struct Backlog {
    /// Operations that are past any fence and not yet complete.
    released: [u32; 2],
    queues: Option<Box<Queues>>,
    /// Whether the peer is on the endpoint's list of those with something queued.
    listed: bool,
}

#[derive(Default)]
struct Queues {
    /// Waiting for earlier operations to complete, or behind one that is.
    fenced: VecDeque<TransferId>,
    /// Waiting for room in the transport.
    ready: [VecDeque<TransferId>; 2],
}

impl Backlog {
    fn len(&self) -> usize {
        self.queues.as_ref().map_or(0, |q| q.fenced.len() + q.ready[0].len() + q.ready[1].len())
    }

    fn queues(&mut self) -> &mut Queues {
        self.queues.get_or_insert_default()
    }

    #[inline]
    fn must_wait(&self, options: OpFlags, strict_order: bool) -> bool {
        (strict_order && self.released[1] > 0)
            || (options.contains(OpFlags::FENCE) && self.released != [0, 0])
    }

    pub fn completed(&mut self, action: &Action) {
        self.released[usize::from(action.is_one_sided())] -= 1;
    }
}

/// A write of a few host bytes to one range.
pub struct Put<'a> {
    /// The region's key.
    pub key: u64,
    /// Where in the region.
    pub address: u64,
    /// A value that gives the target a completion.
    pub data: Option<u64>,
    /// At most [`INJECT_LIMIT`] bytes.
    pub bytes: &'a [u8],
    /// What to hand to [`Core::complete_put`].
    pub receipt: PutReceipt,
}

/// All that is kept of a [`Put`] until it has landed.
#[derive(Clone, Copy, Debug)]
pub struct PutReceipt {
    /// The value that comes back in the completion.
    pub context: usize,
    /// How it is reported.
    pub options: OpFlags,
}

impl<'a> Put<'a> {
    #[inline]
    fn of(operation: &'a Operation) -> Option<Self> {
        let &Operation { ref action, ref buffer, context, options, .. } = operation;
        let &Action::Write { ref rma_iovs, data } = action else { return None };
        let ([rma_iov], Some(bytes)) = (&rma_iovs[..], buffer.as_bytes()) else { return None };
        let (key, address) = (rma_iov.key.get(), rma_iov.address.get());
        let put = Self { key, address, data, bytes, receipt: PutReceipt { context, options } };
        (rma_iov.len == bytes.len() as u64).then_some(put)
    }
}

impl Endpoint {
    /// The way to a peer, if an operation need not wait for any other.
    #[inline(always)]
    fn clear_route(&self, to: Addr, options: OpFlags) -> Option<(PeerId, Link)> {
        let id = self.state.peers.known(to)?;
        let Peer { route, backlog, .. } = &self.state.peers[id];
        let in_the_way = backlog.listed
            || backlog.must_wait(options, self.state.spec.strict_order)
            || (options.contains(OpFlags::REPORT) && os::memory_was_short());
        route.filter(|_| !in_the_way).map(|link| (id, link))
    }

    /// Sends a small write from host memory, if nothing stands in the way.
    #[inline(always)]
    pub fn put_at_once(&mut self, domain: &mut Resources, to: Addr, put: &Put) -> bool {
        let route = self.clear_route(to, put.receipt.options);
        let Some((peer, link)) = route.filter(|_| put.bytes.len() <= INJECT_LIMIT) else {
            return false;
        };
        let (mut core, transport) = self.split(domain);
        let sent = transport.put(&mut core, link, put);
        if sent {
            core.endpoint.peers[peer].backlog.released[1] += 1;
            self.notify();
        }
        sent
    }

    /// Sends a small host message and completes it, if nothing stands in the way.
    #[inline(always)]
    pub fn send_at_once(
        &mut self,
        domain: &mut Resources,
        to: Addr,
        header: &Header,
        payload: &[u8],
        context: usize,
        options: OpFlags,
    ) -> bool {
        let Some((_, link)) = self.clear_route(to, options) else { return false };
        let (mut core, transport) = self.split(domain);
        let sent = transport.inject(&mut core, link, header, payload);
        if sent {
            let flags = CompletionFlags::SEND | CompletionFlags::of_message(header.tag.is_some());
            core.succeed(Completion::new(context, flags), Event::Send, options);
        }
        sent
    }

    #[inline(never)]
    pub fn post(&mut self, domain: &mut Resources, operation: Operation) -> Result<()> {
        if Put::of(&operation).is_some_and(|put| self.put_at_once(domain, operation.to, &put)) {
            return Ok(());
        }
        let (mut core, transport) = self.split(domain);
        let result = core.post(transport, operation);
        if matches!(result, Err(Error::Again)) {
            // A caller may retry without ever polling.
            self.progress(domain);
        }
        self.notify();
        result
    }

    /// Brings the operands and compare values of `atomic` into the form that [`Action`] takes.
    pub fn gather_operands(&mut self, atomic: Atomic, parts: [&Buffer; 2]) -> Result<Box<[u8]>> {
        if parts.iter().any(|part| part.len() > ATOMIC_LIMIT) {
            return Err(Error::TooLong(ATOMIC_LIMIT));
        }
        let mut bytes = vec![0; atomic.operands_len(parts[0].len())];
        let half = bytes.len().min(parts[0].len());
        let (operands, compare) = bytes.split_at_mut(half);
        if compare.len() != parts[1].len() {
            return Err(Error::Invalid("there must be as many compare values as operands"));
        }
        let copier = &mut self.state.staging.copier;
        parts[0].copy_now(copier, Direction::FromDevice, 0, operands)?;
        parts[1].copy_now(copier, Direction::FromDevice, 0, compare)?;
        Ok(bytes.into())
    }
}

fn validate(Operation { action, buffer, options, .. }: &Operation) -> Result<()> {
    let (rma_iovs, consistent) = match action {
        Action::Send { .. } => (&[][..], true),
        Action::Write { rma_iovs, .. } | Action::Read { rma_iovs } => {
            (&rma_iovs[..], RmaIov::total(rma_iovs) == Some(buffer.len()))
        }
        Action::Atomic { rma_iovs, .. } if RmaIov::total(rma_iovs) > Some(ATOMIC_LIMIT) => {
            return Err(Error::TooLong(ATOMIC_LIMIT));
        }
        Action::Atomic { rma_iovs, atomic, operands, .. } => {
            let len = atomic.target_len(rma_iovs, operands.len());
            (&rma_iovs[..], len.is_some_and(|len| !atomic.fetches() || len == buffer.len()))
        }
    };
    if rma_iovs.len() > IOV_LIMIT {
        Err(Error::Invalid("too many remote ranges"))
    } else if !consistent {
        Err(Error::Invalid("the local and remote lengths differ"))
    } else if options.contains(OpFlags::INJECT) && is_source(action) && buffer.len() > INJECT_LIMIT
    {
        Err(Error::TooLong(INJECT_LIMIT))
    } else {
        Ok(())
    }
}

fn is_source(action: &Action) -> bool {
    matches!(action, Action::Send { .. } | Action::Write { .. })
}

impl Core<'_> {
    /// The target has applied or refused a [`Put`], or the link has failed.
    #[inline]
    pub fn complete_put(&mut self, peer: PeerId, receipt: PutReceipt, outcome: Result<(), Cause>) {
        self.endpoint.peers[peer].backlog.released[1] -= 1;
        let completion =
            Completion::new(receipt.context, CompletionFlags::RMA | CompletionFlags::WRITE);
        match outcome {
            Ok(()) => self.succeed(completion, Event::Write, receipt.options),
            Err(cause) => self.fail(completion, cause, Some(peer)),
        }
    }

    /// The route to `peer`, opened on first use.
    pub(super) fn route_to(
        &mut self,
        transport: &mut dyn Transport,
        peer: PeerId,
    ) -> Result<Link, Cause> {
        match &self.endpoint.peers[peer] {
            Peer { route: Some(link), .. } => return Ok(*link),
            Peer { failure: Some(cause), .. } => return Err(*cause),
            _ => {}
        }
        let link = transport.connect(self, peer)?;
        // While connecting, the transport may have found that the peer called first.
        if self.route(peer) != Some(link) {
            self.endpoint.peers.add_link(peer, link);
        }
        Ok(self.route(peer).unwrap_or(link))
    }

    fn post(&mut self, transport: &mut dyn Transport, operation: Operation) -> Result<()> {
        validate(&operation)?;
        os::require_memory()?;
        let Operation { to, action, mut buffer, context, options } = operation;
        let peer = self.peer_at(to)?;
        // Its caller may make no further call, so it must not be left in the backlog.
        let now_or_never = options.contains(OpFlags::INJECT) && !options.contains(OpFlags::REPORT);
        // Calling again in silence would answer an inject's every retry with `Again`.
        if now_or_never && let Some(cause) = self.endpoint.peers[peer].connect_error.take() {
            return Err(cause.into());
        }
        let link = match self.route_to(transport, peer) {
            Ok(link) => link,
            Err(cause) if now_or_never => return Err(cause.into()),
            Err(cause) => {
                self.fail(Completion::new(context, action.completion_flags()), cause, Some(peer));
                return Ok(());
            }
        };

        let kind = usize::from(action.is_one_sided());
        let backlog = &self.endpoint.peers[peer].backlog;
        let queues = backlog.queues.as_ref();
        let fenced = queues.is_some_and(|queues| !queues.fenced.is_empty())
            || backlog.must_wait(options, self.endpoint.spec.strict_order);
        let queued = fenced || queues.is_some_and(|queues| !queues.ready[kind].is_empty());
        let limit = BACKLOG_LIMIT + kind * BACKLOG_LIMIT;
        if queued && (now_or_never || backlog.len() >= limit) {
            self.endpoint.peers[peer].is_awaited |= now_or_never;
            return Err(Error::Again);
        }

        if options.contains(OpFlags::INJECT) && is_source(&action) {
            let mut copy = Buffer::owned(buffer.len());
            let bytes = copy.bytes_at_mut(0, buffer.len()).unwrap_or_default();
            buffer.copy_now(&mut self.endpoint.staging.copier, Direction::FromDevice, 0, bytes)?;
            buffer = copy;
        }
        let id = self.open_transfer(peer, buffer, Role::Initiator { action, context, options });
        if fenced {
            self.backlog_of(peer).fenced.push_back(id);
            return Ok(());
        }
        self.endpoint.peers[peer].backlog.released[kind] += 1;
        if queued || transport.start(self, link, id) == Err(Busy) {
            if now_or_never {
                self.endpoint.peers[peer].backlog.released[kind] -= 1;
                self.endpoint.peers[peer].is_awaited = true;
                self.forget_transfer(id);
                return Err(Error::Again);
            }
            self.backlog_of(peer).ready[kind].push_back(id);
        }
        Ok(())
    }

    fn backlog_of(&mut self, peer: PeerId) -> &mut Queues {
        if !std::mem::replace(&mut self.endpoint.peers[peer].backlog.listed, true) {
            self.endpoint.peers.hold(peer);
            self.endpoint.backlogged.push(peer);
        }
        self.endpoint.peers[peer].backlog.queues()
    }

    #[inline(never)]
    pub(super) fn start_backlogged(&mut self, transport: &mut dyn Transport) -> Progress {
        let mut progress = Progress::empty();
        let mut position = 0;
        while let Some(&peer) = self.endpoint.backlogged.get(position) {
            while self.release_fenced(peer, false) | self.start_ready(transport, peer) {
                progress = Progress::WORKED;
            }
            let backlog = &mut self.endpoint.peers[peer].backlog;
            if backlog.len() > 0 {
                position += 1;
            } else {
                backlog.listed = false;
                self.endpoint.backlogged.swap_remove(position);
                self.endpoint.peers.release(peer);
            }
        }
        // A transport may hold back what was just started, and this pass has already flushed.
        if progress.is_empty() { progress } else { progress | transport.progress(self) }
    }

    /// Moves the first fenced operation on, if its turn has come or `regardless`.
    fn release_fenced(&mut self, peer: PeerId, regardless: bool) -> bool {
        let backlog = &mut self.endpoint.peers[peer].backlog;
        let Some(&id) = backlog.queues().fenced.front() else { return false };
        let Role::Initiator { action, options, .. } = &self.endpoint.transfers[id.index()].role
        else {
            unreachable!("only operations are queued");
        };
        if !regardless && backlog.must_wait(*options, self.endpoint.spec.strict_order) {
            return false;
        }
        let kind = usize::from(action.is_one_sided());
        backlog.released[kind] += 1;
        backlog.queues().fenced.pop_front();
        backlog.queues().ready[kind].push_back(id);
        true
    }

    /// Offers the transport the first waiting operation of each kind.
    fn start_ready(&mut self, transport: &mut dyn Transport, peer: PeerId) -> bool {
        let mut started = false;
        for kind in 0..2 {
            let entry = &mut self.endpoint.peers[peer];
            if let (Some(link), Some(&id)) =
                (entry.route, entry.backlog.queues().ready[kind].front())
                && transport.start(self, link, id).is_ok()
            {
                self.endpoint.peers[peer].backlog.queues().ready[kind].pop_front();
                started = true;
            }
        }
        started
    }

    pub(super) fn fail_backlog(&mut self, peer: PeerId, cause: Cause) {
        while self.release_fenced(peer, true) {}
        let queues = self.endpoint.peers[peer].backlog.queues.take().unwrap_or_default();
        for id in queues.ready.into_iter().flatten() {
            self.finish(id, Err(cause));
        }
    }
}
