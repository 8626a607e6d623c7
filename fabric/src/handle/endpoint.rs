//! Posting operations on an endpoint.

use super::member::{Handle, closed};
use crate::atomic::Atomic;
use crate::context::Reports;
use crate::core::Core;
use crate::endpoint::{Counters, Endpoint, PeerCounters};
use crate::transport::{SmallRma, Transport};
use crate::worker::Worker;
use crate::worker::triggers::Job;
use crate::{
    Action, Addr, BlockList, Buffer, CompletionLevel, Error, Header, INJECT_LIMIT, OpFlags,
    Operation, Probe, Receive, Result, Selector, SendForm,
};

/// An endpoint, which a [`Domain`](crate::domain::Domain) opens and closes.
pub type EndpointHandle<T> = Handle<T, Endpoint<T>>;

impl<T: Transport> EndpointHandle<T> {
    /// [`Self::send`] at [`CompletionLevel::Inject`] on the inline path. False if anything stands
    /// in the way, and then nothing has happened.
    #[inline(always)]
    pub fn send_inline(
        &self,
        form: SendForm,
        to: Addr,
        header: Header,
        payload: &[u8],
        context: usize,
        flags: OpFlags,
    ) -> bool {
        let Some(mut worker) = self.worker.try_lock_inline() else { return false };
        worker.send_inline(&self.key, (form, to), header, payload, context, flags)
    }

    /// [`Self::receive`] on the inline path. Hands the receive back if anything stands in the way.
    #[inline(always)]
    pub fn receive_inline(&self, selector: &Selector, receive: Receive) -> Option<Receive> {
        let Some(mut worker) = self.worker.try_lock_inline() else { return Some(receive) };
        let Some(endpoint) = worker.endpoints.get_mut(&self.key) else { return Some(receive) };
        endpoint.try_receive(selector, receive)
    }

    /// Sends a message.
    #[inline(always)]
    pub fn send(
        &self,
        to: Addr,
        header: Header,
        level: CompletionLevel,
        buffer: Buffer,
        context: usize,
        flags: OpFlags,
    ) -> Result<()> {
        let fits = buffer.len() <= INJECT_LIMIT || !flags.contains(OpFlags::INJECT);
        let is_eager = level == CompletionLevel::Inject && fits;
        if is_eager
            && let Some(payload) = buffer.as_bytes()
            && self.send_inline(SendForm::Eager, to, header, payload, context, flags)
        {
            return Ok(());
        }
        self.call(|endpoint, reports| {
            if is_eager
                && let Some(payload) = buffer.as_bytes()
                && endpoint.try_send(reports, to, &header, payload, context, flags)
            {
                return Ok(());
            }
            let action = Action::Send { header, level };
            endpoint.post(reports, Operation { to, action, buffer, context, flags })
        })
    }

    /// [`Self::post`] on the inline path. False if anything stands in the way,
    /// and then nothing has happened.
    #[inline(always)]
    pub fn post_inline(&self, to: Addr, rma: SmallRma) -> bool {
        let Some(mut guard) = self.worker.try_lock_inline() else { return false };
        let Worker { endpoints, reports, .. } = &mut *guard;
        let Some(endpoint) = endpoints.get_mut(&self.key) else { return false };
        endpoint.try_small(reports, to, rma, true)
    }

    /// Starts an operation of any kind.
    pub fn post(&self, operation: Operation) -> Result<()> {
        if SmallRma::of(&operation).is_some_and(|rma| self.post_inline(operation.to, rma)) {
            return Ok(());
        }
        self.call(|endpoint, reports| endpoint.post(reports, operation))
    }

    /// Starts a list of reads or writes that completes as one.
    pub fn post_list(&self, list: BlockList) -> Result<()> {
        self.call(|endpoint, reports| endpoint.post_list(reports, list))
    }

    /// Copies an atomic's operands and compare values into the form that [`Action`] takes.
    pub fn gather_operands(
        &self,
        atomic: Atomic,
        operands: &Buffer,
        compare: &Buffer,
    ) -> Result<Box<[u8]>> {
        self.call(|endpoint, _| endpoint.gather_operands(atomic, [operands, compare]))
    }

    /// Posts a receive for the oldest message that `selector` accepts.
    #[inline(always)]
    pub fn receive(&self, selector: Selector, receive: Receive) -> Result<()> {
        let Some(receive) = self.receive_inline(&selector, receive) else { return Ok(()) };
        self.call_core(|core, transport| core.receive(transport, selector, receive))
    }

    /// [`Self::receive`], except that a message that is too long stays for another receive. This one
    /// then fails as truncated, with all of the message as its excess.
    #[inline]
    pub fn receive_whole(&self, selector: Selector, buffer: Buffer, context: usize) -> Result<()> {
        let receive = Receive { buffer, context, flags: OpFlags::REPORT | OpFlags::WHOLE };
        let Some(receive) = self.receive_inline(&selector, receive) else { return Ok(()) };
        self.call_core(|core, transport| core.receive_or_decline(transport, selector, receive))
    }

    /// A peek that waits for its message in the way that a receive does.
    pub fn await_arrival(&self, selector: Selector, context: usize) -> Result<()> {
        let flags = OpFlags::REPORT | OpFlags::PEEK;
        let receive = Receive { buffer: Buffer::default(), context, flags };
        self.call_core(|core, transport| core.receive_or_decline(transport, selector, receive))
    }

    /// Looks for a message that has arrived. The answer is a completion or an error entry.
    pub fn probe(&self, selector: Selector, probe: Probe, context: usize) -> Result<()> {
        // A caller that peeks in a loop may never find its queue empty, and so never poll.
        self.worker.lock()?.progress();
        self.call_core(|core, transport| core.probe(transport, selector, probe, context))
    }

    /// Receives the message that was claimed under the receive's context.
    pub fn receive_claimed(&self, receive: Receive) -> Result<()> {
        self.call_core(|core, transport| core.receive_claimed(transport, receive))
    }

    /// Drops the message that was claimed under `context`.
    pub fn discard_claimed(&self, context: usize) -> Result<()> {
        self.call_core(|core, transport| core.discard_claimed(transport, context))
    }

    /// Cancels an operation that has neither been matched nor left. It ends in an error entry,
    /// unless it is a send that turns out to have been matched.
    pub fn cancel(&self, context: usize) -> Result<()> {
        if self.cancel_triggered(context)? {
            return Ok(());
        }
        self.call_core(|core, transport| core.cancel(transport, context))
    }

    fn cancel_triggered(&self, context: usize) -> Result<bool> {
        let mut guard = self.worker.lock()?;
        let Worker { endpoints, reports, triggers, .. } = &mut *guard;
        let mut jobs = triggers.take(1, |_, waiting| match &mut waiting.job {
            Job::Start(key, task, None) => {
                *key == self.key && *task.context_and_flags().0 == context
            }
            _ => false,
        });
        let Some(Job::Start(_, task, _)) = jobs.pop() else { return Ok(false) };
        endpoints.get_mut(&self.key).ok_or_else(closed)?.cancel_task(reports, task);
        Ok(true)
    }

    /// Has multi-receive buffers released once they have fewer than `len` bytes left.
    pub fn set_min_multi_receive(&self, len: usize) -> Result<()> {
        self.call(|endpoint, _| {
            endpoint.state.rx.min_multi_receive = len;
            Ok(())
        })
    }

    /// Runs `call` while no thread serves this endpoint's peers.
    pub fn while_locked<R>(&self, call: impl FnOnce() -> R) -> Result<R> {
        self.call(|_, _| Ok(call()))
    }

    /// What the endpoint has done so far, and how deep its queues are.
    pub fn counters(&self) -> Result<Counters> {
        self.visit(|endpoint, _| endpoint.counters())?.ok_or_else(closed)
    }

    /// The same for each peer that it has dealt with, and has not forgotten.
    pub fn peer_counters(&self) -> Result<Vec<PeerCounters>> {
        self.visit(|endpoint, _| endpoint.peer_counters())?.ok_or_else(closed)
    }

    #[inline(always)]
    pub(super) fn call<R>(
        &self,
        call: impl FnOnce(&mut Endpoint<T>, &mut Reports) -> Result<R>,
    ) -> Result<R> {
        let mut guard = self.worker.lock()?;
        let Worker { endpoints, reports, .. } = &mut *guard;
        let result = call(endpoints.get_mut(&self.key).ok_or_else(closed)?, reports);
        guard.fire_triggers();
        if matches!(result, Err(Error::Again)) {
            // A caller that is told to try again is as good as polling.
            self.worker.end_poll(guard, true);
        }
        result
    }

    pub(super) fn call_core(
        &self,
        call: impl FnOnce(&mut Core, &mut T) -> Result<()>,
    ) -> Result<()> {
        self.call(|endpoint, reports| {
            let (mut core, transport) = endpoint.split(reports);
            call(&mut core, transport)
        })
    }

    /// Runs a control call from any thread, without taking the lock's bias. `None` if the endpoint
    /// has been closed meanwhile.
    pub(crate) fn visit<R>(
        &self,
        call: impl FnOnce(&mut Endpoint<T>, &mut Reports) -> R,
    ) -> Result<Option<R>> {
        let mut guard = self.worker.lock_unbiased(None)?;
        let Worker { endpoints, reports, .. } = &mut *guard;
        let result = endpoints.get_mut(&self.key).map(|endpoint| call(endpoint, reports));
        guard.fire_triggers();
        Ok(result)
    }
}
