//! Binding and closing one side of an endpoint, as the contexts of a scalable endpoint need.

use std::time::{Duration, Instant};

use super::Domain;
use crate::Result;
use crate::context::Side;
use crate::handle::{EndpointHandle, QueueHandle};
use crate::transport::Transport;

/// How long the operations that have started get to end. Taking back a send can need half of it.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

impl<T: Transport> Domain<T> {
    /// Has `side` of an open endpoint report to `queue`.
    pub fn bind_queue(
        &self,
        endpoint: &EndpointHandle<T>,
        side: Side,
        queue: &QueueHandle<T>,
    ) -> Result<()> {
        endpoint.worker.join(&queue.worker)?;
        endpoint.visit(|endpoint, _| {
            let (state, key) = (&mut endpoint.state, Some(queue.key.clone()));
            match side {
                Side::Transmit => state.tx.queue = key,
                Side::Receive => state.rx.queue = key,
            }
        })?;
        Ok(())
    }

    /// Ends the operations of `side` without completions, and unbinds its queue and counters. If a
    /// peer keeps one of them from ending, the whole endpoint is [shut down](Self::shut_down).
    /// True if it is still open.
    pub fn close_side(&self, endpoint: &EndpointHandle<T>, side: Side) -> Result<bool> {
        endpoint.worker.lock_unbiased(None)?.take_tasks(&endpoint.key, &[side]);
        endpoint.visit(|endpoint, reports| endpoint.abandon(reports, side))?;
        let is_drained = self.drain(endpoint, side)?;
        if !is_drained {
            log::warn!("a context has closed with operations that a peer does not answer");
            self.shut_down(endpoint)?;
        }
        Ok(is_drained)
    }

    /// Polls until the operations of `side` that have started have ended. False if they have not
    /// within a second.
    pub fn drain(&self, endpoint: &EndpointHandle<T>, side: Side) -> Result<bool> {
        let deadline = Instant::now() + DRAIN_TIMEOUT;
        loop {
            let is_drained = endpoint.visit(|endpoint, reports| {
                endpoint.is_drained(side) || {
                    endpoint.full_poll(reports);
                    endpoint.state.progress_state.schedule_progress();
                    false
                }
            })?;
            if is_drained != Some(false) || Instant::now() >= deadline {
                return Ok(is_drained != Some(false));
            }
            std::thread::yield_now();
        }
    }
}
