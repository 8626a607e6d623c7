//! The kinds of work that a request stands for, behind one interface.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use parking_lot::Mutex;
use weft::{Error, Operation, RawBuffer};

/// What a request has produced.
pub enum Output {
    Nothing,
    Message(weft::Message),
    Address(weft::Address),
}

/// As for an [`Operation`].
pub trait Work: Send + Sync {
    fn wait_interruptibly(&self, timeout: Duration) -> bool;
    fn poll_done(&self, context: &mut Context) -> Poll<()>;
    fn cancel(&self) -> bool;
    /// Whether it has a point although nobody waits for it.
    fn goes_on(&self) -> bool {
        false
    }
    /// It must have ended.
    fn finish(self: Box<Self>) -> Result<Output, Error>;
    /// Nobody will ask for its outcome.
    fn abandon(self: Box<Self>);
}

/// What an operation ends with.
pub trait Ending: Sized + 'static {
    /// See [`Work::goes_on`].
    const GOES_ON: bool = false;

    fn output(self) -> Output;
}

impl Ending for RawBuffer {
    const GOES_ON: bool = true;

    fn output(self) -> Output {
        Output::Nothing
    }
}

impl Ending for (RawBuffer, weft::Message) {
    fn output(self) -> Output {
        Output::Message(self.1)
    }
}

impl Ending for weft::Message {
    fn output(self) -> Output {
        Output::Message(self)
    }
}

impl<B: weft::Buffer + Sync, T: Ending> Work for Operation<B, T> {
    fn wait_interruptibly(&self, timeout: Duration) -> bool {
        Operation::wait_interruptibly(self, timeout)
    }

    fn goes_on(&self) -> bool {
        T::GOES_ON
    }

    fn poll_done(&self, context: &mut Context) -> Poll<()> {
        Operation::poll_done(self, context)
    }

    fn cancel(&self) -> bool {
        !self.is_done() && Operation::cancel(self)
    }

    fn finish(self: Box<Self>) -> Result<Output, Error> {
        Ok(self.wait()?.output())
    }

    fn abandon(self: Box<Self>) {
        if T::GOES_ON {
            // It has started, so there is no error to report.
            let _ = self.detach();
        }
    }
}

/// A connect or an accept.
pub struct Meeting(Mutex<Stage>);

enum Stage {
    Running(Pin<Box<dyn Future<Output = Result<weft::Address, Error>> + Send>>, Waker),
    Ended(Result<weft::Address, Error>),
}

impl Meeting {
    pub fn new(
        future: impl Future<Output = Result<weft::Address, Error>> + Send + 'static,
    ) -> Self {
        Self(Mutex::new(Stage::Running(Box::pin(future), Waker::noop().clone())))
    }
}

impl Work for Meeting {
    fn wait_interruptibly(&self, timeout: Duration) -> bool {
        weft::block_on(poll_fn(|context| self.poll_done(context)), Some(timeout)).is_some()
    }

    fn poll_done(&self, context: &mut Context) -> Poll<()> {
        let mut stage = self.0.lock();
        if let Stage::Running(future, waker) = &mut *stage {
            waker.clone_from(context.waker());
            *stage = Stage::Ended(ready!(future.as_mut().poll(context)));
        }
        Poll::Ready(())
    }

    fn cancel(&self) -> bool {
        let mut stage = self.0.lock();
        let Stage::Running(_, waker) = &*stage else { return false };
        waker.wake_by_ref();
        *stage = Stage::Ended(Err(Error::Cancelled));
        true
    }

    fn finish(self: Box<Self>) -> Result<Output, Error> {
        match self.0.into_inner() {
            Stage::Ended(outcome) => outcome.map(Output::Address),
            Stage::Running(..) => Err(Error::Cancelled),
        }
    }

    fn abandon(self: Box<Self>) {}
}
