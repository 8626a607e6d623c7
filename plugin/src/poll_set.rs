//! `fid_poll`: asking several queues and counters at once.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};

use libfabric_sys::*;
use parking_lot::Mutex;

use crate::boundary::{Result, counted, forbid_flags, given, put, refuse, require, status};
use crate::cntr::Cntr;
use crate::cq::Cq;
use crate::domain::Parent;
use crate::object::{self, Class, Held, body, downcast, fid_of, handle_of, table};

struct PollSet {
    parent: Parent,
    /// They take turns at the front, so that a short array leaves none out for long.
    members: Mutex<VecDeque<Member>>,
}

#[derive(PartialEq)]
enum Member {
    Queue(Held<Cq>),
    Counter(Held<Cntr>),
}

impl Class for PollSet {
    type Head = fid_poll;
    const CLASS: usize = FI_CLASS_POLL;

    fn close(&self) -> Result {
        require(self.members.lock().is_empty(), FI_EBUSY, "take the poll set's members out first")
    }
}

impl Member {
    /// # Safety
    ///
    /// `handle` must be null or an open object.
    unsafe fn of(set: &PollSet, handle: fid_t, flags: u64) -> Result<Self> {
        forbid_flags(flags, FI_EBADFLAGS, "a poll set", &[])?;
        // SAFETY: the caller vouches for it.
        let member = match unsafe { (downcast(handle), downcast(handle)) } {
            (Some(cq), _) => Self::Queue(Held::new(cq)),
            (_, Some(cntr)) => Self::Counter(Held::new(cntr)),
            _ => return Err(refuse(FI_EINVAL, "a poll set takes Weft's queues and counters")),
        };
        set.parent.require_same(match &member {
            Self::Queue(cq) => &cq.parent,
            Self::Counter(cntr) => &cntr.parent,
        })?;
        Ok(member)
    }

    /// Makes progress, and returns its handle if it has news.
    fn poll(&self) -> Result<Option<fid_t>> {
        Ok(match self {
            Self::Queue(cq) => {
                cq.queue.read(0, drop)?;
                cq.queue.has_entries()?.then(|| handle_of(&**cq).cast())
            }
            Self::Counter(cntr) => {
                cntr.has_changed_since_polled()?.then(|| handle_of(&**cntr).cast())
            }
        })
    }
}

static OPS: fi_ops_poll = fi_ops_poll {
    size: size_of::<fi_ops_poll>(),
    poll: Some(poll),
    poll_add: Some(add),
    poll_del: Some(remove),
};

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_poll_attr,
    out: *mut *mut fid_poll,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let (_, parent) = Parent::of(domain)?;
        forbid_flags(given(attr)?.flags, FI_EBADFLAGS, "fi_poll_open", &[])?;
        let head = fid_poll { fid: fid_of::<PollSet>(std::ptr::null_mut()), ops: table(&OPS) };
        object::open(out, head, PollSet { parent, members: Mutex::default() })
    })
}

unsafe extern "C" fn poll(set: *mut fid_poll, contexts: *mut *mut c_void, count: c_int) -> c_int {
    // SAFETY: by the contract.
    counted(|| unsafe {
        let has_room = count == 0 || (count > 0 && !contexts.is_null());
        require(has_room, FI_EINVAL, "fi_poll needs an array for the contexts")?;
        let (mut members, mut found) = (body::<PollSet, _>(set).members.lock(), 0);
        for _ in 0..members.len() {
            if found == count as usize {
                break;
            }
            if let Some(handle) = members[0].poll()? {
                put(contexts.add(found), (*handle).context)?;
                found += 1;
            }
            members.rotate_left(1);
        }
        Ok(found)
    }) as c_int
}

unsafe extern "C" fn add(set: *mut fid_poll, member: fid_t, flags: u64) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let set: &PollSet = body(set);
        let (member, mut members) = (Member::of(set, member, flags)?, set.members.lock());
        if !members.contains(&member) {
            members.push_back(member);
        }
        Ok(())
    })
}

unsafe extern "C" fn remove(set: *mut fid_poll, member: fid_t, flags: u64) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let set: &PollSet = body(set);
        let (member, mut members) = (Member::of(set, member, flags)?, set.members.lock());
        require(members.contains(&member), FI_ENOENT, "the object is not in the poll set")?;
        members.retain(|other| *other != member);
        Ok(())
    })
}
