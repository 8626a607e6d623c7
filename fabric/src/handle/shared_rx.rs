//! Posting to a receive context that endpoints share.

use super::member::{Handle, closed};
use crate::context::rx::SharedRx;
use crate::transport::Transport;
use crate::worker::{Worker, WorkerLock};
use crate::{Probe, Receive, Result, Selector};

/// A shared receive context. Its calls are those of an [endpoint](super::EndpointHandle), and each
/// receive is reported by the endpoint whose message it gets.
pub type SharedRxHandle<T> = Handle<T, SharedRx>;

#[allow(missing_docs, reason = "`EndpointHandle` describes each")]
impl<T: Transport> SharedRxHandle<T> {
    /// One without receives or endpoints.
    pub fn open(min_multi_receive: usize) -> Self {
        let mut worker = Worker::default();
        let key = worker.reports.shared_rx.insert(SharedRx::new(min_multi_receive));
        Self { worker: WorkerLock::new(worker), key }
    }

    /// Frees one that no endpoint uses. Its receives end without completions.
    pub fn close(&self) -> Result<()> {
        self.worker.lock()?.reports.shared_rx.remove(&self.key);
        Ok(())
    }

    pub fn receive(&self, selector: Selector, receive: Receive) -> Result<()> {
        self.call(|worker| worker.receive_shared(&self.key, selector, receive))
    }

    pub fn probe(&self, selector: Selector, probe: Probe, context: usize) -> Result<()> {
        self.call(|worker| {
            worker.progress();
            worker.probe_shared(&self.key, selector, probe, context)
        })
    }

    pub fn receive_claimed(&self, receive: Receive) -> Result<()> {
        self.call(|worker| {
            worker.with_claimed(&self.key, receive.context, |core, transport| {
                core.receive_claimed(transport, receive)
            })
        })
    }

    pub fn discard_claimed(&self, context: usize) -> Result<()> {
        self.call(|worker| {
            worker.with_claimed(&self.key, context, |core, transport| {
                core.discard_claimed(transport, context)
            })
        })
    }

    pub fn cancel(&self, context: usize) -> Result<()> {
        self.call(|worker| worker.cancel_shared(&self.key, context))
    }

    pub fn set_min_multi_receive(&self, len: usize) -> Result<()> {
        self.call(|worker| {
            worker.reports.shared_rx.get_mut(&self.key).ok_or_else(closed)?.min_multi_receive = len;
            Ok(())
        })
    }

    fn call(&self, call: impl FnOnce(&mut Worker<T>) -> Result<()>) -> Result<()> {
        let mut worker = self.worker.lock()?;
        let result = call(&mut worker);
        worker.fire_triggers();
        result
    }
}
