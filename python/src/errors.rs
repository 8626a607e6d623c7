//! Which exception each error becomes. `weft/_errors.py` has the classes.

use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;
use weft::Error;

/// An exception of the class with this name. The caller must hold the GIL.
pub fn exception(class: &str, text: impl Into<String>) -> PyErr {
    Python::attach(|py| {
        let class = py.import("weft._errors").and_then(|module| module.getattr(class));
        class
            .and_then(|class| class.call1((text.into(),)))
            .map_or_else(|error| error, PyErr::from_value)
    })
}

/// The caller must hold the GIL.
pub fn raise(error: Error) -> PyErr {
    raise_about(&error, None)
}

/// The same for an operation with this peer.
pub fn raise_about(error: &Error, peer: Option<weft::Address>) -> PyErr {
    let class = match error {
        Error::Os(error) => {
            return match error.raw_os_error() {
                Some(number) => PyOSError::new_err((number, error.to_string())),
                None => std::io::Error::new(error.kind(), error.to_string()).into(),
            };
        }
        Error::Invalid(text) => return PyValueError::new_err(text.clone()),
        Error::Setting(_) => "SettingError",
        Error::Full => "QueueFullError",
        Error::Cancelled => "CancelledError",
        Error::Denied => "AccessError",
        Error::Disconnected => "DisconnectedError",
        Error::Unreachable | Error::TimedOut => "UnreachableError",
        Error::Rejected => "RejectedError",
        Error::Incompatible => "IncompatibleError",
        Error::Gpu(_) => "GpuError",
        Error::Resources => "ResourceError",
        Error::Closed => "ClosedError",
        Error::Inherited => "ForkError",
        _ => "Error",
    };
    match peer.filter(|_| !matches!(error, Error::Closed | Error::Inherited)) {
        Some(peer) => exception(class, format!("{peer:?}: {error}")),
        None => exception(class, error.to_string()),
    }
}
