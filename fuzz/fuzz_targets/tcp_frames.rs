//! The records of an admitted peer, cut anywhere and on connections that come and go, into a real
//! session, channel and core.
#![no_main]

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut, Read};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use arbitrary::Arbitrary;
use rustix::io::Errno;
use weft_fabric::Cause;
use weft_fabric::transport::{Core, Link, PeerId};
use weft_fuzz::rig;
use weft_fuzz::script::{Number, Step};
use weft_prov_util::channel::{Channel, Frame};
use weft_prov_util::stream::Wire;
use weft_tcp::fuzzing::{Connection, Failure, Protocol, SCRATCH, SessionPipe};

/// The main connection, and two lanes.
const SLOTS: usize = 3;

#[derive(Arbitrary, Debug)]
enum Mischief {
    Bytes {
        slot: u8,
        bytes: Vec<u8>,
    },
    /// From now on only this many bytes arrive for each read.
    Trickle(Number),
    /// The peer's end of a connection holds only this many bytes.
    Room {
        slot: u8,
        room: Number,
    },
    /// A new connection replaces the one in the slot. A main one begins `back` frames earlier.
    Connect {
        slot: u8,
        back: u8,
    },
    Cut {
        slot: u8,
    },
    Chunk {
        slot: u8,
        number: u8,
        is_early: bool,
        key: u8,
        offset: Number,
        len: Number,
    },
    Ack {
        position: Number,
        next: u8,
        later: Option<u128>,
    },
    /// The endpoint's timers run.
    Alarm,
    /// The endpoint's process begins to exit.
    Exit,
}

#[derive(Default)]
struct State {
    incoming: VecDeque<u8>,
    per_read: usize,
    unread: usize,
    room: usize,
    is_cut: bool,
}

struct Cable(Mutex<State>);

impl Wire for Cable {
    fn send(&self, parts: &[IoSlice]) -> Result<usize, Errno> {
        let mut state = self.0.lock().unwrap();
        // Copying has the sanitizer check that the bytes are still there.
        let len: usize = parts.iter().map(|part| std::hint::black_box(part.to_vec()).len()).sum();
        let taken = len.min(state.room.saturating_sub(state.unread));
        state.unread += taken;
        match taken {
            _ if state.is_cut => Err(Errno::PIPE),
            0 if len > 0 => Err(Errno::AGAIN),
            _ => Ok(taken),
        }
    }

    fn receive(&self, parts: &mut [IoSliceMut]) -> Result<usize, Errno> {
        let state = &mut *self.0.lock().unwrap();
        let (most, mut len) = (state.incoming.len().min(state.per_read), 0);
        for part in parts {
            let count = part.len().min(most - len);
            state.incoming.read_exact(&mut part[..count]).unwrap();
            len += count;
        }
        match len {
            0 if state.is_cut => Err(Errno::CONNRESET),
            0 => Err(Errno::AGAIN),
            _ => Ok(len),
        }
    }

    fn unsent(&self) -> u64 {
        0
    }

    fn undelivered(&self) -> u64 {
        0
    }

    fn shut_down(&self) {}
}

struct Session {
    protocol: Protocol,
    scratch: Vec<u8>,
    cables: [Option<Arc<Cable>>; SLOTS],
    /// The peer's stream, and where each of its frames begins.
    stream: Vec<u8>,
    starts: Vec<usize>,
    failure: Result<(), Cause>,
}

fn record(descriptor: u32, words: &[u64], payload: &[u8]) -> Vec<u8> {
    let words: Vec<_> = words.iter().map(|word| word.to_le_bytes()).collect();
    [&descriptor.to_le_bytes(), words.as_flattened(), payload].concat()
}

impl Session {
    fn change(&self, slot: u8, change: impl FnOnce(&mut State)) {
        self.cables[usize::from(slot) % SLOTS]
            .as_ref()
            .inspect(|it| change(&mut it.0.lock().unwrap()));
    }

    fn send(&self, slot: u8, bytes: &[u8]) {
        self.change(slot, |state| state.incoming.extend(bytes));
    }

    fn append(&mut self, record: &[u8]) {
        self.starts.push(self.stream.len());
        self.stream.extend(record);
        self.send(0, record);
    }

    fn connect(&mut self, slot: usize, back: usize) {
        let state = State { per_read: usize::MAX, room: 200_000, ..State::default() };
        let cable = self.cables[slot].insert(Arc::new(Cable(Mutex::new(state))));
        self.protocol.attach(slot, Connection::new(cable.clone(), back.is_multiple_of(2), None));
        if slot == 0 {
            let start = self.starts.get(self.starts.len().saturating_sub(back));
            let start = start.copied().unwrap_or(self.stream.len());
            self.send(0, &record(0x10, &[start as u64, 0], &self.stream[start..]));
        }
    }
}

impl rig::Wire for Session {
    type Pipe = SessionPipe;
    type Mischief = Mischief;

    fn new(peer: PeerId, link: Link) -> Self {
        let (protocol, scratch) = (Protocol::new(peer, link), vec![0; SCRATCH]);
        let (cables, stream, starts) = Default::default();
        let mut session = Self { protocol, scratch, cables, stream, starts, failure: Ok(()) };
        session.connect(0, 0);
        session
    }

    fn channel(&mut self) -> &mut Channel<SessionPipe> {
        &mut self.protocol.channel
    }

    fn serve(&mut self, core: &mut Core) -> Result<(), Cause> {
        self.failure?;
        for slot in (0..SLOTS).cycle().take(3 * SLOTS) {
            match self.protocol.read(core, slot, &mut self.scratch) {
                Ok(_) => {}
                Err(Failure::Lost(_)) => self.protocol.detach(slot),
                Err(Failure::Fatal(cause)) => return Err(cause),
            }
        }
        self.protocol.advance(core).map(drop)
    }

    fn close(&mut self, core: &mut Core, cause: Cause) {
        self.protocol.close(core, cause);
    }

    fn forge(&mut self, frame: Frame, payload: &[u8]) {
        self.append(&record(frame.descriptor, &frame.words, payload));
    }

    fn misbehave(&mut self, mischief: &Mischief) {
        match *mischief {
            Mischief::Bytes { slot, ref bytes } => self.send(slot, bytes),
            Mischief::Trickle(len) => {
                (0..SLOTS as u8).for_each(|slot| self.change(slot, |it| it.per_read = len.size()))
            }
            Mischief::Room { slot, room } => self.change(slot, |state| state.room = room.size()),
            Mischief::Connect { slot, back } => {
                self.connect(usize::from(slot) % SLOTS, back.into())
            }
            Mischief::Cut { slot } => self.change(slot, |state| state.is_cut = true),
            Mischief::Chunk { slot, number, is_early, key, offset, len } => {
                let after = self.stream.len() as u64 + u64::from(is_early);
                let words = [u64::from(key % 8), offset.size() as u64, number.into(), after];
                self.send(slot, &record(15 | (len.size() as u32) << 8, &words, &[]));
                self.send(slot, &vec![1; len.size()]);
            }
            Mischief::Ack { position, next, later } => {
                let bits = later.map_or(Vec::new(), |later| later.to_le_bytes().into());
                let words = [position.size() as u64, next.into()];
                self.append(&record((bits.len() as u32) << 8, &words, &bits));
            }
            Mischief::Alarm => {
                self.protocol.channel.pipe.copy_overdue(Instant::now() + Duration::from_secs(1));
                self.failure = self.failure.and(self.protocol.trim());
            }
            Mischief::Exit => _ = self.protocol.channel.pipe.flush_without_loans(),
        }
    }

    fn drain(&mut self) {
        (0..SLOTS as u8).for_each(|slot| self.change(slot, |state| state.unread = 0));
    }
}

libfuzzer_sys::fuzz_target!(|steps: Vec<Step<Mischief>>| rig::run::<Session>(&steps));
