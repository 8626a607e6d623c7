//! Work that outlasts a call: its buffer, the bytes that go in and out, and its one completion.

use weft_hmem::Direction;
use weft_os::RawBytes;

use super::Core;
use crate::context::rx::{Bounce, Incoming};
use crate::context::transfer::{RmaTarget, Role, Transfer};
use crate::context::tx::{Class, Queues};
use crate::link::{Origin, PeerId, TransferId};
use crate::operation::SendReceipt;
use crate::small_rma::RmaReceipt;
use crate::{Action, Buffer, Cause, Completion, CompletionFlags, CompletionLevel, Event, OpFlags};

/// Names one transfer for good, unlike its id, which a later one gets too.
#[derive(Clone, Copy, Debug)]
pub struct TransferMark(TransferId, u64);

impl Core<'_> {
    /// A name by which to ask later whether the transfer [is still open](Self::is_open).
    pub fn mark(&self, id: TransferId) -> TransferMark {
        TransferMark(id, self.endpoint.transfers[id.index()].sequence)
    }

    /// Whether the transfer has yet to complete, so that its memory is still on loan.
    pub fn is_open(&self, TransferMark(id, sequence): TransferMark) -> bool {
        self.endpoint.transfers.get(id.index()).is_some_and(|open| open.sequence == sequence)
    }

    pub(crate) fn open_transfer(&mut self, peer: PeerId, buffer: Buffer, role: Role) -> TransferId {
        self.endpoint.peers.hold(peer);
        let sequence = self.endpoint.transfers_opened;
        self.endpoint.transfers_opened += 1;
        let id = TransferId::new(self.endpoint.transfers.insert(Transfer {
            peer,
            buffer,
            role,
            copies: 0,
            outcome: Ok(()),
            finished: false,
            is_overtakable: false,
            sequence,
            cancel_handle: None,
        }));
        if self.endpoint.tx.cancellable.is_some() {
            self.list_cancellable(id);
        }
        id
    }

    /// Lets a cancel find the transfer, if it is an operation whose caller expects an outcome.
    #[cold]
    pub(crate) fn list_cancellable(&mut self, id: TransferId) {
        let Transfer { role, sequence, .. } = &self.endpoint.transfers[id.index()];
        if let Role::Initiator { context, flags, .. } = *role
            && (flags.contains(OpFlags::REPORT) || !flags.contains(OpFlags::INJECT))
            && !flags.intersects(OpFlags::LISTED | OpFlags::MERGED)
        {
            self.endpoint.tx.cancellable.get_or_insert_default().insert((context, *sequence), id);
        }
    }

    /// The transport has started a send that it may be able to
    /// [take back](crate::transport::Transport::cancel), and knows by `handle`.
    #[inline]
    pub fn allow_cancel(&mut self, id: TransferId, handle: Origin) {
        self.transfer(id).cancel_handle = Some(handle);
    }

    /// The receiver has said that the send is matched, so it goes on to its end.
    #[inline]
    pub fn forbid_cancel(&mut self, id: TransferId) {
        self.transfer(id).cancel_handle = None;
    }

    /// Whether later operations must not overtake reads, writes and atomics.
    #[inline]
    pub fn has_strict_order(&self) -> bool {
        self.endpoint.tx.strict_order
    }

    /// The transfer has started, and takes effect before whatever starts after it. So under strict
    /// order, later operations need not wait for it to complete.
    #[inline]
    pub fn keeps_order(&mut self, id: TransferId) {
        let transfer = &mut self.endpoint.transfers[id.index()];
        if std::mem::take(&mut transfer.is_overtakable) {
            self.endpoint.peers[transfer.peer].backlog.overtakable -= 1;
        }
    }

    /// Counts an operation that is past any fence.
    #[inline]
    pub(crate) fn release_operation(&mut self, id: TransferId, peer: PeerId, class: Class) {
        *self.endpoint.peers[peer].backlog.released(class) += 1;
        if self.has_strict_order() && class == Class::OneSided {
            self.transfer(id).is_overtakable = true;
            self.endpoint.peers[peer].backlog.overtakable += 1;
            self.endpoint.peers.forbid_inline(peer);
        }
    }

    pub(crate) fn forget_transfer(&mut self, id: TransferId) {
        let peer = self.endpoint.transfers.remove(id.index()).peer;
        self.endpoint.peers.release(peer);
    }

    pub(crate) fn transfer(&mut self, id: TransferId) -> &mut Transfer {
        &mut self.endpoint.transfers[id.index()]
    }

    /// What a transfer given to [`start`](crate::transport::Transport::start) is to do.
    pub fn action(&self, id: TransferId) -> &Action {
        match &self.endpoint.transfers[id.index()].role {
            Role::Initiator { action, .. } => action,
            _ => unreachable!("only what was initiated here has an action"),
        }
    }

    /// Whether it is a small operation that must leave whole, because its caller may go away.
    pub fn is_injected(&self, id: TransferId) -> bool {
        let role = &self.endpoint.transfers[id.index()].role;
        matches!(role, Role::Initiator { flags, .. } if flags.contains(OpFlags::INJECT))
    }

    /// Whether its caller has said that further operations follow at once.
    pub fn expects_more(&self, id: TransferId) -> bool {
        let role = &self.endpoint.transfers[id.index()].role;
        matches!(role, Role::Initiator { flags, .. } if flags.contains(OpFlags::MORE))
    }

    /// The transfer's local memory. That of a message is empty until it is matched, and may be
    /// shorter than the message.
    pub fn buffer(&self, id: TransferId) -> &Buffer {
        &self.endpoint.transfers[id.index()].buffer
    }

    /// Copies out the bytes at `offset`, waiting for the GPU if need be.
    pub fn load(&mut self, id: TransferId, offset: usize, into: &mut [u8]) -> Result<(), Cause> {
        let buffer = &self.endpoint.transfers[id.index()].buffer;
        let copier = &mut self.endpoint.staging.copier;
        buffer.copy_now(copier, Direction::FromDevice, offset, into).map_err(device_failure)
    }

    /// Puts `bytes` at `offset`, dropping what does not fit. A failure shows in the outcome.
    pub fn store<'a>(&mut self, id: TransferId, mut offset: usize, bytes: impl Into<RawBytes<'a>>) {
        let mut bytes = bytes.into();
        while !bytes.is_empty() {
            let stored = self.fill(id, offset, bytes.len(), |window| bytes.copy_to_slice(window));
            let Some(stored) = stored else { return };
            (offset, bytes) = (offset + stored, bytes.skip(stored));
        }
    }

    /// Lends `write` host memory for up to `len` bytes at `offset`, so that they can be received
    /// in place. It returns how many it wrote, and so does this. `None` if they have no place.
    pub fn fill(
        &mut self,
        id: TransferId,
        offset: usize,
        len: usize,
        write: impl FnOnce(&mut [u8]) -> usize,
    ) -> Option<usize> {
        if let Some(window) = self.window(id, offset, len) {
            return Some(write(window));
        }
        let len = Some(self.buffer(id).device_len(offset, len)).filter(|&len| len > 0)?;
        Some(self.fill_device(id, offset, len, write))
    }

    /// The host memory for up to `len` bytes at `offset`, if they need no staging. It stays where it
    /// is until the transfer is [finished](Self::finish).
    #[inline]
    pub fn window(&mut self, id: TransferId, offset: usize, len: usize) -> Option<&mut [u8]> {
        let transfer = self.transfer(id);
        if let Role::Message(Incoming { eager, .. }) = &mut transfer.role
            && let Some(rest @ [_, ..]) = eager.get_mut(offset..)
        {
            let len = len.min(rest.len());
            return Some(&mut rest[..len]);
        }
        transfer.buffer.bytes_at_mut(offset, len)
    }

    /// The outcome so far, or `None` while stored bytes are still on their way to the GPU.
    pub fn landed(&self, id: TransferId) -> Option<Result<(), Cause>> {
        let transfer = &self.endpoint.transfers[id.index()];
        (transfer.copies == 0).then_some(transfer.outcome)
    }

    /// Gives the transfer back. It completes once its GPU copies have.
    pub fn finish(&mut self, id: TransferId, outcome: Result<(), Cause>) {
        let transfer = self.transfer(id);
        transfer.outcome = transfer.outcome.and(outcome);
        (transfer.finished, transfer.cancel_handle) = (true, None);
        self.complete_if_done(id);
    }

    /// Whether anyone learns that the send has completed. If not, it can be left at that.
    #[inline]
    pub fn is_observed(&self, receipt: SendReceipt) -> bool {
        self.is_observed_as(receipt.flags, &self.endpoint.tx.send_counter)
    }

    /// Whether anyone learns that an operation of this endpoint's has completed.
    pub fn is_transfer_observed(&self, id: TransferId) -> bool {
        let Role::Initiator { action, flags, .. } = &self.endpoint.transfers[id.index()].role
        else {
            return false;
        };
        match action {
            Action::Send { .. } => self.is_observed_as(*flags, &self.endpoint.tx.send_counter),
            Action::Write { .. } => self.is_write_observed(*flags),
            Action::Read { .. } => true,
            Action::Atomic { atomic, .. } => atomic.fetches() || self.is_write_observed(*flags),
        }
    }

    /// Whether anyone learns that a small write, read or atomic has completed.
    #[inline]
    pub fn is_rma_observed(&self, receipt: &RmaReceipt) -> bool {
        receipt.kind.contains(CompletionFlags::READ) || self.is_write_observed(receipt.flags)
    }

    #[inline]
    fn is_write_observed(&self, flags: OpFlags) -> bool {
        self.is_observed_as(flags, &self.endpoint.tx.write_counter)
    }

    #[inline]
    fn is_observed_as<T>(&self, flags: OpFlags, counter: &Option<T>) -> bool {
        flags.intersects(OpFlags::REPORT | OpFlags::DEFERRED) || counter.is_some()
    }

    /// Keeps fenced operations to `peer` from starting until [`Self::release_fences`]. It is for a
    /// transport on which they could overtake a message whose send has completed.
    #[inline]
    pub fn hold_fences(&mut self, peer: PeerId) {
        *self.endpoint.peers[peer].backlog.released(Class::Message) += 1;
    }

    /// Undoes one [`Self::hold_fences`].
    #[inline]
    pub fn release_fences(&mut self, peer: PeerId) {
        *self.endpoint.peers[peer].backlog.released(Class::Message) -= 1;
    }

    /// The transport has taken a message, and will call [`Self::complete_send`] for it.
    #[inline]
    pub fn defer_send(&mut self, receipt: SendReceipt) {
        *self.endpoint.peers[receipt.peer].backlog.released(Class::Message) += 1;
    }

    /// A [deferred](Self::defer_send) message is on its way, or the link has failed.
    #[inline]
    pub fn complete_send(&mut self, receipt: SendReceipt, outcome: Result<(), Cause>) {
        *self.endpoint.peers[receipt.peer].backlog.released(Class::Message) -= 1;
        self.report_send(receipt, outcome);
    }

    #[inline(always)]
    pub(crate) fn report_send(&mut self, receipt: SendReceipt, outcome: Result<(), Cause>) {
        let completion = Completion::of_send(receipt.context, receipt.is_tagged);
        match outcome {
            Ok(()) => self.succeed(completion, Event::Send, receipt.flags),
            Err(cause) => {
                let terms = (receipt.flags, Some(CompletionLevel::Inject));
                self.fail_operation(completion, terms, cause, Some(receipt.peer))
            }
        }
    }

    /// The target has answered a [`SmallRma`](crate::transport::SmallRma) with the bytes that it
    /// fetched, or has refused it, or the link has failed.
    #[inline(always)]
    pub fn complete_small(
        &mut self,
        peer: PeerId,
        receipt: RmaReceipt,
        reply: Result<RawBytes, Cause>,
    ) {
        *self.endpoint.peers[peer].backlog.released(Class::OneSided) -= 1;
        let RmaReceipt { context, flags, kind, result } = receipt;
        let completion = Completion::new(context, kind);
        match reply {
            Ok(bytes) if kind.contains(CompletionFlags::READ) => {
                result.copy_in(bytes);
                self.succeed(completion, Event::Read, flags);
            }
            Ok(_) => self.succeed(completion, Event::Write, flags),
            Err(cause) => self.fail(completion, cause, Some(peer)),
        }
    }

    /// The queues in which operations wait to start towards `peer`, for adding one.
    pub(crate) fn backlog_of(&mut self, peer: PeerId) -> &mut Queues {
        if !std::mem::replace(&mut self.endpoint.peers[peer].backlog.is_listed, true) {
            self.endpoint.peers.hold(peer);
            self.endpoint.peers.forbid_inline(peer);
            self.endpoint.tx.backlogged.push(peer);
        }
        self.endpoint.peers[peer].backlog.queues()
    }

    /// Has the next poll start an operation that is past any fence. Unlike posting it, this may be
    /// done within a transport's call.
    pub(crate) fn queue_operation(&mut self, peer: PeerId, buffer: Buffer, role: Role) {
        let id = self.open_transfer(peer, buffer, role);
        let class = Class::of(self.action(id));
        *self.endpoint.peers[peer].backlog.released(class) += 1;
        if let Some(cause) = self.endpoint.peers[peer].failure {
            return self.finish(id, Err(cause));
        }
        self.backlog_of(peer).ready(class).push_back(id);
        self.schedule_progress();
    }

    /// Fails the operations that wait to start towards `peer`.
    pub(crate) fn fail_backlog(&mut self, peer: PeerId, cause: Cause) {
        let backlog = &mut self.endpoint.peers[peer].backlog;
        let mut queues = backlog.queues.take().unwrap_or_default();
        for id in std::mem::take(&mut queues.fenced) {
            let class = Class::of(self.action(id));
            *self.endpoint.peers[peer].backlog.released(class) += 1;
            queues.ready(class).push_back(id);
        }
        for id in queues.messages.into_iter().chain(queues.one_sided) {
            self.finish(id, Err(cause));
        }
    }

    pub(crate) fn complete_if_done(&mut self, id: TransferId) {
        let transfer = self.transfer(id);
        if !transfer.finished {
            return;
        }
        if let Role::Message(incoming) = &mut transfer.role {
            if !incoming.is_matched() {
                return;
            }
            let eager = std::mem::take(&mut incoming.eager);
            let bounce = match std::mem::replace(&mut incoming.bounce, Bounce::No) {
                Bounce::Started(buffer) => std::mem::replace(&mut transfer.buffer, buffer),
                _ => Buffer::default(),
            };
            if transfer.outcome.is_ok() {
                self.store(id, 0, &eager);
                let fetched = bounce.bytes_at(eager.len(), usize::MAX).unwrap_or_default();
                self.store(id, eager.len(), fetched);
            }
        }
        let transfer = &self.endpoint.transfers[id.index()];
        match transfer.role {
            _ if transfer.copies > 0 => {}
            Role::Message(_) if self.first_ordered(transfer.peer).is_some() => {
                self.complete_in_order(id)
            }
            _ => self.complete(id),
        }
    }

    #[inline]
    pub(crate) fn complete(&mut self, id: TransferId) {
        self.keeps_order(id);
        let Transfer { peer, buffer, role, outcome, sequence, .. } =
            self.endpoint.transfers.remove(id.index());
        match role {
            Role::Initiator { action, context, flags } => {
                *self.endpoint.peers[peer].backlog.released(Class::of(&action)) -= 1;
                if let Some(cancellable) = &mut self.endpoint.tx.cancellable {
                    cancellable.remove(&(context, sequence));
                }
                let completion = Completion::new(context, action.completion_flags());
                match outcome {
                    _ if flags.contains(OpFlags::MERGED) => {
                        self.complete_merged(context, peer, (action, buffer), outcome)
                    }
                    _ if flags.contains(OpFlags::LISTED) => {
                        self.complete_listed(context, peer, outcome)
                    }
                    Ok(()) => self.report_success(completion, flags),
                    Err(cause) => {
                        self.fail_operation(completion, (flags, action.level()), cause, Some(peer))
                    }
                }
            }
            Role::Message(incoming) => self.complete_message(incoming, &buffer, outcome),
            Role::Target(_) if outcome.is_err() => {}
            Role::Target(RmaTarget { record, merged, .. }) if merged.is_empty() => {
                self.report_access(peer, (buffer.address(), buffer.len()), &record)
            }
            Role::Target(RmaTarget { record, merged, .. }) => {
                let writes = record.flags.contains(CompletionFlags::REMOTE_WRITE);
                self.report_merged_access(peer, &buffer, writes, &merged)
            }
        }
        self.endpoint.peers.release(peer);
    }
}

pub(crate) fn device_failure(error: weft_hmem::Error) -> Cause {
    log::warn!("{error}");
    Cause::Device
}
