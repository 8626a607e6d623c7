//! A simulated pipe of bytes, and the transport that runs one channel over it.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use weft_fabric::transport::*;
use weft_fabric::{Cause, CompletionLevel, Header};
use weft_prov_util::channel::{Channel, Frame, Kind, Limits, Pipe};

const FRAME_LEN: usize = 20;
const LINK: Link = Link { reach: Reach::Network, index: 0 };

/// How a pipe behaves.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// It takes no frame while it holds this many bytes.
    pub capacity: usize,
    /// The most bytes that one poll reads.
    pub read_len: usize,
}

/// One direction.
#[derive(Default)]
pub struct Stream {
    pub bytes: VecDeque<u8>,
    /// Every frame that was written.
    pub frames: Vec<Frame>,
    /// The reader finds the end after this many more bytes.
    pub ends_after: Option<usize>,
    /// Why the writer closed its channel.
    pub closed_for: Option<Cause>,
}

impl Stream {
    pub fn write(&mut self, frame: Frame, parts: [&[u8]; 2]) {
        self.frames.push(frame);
        self.bytes.extend(frame.descriptor.to_le_bytes());
        self.bytes.extend(frame.words.iter().flat_map(|word| word.to_le_bytes()));
        self.bytes.extend(parts.concat());
    }

    pub fn count(&self, kind: Kind) -> usize {
        self.frames.iter().filter(|frame| frame.is(kind)).count()
    }

    /// Up to `len` bytes, or `None` at the end.
    fn read(&mut self, len: usize) -> Option<Vec<u8>> {
        let len = len.min(self.bytes.len()).min(self.ends_after.unwrap_or(usize::MAX));
        let has_ended = self.ends_after == Some(0) || (len == 0 && self.closed_for.is_some());
        self.ends_after = self.ends_after.map(|left| left - len);
        (!has_ended).then(|| self.bytes.drain(..len).collect())
    }
}

pub type SharedStream = Arc<Mutex<Stream>>;

pub struct TxHalf {
    stream: SharedStream,
    capacity: usize,
}

impl Pipe for TxHalf {
    const LIMITS: Limits = Limits {
        eager: 8 << 10,
        chunk: 9001,
        eager_len: 64 << 10,
        window: 128 << 10,
        receipt_from: CompletionLevel::Transmit,
    };

    fn write(&mut self, frame: Frame, parts: [&[u8]; 2]) -> bool {
        let mut stream = self.stream.lock().unwrap();
        let has_room = stream.bytes.len() < self.capacity;
        if has_room {
            stream.write(frame, parts);
        }
        has_room
    }
}

/// Only the test's thread moves it, so a test does the same every time.
pub struct OneLink {
    channel: Option<Channel<TxHalf>>,
    shape: Shape,
    tx: SharedStream,
    rx: SharedStream,
    /// What has been read, and is not a whole frame yet.
    partial: Vec<u8>,
    /// The rest of a data frame, whose payload is handed over as it comes.
    streaming: Option<Frame>,
    driver: ThreadId,
}

impl OneLink {
    pub fn new(shape: Shape, tx: SharedStream, rx: SharedStream) -> Self {
        let driver = thread::current().id();
        Self { channel: None, shape, tx, rx, partial: Vec::new(), streaming: None, driver }
    }

    fn channel(&mut self) -> &mut Channel<TxHalf> {
        self.channel.as_mut().expect("a closed link was used")
    }

    fn receive(&mut self, core: &mut Core) -> Result<(), Cause> {
        let bytes = self.rx.lock().unwrap().read(self.shape.read_len);
        self.partial.extend(bytes.ok_or(Cause::Disconnected)?);
        while let Some((frame, payload)) = self.next_frame() {
            self.channel().receive(core, frame, &payload)?;
        }
        Ok(())
    }

    fn next_frame(&mut self) -> Option<(Frame, Vec<u8>)> {
        if let Some(frame) = self.streaming {
            let len = frame.payload_len().min(self.partial.len());
            let (first, rest) = frame.split_at(len);
            self.streaming = (rest.payload_len() > 0).then_some(rest);
            return (len > 0).then(|| (first, self.partial.drain(..len).collect()));
        }
        let head = self.partial.first_chunk::<FRAME_LEN>()?;
        let word = |at: usize| u64::from_le_bytes(head[at..at + 8].try_into().unwrap());
        let frame = Frame { descriptor: word(0) as u32, words: [word(4), word(12)] };
        let end = FRAME_LEN + frame.payload_len();
        if end <= self.partial.len() {
            return Some((frame, self.partial.drain(..end).skip(FRAME_LEN).collect()));
        }
        self.streaming = Some(Some(frame).filter(|frame| frame.is(Kind::Data))?);
        self.partial.drain(..FRAME_LEN);
        self.next_frame()
    }
}

impl Transport for OneLink {
    fn connect(&mut self, _: &mut Core, peer: PeerId) -> Result<Link, Cause> {
        if self.tx.lock().unwrap().closed_for.is_some() {
            return Err(Cause::Unreachable);
        }
        let pipe = TxHalf { stream: self.tx.clone(), capacity: self.shape.capacity };
        self.channel = Some(Channel::new(pipe, peer, LINK));
        Ok(LINK)
    }

    fn inject(&mut self, _: &mut Core, _: Link, &header: &Header, payload: &[u8]) -> bool {
        self.channel().inject(header, payload)
    }

    fn start_small(&mut self, _: &mut Core, _: Link, rma: SmallRma) -> bool {
        self.channel().start_small(rma)
    }

    fn start(&mut self, core: &mut Core, _: Link, transfer: TransferId) -> Result<(), Busy> {
        (thread::current().id() == self.driver).then_some(()).ok_or(Busy)?;
        self.channel().start(core, transfer)
    }

    fn resume(&mut self, core: &mut Core, origin: Origin) {
        self.channel().resume(core, origin.handle);
    }

    fn revoke(&mut self, core: &mut Core, origin: Origin) {
        self.channel().revoke(core, origin.handle);
    }

    fn progress(&mut self, core: &mut Core) -> Progress {
        if self.channel.is_some() && thread::current().id() == self.driver {
            match self.receive(core) {
                Ok(()) if self.channel().has_work() => _ = self.channel().advance(core),
                Ok(()) => {}
                Err(cause) => {
                    self.tx.lock().unwrap().closed_for = Some(cause);
                    self.channel.take().unwrap().close(core, cause);
                }
            }
        }
        // A poller that seems idle yields its core, which only slows a test down.
        Progress::WORKED
    }

    fn full_poll(&mut self, _: &mut Core) -> Progress {
        Progress::empty()
    }

    fn arm(&mut self, _: &mut Core) -> bool {
        false
    }

    fn descriptors(&self) -> Descriptors {
        Descriptors::default()
    }

    fn counters(&self, _: &mut dyn FnMut(&'static str, u64)) {}

    fn close(&mut self, _: &mut Core) {}
}
