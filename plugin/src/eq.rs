//! `fid_eq`: the events of connections, and those that the application writes.

use std::collections::VecDeque;
use std::ffi::{c_char, c_int, c_void};
use std::mem::offset_of;
use std::os::fd::AsFd;
use std::ptr;
use std::sync::Arc;
use std::time::Instant;

use libfabric_sys::*;
use parking_lot::{Mutex, MutexGuard};
use weft_fabric::{CONNECTION_DATA_LIMIT, Cause};
use weft_os::{Waker, wait_readable};

use crate::boundary::{
    Errno, Result, array, cause_of, counted, errno_of, forbid_flags, given, put, put_error_text,
    put_start, require, status,
};
use crate::fabric::{Fabric, has_auth_keys};
use crate::info::free_info;
use crate::names::{CAPABILITIES, OPERATION_FLAGS};
use crate::object::{self, Class, Use, body, expect, fid_of, table};
use crate::wait::{self, Readiness, Waitable};
use crate::wait_set::Membership;

pub struct Eq {
    pub events: Arc<Events>,
    kind: fi_wait_obj,
    set: Membership,
    api_version: u32,
    /// The data of the last error, for a caller that brings no buffer.
    error_data: Mutex<[u8; CONNECTION_DATA_LIMIT]>,
    _fabric: Use,
}

/// The part of an event queue that any thread may add to. Its lock is the last one taken.
pub struct Events {
    entries: Mutex<Entries>,
    /// Readable exactly while there are entries.
    descriptor: Waker,
}

#[derive(Default)]
struct Entries {
    events: VecDeque<Event>,
    /// fi_eq(3): these are read first.
    errors: VecDeque<Failure>,
}

struct Event {
    kind: u32,
    /// `None` if the application wrote it.
    connection: Option<ConnectionEntry>,
    bytes: Vec<u8>,
}

/// The addresses in an `fi_eq_cm_entry`. The info belongs to whoever reads the event.
#[derive(Clone, Copy)]
struct ConnectionEntry {
    fid: usize,
    info: usize,
}

struct Failure {
    fid: usize,
    /// `None` for a request that the application at the other end has rejected.
    cause: Option<Cause>,
    data: Vec<u8>,
}

impl Entries {
    fn is_empty(&self) -> bool {
        self.events.is_empty() && self.errors.is_empty()
    }
}

impl Events {
    /// Adds an event of the object at `fid`, which must [forget](Self::forget) it before it closes.
    pub fn raise(&self, kind: u32, fid: usize, info: *mut fi_info, data: Vec<u8>) {
        let connection = Some(ConnectionEntry { fid, info: info.expose_provenance() });
        self.change(|entries| entries.events.push_back(Event { kind, connection, bytes: data }));
    }

    /// The same for a connection that has failed, or without a `cause` has been rejected.
    pub fn raise_error(&self, fid: usize, cause: Option<Cause>, data: Vec<u8>) {
        self.change(|entries| entries.errors.push_back(Failure { fid, cause, data }));
    }

    /// Drops the entries that name `fid`.
    pub fn forget(&self, fid: usize) {
        self.change(|Entries { events, errors }| {
            errors.retain(|error| error.fid != fid);
            events.retain(|event| {
                let own = event.connection.filter(|entry| entry.fid == fid);
                // SAFETY: it is null, or nobody has been given it.
                own.inspect(|own| unsafe { free_info(ptr::with_exposed_provenance_mut(own.info)) })
                    .is_none()
            });
        });
    }

    fn change(&self, change: impl FnOnce(&mut Entries)) {
        let mut entries = self.entries.lock();
        change(&mut entries);
        self.signal(&entries);
    }

    fn signal(&self, entries: &Entries) {
        if entries.is_empty() { self.descriptor.arm() } else { self.descriptor.wake() }
    }

    /// Sleeps until there is an entry, or the time is up.
    fn wait(&self, timeout: c_int) -> Result<MutexGuard<'_, Entries>> {
        let deadline = wait::timeout(timeout).map(|timeout| Instant::now() + timeout);
        loop {
            let entries = self.entries.lock();
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if !entries.is_empty() || left.is_some_and(|left| left.is_zero()) {
                return Ok(entries);
            }
            drop(entries);
            if wait_readable([self.descriptor.as_fd()].into_iter(), left).is_none() {
                return Err(Errno(FI_EAGAIN));
            }
        }
    }
}

impl Class for Eq {
    type Head = fid_eq;
    const CLASS: usize = FI_CLASS_EQ;

    fn close(&self) -> Result {
        self.set.leave(self);
        Ok(())
    }

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        // SAFETY: the caller vouches for it.
        unsafe { wait::control(self.kind, Some(&self.events.descriptor), command, argument) }
    }
}

impl Waitable for Eq {
    fn prepare_sleep(&self) -> Result<Readiness> {
        Ok(Readiness::new(true, !self.events.entries.lock().is_empty()))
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
        let fi_eq_attr { wait_obj: kind, flags, wait_set, .. } = *given(attr)?;
        forbid_flags(flags & !(FI_WRITE | FI_AFFINITY), FI_EBADFLAGS, "fi_eq_open", CAPABILITIES)?;
        wait::require_supported(kind)?;
        let descriptor = Waker::new()?;
        descriptor.arm();
        let eq = Eq {
            events: Arc::new(Events { entries: Mutex::default(), descriptor }),
            kind,
            set: Membership::new(kind, wait_set)?,
            api_version: (*fabric).api_version,
            error_data: Mutex::new([0; _]),
            _fabric: in_use,
        };
        object::open(out, fid_eq { fid: fid_of::<Eq>(context), ops: table(&OPS) }, eq)?;
        let eq: &Eq = body(*out);
        eq.set
            .join(eq, Some(eq.events.descriptor.as_fd()))
            .inspect_err(|_| object::free::<Eq>(*out))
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
        let mut entries = eq.events.wait(timeout)?;
        if !entries.errors.is_empty() {
            return Err(Errno(FI_EAVAIL));
        }
        let Event { kind, connection, bytes } = entries.events.front().ok_or(Errno(FI_EAGAIN))?;
        // Connection data is cut short, since many programs leave no room for what they do not expect.
        let header = connection.map_or(0, |_| size_of::<fi_eq_cm_entry>());
        let least = if connection.is_some() { header } else { bytes.len() };
        require(least <= len && !out.is_null(), FI_ETOOSMALL, "the event does not fit the buffer")?;
        put(event, *kind)?;
        if let &Some(ConnectionEntry { fid, info }) = connection {
            let (fid, info) =
                (ptr::with_exposed_provenance_mut(fid), ptr::with_exposed_provenance_mut(info));
            put(out.cast(), fi_eq_cm_entry { fid, info })?;
        }
        let size = header + put_start(bytes, out.byte_add(header), len - header);
        if flags & FI_PEEK == 0 {
            entries.events.pop_front();
            eq.events.signal(&entries);
        }
        Ok(size)
    })
}

unsafe extern "C" fn write(
    eq: *mut fid_eq,
    kind: u32,
    bytes: *const c_void,
    len: usize,
    flags: u64,
) -> isize {
    counted(|| {
        forbid_flags(flags, FI_EBADFLAGS, "fi_eq_write", OPERATION_FLAGS)?;
        // SAFETY: by the contract.
        let (eq, bytes): (&Eq, &[u8]) = unsafe { (body(eq), array(bytes.cast(), len)?) };
        let event = Event { kind, connection: None, bytes: bytes.to_vec() };
        eq.events.change(|entries| entries.events.push_back(event));
        Ok(len)
    })
}

unsafe extern "C" fn readerr(eq: *mut fid_eq, out: *mut fi_eq_err_entry, flags: u64) -> isize {
    // SAFETY: by the contract. An entry's object is open, and cannot close while the list is locked.
    counted(|| unsafe {
        let eq: &Eq = body(eq);
        forbid_flags(flags & !FI_PEEK, FI_EBADFLAGS, "fi_eq_readerr", OPERATION_FLAGS)?;
        let mut entries = eq.events.entries.lock();
        let Failure { fid, cause, data } = entries.errors.front().ok_or(Errno(FI_EAGAIN))?;
        require(!out.is_null(), FI_EINVAL, "the error entry is NULL")?;
        let (fid, prov_errno): (fid_t, _) =
            (ptr::with_exposed_provenance_mut(*fid), cause.map(errno_of));
        let err = match cause.map(Cause::general) {
            // As with sockets, where nothing that would connect listens at the address.
            None | Some(Cause::Unreachable | Cause::Rejected | Cause::Disconnected) => {
                FI_ECONNREFUSED
            }
            Some(cause) => errno_of(cause),
        };
        let (entry_len, room) = match has_auth_keys(eq.api_version) {
            true => (size_of::<fi_eq_err_entry>(), (*out).err_data_size),
            false => (offset_of!(fi_eq_err_entry, err_data_size), 0),
        };
        let (err_data, room) = match room {
            0 if data.is_empty() => (ptr::null_mut(), 0),
            0 => (eq.error_data.lock().as_mut_ptr().cast(), CONNECTION_DATA_LIMIT),
            room => ((*out).err_data, room),
        };
        let entry = fi_eq_err_entry {
            fid,
            context: (*fid).context,
            data: 0,
            err,
            prov_errno: prov_errno.unwrap_or(0),
            err_data,
            err_data_size: put_start(data, err_data, room),
        };
        ptr::copy((&raw const entry).cast::<u8>(), out.cast(), entry_len);
        if flags & FI_PEEK == 0 {
            entries.errors.pop_front();
            eq.events.signal(&entries);
        }
        Ok(entry_len)
    })
}

unsafe extern "C" fn strerror(
    _eq: *mut fid_eq,
    errno: c_int,
    _data: *const c_void,
    out: *mut c_char,
    len: usize,
) -> *const c_char {
    let rejected = || "the listener has rejected the request".into();
    let text = || cause_of(errno).map_or_else(rejected, |cause| cause.to_string());
    // SAFETY: by the contract.
    unsafe { put_error_text(text, out, len) }
}
