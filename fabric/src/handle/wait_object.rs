//! A descriptor for the application to sleep on.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::event::epoll;
use weft_os::{Fd, Waker};

use crate::Result;

/// A descriptor for the application to sleep on. It is armed by the `try_wait` of a queue or counter.
pub struct WaitObject {
    set: Fd,
    pub(super) waker: Arc<Waker>,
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

    /// What makes it readable from another thread.
    pub fn waker(&self) -> &Waker {
        &self.waker
    }

    /// Has it be readable whenever `fd` is, until that is closed.
    pub fn add(&self, fd: impl AsFd) -> Result<()> {
        Ok(epoll::add(&self.set, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?)
    }

    pub(super) fn set_members(&self, wanted: Vec<Arc<Fd>>) -> Result<()> {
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
