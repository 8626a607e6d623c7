//! What crosses into C and out of it: error numbers, strings and arrays, but never a panic.

use std::cell::UnsafeCell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{io, ptr, slice};

use libfabric_sys::*;
use weft_fabric::{Cause, Error};

use crate::names::{self, Names};

/// A positive libfabric error number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub c_int);

pub type Result<T = ()> = std::result::Result<T, Errno>;

/// Runs the body of a slot that returns a count or a negative error number.
#[inline(always)]
pub fn counted(body: impl FnOnce() -> Result<usize>) -> isize {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(count)) => count as isize,
        Ok(Err(Errno(number))) => -(number as isize),
        Err(_) => -(FI_EOTHER as isize),
    }
}

/// Runs the body of a slot that posts an operation.
#[inline(always)]
pub fn posted(body: impl FnOnce() -> Result) -> isize {
    counted(
        #[inline(always)]
        || body().map(|()| 0),
    )
}

/// Runs the short form of a slot, which gives `None` to leave the call to the general form.
#[inline(always)]
pub fn attempt(body: impl FnOnce() -> Option<isize>) -> Option<isize> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(Some(-(FI_EOTHER as isize)))
}

/// Runs the body of a slot that returns an `int`.
pub fn status(body: impl FnOnce() -> Result) -> c_int {
    posted(body) as c_int
}

/// Logs why a call fails with `errno`.
#[cold]
pub fn refuse(errno: c_int, reason: impl Display) -> Errno {
    log::warn!("{reason}");
    Errno(errno)
}

/// Fails with `errno`, and logs why, unless `condition` holds.
#[inline(always)]
pub fn require(condition: bool, errno: c_int, otherwise: &'static str) -> Result {
    if condition { Ok(()) } else { Err(refuse(errno, otherwise)) }
}

/// Fails with `errno` if `call` was given any of the `unsupported` flags, and logs their names.
pub fn forbid_flags(unsupported: u64, errno: c_int, call: &str, names: Names) -> Result {
    match unsupported {
        0 => Ok(()),
        flags => {
            Err(refuse(errno, format!("{call} does not support {}", names::of_flags(flags, names))))
        }
    }
}

impl From<Error> for Errno {
    #[inline(never)]
    fn from(error: Error) -> Self {
        if !matches!(error, Error::Again | Error::NotFound | Error::Interrupted) {
            log::warn!("{error}");
        }
        Self(match error {
            Error::Again => FI_EAGAIN,
            Error::Invalid(_) | Error::Setting(_) => FI_EINVAL,
            Error::State(_) => FI_EOPBADSTATE,
            Error::Unsupported(_) => FI_EOPNOTSUPP,
            Error::TooLong(_) => FI_EMSGSIZE,
            Error::Interrupted => FI_EINTR,
            Error::KeyInUse => FI_ENOKEY,

            Error::NotFound => FI_ENOENT,
            Error::NotConnected => FI_ENOTCONN,
            Error::InUse(_) => FI_EBUSY,
            Error::Failed(cause) => errno_of(cause),
            Error::Memory(error) if error.is_unsupported() => FI_ENOSYS,
            Error::Memory(_) => FI_EFAULT,
            Error::Os(error) => error.raw_os_error().unwrap_or(FI_EIO),
            _ => FI_EOTHER,
        })
    }
}

impl From<io::Error> for Errno {
    fn from(error: io::Error) -> Self {
        Error::from(error).into()
    }
}

/// Each cause has a number of its own, so the number alone tells `fi_cq_strerror` the cause.
const CAUSES: [(Cause, c_int); 15] = [
    (Cause::Truncated, FI_ETRUNC),
    (Cause::Canceled, FI_ECANCELED),
    (Cause::NoMessage, FI_ENOMSG),
    (Cause::Denied, FI_EACCES),
    (Cause::Disconnected, FI_ECONNRESET),
    (Cause::Unreachable, FI_EHOSTUNREACH),
    (Cause::TimedOut, FI_ETIMEDOUT),
    (Cause::Rejected, FI_EKEYREJECTED),
    (Cause::Version, FI_ECONNREFUSED),
    (Cause::Protocol, FI_ECONNABORTED),
    (Cause::Device, FI_EFAULT),
    (Cause::Resources, FI_EMFILE),
    (Cause::UnexpectedLimit, FI_ENOSPC),
    (Cause::Encryption, FI_ENOKEY),
    (Cause::UnknownSource, FI_EADDRNOTAVAIL),
];

pub fn errno_of(cause: Cause) -> c_int {
    CAUSES
        .iter()
        .find(|(known, _)| *known == cause.general())
        .map_or(FI_EOTHER, |(_, errno)| *errno)
}

pub fn cause_of(errno: c_int) -> Option<Cause> {
    CAUSES.iter().find(|(_, known)| *known == errno).map(|(cause, _)| *cause)
}

/// # Safety
///
/// `start` must be null or valid for `len` elements.
#[inline(always)]
pub unsafe fn array<'a, T>(start: *const T, len: usize) -> Result<&'a [T]> {
    require(len == 0 || !start.is_null(), FI_EINVAL, "an array is NULL")?;
    // SAFETY: the caller vouches for it.
    Ok(if len == 0 { &[] } else { unsafe { slice::from_raw_parts(start, len) } })
}

/// # Safety
///
/// `pointer` must be null or valid.
#[inline(always)]
pub unsafe fn given<'a, T>(pointer: *const T) -> Result<&'a T> {
    require(!pointer.is_null(), FI_EINVAL, "a required argument is NULL")?;
    // SAFETY: the caller vouches for it.
    Ok(unsafe { &*pointer })
}

/// The first `len` bytes of a struct that may be of an older version, and zeros for the rest.
///
/// # Safety
///
/// `from` must be null or valid for `len` bytes, and `T` plain data of at least that size.
pub unsafe fn read_start<T: Default>(from: *const T, len: usize) -> T {
    let mut value = T::default();
    if !from.is_null() {
        // SAFETY: the caller vouches for it.
        unsafe { ptr::copy(from.cast::<u8>(), (&raw mut value).cast(), len) };
    }
    value
}

/// # Safety
///
/// `out` must be null or valid for a write, though perhaps not aligned.
pub unsafe fn put<T>(out: *mut T, value: T) -> Result {
    require(!out.is_null(), FI_EINVAL, "a result argument is NULL")?;
    // SAFETY: the caller vouches for it.
    unsafe { out.write_unaligned(value) };
    Ok(())
}

/// # Safety
///
/// `text` must be null or a C string.
pub unsafe fn string<'a>(text: *const c_char) -> Option<&'a CStr> {
    // SAFETY: the caller vouches for it.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })
}

/// Copies as much of `bytes` as `*len` allows, and sets `*len` to the length of them all.
///
/// # Safety
///
/// `len` must be null or valid, and `out` null or valid for `*len` bytes.
pub unsafe fn put_bytes(bytes: &[u8], out: *mut c_void, len: *mut usize) -> Result {
    // SAFETY: the caller vouches for both.
    unsafe {
        let room = if out.is_null() { 0 } else { *given(len)? };
        ptr::copy(bytes.as_ptr(), out.cast(), room.min(bytes.len()));
        put(len, bytes.len())?;
        if room < bytes.len() { Err(Errno(FI_ETOOSMALL)) } else { Ok(()) }
    }
}

/// Copies as much of `bytes` as fits, and returns how much that was.
///
/// # Safety
///
/// `out` must be null or valid for `room` bytes.
pub unsafe fn put_start(bytes: &[u8], out: *mut c_void, room: usize) -> usize {
    let len = if out.is_null() { 0 } else { room.min(bytes.len()) };
    // SAFETY: the caller vouches for the room.
    unsafe { ptr::copy(bytes.as_ptr(), out.cast(), len) };
    len
}

/// Writes as much of `text` as fits, always terminated. Returns the bytes written.
///
/// # Safety
///
/// `out` must be null or valid for `room` bytes.
pub unsafe fn put_text(text: &str, out: *mut c_char, room: usize) -> usize {
    if out.is_null() || room == 0 {
        return 0;
    }
    let len = text.len().min(room - 1);
    // SAFETY: the caller vouches for the room.
    unsafe {
        ptr::copy(text.as_ptr(), out.cast(), len);
        out.add(len).write(0);
    }
    len + 1
}

/// The longest text that comes with an error entry.
pub const ERROR_TEXT_LIMIT: usize = 256;

/// Answers a `strerror` slot: puts `text` in `out`, or without one in a buffer of this thread's.
///
/// # Safety
///
/// As for [`put_text`].
pub unsafe fn put_error_text(
    text: impl FnOnce() -> String,
    out: *mut c_char,
    room: usize,
) -> *const c_char {
    thread_local!(static TEXT: UnsafeCell<[c_char; ERROR_TEXT_LIMIT]> = const { UnsafeCell::new([0; _]) });
    let (out, room) = if out.is_null() || room == 0 {
        (TEXT.with(|text| text.get().cast()), ERROR_TEXT_LIMIT)
    } else {
        (out, room)
    };
    status(|| {
        // SAFETY: the caller vouches for the room.
        unsafe { put_text(&text(), out, room) };
        Ok(())
    });
    out
}

/// A slot that returns `-FI_ENOSYS`, of whatever type the table wants. It takes the name of the
/// call, and a letter for each argument of the slot.
macro_rules! unsupported {
    ($call:ident: $($argument:tt)*) => {
        Some({
            unsafe extern "C" fn refuse<R: From<i16>, $($argument),*>($(_: $argument),*) -> R {
                let reason = concat!(stringify!($call), " is not supported");
                let refusal = || Err($crate::boundary::refuse(libfabric_sys::FI_ENOSYS, reason));
                R::from($crate::boundary::status(refusal) as i16)
            }
            refuse
        })
    };
}
pub(crate) use unsupported;
