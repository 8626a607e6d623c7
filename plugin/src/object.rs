//! The life of a C object: the casts between its `fid` and its Rust type, and `fi_close`.

use std::ffi::{c_char, c_int, c_void};
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;

use libfabric_sys::*;

use crate::boundary::{Errno, Result, put, refuse, require, status, string};
use crate::names;

/// What stands behind a C handle.
pub trait Class: Sized + 'static {
    /// The struct that C sees, which starts with a `fid`.
    type Head;
    const CLASS: usize;

    /// Whether a handle with this `fclass` is one of these.
    fn is_class(class: usize) -> bool {
        class == Self::CLASS
    }

    /// Undoes the opening. The object is freed if that succeeds.
    fn close(&self) -> Result {
        Ok(())
    }

    /// # Safety
    ///
    /// `other` must be an open object.
    unsafe fn bind(&self, _other: fid_t, _flags: u64) -> Result {
        Err(refuse(FI_ENOSYS, format!("nothing can be bound to {}", names::of_class(Self::CLASS))))
    }

    /// # Safety
    ///
    /// `argument` must be what fi_control(3) prescribes for `command`.
    unsafe fn control(&self, command: c_int, _argument: *mut c_void) -> Result {
        Err(unknown_command(command))
    }
}

/// The refusal of an `fi_control` command.
pub fn unknown_command(command: c_int) -> Errno {
    refuse(FI_ENOSYS, format!("this object does not support {}", names::of_command(command)))
}

#[repr(C)]
struct Object<T: Class> {
    head: T::Head,
    body: T,
    users: Arc<()>,
}

/// While one exists, the object that it came from refuses to close.
#[derive(Clone)]
pub struct Use(Arc<()>);

/// Two are equal if they came from the same object.
impl PartialEq for Use {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// A reference to an object, which refuses to close while this exists.
pub struct Held<T: Class> {
    body: *const T,
    _in_use: Use,
}

impl<T: Class> Held<T> {
    /// # Safety
    ///
    /// As for [`downcast`].
    pub unsafe fn expect<H>(handle: *mut H) -> Result<Self> {
        // SAFETY: the caller vouches for it.
        unsafe { expect::<T, H>(handle) }.map(Self::new)
    }

    /// Takes what [`downcast`] has found.
    pub fn new((body, _in_use): (&T, Use)) -> Self {
        Self { body, _in_use }
    }
}

impl<T: Class> Deref for Held<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the object stays open.
        unsafe { &*self.body }
    }
}

impl<T: Class> Clone for Held<T> {
    fn clone(&self) -> Self {
        Self { body: self.body, _in_use: self._in_use.clone() }
    }
}

impl<T: Class> PartialEq for Held<T> {
    fn eq(&self, other: &Self) -> bool {
        self.body == other.body
    }
}

/// The handle by which C knows the object with this `body`.
pub fn handle_of<T: Class>(body: &T) -> *mut T::Head {
    let address = std::ptr::from_ref(body).addr() - std::mem::offset_of!(Object<T>, body);
    std::ptr::with_exposed_provenance_mut(address)
}

/// Frees an object that C does not close.
///
/// # Safety
///
/// `handle` must be an open object of class `T`, which is not used again.
pub unsafe fn free<T: Class>(handle: *mut T::Head) {
    // SAFETY: the caller vouches for it.
    drop(unsafe { Box::from_raw(handle.cast::<Object<T>>()) });
}

/// Fills a place that takes one object. Binding the same object again changes nothing.
pub fn bind_once<U: Clone + PartialEq>(
    place: &mut Option<U>,
    in_use: U,
    otherwise: &'static str,
) -> Result {
    require(*place.get_or_insert_with(|| in_use.clone()) == in_use, FI_EINVAL, otherwise)
}

/// The first member of a new object's head.
pub fn fid_of<T: Class>(context: *mut c_void) -> fid {
    fid { fclass: T::CLASS, context, ops: table(&Table::<T>::OPS) }
}

/// A table of operations as C wants it. Nobody writes through the pointer.
pub const fn table<T>(table: &'static T) -> *mut T {
    std::ptr::from_ref(table).cast_mut()
}

/// Hands a new object to C.
///
/// # Safety
///
/// `out` must be null or valid.
pub unsafe fn open<T: Class>(out: *mut *mut T::Head, head: T::Head, body: T) -> Result {
    if out.is_null() {
        body.close()?;
        return Err(refuse(FI_EINVAL, "the place for the new object is NULL"));
    }
    let object = Box::into_raw(Box::new(Object { head, body, users: Arc::new(()) }));
    object.expose_provenance();
    // SAFETY: the caller vouches for `out`.
    unsafe { put(out, object.cast()) }
}

/// # Safety
///
/// `handle` must be an open object of class `T`.
#[inline(always)]
pub unsafe fn body<'a, T: Class, H>(handle: *mut H) -> &'a T {
    // SAFETY: the head is the object's first member.
    unsafe { &(*handle.cast::<Object<T>>()).body }
}

/// The object behind a handle of any class or provider, if it is one of our `T`s.
///
/// # Safety
///
/// `handle` must be null or an open object.
pub unsafe fn downcast<'a, T: Class>(handle: fid_t) -> Option<(&'a T, Use)> {
    // SAFETY: every object starts with a `fid`, and only ours have this `tostr`.
    unsafe {
        let fid = handle.as_ref()?;
        let tostr = fid.ops.as_ref().filter(|ops| ops.size == size_of::<fi_ops>())?.tostr?;
        let is_ours = std::ptr::fn_addr_eq(tostr, describe as unsafe extern "C" fn(_, _, _) -> _);
        let object = handle.cast::<Object<T>>();
        (is_ours && T::is_class(fid.fclass))
            .then(|| (&(*object).body, Use((*object).users.clone())))
    }
}

/// [`downcast`] for an argument that must be a `T`.
///
/// # Safety
///
/// As for [`downcast`].
pub unsafe fn expect<'a, T: Class, H>(handle: *mut H) -> Result<(&'a T, Use)> {
    // SAFETY: the caller vouches for it.
    unsafe { downcast(handle.cast()) }.ok_or_else(|| {
        refuse(FI_EINVAL, format!("the object is not {} of Weft's", names::of_class(T::CLASS)))
    })
}

#[inline(never)]
unsafe extern "C" fn describe(_fid: *const fid, buffer: *mut c_char, len: usize) -> c_int {
    // SAFETY: by the contract.
    unsafe { crate::boundary::put_text("weft", buffer, len) };
    0
}

/// Answers `fi_open_ops` and `fi_set_ops`, whose fourth arguments differ.
unsafe extern "C" fn refuse_ops<Ops>(
    _fid: fid_t,
    name: *const c_char,
    _flags: u64,
    _ops: Ops,
    _context: *mut c_void,
) -> c_int {
    status(|| {
        // SAFETY: by the contract.
        let name = unsafe { string(name) }.unwrap_or_default();
        Err(refuse(FI_ENOSYS, format!("fi_open_ops and fi_set_ops do not support {name:?}")))
    })
}

struct Table<T>(PhantomData<T>);

impl<T: Class> Table<T> {
    const OPS: fi_ops = fi_ops {
        size: size_of::<fi_ops>(),
        close: Some(Self::close),
        bind: Some(Self::bind),
        control: Some(Self::control),
        ops_open: Some(refuse_ops),
        tostr: Some(describe),
        ops_set: Some(refuse_ops),
    };

    unsafe extern "C" fn close(handle: fid_t) -> c_int {
        let object = handle.cast::<Object<T>>();
        // SAFETY: by the contract, this is the object's last use.
        status(|| unsafe {
            let is_unused = Arc::strong_count(&(*object).users) == 1;
            require(is_unused, FI_EBUSY, "close first what was opened from it or is bound to it")?;
            (*object).body.close()?;
            if matches!(T::CLASS, FI_CLASS_FABRIC | FI_CLASS_DOMAIN) {
                crate::opened::remove(handle);
            }
            drop(Box::from_raw(object));
            Ok(())
        })
    }

    unsafe extern "C" fn bind(handle: fid_t, other: fid_t, flags: u64) -> c_int {
        // SAFETY: by the contract.
        status(|| unsafe { body::<T, _>(handle).bind(other, flags) })
    }

    unsafe extern "C" fn control(handle: fid_t, command: c_int, argument: *mut c_void) -> c_int {
        // SAFETY: by the contract.
        status(|| unsafe { body::<T, _>(handle).control(command, argument) })
    }
}
