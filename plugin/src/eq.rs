//! `fid_eq`. RDM endpoints raise no events of their own, so it holds what the application writes.

use std::collections::VecDeque;
use std::ffi::{c_char, c_int, c_void};
use std::os::fd::AsFd;
use std::time::Instant;

use libfabric_sys::*;
use parking_lot::Mutex;
use weft_os::{Waker, wait_readable};

use crate::boundary::{
    Errno, Result, array, counted, forbid_flags, given, put, put_text, require, status,
};
use crate::fabric::Fabric;
use crate::names::{CAPABILITIES, OPERATION_FLAGS};
use crate::object::{self, Class, Use, body, expect, fid_of, table};
use crate::wait;

pub struct Eq {
    events: Mutex<VecDeque<(u32, Vec<u8>)>>,
    kind: fi_wait_obj,
    /// Readable exactly while there are events.
    descriptor: Waker,
    _fabric: Use,
}

impl Class for Eq {
    type Head = fid_eq;
    const CLASS: usize = FI_CLASS_EQ;

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        // SAFETY: the caller vouches for it.
        unsafe {
            wait::control(
                self.kind,
                (self.kind == FI_WAIT_FD).then_some(&self.descriptor),
                command,
                argument,
            )
        }
    }
}

impl Eq {
    pub fn may_sleep(&self) -> bool {
        self.events.lock().is_empty()
    }
}

static OPS: fi_ops_eq = fi_ops_eq {
    size: size_of::<fi_ops_eq>(),
    read: Some(read),
    readerr: Some(readerr),
    write: Some(write),
    sread: Some(sread),
    strerror: Some(strerror),
};

pub unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    attr: *mut fi_eq_attr,
    out: *mut *mut fid_eq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let (_, in_use) = expect::<Fabric, _>(fabric)?;
        let fi_eq_attr { wait_obj: kind, flags, .. } = *given(attr)?;
        forbid_flags(flags & !(FI_WRITE | FI_AFFINITY), FI_EBADFLAGS, "fi_eq_open", CAPABILITIES)?;
        wait::require_supported(kind)?;
        let descriptor = Waker::new()?;
        descriptor.arm();
        let eq = Eq { events: Mutex::default(), kind, descriptor, _fabric: in_use };
        object::open(out, fid_eq { fid: fid_of::<Eq>(context), ops: table(&OPS) }, eq)
    })
}

unsafe extern "C" fn read(
    eq: *mut fid_eq,
    event: *mut u32,
    out: *mut c_void,
    len: usize,
    flags: u64,
) -> isize {
    // SAFETY: by the contract.
    unsafe { sread(eq, event, out, len, 0, flags) }
}

unsafe extern "C" fn sread(
    eq: *mut fid_eq,
    event: *mut u32,
    out: *mut c_void,
    len: usize,
    timeout: c_int,
    flags: u64,
) -> isize {
    // SAFETY: by the contract.
    counted(|| unsafe {
        let eq: &Eq = body(eq);
        forbid_flags(flags & !FI_PEEK, FI_EBADFLAGS, "fi_eq_read", OPERATION_FLAGS)?;
        let deadline = wait::timeout(timeout).map(|timeout| Instant::now() + timeout);
        let mut events = eq.events.lock();
        while events.is_empty() && deadline.is_none_or(|deadline| Instant::now() < deadline) {
            drop(events);
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if wait_readable([eq.descriptor.as_fd()].into_iter(), left).is_none() {
                return Err(Errno(FI_EAGAIN));
            }
            events = eq.events.lock();
        }
        let (kind, bytes) = events.front().ok_or(Errno(FI_EAGAIN))?;
        let size = bytes.len();
        require(size <= len && !out.is_null(), FI_ETOOSMALL, "the event does not fit the buffer")?;
        put(event, *kind)?;
        std::ptr::copy(bytes.as_ptr(), out.cast(), size);
        if flags & FI_PEEK == 0 {
            events.pop_front();
        }
        if events.is_empty() {
            eq.descriptor.arm();
        }
        Ok(size)
    })
}

unsafe extern "C" fn write(
    eq: *mut fid_eq,
    event: u32,
    bytes: *const c_void,
    len: usize,
    flags: u64,
) -> isize {
    counted(|| {
        forbid_flags(flags, FI_EBADFLAGS, "fi_eq_write", OPERATION_FLAGS)?;
        // SAFETY: by the contract.
        let (eq, bytes): (&Eq, &[u8]) = unsafe { (body(eq), array(bytes.cast(), len)?) };
        let mut events = eq.events.lock();
        events.push_back((event, bytes.to_vec()));
        eq.descriptor.wake();
        Ok(len)
    })
}

unsafe extern "C" fn readerr(_eq: *mut fid_eq, _out: *mut fi_eq_err_entry, _flags: u64) -> isize {
    -(FI_EAGAIN as isize)
}

unsafe extern "C" fn strerror(
    _eq: *mut fid_eq,
    _errno: c_int,
    _data: *const c_void,
    out: *mut c_char,
    len: usize,
) -> *const c_char {
    let text = c"Weft reports errors on completion queues";
    // SAFETY: by the contract.
    let written = unsafe { put_text(&text.to_string_lossy(), out, len) };
    if written > 0 { out } else { text.as_ptr() }
}
