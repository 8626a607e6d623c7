//! Accepting a triggered operation, and starting it later.

use super::Endpoint;
use crate::context::tx::Class;
use crate::context::{DeferredWork, Reports};
use crate::transport::Transport;
use crate::trigger::{AtomicTask, Task};
use crate::{
    Action, Addr, Buffer, Cause, Completion, CompletionFlags, Error, OpFlags, Operation, Result,
};

impl<T: Transport> Endpoint<T> {
    /// Refuses a task that could not be started now, and copies what it injects.
    pub fn accept_task(&mut self, reports: &mut Reports, task: Task) -> Result<Task> {
        let mut task = match task {
            Task::Atomic(task) if task.flags.contains(OpFlags::INJECT) => {
                Task::Post(self.operation_of(*task, true)?)
            }
            task => task,
        };
        match &mut task {
            Task::Post(operation) => {
                let (mut core, transport) = self.split(reports);
                core.check_operation(transport, operation)?;
                let is_source =
                    matches!(operation.action, Action::Send { .. } | Action::Write { .. });
                if operation.flags.contains(OpFlags::INJECT) && is_source {
                    operation.buffer = core.copy_of(&operation.buffer)?;
                }
                operation.flags -= OpFlags::INJECT;
            }
            Task::Atomic(task) => {
                let [operands, compare, result] = [&task.operands, &task.compare, &task.result]
                    .map(|buffer| buffer.part(0, buffer.len()));
                let rma_iovs = task.rma_iovs.clone();
                let trial = AtomicTask { operands, compare, result, rma_iovs, ..**task };
                let operation = self.operation_of(trial, false)?;
                let (mut core, transport) = self.split(reports);
                core.check_operation(transport, &operation)?;
            }
            Task::Receive(_, receive) if receive.flags.contains(OpFlags::MULTI) => {
                return Err(Error::Unsupported("a triggered multi-receive"));
            }
            Task::Receive(..) if self.state.rx.shared.is_some() => {
                return Err(Error::Unsupported(
                    "a triggered receive with a shared receive context",
                ));
            }
            Task::Receive(selector, _) => drop(self.split(reports).0.pattern(selector)?),
        }
        Ok(task)
    }

    /// Unless it `reads` the operands, they are zeros.
    pub fn operation_of(&mut self, task: AtomicTask, reads: bool) -> Result<Operation> {
        let AtomicTask { to, rma_iovs, atomic, operands, compare, result, data, context, flags } =
            task;
        let [operands, compare] = [operands, compare].map(|buffer| match reads {
            true => buffer,
            false => Buffer::owned(buffer.len().min(crate::atomic::ATOMIC_LIMIT + 1)),
        });
        let operands = self.gather_operands(atomic, [&operands, &compare])?;
        let action = Action::Atomic { rma_iovs, atomic, operands, data };
        Ok(Operation { to, action, buffer: result, context, flags })
    }

    /// Whether `task` would be told to try again.
    pub fn is_full_for(&self, task: &Task) -> bool {
        let is_full = |to: Addr, class: Class| {
            let peer = self.state.peers.known(to);
            peer.is_some_and(|peer| self.state.peers[peer].backlog.len() >= class.backlog_limit())
        };
        weft_os::require_memory().is_err()
            || match task {
                Task::Post(operation) => is_full(operation.to, Class::of(&operation.action)),
                Task::Atomic(task) => is_full(task.to, Class::OneSided),
                Task::Receive(..) => false,
            }
    }

    /// Starts `task`, as deferred `work` if that is given. One that has become impossible, as by
    /// the removal of its address, ends as cancelled.
    pub fn start_task(
        &mut self,
        reports: &mut Reports,
        mut task: Task,
        work: Option<DeferredWork>,
    ) {
        if let Some(work) = work {
            // Ids count down from the top, where no context points.
            let started = &mut self.state.deferred_work;
            let id = started.first_key_value().map_or(usize::MAX, |(lowest, _)| lowest - 1);
            started.insert(id, work);
            let (context, flags) = task.context_and_flags();
            (*context, *flags) = (id, *flags | OpFlags::DEFERRED);
        }
        let (completion, flags) = describe(&mut task);
        let started = match task {
            Task::Post(operation) => self.post_operation(reports, operation),
            Task::Atomic(task) => self
                .operation_of(*task, true)
                .and_then(|operation| self.post_operation(reports, operation)),
            Task::Receive(selector, receive) => {
                let (mut core, transport) = self.split(reports);
                core.receive(transport, selector, receive)
            }
        };
        let (mut core, _) = self.split(reports);
        if let Err(error) = started {
            log::warn!("a triggered operation could not start: {error}");
            let cause = if let Error::Memory(_) = error { Cause::Device } else { Cause::Canceled };
            core.fail_operation(completion, (flags, None), cause, None);
        }
        core.notify();
    }

    /// Ends a task that has not started.
    pub fn cancel_task(&mut self, reports: &mut Reports, mut task: Task) {
        self.split(reports).0.fail(describe(&mut task).0, Cause::Canceled, None);
    }

    /// Always by a transfer, since the shorter ways know nothing of deferred work.
    fn post_operation(&mut self, reports: &mut Reports, operation: Operation) -> Result<()> {
        let (mut core, transport) = self.split(reports);
        core.post(transport, operation)
    }
}

fn describe(task: &mut Task) -> (Completion, OpFlags) {
    let kind = match task {
        Task::Post(operation) => operation.action.completion_flags(),
        Task::Atomic(task) => CompletionFlags::of_atomic(task.atomic.fetches()),
        Task::Receive(selector, _) => {
            CompletionFlags::RECV | CompletionFlags::of_message(selector.is_tagged())
        }
    };
    let (context, flags) = task.context_and_flags();
    (Completion::new(*context, kind), *flags)
}
