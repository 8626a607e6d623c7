//! `fid_cntr`.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use libfabric_sys::*;
use parking_lot::Mutex;
use weft::Router;
use weft_fabric::Count;
use weft_fabric::handle::CounterHandle;

use crate::boundary::{Errno, Result, forbid_flags, given, put, require, status};
use crate::domain::Parent;
use crate::object::{self, Class, body, fid_of, handle_of, table};
use crate::wait::{self, Readiness, Wait, Waitable};
use crate::wait_set::Membership;

pub struct Cntr {
    pub parent: Parent,
    pub counter: CounterHandle<Router>,
    wait: Wait,
    set: Membership,
    /// Its values at the last `fi_poll`, or as the application has changed them since.
    polled: Mutex<Count>,
    /// The values that the application knows of. Anything else is news, and must not be slept on.
    seen_successes: AtomicU64,
    seen_errors: AtomicU64,
}

impl Class for Cntr {
    type Head = fid_cntr;
    const CLASS: usize = FI_CLASS_CNTR;

    fn close(&self) -> Result {
        self.parent.close_with(|_| {
            self.counter.close_after(|| {
                self.parent.domain.forget_trigger(handle_of(self));
                self.set.leave(self);
            })
        })
    }

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        // SAFETY: the caller vouches for it.
        unsafe {
            match command {
                // fi_cntr(3) defines no flags for a counter.
                FI_GETOPSFLAG => put(argument.cast(), 0u64),
                FI_SETOPSFLAG => {
                    forbid_flags(*given(argument.cast())?, FI_EBADFLAGS, "a counter", &[])
                }
                _ => self.wait.control(command, argument),
            }
        }
    }
}

impl Cntr {
    /// Makes progress, and says whether `fi_poll` is to list it.
    pub fn has_changed_since_polled(&self) -> Result<bool> {
        let count = self.counter.read()?;
        Ok(std::mem::replace(&mut *self.polled.lock(), count) != count)
    }
}

impl Waitable for Cntr {
    fn prepare_sleep(&self) -> Result<Readiness> {
        let may_sleep = self.counter.try_wait(self.wait.object()?)?;
        let Count { successes, errors } = self.counter.read()?;
        let seen =
            (self.seen_successes.swap(successes, Relaxed), self.seen_errors.swap(errors, Relaxed));
        Ok(Readiness::new(may_sleep, seen != (successes, errors)))
    }
}

static OPS: fi_ops_cntr = fi_ops_cntr {
    size: size_of::<fi_ops_cntr>(),
    read: Some(read),
    readerr: Some(readerr),
    add: Some(add),
    set: Some(set),
    wait: Some(wait),
    adderr: Some(adderr),
    seterr: Some(seterr),
};

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_cntr_attr,
    out: *mut *mut fid_cntr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let (_, parent) = Parent::of(domain)?;
        let attr = attr.as_ref().copied().unwrap_or_default();
        let counts_bytes =
            "of a counter's events, FI_CNTR_EVENTS_BYTES and later ones are not supported";
        require(attr.events == FI_CNTR_EVENTS_COMP, FI_ENOSYS, counts_bytes)?;
        forbid_flags(attr.flags, FI_ENOSYS, "fi_cntr_open", &[])?;
        let wait = Wait::new(attr.wait_obj)?;
        let cntr = Cntr {
            parent,
            set: Membership::new(attr.wait_obj, attr.wait_set)?,
            counter: CounterHandle::open(),
            wait,
            polled: Mutex::default(),
            seen_successes: 0.into(),
            seen_errors: 0.into(),
        };
        object::open(out, fid_cntr { fid: fid_of::<Cntr>(context), ops: table(&OPS) }, cntr)?;
        let cntr: &Cntr = body(*out);
        cntr.set.join(cntr, cntr.wait.fd()).inspect_err(|_| object::free::<Cntr>(*out))
    })
}

/// These calls cannot fail in C. If they do here, the last value stands.
fn observe(cntr: &Cntr, seen: &AtomicU64, pick: fn(Count) -> u64) -> u64 {
    let mut value = seen.load(Relaxed);
    status(|| {
        value = pick(cntr.counter.read()?);
        seen.store(value, Relaxed);
        Ok(())
    });
    value
}

unsafe extern "C" fn read(cntr: *mut fid_cntr) -> u64 {
    // SAFETY: by the contract.
    let cntr: &Cntr = unsafe { body(cntr) };
    observe(cntr, &cntr.seen_successes, |count| count.successes)
}

unsafe extern "C" fn readerr(cntr: *mut fid_cntr) -> u64 {
    // SAFETY: by the contract.
    let cntr: &Cntr = unsafe { body(cntr) };
    observe(cntr, &cntr.seen_errors, |count| count.errors)
}

/// # Safety
///
/// `cntr` must be an open counter.
unsafe fn change(cntr: *mut fid_cntr, change: impl FnOnce(&Cntr, &mut Count)) -> c_int {
    status(|| {
        // SAFETY: the caller vouches for it.
        let cntr: &Cntr = unsafe { body(cntr) };
        Ok(cntr.counter.change(|count| {
            change(cntr, count);
            *cntr.polled.lock() = *count;
        })?)
    })
}

unsafe extern "C" fn add(cntr: *mut fid_cntr, value: u64) -> c_int {
    // SAFETY: by the contract.
    unsafe { change(cntr, |_, count| count.successes = count.successes.wrapping_add(value)) }
}

unsafe extern "C" fn set(cntr: *mut fid_cntr, value: u64) -> c_int {
    // SAFETY: by the contract.
    unsafe { change(cntr, |_, count| count.successes = value) }
}

unsafe extern "C" fn adderr(cntr: *mut fid_cntr, value: u64) -> c_int {
    // SAFETY: by the contract.
    unsafe { change(cntr, |_, count| count.errors = count.errors.wrapping_add(value)) }
}

unsafe extern "C" fn seterr(cntr: *mut fid_cntr, value: u64) -> c_int {
    let reset = |cntr: &Cntr, count: &mut Count| {
        count.errors = value;
        cntr.seen_errors.fetch_min(value, Relaxed);
    };
    // SAFETY: by the contract.
    unsafe { change(cntr, reset) }
}

unsafe extern "C" fn wait(cntr: *mut fid_cntr, threshold: u64, timeout: c_int) -> c_int {
    status(|| {
        // SAFETY: by the contract.
        let cntr: &Cntr = unsafe { body(cntr) };
        // An error that came just before the call ends it too, or it would wait for ever.
        let known_errors = cntr.seen_errors.load(Relaxed);
        let enough = |count: Count| count.successes >= threshold || count.errors != known_errors;
        let count = cntr.counter.wait(wait::timeout(timeout), cntr.parent.core.wakers(), enough)?;
        let count = count.ok_or(Errno(FI_ETIMEDOUT))?;
        if count.successes >= threshold {
            return Ok(());
        }
        cntr.seen_errors.store(count.errors, Relaxed);
        Err(Errno(FI_EAVAIL))
    })
}
