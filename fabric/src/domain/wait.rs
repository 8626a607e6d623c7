//! Sleeping until a queue or a counter has news.
//!
//! A sleeper watches its own [`Waker`] and the transports' descriptors. Traffic wakes it through
//! the latter; another thread that gets to the traffic first wakes it through the former.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::epoll;

use super::{CounterId, Domain, Polled, QueueId, State};
use crate::transport::Progress;
use crate::{Completion, Count, Result};
use weft_os::{self as os, Fd, Waker};

/// Polling goes on this long after the last sign of life, as waking up takes about as long.
const SPIN: Duration = Duration::from_micros(30);

/// Something that can be waited on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// A completion queue.
    Queue(QueueId),
    /// A counter.
    Counter(CounterId),
}

/// The threads to wake when something changes.
#[derive(Default)]
pub(crate) struct Sleepers(Vec<Arc<Waker>>);

impl Sleepers {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, waker: &Arc<Waker>) {
        self.0.retain(|known| known.is_armed() && !Arc::ptr_eq(known, waker));
        self.0.push(waker.clone());
    }

    pub fn forget_awake(&mut self) {
        self.0.retain(|waker| waker.is_armed());
    }

    #[inline]
    pub fn wake(&mut self) {
        #[cold]
        fn wake_all(wakers: &mut Vec<Arc<Waker>>) {
            wakers.drain(..).for_each(|waker| waker.wake());
        }
        if !self.is_empty() {
            wake_all(&mut self.0);
        }
    }
}

/// A descriptor for the application to sleep on. See [`Domain::try_wait`].
pub struct WaitObject {
    set: Fd,
    waker: Arc<Waker>,
    /// The transports' descriptors that are in the set.
    members: Mutex<Vec<Arc<Fd>>>,
}

impl WaitObject {
    /// A descriptor that is not readable yet.
    pub fn new() -> Result<Self> {
        let set = Fd::new(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        let object = Self { set, waker: Arc::new(Waker::new()?), members: Mutex::default() };
        object.add(&object.waker)?;
        Ok(object)
    }

    fn add(&self, fd: impl AsFd) -> Result<()> {
        Ok(epoll::add(&self.set, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?)
    }

    fn set_members(&self, wanted: Vec<Arc<Fd>>) -> Result<()> {
        let mut members = self.members.lock();
        let is_in = |fds: &[Arc<Fd>], fd: &Arc<Fd>| fds.iter().any(|other| Arc::ptr_eq(other, fd));
        for gone in members.extract_if(.., |fd| !is_in(&wanted, fd)) {
            epoll::delete(&self.set, gone)?;
        }
        for fd in wanted {
            if !is_in(&members, &fd) {
                self.add(&fd)?;
                members.push(fd);
            }
        }
        Ok(())
    }
}

impl AsFd for WaitObject {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.set.as_fd()
    }
}

impl State {
    /// Wakes whoever sleeps on `source`, so that they look at their reason to stop.
    pub fn wake(&mut self, source: Source) {
        self.sleepers(source).wake();
    }

    fn sleepers(&mut self, source: Source) -> &mut Sleepers {
        match source {
            Source::Queue(id) => &mut self.resources.queues[id.index()].sleepers,
            Source::Counter(id) => &mut self.resources.counters[id.index()].sleepers,
        }
    }

    /// Has any news of `source` raise `waker` or one of the descriptors returned. `None` if there
    /// may be news already.
    fn arm(&mut self, source: Source, waker: &Arc<Waker>) -> Option<Vec<Arc<Fd>>> {
        waker.arm();
        self.sleepers(source).add(waker);
        let mut descriptors = Vec::new();
        for id in self.driven_by(source).to_vec() {
            let endpoint = &mut self.endpoints[id.index()];
            if !endpoint.arm(&mut self.resources) {
                return None;
            }
            endpoint.add_sleeper(waker);
            descriptors.extend(endpoint.watch().descriptors.wake.iter().cloned());
        }
        waker.is_armed().then_some(descriptors)
    }
}

impl Domain {
    /// Like [`Self::read`], but sleeps until there is an entry, the time is up, or `stop` says so
    /// after a [`State::wake`].
    pub fn read_blocking(
        &self,
        queue: QueueId,
        most: usize,
        timeout: Option<Duration>,
        stop: impl Fn() -> bool,
        mut each: impl FnMut(Completion),
    ) -> Result<Polled> {
        let polled = self.wait(Source::Queue(queue), timeout, |state| {
            let polled = state.pop(queue, most, &mut each);
            let has_news =
                polled != Polled::Read(0) || state.resources.queues[queue.index()].len() > 0;
            (has_news || stop()).then_some(polled)
        });
        Ok(polled?.unwrap_or(Polled::Read(0)))
    }

    /// Sleeps until a counter is `enough`. `None` if the time ran out.
    pub fn wait_for_count(
        &self,
        counter: CounterId,
        timeout: Option<Duration>,
        enough: impl Fn(Count) -> bool,
    ) -> Result<Option<Count>> {
        self.wait(Source::Counter(counter), timeout, |state| {
            Some(state.resources.counters[counter.index()].count()).filter(|&count| enough(count))
        })
    }

    /// Whether the caller may sleep on `object` without missing news of `source`. If not, it must
    /// read `source` and ask again.
    pub fn try_wait(&self, source: Source, object: &WaitObject) -> Result<bool> {
        let mut state = self.enter()?;
        object.waker.disarm();
        if matches!(source, Source::Queue(id) if state.resources.queues[id.index()].len() > 0) {
            return Ok(false);
        }
        let Some(descriptors) = state.arm(source, &object.waker) else {
            object.waker.disarm();
            return Ok(false);
        };
        object.set_members(descriptors)?;
        Ok(true)
    }

    fn wait<T>(
        &self,
        source: Source,
        timeout: Option<Duration>,
        mut poll: impl FnMut(&mut State) -> Option<T>,
    ) -> Result<Option<T>> {
        let mut last_activity = Instant::now();
        let deadline = timeout.and_then(|timeout| last_activity.checked_add(timeout));
        loop {
            let mut state = self.enter()?;
            let worked = state.progress(source).contains(Progress::WORKED);
            if let Some(found) = poll(&mut state) {
                return Ok(Some(found));
            }
            let now = Instant::now();
            if deadline.is_some_and(|deadline| now >= deadline) {
                self.pace(state, !worked);
                return Ok(None);
            }
            if worked {
                last_activity = now;
            }
            if now - last_activity < SPIN {
                self.pace(state, !worked);
                continue;
            }

            let spare = self.spare_wakers.lock().pop();
            let waker = spare.map_or_else(|| Waker::new().map(Arc::new), Ok)?;
            let descriptors = state.arm(source, &waker);
            drop(state);
            if let Some(descriptors) = descriptors {
                let fds = descriptors.iter().map(|fd| fd.as_fd()).chain([waker.as_fd()]);
                drop(os::wait_readable(fds, deadline.map(|deadline| deadline - now)));
            }
            waker.disarm();
            self.spare_wakers.lock().push(waker);
        }
    }
}
