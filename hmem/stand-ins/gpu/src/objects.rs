//! The things that the libraries hand out.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::ThreadId;

use crate::memory::{Backing, Sort, Span};

pub struct Capture {
    pub mode: u32,
    pub thread: ThreadId,
    /// Whether a call has ruined it.
    pub is_ended: bool,
}

pub struct Stream {
    /// Whether it has the hardware queue of the application's kernel, and so waits for that.
    pub shares_queue: bool,
    pub device: u32,
    /// The destination and source of each copy.
    pub queue: VecDeque<(Span, Span)>,
    pub finished: usize,
    /// Stores to the host: the number of copies that each follows, its address and its value.
    pub signals: VecDeque<(usize, usize, u32)>,
    /// Launches of the copy kernel, which has its streams to itself.
    pub launches: VecDeque<Launch>,
}

pub struct Launch {
    /// The destination and source of each copy.
    pub copies: Vec<(Span, Span)>,
    pub status: usize,
}

/// The application's kernel: it runs while the byte at `address` is `value`.
#[derive(Clone, Copy)]
pub struct Spin {
    pub address: usize,
    pub value: u8,
    /// Whether it leaves no room for another kernel, such as a copy within the GPU.
    pub fills_gpu: bool,
}

#[derive(Clone, Copy)]
pub struct Event {
    pub device: u32,
    pub stream: usize,
    /// How many copies the stream has finished when the event passes.
    pub position: usize,
    pub queried: bool,
}

/// One reference to a physical allocation.
#[derive(Clone)]
pub struct Physical {
    pub backing: Arc<Backing>,
    pub sort: Sort,
    pub device: u32,
    pub imported: bool,
}

pub struct Pool {
    /// The device that may use it. An imported pool starts with none.
    pub device: Option<u32>,
    pub exported: bool,
}
