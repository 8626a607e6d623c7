//! A GPU context that is kept alive, and made current without disturbing the caller's choice of GPU.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::driver::{self, Driver, Place, Transfer};
use crate::error::{Error, Result, log_failure};

/// Long enough for an idle GPU to say so, even if it must first switch to this process.
const IDLE_TIMEOUT: Duration = Duration::from_micros(400);

/// Shared by everything made in one context, so that the context is released last.
pub(crate) struct Context {
    driver: &'static dyn Driver,
    place: Place,
    retained: bool,
}

impl Context {
    pub fn open(place: Place) -> Result<Arc<Context>> {
        let driver = driver::load(place.iface).map_err(Error::clone)?;
        let (place, retained) = driver.retain(place)?;
        Ok(Arc::new(Context { driver, place, retained }))
    }

    pub fn place(&self) -> Place {
        self.place
    }

    /// Whether memory at `place` can be used from here.
    pub fn serves(&self, place: Place) -> bool {
        place == self.place || place == Place { context: 0, ..self.place }
    }

    /// Runs `calls` with this context current, then restores the thread's own.
    pub fn with<T>(&self, calls: impl FnOnce(&dyn Driver) -> Result<T>) -> Result<T> {
        let previous = self.driver.enter(self.place)?;
        let result = calls(self.driver);
        log_failure(self.driver.leave(previous));
        result
    }

    /// Whether work is running here, as far as the driver can tell. Unmapping and unpinning wait
    /// for such work, which may itself be waiting for a message.
    pub fn is_busy(&self) -> bool {
        let is_idle = self.with(|driver| {
            let (event, start) = (driver.create_event()?, Instant::now());
            let mut passed = driver.record_all(&event).map(|()| false);
            while passed == Ok(false) {
                let is_last_poll = start.elapsed() > IDLE_TIMEOUT;
                passed = driver.query(&event);
                if is_last_poll {
                    break;
                }
            }
            log_failure(driver.destroy_event(event));
            passed
        });
        is_idle == Ok(false)
    }

    /// Copies on a stream made for the occasion, and waits. For set-up, not for traffic.
    ///
    /// # Safety
    /// Both ranges are valid for `len` bytes.
    pub unsafe fn copy_once(&self, to: usize, from: usize, len: usize) -> Result<()> {
        self.with(|driver| {
            let stream = driver.create_stream()?;
            // SAFETY: the caller's promise, and the stream is waited for.
            let queued =
                unsafe { driver.copy(&stream, &Transfer { to, from, len, is_upload: false }) };
            let result = queued.and(driver.synchronize(&stream));
            log_failure(driver.destroy_stream(stream));
            result
        })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.retained {
            log_failure(self.driver.release(self.place));
        }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.place.fmt(formatter)
    }
}
