//! An operation under way, and the ways to wait for it.

use std::sync::{Arc, OnceLock};
use std::task::{Context, Waker};
use std::time::Duration;

use parking_lot::RwLock;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use weft::{Error, SharedEndpoint};

use crate::address::Address;
use crate::deadline::Deadline;
use crate::doorbell::{Doorbell, Waiters};
use crate::errors::{exception, raise, raise_about};
use crate::message::Message;
use crate::work::{Output, Work};

/// How many seconds a message that has begun to arrive may take beyond a timeout. Callers retry
/// after a TimeoutError, and that message would be lost to them.
const GRACE: f64 = 5.0;

/// An operation under way. `wait` for it, or await it.
///
/// Weft keeps its buffer alive until it ends. If the request is collected first, a receive is
/// cancelled, and any other operation goes on.
#[pyclass(module = "weft", frozen, generic)]
pub struct Request {
    endpoint: SharedEndpoint,
    peer: Option<weft::Address>,
    /// That of the blocking call that has made it.
    deadline: Deadline,
    /// Those who wait share it, and the first to see it end turns it into the outcome. It is locked
    /// only without the GIL.
    work: RwLock<Option<Box<dyn Work>>>,
    outcome: OnceLock<Result<Value, Arc<Error>>>,
    waiters: OnceLock<Arc<Waiters>>,
}

enum Value {
    Nothing,
    Message(Message),
    Address(weft::Address),
}

impl Request {
    /// Call it without the GIL. Work that has ended at once is finished here.
    #[inline]
    pub fn new(
        endpoint: &SharedEndpoint,
        peer: Option<weft::Address>,
        deadline: Deadline,
        work: impl Work + 'static,
    ) -> Self {
        let request = Self {
            endpoint: endpoint.clone(),
            peer,
            deadline,
            work: RwLock::new(Some(Box::new(work))),
            outcome: OnceLock::new(),
            waiters: OnceLock::new(),
        };
        request.block(Duration::ZERO);
        request
    }

    /// Waits without the GIL, and then keeps the outcome if there is one.
    #[inline]
    fn block(&self, timeout: Duration) -> Option<()> {
        let has_ended =
            self.work.read().as_ref().is_none_or(|work| work.wait_interruptibly(timeout));
        has_ended.then(|| self.keep_outcome())
    }

    #[inline]
    fn keep_outcome(&self) {
        let mut slot = self.work.write();
        let Some(work) = slot.take() else { return };
        let outcome = work.finish().map_err(Arc::new).map(|output| match output {
            Output::Nothing => Value::Nothing,
            Output::Message(message) => Value::Message(Message::new(&self.endpoint, message)),
            Output::Address(address) => Value::Address(address),
        });
        let _ = self.outcome.set(outcome);
    }

    /// False if the deadline has passed first.
    #[inline]
    fn wait_until(&self, py: Python, deadline: Deadline) -> PyResult<bool> {
        if self.outcome.get().is_some() {
            return Ok(true);
        }
        self.endpoint.require_own().map_err(raise)?;
        Ok(deadline.wait(py, |slice| self.block(slice))?.is_some())
    }

    #[inline]
    fn result(&self, py: Python) -> PyResult<Py<PyAny>> {
        match self.outcome.get() {
            Some(Ok(Value::Nothing)) => Ok(py.None()),
            Some(Ok(Value::Message(message))) => message.clone().into_py_any(py),
            Some(Ok(Value::Address(address))) => Address(*address).into_py_any(py),
            Some(Err(error)) => Err(self.exception_for(py, error)?),
            None => Err(exception("TimeoutError", "the operation has not ended yet")),
        }
    }

    #[cold]
    fn exception_for(&self, py: Python, error: &Error) -> PyResult<PyErr> {
        let &Error::Truncated(message) = error else { return Ok(raise_about(error, self.peer)) };
        let text = format!(
            "a message of {} bytes with tag {} does not fit the buffer; it is still there to receive",
            message.len, message.tag
        );
        let error = exception("TruncatedError", text);
        error.value(py).setattr("size", message.len)?;
        error.value(py).setattr("tag", message.tag)?;
        Ok(error)
    }
}

#[pymethods]
impl Request {
    /// Blocks until it has ended, and returns its result or raises its error.
    ///
    /// After a TimeoutError or Ctrl-C the operation goes on, and can be waited for again.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        self.wait_until(py, Deadline::after(timeout)?)?;
        self.result(py)
    }

    /// `wait` for asyncio. Cancelling the task leaves the operation alone.
    #[pyo3(signature = (timeout=None))]
    fn wait_async<'py>(
        this: &Bound<'py, Self>,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        this.py().import("weft._asyncio")?.call_method1("wait", (this, timeout))
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        Self::wait_async(this, None)?.call_method0("__await__")
    }

    /// Whether it has ended, successfully or not.
    fn done(&self, py: Python) -> PyResult<bool> {
        self.wait_until(py, Deadline::after(Some(0.0))?)
    }

    /// Cancels it, so that it ends with CancelledError. Returns False if it is too late for that.
    ///
    /// That is once a message has been matched, or a read or write has begun. After True a send can
    /// still succeed, if its receiver turns out to have matched it.
    fn cancel(&self, py: Python) -> PyResult<bool> {
        self.endpoint.require_own().map_err(raise)?;
        Ok(py.detach(|| {
            let is_cancelled = self.work.read().as_ref().is_some_and(|work| work.cancel());
            // That lets go of the buffer, if the operation has ended.
            self.block(Duration::ZERO);
            is_cancelled
        }))
    }

    /// Cancels it for a call whose time has run out, and returns how long that call still waits.
    fn _time_out(&self, py: Python) -> PyResult<Option<f64>> {
        if self.cancel(py)? {
            return Ok(None);
        }
        let goes_on = py.detach(|| self.work.read().as_ref().is_some_and(|work| work.goes_on()));
        Ok(Some(if goes_on { 0.0 } else { GRACE }))
    }

    /// The rest of the blocking call that has made it. A timeout or Ctrl-C cancels it.
    fn _finish(this: &Bound<Self>) -> PyResult<Py<PyAny>> {
        let (py, request) = (this.py(), this.get());
        match request.wait_until(py, request.deadline) {
            Ok(true) => request.result(py),
            Ok(false) => {
                request.wait_until(py, Deadline::after(request._time_out(py)?)?)?;
                Self::_give_up(this)
            }
            Err(interrupt) => request.cancel(py).and(Err(interrupt)),
        }
    }

    /// What a call ends with whose time has run out, and which has tried to cancel it.
    fn _give_up(this: &Bound<Self>) -> PyResult<Py<PyAny>> {
        let (py, request) = (this.py(), this.get());
        if !request.done(py)? {
            let text =
                "timed out, too late to cancel; the operation goes on as this error's request";
            let error = exception("TimeoutError", text);
            error.value(py).setattr("request", this)?;
            return Err(error);
        }
        match request.outcome.get() {
            Some(Err(error)) if matches!(**error, Error::Cancelled) => {
                Err(exception("TimeoutError", "timed out, and the operation was cancelled"))
            }
            _ => request.result(py),
        }
    }

    /// Whether it has ended. If not, `doorbell` gets `token` when it is worth asking again.
    fn _poll(&self, py: Python, doorbell: &Doorbell, token: usize) -> PyResult<bool> {
        if self.outcome.get().is_some() {
            return Ok(true);
        }
        self.endpoint.require_own().map_err(raise)?;
        let waiters = self.waiters.get_or_init(Arc::default);
        waiters.add(&doorbell.0, token);
        let waker = Waker::from(waiters.clone());
        Ok(py.detach(|| {
            let mut context = Context::from_waker(&waker);
            let has_ended = self
                .work
                .read()
                .as_ref()
                .is_none_or(|work| work.poll_done(&mut context).is_ready());
            has_ended.then(|| self.keep_outcome()).is_some()
        }))
    }

    fn __repr__(&self) -> &'static str {
        match self.outcome.get() {
            None => "<weft.Request>",
            Some(Ok(_)) => "<weft.Request, succeeded>",
            Some(Err(_)) => "<weft.Request, failed>",
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if let Some(work) = self.work.get_mut().take() {
            work.abandon();
        }
    }
}
