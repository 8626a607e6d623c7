//! A failed call.

use std::ffi::c_int;
use std::{fmt, io};

use libfabric_sys::*;

/// The result of a call into a provider.
pub type Result<T> = std::result::Result<T, Error>;

/// A call, and the error that it returned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Error {
    /// The C function.
    pub call: &'static str,
    /// A positive `FI_E*` number.
    pub code: c_int,
}

/// The `FI_E*` number of a result, or 0 for success.
pub fn code<T>(result: Result<T>) -> c_int {
    result.err().map_or(FI_SUCCESS, |error| error.code)
}

/// Turns a C return value into a count or an error.
pub(super) fn check(call: &'static str, returned: impl TryInto<isize>) -> Result<usize> {
    let returned = returned.try_into().unwrap_or(isize::MIN);
    usize::try_from(returned).map_err(|_| Error { call, code: returned.unsigned_abs() as c_int })
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Error { call, code } = *self;
        match code {
            FI_ETOOSMALL => write!(f, "{call}: FI_ETOOSMALL"),
            FI_EOPBADSTATE => write!(f, "{call}: FI_EOPBADSTATE"),
            FI_EBADFLAGS => write!(f, "{call}: FI_EBADFLAGS"),
            FI_ETRUNC => write!(f, "{call}: FI_ETRUNC"),
            FI_ENOKEY => write!(f, "{call}: FI_ENOKEY"),
            FI_ERRNO_OFFSET.. => write!(f, "{call}: libfabric error {code}"),
            _ => write!(f, "{call}: {}", io::Error::from_raw_os_error(code)),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}
