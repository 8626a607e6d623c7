//! A GPU context that is kept alive, and made current without disturbing the caller's choice of GPU.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;

use crate::driver::{self, Driver, Place};
use crate::error::{Result, log_failure};

/// Shared by everything made in one context, so that the context is released last.
pub(crate) struct Context {
    driver: &'static dyn Driver,
    place: Place,
    retained: bool,
    /// See [`Driver::is_busy`].
    probe: Mutex<Option<JoinHandle<()>>>,
}

impl Context {
    pub fn open(place: Place) -> Result<Arc<Context>> {
        let driver = driver::of(place)?;
        let (place, retained) = driver.retain(place)?;
        Ok(Arc::new(Context { driver, place, retained, probe: Mutex::new(None) }))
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
        self.driver.isolated(|| self.on_this_thread(calls))
    }

    /// [`Self::with`], except that the thread's last error may be lost.
    pub fn on_this_thread<T>(&self, calls: impl FnOnce(&dyn Driver) -> Result<T>) -> Result<T> {
        let previous = self.driver.enter(self.place)?;
        let result = calls(self.driver);
        log_failure(self.driver.leave(previous));
        result
    }

    /// Sets up what [`Self::is_busy`] needs. Call it when a context is first seen.
    pub fn prepare(&self) {
        if let Err(error) = self.with(|driver| driver.prepare()) {
            log::debug!("cannot tell when the GPU is idle: {error}");
        }
    }

    /// Whether work is running here; an error if the driver cannot tell. Unmapping, unpinning and
    /// loading code wait for such work, which may itself be waiting for a message.
    pub fn is_busy(&self) -> Result<bool> {
        let mut probe = self.probe.lock().unwrap_or_else(PoisonError::into_inner);
        self.with(|driver| driver.is_busy(&mut probe))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if let Ok(Some(probe)) = self.probe.get_mut().map(Option::take) {
            // A probe has no result that anybody still wants.
            let _ = probe.join();
        }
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
