//! Threads that copy between a lane's socket and memory, and decide nothing.
//!
//! The poller hands over one chunk at a time as a [`Job`], and can take it back at any moment.

use std::io::{self, IoSlice, IoSliceMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use weft_os::Waker;
use weft_prov_util::stream::{Stream, Wire};
use zerocopy::IntoBytes;

use crate::memory::{Payload, Window};
use crate::record::ChunkHead;

/// A thread looks for work for this long before it sleeps. In a stream the next chunk comes sooner.
const SPIN: Duration = Duration::from_micros(200);

/// An endpoint's threads.
pub struct Threads {
    queues: Vec<Arc<Queue>>,
    handles: Vec<JoinHandle<()>>,
    next: usize,
    /// Woken whenever a job is over.
    pub finished: Arc<Waker>,
}

/// What one thread shares with the poller.
struct Queue {
    new: Mutex<Vec<Arc<Task>>>,
    /// Whether there is a new task or one that was stopped, or the thread is to end.
    has_news: AtomicBool,
    is_ending: AtomicBool,
    waker: Waker,
}

/// Gives the jobs of one lane to its thread.
pub struct Helper {
    queue: Arc<Queue>,
    stream: Arc<Stream>,
}

/// Work that a thread has been given. Dropping it stops the work.
pub struct Job {
    task: Arc<Task>,
    queue: Arc<Queue>,
}

/// How far a job has got.
#[derive(Clone, Copy, Default)]
pub struct Outcome {
    pub moved: usize,
    pub error: Option<Errno>,
}

struct Task {
    stream: Arc<Stream>,
    awaits: PollFlags,
    /// The thread holds the lock whenever it touches the memory, and checks `is_over` under it.
    state: Mutex<(Work, Outcome)>,
    is_over: AtomicBool,
}

enum Work {
    Send(ChunkHead, Payload),
    Receive(Window),
}

impl Threads {
    pub fn start(count: usize) -> io::Result<Self> {
        let finished = Arc::new(Waker::new()?);
        let mut threads = Self { queues: Vec::new(), handles: Vec::new(), next: 0, finished };
        for _ in 0..count {
            let (new, has_news, is_ending) = Default::default();
            let queue = Arc::new(Queue { new, has_news, is_ending, waker: Waker::new()? });
            threads.queues.push(queue.clone());
            let finished = threads.finished.clone();
            threads.handles.push(weft_os::spawn("weft-bulk", move || queue.run(&finished))?);
        }
        Ok(threads)
    }

    /// For a new lane. Lanes take the threads in turn.
    pub fn helper(&mut self, stream: Arc<Stream>) -> Helper {
        self.next = (self.next + 1) % self.queues.len();
        Helper { queue: self.queues[self.next].clone(), stream }
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        for queue in &self.queues {
            queue.is_ending.store(true, SeqCst);
            queue.notify();
        }
        self.handles.drain(..).for_each(|handle| drop(handle.join()));
    }
}

impl Helper {
    /// Sends a whole chunk.
    pub fn send(&self, head: ChunkHead, payload: Payload) -> Job {
        self.start(Work::Send(head, payload), PollFlags::OUT)
    }

    /// Fills `window`.
    pub fn receive(&self, window: Window) -> Job {
        self.start(Work::Receive(window), PollFlags::IN)
    }

    fn start(&self, work: Work, awaits: PollFlags) -> Job {
        let (stream, state) = (self.stream.clone(), Mutex::new((work, Outcome::default())));
        let task = Arc::new(Task { stream, awaits, state, is_over: AtomicBool::new(false) });
        self.queue.new.lock().push(task.clone());
        self.queue.notify();
        Job { task, queue: self.queue.clone() }
    }
}

impl Job {
    #[inline]
    pub fn is_over(&self) -> bool {
        // SeqCst: a sleeper arms `Threads::finished` and then looks, and the thread does the opposite.
        self.task.is_over.load(SeqCst)
    }

    /// Ends it, if it is not over. On return the thread has let go of the memory.
    pub fn stop(&self) -> Outcome {
        if !self.task.is_over.swap(true, SeqCst) {
            // A thread that sleeps on the socket would keep that open.
            self.queue.notify();
        }
        self.task.state.lock().1
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Queue {
    fn notify(&self) {
        // SeqCst: the thread arms its waker and then looks.
        self.has_news.store(true, SeqCst);
        self.waker.wake();
    }

    fn run(&self, finished: &Waker) {
        let (mut tasks, mut last_work) = (Vec::<Arc<Task>>::new(), Instant::now());
        loop {
            let mut worked = self.has_news.load(SeqCst) && self.has_news.swap(false, SeqCst);
            if worked {
                if self.is_ending.load(SeqCst) {
                    return;
                }
                tasks.append(&mut self.new.lock());
            }
            tasks.iter().for_each(|task| worked |= task.step(finished));
            tasks.retain(|task| !task.is_over.load(SeqCst));
            if worked {
                last_work = Instant::now();
            } else if last_work.elapsed() < SPIN {
                std::thread::yield_now();
            } else {
                self.sleep(&tasks);
            }
        }
    }

    fn sleep(&self, tasks: &[Arc<Task>]) {
        self.waker.arm();
        if !self.has_news.load(SeqCst) {
            let sockets = tasks.iter().map(|task| PollFd::new(task.stream.socket(), task.awaits));
            let mut fds: Vec<_> =
                sockets.chain([PollFd::new(&self.waker, PollFlags::IN)]).collect();
            let _ = poll(&mut fds, None);
        }
        self.waker.disarm();
    }
}

impl Task {
    /// Makes one call on the stream. True if that moved anything.
    fn step(&self, finished: &Waker) -> bool {
        let mut state = self.state.lock();
        if self.is_over.load(SeqCst) {
            return false;
        }
        let (work, outcome) = &mut *state;
        let (result, len) = match work {
            Work::Send(head, payload) => {
                let mut parts = [head.as_bytes(), payload.bytes()].map(IoSlice::new);
                let mut rest = &mut parts[..];
                IoSlice::advance_slices(&mut rest, outcome.moved);
                (self.stream.send(rest), ChunkHead::LEN + payload.bytes().len())
            }
            Work::Receive(window) => {
                let window = window.bytes();
                let received =
                    self.stream.receive(&mut [IoSliceMut::new(&mut window[outcome.moved..])]);
                (if received == Ok(0) { Err(Errno::CONNRESET) } else { received }, window.len())
            }
        };
        match result {
            Ok(moved) => outcome.moved += moved,
            Err(Errno::AGAIN | Errno::INTR) => return false,
            Err(errno) => outcome.error = Some(errno),
        }
        let is_held_back = self.awaits == PollFlags::OUT && self.stream.holds_back();
        let is_over = outcome.error.is_some() || (outcome.moved == len && !is_held_back);
        drop(state);
        if is_over {
            self.is_over.store(true, SeqCst);
            finished.wake();
        }
        true
    }
}
