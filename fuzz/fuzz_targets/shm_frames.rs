//! Frames from a peer that may also write anything anywhere in the segment.
#![no_main]

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use arbitrary::Arbitrary;
use weft_fabric::Cause;
use weft_fabric::transport::{Core, Link, PeerId};
use weft_fuzz::rig::{self, Wire};
use weft_fuzz::script::{Number, Step};
use weft_os::Fd;
use weft_prov_util::channel::{Channel, Frame};
use weft_shm::fuzzing::*;

/// Above the kernel's highest, so that a copy between processes reaches none.
const NO_PROCESS: i32 = i32::MAX;

/// Overwrites a word, counted from either end of either half, where the words that steer lie.
#[derive(Arbitrary, Debug)]
struct Scribble {
    second_half: bool,
    from_the_end: bool,
    word: Number,
    value: [Number; 2],
}

struct Rings {
    connection: Connection,
    file: File,
    _far_end: UnixStream,
    producer: Producer<Half>,
    consumer: Consumer<Half>,
}

impl Wire for Rings {
    type Pipe = TxHalf;
    type Mischief = Scribble;

    fn new(peer: PeerId, link: Link) -> Self {
        let ((near_end, _far_end), (theirs, file)) =
            (UnixStream::pair().unwrap(), Segment::create().unwrap());
        near_end.set_nonblocking(true).unwrap();
        let credentials = Credentials { user: 0, pid: NO_PROCESS };
        let established = Established { segment: Segment::attach(&file).unwrap(), credentials };
        let (socket, budget) = (Fd::new(near_end.into()), Arc::new(Budget::new(1 << 20).unwrap()));
        let producer = Producer::new(theirs.ours, budget.clone());
        let consumer = Consumer::new(theirs.theirs);
        let connection = Connection::new(socket, established, peer, link, Policy::From(0), budget);
        Self { connection, file: file.into(), _far_end, producer, consumer }
    }

    fn channel(&mut self) -> &mut Channel<TxHalf> {
        &mut self.connection.channel
    }

    fn serve(&mut self, core: &mut Core) -> Result<(), Cause> {
        while let Some(most) = self.connection.poll() {
            self.connection.receive(core, most)?;
        }
        self.connection.advance(core).map(drop)
    }

    fn hung_up(&mut self) {
        self.connection.channel.pipe.failure = Some(Cause::Disconnected);
    }

    fn forge(&mut self, frame: Frame, payload: &[u8]) {
        let _ = self.producer.write(frame, [&[], payload], 0);
    }

    fn misbehave(&mut self, scribble: &Scribble) {
        let half = self.file.metadata().unwrap().len() / 2;
        let offset = scribble.word.get() % (half / 8) * 8;
        let offset = if scribble.from_the_end { half - 8 - offset } else { offset };
        let value = scribble.value[0].get() ^ scribble.value[1].get() << 32;
        let start = u64::from(scribble.second_half) * half;
        self.file.write_all_at(&value.to_ne_bytes(), start + offset).unwrap();
    }

    fn drain(&mut self) {
        while self.consumer.read(|_, _| Ok(())).is_ok_and(|size| size > 0) {}
        self.consumer.release();
        self.connection.trim();
    }
}

libfuzzer_sys::fuzz_target!(|steps: Vec<Step<Scribble>>| rig::run::<Rings>(&steps));
