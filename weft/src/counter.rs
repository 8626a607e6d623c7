//! Counting the operations of one kind as they complete.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weft_fabric::handle::{CounterHandle, Wakers};
use weft_fabric::{Count, Event};

use crate::router::Router;
use crate::{Endpoint, Error};

/// The number of an endpoint's operations of one kind that have completed. With
/// [`Event::RemoteWrite`], it tells a target that writes have landed, without any message.
///
/// Any thread may use it, and reading it makes progress on its endpoint.
#[derive(Clone)]
pub struct Counter {
    handle: CounterHandle<Router>,
    wakers: Arc<Wakers>,
}

impl Counter {
    /// The operations that have succeeded and failed.
    pub fn read(&self) -> Result<Count, Error> {
        self.handle.read().map_err(Error::refused)
    }

    /// Sleeps until the count is `enough`, and returns it. `None` if the time ran out first.
    pub fn wait_until(
        &self,
        timeout: Option<Duration>,
        enough: impl Fn(Count) -> bool,
    ) -> Result<Option<Count>, Error> {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let mut seen = self.read()?;
        // The caller's code must not run under the endpoint's lock.
        while !enough(seen) {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            match self.handle.wait(left, &self.wakers, |count| count != seen) {
                Ok(Some(count)) => seen = count,
                Ok(None) => return Ok(None),
                Err(weft_fabric::Error::Interrupted) => {}
                Err(error) => return Err(Error::refused(error)),
            }
        }
        Ok(Some(seen))
    }
}

impl fmt::Debug for Counter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Counter").finish_non_exhaustive()
    }
}

impl Endpoint {
    /// The counter of `event`, which starts at the first such call. Small messages are slower on an
    /// endpoint that counts its sends or receives.
    pub fn counter(&mut self, event: Event) -> Result<Counter, Error> {
        let known = self.counters.iter().find(|(counted, _)| *counted == event);
        let handle = match known {
            Some((_, handle)) => handle.clone(),
            None => {
                let handle = CounterHandle::open();
                self.domain.bind_counter(&self.core, event, &handle).map_err(Error::refused)?;
                self.counters.push((event, handle.clone()));
                handle
            }
        };
        Ok(Counter { handle, wakers: Arc::default() })
    }
}
