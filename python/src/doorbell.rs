//! Waking an asyncio loop from any thread.

use std::io::{PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::task::Wake;

use parking_lot::Mutex;
use pyo3::prelude::*;

/// A descriptor that is readable while some requests of one loop have news.
#[pyclass(module = "weft._native", frozen)]
pub struct Doorbell(pub Arc<Pipe>);

/// It holds one byte while `tokens` has any.
pub struct Pipe {
    tokens: Mutex<Vec<usize>>,
    reader: PipeReader,
    writer: PipeWriter,
}

#[pymethods]
impl Doorbell {
    #[new]
    fn new() -> PyResult<Self> {
        let (reader, writer) = std::io::pipe()?;
        Ok(Self(Arc::new(Pipe { tokens: Mutex::default(), reader, writer })))
    }

    fn fileno(&self) -> i32 {
        self.0.reader.as_raw_fd()
    }

    /// The tokens of the requests that have news.
    fn take(&self) -> PyResult<Vec<usize>> {
        let mut tokens = self.0.tokens.lock();
        if !tokens.is_empty() {
            (&self.0.reader).read_exact(&mut [0])?;
        }
        Ok(std::mem::take(&mut *tokens))
    }
}

/// The loops that wait for one request, each with its token for it.
#[derive(Default)]
pub struct Waiters(Mutex<Vec<(Arc<Pipe>, usize)>>);

impl Waiters {
    pub fn add(&self, pipe: &Arc<Pipe>, token: usize) {
        let mut waiters = self.0.lock();
        waiters.retain(|(known, _)| !Arc::ptr_eq(known, pipe));
        waiters.push((pipe.clone(), token));
    }
}

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        for (pipe, token) in std::mem::take(&mut *self.0.lock()) {
            let mut tokens = pipe.tokens.lock();
            if tokens.is_empty() {
                // The pipe is empty, and its other end is open, so this cannot fail.
                let _ = (&pipe.writer).write_all(&[0]);
            }
            tokens.push(token);
        }
    }
}
