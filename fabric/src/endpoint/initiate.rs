//! Starting operations: at once where possible, otherwise in order from a backlog per peer.

use weft_hmem::Direction;
use weft_os as os;

use super::Endpoint;
use crate::atomic::{ATOMIC_LIMIT, Atomic};
use crate::context::peers::Peer;
use crate::context::transfer::Role;
use crate::context::tx::Class;
use crate::context::{DATAGRAM_LIMIT, Reports};
use crate::core::Core;
use crate::link::{Link, PeerId, Progress, Reach, TransferId};
use crate::operation::SendReceipt;
use crate::small_rma::SmallRma;
use crate::transport::Transport;
use crate::{
    Action, Addr, Buffer, Cause, Completion, Error, Header, INJECT_LIMIT, OpFlags, Operation,
    Result, RmaIov,
};

/// When a new operation may start.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    Now,
    /// After those of its class that wait for room in the transport.
    BehindOthers,
    BehindFence,
}

impl<T: Transport> Endpoint<T> {
    /// The way to a peer, if an operation need not wait for any other.
    #[inline(always)]
    fn clear_route(&self, to: Addr, flags: OpFlags) -> Option<(PeerId, Link)> {
        let id = self.state.peers.known(to)?;
        let Peer { route, backlog, .. } = &self.state.peers[id];
        let in_the_way = backlog.is_listed
            || backlog.must_wait(flags)
            || (flags.contains(OpFlags::REPORT) && os::memory_was_short());
        route.filter(|_| !in_the_way).map(|link| (id, link))
    }

    /// Sends a small read, write or atomic, if nothing stands in the way, and if the link is local
    /// or the call is not `inline`.
    #[inline(always)]
    pub fn try_small(
        &mut self,
        reports: &mut Reports,
        to: Addr,
        rma: SmallRma,
        inline: bool,
    ) -> bool {
        let route = self.clear_route(to, rma.receipt.flags);
        let route = route.filter(|(_, link)| !inline || link.reach == Reach::Local);
        let Some((peer, link)) = route else { return false };
        let (mut core, transport) = self.split(reports);
        let sent = transport.start_small(&mut core, link, rma);
        if sent {
            *core.endpoint.peers[peer].backlog.released(Class::OneSided) += 1;
            core.notify();
        }
        sent
    }

    /// Sends a small host message and completes it, if nothing stands in the way.
    #[inline(always)]
    pub fn try_send(
        &mut self,
        reports: &mut Reports,
        to: Addr,
        header: &Header,
        payload: &[u8],
        context: usize,
        flags: OpFlags,
    ) -> bool {
        let Some((peer, link)) = self.clear_route(to, flags) else { return false };

        let (mut core, transport) = self.split(reports);
        let receipt = SendReceipt { peer, context, flags, is_tagged: header.tag.is_some() };
        let sent = transport.send(&mut core, link, header, payload, receipt);
        if sent && self.state.tx.send_counter.is_none() {
            self.state.peers.set_inline_link(peer, self.transport.inline_link(link));
        }
        sent
    }

    #[inline(never)]
    pub fn post(&mut self, reports: &mut Reports, operation: Operation) -> Result<()> {
        if SmallRma::of(&operation)
            .is_some_and(|rma| self.try_small(reports, operation.to, rma, false))
        {
            return Ok(());
        }
        let (mut core, transport) = self.split(reports);
        core.copier().expect_more(operation.flags.contains(OpFlags::MORE));
        let result = core.post(transport, operation);
        core.copier().expect_more(false);
        if matches!(result, Err(Error::Again)) {
            // A caller may retry without ever polling.
            self.progress(reports);
        }
        self.split(reports).0.notify();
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

fn validate(
    Operation { action, buffer, flags, .. }: &Operation,
    rma_iov_limit: usize,
) -> Result<()> {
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
    if rma_iovs.len() > rma_iov_limit {
        Err(Error::Invalid("too many remote ranges"))
    } else if !consistent {
        Err(Error::Invalid("the local and remote lengths differ"))
    } else if flags.contains(OpFlags::INJECT) && is_source(action) && buffer.len() > INJECT_LIMIT {
        Err(Error::TooLong(INJECT_LIMIT))
    } else {
        Ok(())
    }
}

fn is_source(action: &Action) -> bool {
    matches!(action, Action::Send { .. } | Action::Write { .. })
}

impl Core<'_> {
    /// The route to `peer`, opened on first use. It is [`Link::DEFERRED`] while that takes time.
    pub(crate) fn route_to(
        &mut self,
        transport: &mut dyn Transport,
        peer: PeerId,
    ) -> Result<Link, Cause> {
        match &self.endpoint.peers[peer] {
            Peer { route: Some(link), .. } => return Ok(*link),
            Peer { failure: Some(cause), .. } => return Err(*cause),
            Peer { is_deferred: true, .. } | Peer { suspended: Some(_), .. } => {
                return Ok(Link::DEFERRED);
            }
            _ => {}
        }
        let link = transport.connect(self, peer)?;
        if link == Link::DEFERRED {
            self.defer_connect(peer);
            return Ok(link);
        }
        // While connecting, the transport may have found that the peer called first.
        if self.route(peer) != Some(link) {
            self.endpoint.peers.add_link(peer, link);
        }
        Ok(self.route(peer).unwrap_or(link))
    }

    /// Asks again for the routes that were deferred.
    pub(crate) fn connect_deferred(&mut self, transport: &mut dyn Transport) -> Progress {
        let mut progress = Progress::empty();
        for peer in std::mem::take(&mut self.endpoint.peers.deferred) {
            if std::mem::take(&mut self.endpoint.peers[peer].is_deferred)
                && let Err(cause) = self.route_to(transport, peer)
            {
                self.connect_failed(peer, cause);
                progress = Progress::WORKED;
            }
            self.endpoint.peers.release(peer);
        }
        progress
    }

    /// The peer of an operation that makes sense.
    pub(crate) fn check_operation(
        &mut self,
        transport: &dyn Transport,
        operation: &Operation,
    ) -> Result<PeerId> {
        validate(operation, transport.rma_iov_limit())?;
        if self.endpoint.tx.is_datagram && operation.buffer.len() > DATAGRAM_LIMIT {
            return Err(Error::TooLong(DATAGRAM_LIMIT));
        }
        os::require_memory()?;
        self.peer_at(operation.to)
    }

    pub(crate) fn post(
        &mut self,
        transport: &mut dyn Transport,
        operation: Operation,
    ) -> Result<()> {
        let peer = self.check_operation(transport, &operation)?;
        self.post_to(transport, peer, operation)
    }

    #[inline(always)]
    pub(crate) fn post_to(
        &mut self,
        transport: &mut dyn Transport,
        peer: PeerId,
        Operation { action, mut buffer, context, flags, .. }: Operation,
    ) -> Result<()> {
        // Its caller may make no further call, so it must not be left in the backlog.
        let now_or_never = flags.contains(OpFlags::INJECT) && !flags.contains(OpFlags::REPORT);
        // Calling again in silence would answer an inject's every retry with `Again`.
        let failure = self.endpoint.peers[peer].connect_error.take_if(|_| now_or_never);
        let link = match failure.map_or_else(|| self.route_to(transport, peer), Err) {
            Ok(link) => link,
            Err(cause) if now_or_never && !self.drops_silently(action.level(), cause) => {
                return Err(cause.into());
            }
            Err(cause) => {
                let completion = Completion::new(context, action.completion_flags());
                self.fail_operation(completion, (flags, action.level()), cause, Some(peer));
                return Ok(());
            }
        };

        let class = Class::of(&action);
        let turn = self.turn(peer, class, flags);
        let is_full = self.endpoint.peers[peer].backlog.len() >= class.backlog_limit();
        if turn != Turn::Now && (now_or_never || is_full) {
            self.endpoint.peers[peer].is_awaited |= now_or_never;
            return Err(Error::Again);
        }

        if turn != Turn::BehindFence && self.may_merge((peer, link), &action, &buffer, flags) {
            self.merge(transport, peer, (action, buffer), context, flags);
            return Ok(());
        }
        if flags.contains(OpFlags::INJECT) && is_source(&action) {
            buffer = self.copy_of(&buffer)?;
        }
        let id = self.open_transfer(peer, buffer, Role::Initiator { action, context, flags });
        if self.try_start(transport, link, id, turn) {
            return Ok(());
        }
        if now_or_never {
            self.endpoint.peers[peer].is_awaited = true;
            self.forget_transfer(id);
            return Err(Error::Again);
        }
        self.hold_back(id, turn);
        Ok(())
    }

    /// Starts an operation of a block list, or has it wait, however long the backlog is.
    pub(super) fn start_listed(
        &mut self,
        transport: &mut dyn Transport,
        peer: PeerId,
        operation: Operation,
    ) {
        let Operation { action, buffer, context, flags, .. } = operation;
        let link = match self.route_to(transport, peer) {
            Ok(link) => link,
            Err(cause) => return self.complete_listed(context, peer, Err(cause)),
        };
        let turn = self.turn(peer, Class::OneSided, flags);
        let id = self.open_transfer(peer, buffer, Role::Initiator { action, context, flags });
        if !self.try_start(transport, link, id, turn) {
            self.hold_back(id, turn);
        }
    }

    fn turn(&mut self, peer: PeerId, class: Class, flags: OpFlags) -> Turn {
        let backlog = &mut self.endpoint.peers[peer].backlog;
        if backlog.queues.as_ref().is_some_and(|queues| !queues.fenced.is_empty())
            || backlog.must_wait(flags)
        {
            Turn::BehindFence
        } else if backlog.queues.as_mut().is_some_and(|queues| !queues.ready(class).is_empty()) {
            Turn::BehindOthers
        } else {
            Turn::Now
        }
    }

    /// False if it is not the operation's turn, or the transport has no room for it.
    fn try_start(
        &mut self,
        transport: &mut dyn Transport,
        link: Link,
        id: TransferId,
        turn: Turn,
    ) -> bool {
        if turn != Turn::Now || link == Link::DEFERRED {
            return false;
        }
        let (peer, class) = (self.transfer(id).peer, Class::of(self.action(id)));
        self.release_operation(id, peer, class);
        let is_started = transport.start(self, link, id).is_ok();
        if !is_started {
            *self.endpoint.peers[peer].backlog.released(class) -= 1;
            self.keeps_order(id);
        }
        is_started
    }

    pub(crate) fn copy_of(&mut self, buffer: &Buffer) -> Result<Buffer> {
        let mut copy = Buffer::owned(buffer.len());
        let bytes = copy.bytes_at_mut(0, buffer.len()).unwrap_or_default();
        buffer.copy_now(&mut self.endpoint.staging.copier, Direction::FromDevice, 0, bytes)?;
        Ok(copy)
    }

    fn hold_back(&mut self, id: TransferId, turn: Turn) {
        let (peer, class) = (self.transfer(id).peer, Class::of(self.action(id)));
        if turn == Turn::BehindFence {
            self.backlog_of(peer).fenced.push_back(id);
        } else {
            self.release_operation(id, peer, class);
            self.backlog_of(peer).ready(class).push_back(id);
        }
    }

    #[inline(never)]
    pub(crate) fn start_backlogged(&mut self, transport: &mut dyn Transport) -> Progress {
        let mut progress = Progress::empty();
        let mut position = 0;
        while let Some(&peer) = self.endpoint.tx.backlogged.get(position) {
            while self.release_fenced(peer) | self.start_ready(transport, peer) {
                progress = Progress::WORKED;
            }
            let backlog = &mut self.endpoint.peers[peer].backlog;
            if backlog.len() > 0 {
                position += 1;
            } else {
                backlog.is_listed = false;
                self.endpoint.tx.backlogged.swap_remove(position);
                self.endpoint.peers.release(peer);
            }
        }
        // A transport may hold back what was just started, and this poll has already flushed.
        if progress.is_empty() { progress } else { progress | transport.progress(self) }
    }

    /// Moves the first fenced operation on, if its turn has come.
    fn release_fenced(&mut self, peer: PeerId) -> bool {
        let backlog = &mut self.endpoint.peers[peer].backlog;
        let Some(&id) = backlog.queues().fenced.front() else { return false };
        let Role::Initiator { action, flags, .. } = &self.endpoint.transfers[id.index()].role
        else {
            unreachable!("only operations are queued");
        };
        if backlog.must_wait(*flags) {
            return false;
        }
        let class = Class::of(action);
        backlog.queues().fenced.pop_front();
        backlog.queues().ready(class).push_back(id);
        self.release_operation(id, peer, class);
        true
    }

    /// Offers the transport the first waiting operation of each class.
    pub(super) fn start_ready(&mut self, transport: &mut dyn Transport, peer: PeerId) -> bool {
        let mut started = false;
        for class in Class::ALL {
            let entry = &mut self.endpoint.peers[peer];
            if let (Some(link), Some(&id)) =
                (entry.route, entry.backlog.queues().ready(class).front())
                && transport.start(self, link, id).is_ok()
            {
                self.endpoint.peers[peer].backlog.queues().ready(class).pop_front();
                started = true;
            }
        }
        started
    }
}
