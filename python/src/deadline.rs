//! Waiting without the GIL, for a limited time, and with an eye on Ctrl-C.

use std::time::{Duration, Instant};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// The longest that a signal handler has to wait, if the signal does not end the wait itself.
const SLICE: Duration = Duration::from_millis(50);

/// When a call gives up, if ever.
#[derive(Clone, Copy)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    #[inline]
    pub fn after(seconds: Option<f64>) -> PyResult<Self> {
        match seconds {
            None => Ok(Self(None)),
            Some(seconds) if seconds >= 0.0 => {
                let timeout = Duration::try_from_secs_f64(seconds).ok();
                Ok(Self(timeout.and_then(|timeout| Instant::now().checked_add(timeout))))
            }
            Some(_) => Err(PyValueError::new_err("a timeout must be None, or at least 0")),
        }
    }

    /// Calls `wait`, which blocks for at most the time that it is given, until it has a result.
    /// `None` if the deadline passes first.
    #[inline]
    pub fn wait<T: Send>(
        self,
        py: Python,
        mut wait: impl FnMut(Duration) -> Option<T> + Send,
    ) -> PyResult<Option<T>> {
        loop {
            let left = self.0.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let slice = left.map_or(SLICE, |left| left.min(SLICE));
            let result = py.detach(|| wait(slice));
            if result.is_some() || left == Some(Duration::ZERO) {
                return Ok(result);
            }
            py.check_signals()?;
        }
    }
}
