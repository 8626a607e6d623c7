//! Wait sets and poll sets.

use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;

use libfabric_sys::*;

use super::error::{Result, check};
use super::handle::Handle;
use super::{Counter, Cq, Domain, Eq, Fabric};

/// One thing to sleep on for several queues and counters.
#[derive(Clone)]
pub struct WaitSet {
    handle: Arc<Handle<fid_wait>>,
    fabric: Fabric,
}

/// Queues and counters that are asked together. It is emptied before it closes.
pub struct PollSet {
    handle: Arc<Handle<fid_poll>>,
    members: Vec<fid_t>,
}

impl Fabric {
    /// Opens a wait set.
    pub fn wait_set(&self, wait_obj: fi_wait_obj) -> Result<WaitSet> {
        let (fabric, mut attr) = (self.0.raw(), fi_wait_attr { wait_obj, flags: 0 });
        // SAFETY: the fabric is open.
        let handle = Handle::open("fi_wait_open", self.clone(), |out| unsafe {
            call!(fabric, ops.wait_open(fabric, &mut attr, out))
        })?;
        Ok(WaitSet { handle, fabric: self.clone() })
    }
}

impl WaitSet {
    /// Opens a tagged completion queue in the set.
    pub fn cq(&self, domain: &Domain) -> Result<Cq> {
        let (format, wait_obj, wait_set) = (FI_CQ_FORMAT_TAGGED, FI_WAIT_SET, self.handle.raw());
        let cq = domain.cq_with(fi_cq_attr { format, wait_obj, wait_set, ..Default::default() })?;
        cq.handle.keep(self.clone());
        Ok(cq)
    }

    /// Opens a counter in the set.
    pub fn counter(&self, domain: &Domain) -> Result<Counter> {
        let attr = fi_cntr_attr {
            wait_obj: FI_WAIT_SET,
            wait_set: self.handle.raw(),
            ..Default::default()
        };
        domain.counter_with(attr).inspect(|counter| counter.0.keep(self.clone()))
    }

    /// Opens an event queue in the set.
    pub fn eq(&self) -> Result<Eq> {
        self.fabric.eq_in(FI_WAIT_SET, self.handle.raw()).inspect(|eq| eq.0.keep(self.clone()))
    }

    /// Sleeps until a member has news.
    pub fn wait(&self, timeout_ms: i32) -> Result<()> {
        let set = self.handle.raw();
        // SAFETY: the set is open.
        check("fi_wait", unsafe { call!(set, ops.wait(set, timeout_ms)) }).map(drop)
    }

    /// Whether it is safe to sleep on its descriptor.
    pub fn trywait(&self) -> Result<()> {
        let fabric = self.fabric.0.raw();
        // SAFETY: both are open, and the list has one entry.
        check("fi_trywait", unsafe {
            call!(fabric, ops.trywait(fabric, &mut self.handle.fid(), 1))
        })
        .map(drop)
    }

    /// The descriptor of a set that was opened with `FI_WAIT_FD`.
    pub fn wait_fd(&self) -> Result<BorrowedFd<'_>> {
        self.handle.wait_fd()
    }

    /// Fails unless `fi_close` answers `FI_EBUSY`.
    #[track_caller]
    pub fn assert_busy(&self) {
        self.handle.assert_busy();
    }
}

impl Cq {
    /// The descriptors of a queue that was opened with `FI_WAIT_POLLFD`, if `room` is enough for them.
    pub fn poll_fds(&self, room: usize) -> Result<Vec<BorrowedFd<'_>>> {
        let mut fds = vec![libc::pollfd { fd: -1, events: 0, revents: 0 }; room];
        let mut list = fi_wait_pollfd { change_index: 0, nfds: room, fd: fds.as_mut_ptr() };
        // SAFETY: the list has that room, and the queue owns the descriptors until it closes.
        unsafe {
            self.handle.control(FI_GETWAIT, (&raw mut list).cast())?;
            Ok(fds[..list.nfds].iter().map(|entry| BorrowedFd::borrow_raw(entry.fd)).collect())
        }
    }
}

impl Domain {
    /// Opens a poll set of `cq` and `counter`, which [`PollSet::poll`] calls 0 and 1.
    pub fn poll_set(&self, cq: &Cq, counter: &Counter) -> Result<PollSet> {
        let (domain, mut attr) = (self.handle.raw(), fi_poll_attr::default());
        // SAFETY: the domain is open.
        let handle = Handle::open(
            "fi_poll_open",
            (self.clone(), cq.clone(), counter.clone()),
            |out| unsafe { call!(domain, ops.poll_open(domain, &mut attr, out)) },
        )?;
        let (raw, mut set) = (handle.raw(), PollSet { handle, members: Vec::new() });
        for member in [cq.handle.fid(), counter.0.fid()] {
            // SAFETY: both are open, and an object's context is the application's.
            check("fi_poll_add", unsafe {
                (*member).context = member.cast();
                call!(raw, ops.poll_add(raw, member, 0))
            })?;
            set.members.push(member);
        }
        Ok(set)
    }
}

impl PollSet {
    /// The members that have news, at most `room` of them.
    pub fn poll(&self, room: usize) -> Result<Vec<usize>> {
        let (set, mut contexts) = (self.handle.raw(), vec![null_mut(); room]);
        // SAFETY: the array has that room.
        let count = check("fi_poll", unsafe {
            call!(set, ops.poll(set, contexts.as_mut_ptr(), room as i32))
        })?;
        let position = |&context| self.members.iter().position(|member| member.cast() == context);
        let mut found: Vec<_> =
            contexts[..count].iter().map(|it| position(it).expect("a member")).collect();
        found.sort();
        Ok(found)
    }
}

impl Drop for PollSet {
    fn drop(&mut self) {
        let set = self.handle.raw();
        for &member in &self.members {
            // SAFETY: both are open.
            check("fi_poll_del", unsafe { call!(set, ops.poll_del(set, member, 0)) }).unwrap();
        }
    }
}
