//! What can go wrong.

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a registration, copy, export or import failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// A library is missing or finds no device.
    #[error("{0}")]
    Unavailable(String),
    /// This memory cannot be used in this way.
    #[error("{0}")]
    Unsupported(&'static str),
    /// The copy needs a GPU library call, which the endpoint forbids.
    #[error(
        "GPU library calls are forbidden on this endpoint, and gdrcopy has not mapped the buffer"
    )]
    Forbidden,
    /// A range leaves the registration, allocation or import that should hold it.
    #[error("the range lies outside its memory")]
    OutOfBounds,
    /// An export is not what an exporter writes.
    #[error("malformed memory export: {0}")]
    Malformed(&'static str),
    /// The allocation is not in the import cache, and mapping it takes its descriptor.
    #[error("importing this memory needs its descriptor")]
    NeedsDescriptor,
    /// Freed memory of the peer must be unmapped first, and that would wait for a running kernel.
    #[error("a running kernel keeps the peer's earlier allocation mapped")]
    Busy,
    /// A call into CUDA, HIP or gdrcopy failed.
    #[error("{call} failed with error {code}")]
    Call {
        /// The function's name.
        call: &'static str,
        /// What it returned.
        code: i32,
    },
}

impl Error {
    /// Whether the request cannot work here at all, as opposed to having failed.
    pub fn is_unsupported(&self) -> bool {
        matches!(self, Error::Unavailable(_) | Error::Unsupported(_) | Error::Forbidden)
    }
}

/// Turns a C status, where 0 is success, into a result.
pub(crate) fn check(call: &'static str, code: i32) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(Error::Call { call, code }) }
}

/// Logs a failed step of teardown, so that the remaining steps still run.
pub(crate) fn log_failure(step: Result<()>) {
    if let Err(error) = step {
        log::warn!("while releasing GPU resources: {error}");
    }
}

/// Says why `library` did not load. The loader's own message is the source of `error`.
pub(crate) fn not_loaded(library: &str, error: &libloading::Error) -> Error {
    let reason = std::error::Error::source(error).unwrap_or(error);
    Error::Unavailable(format!("cannot load {library}: {reason}"))
}
