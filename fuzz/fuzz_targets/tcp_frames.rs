//! The stream of an admitted peer, cut anywhere, into a real connection, channel and core.
#![no_main]

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use arbitrary::Arbitrary;
use weft_fabric::Cause;
use weft_fabric::transport::{Core, Link, PeerId};
use weft_fuzz::rig::{self, Wire};
use weft_fuzz::script::{Number, Step};
use weft_os::Fd;
use weft_prov_util::channel::{Channel, Frame};
use weft_tcp::fuzzing::{Connection, SCRATCH, TxHalf};

#[derive(Arbitrary, Debug)]
enum Mischief {
    Bytes(Vec<u8>),
    /// From now on only this many bytes arrive for each read.
    Trickle(Number),
}

struct Stream {
    connection: Connection,
    scratch: Vec<u8>,
    far_end: UnixStream,
    on_the_way: VecDeque<u8>,
    per_read: usize,
}

impl Wire for Stream {
    type Pipe = TxHalf;
    type Mischief = Mischief;

    fn new(peer: PeerId, link: Link) -> Self {
        let (near_end, far_end) = UnixStream::pair().unwrap();
        near_end.set_nonblocking(true).and(far_end.set_nonblocking(true)).unwrap();
        let connection = Connection::new(Fd::new(near_end.into()), peer, link);
        let (scratch, on_the_way) = (vec![0; SCRATCH], VecDeque::new());
        Self { connection, scratch, far_end, on_the_way, per_read: usize::MAX }
    }

    fn channel(&mut self) -> &mut Channel<TxHalf> {
        &mut self.connection.channel
    }

    fn serve(&mut self, core: &mut Core) -> Result<(), Cause> {
        for _ in 0..3 {
            let bytes = self.on_the_way.make_contiguous();
            let sent = self.far_end.write(&bytes[..bytes.len().min(self.per_read)]).unwrap_or(0);
            self.on_the_way.drain(..sent);
            self.connection.read(core, &mut self.scratch)?;
        }
        self.connection.advance(core);
        Ok(())
    }

    fn forge(&mut self, frame: Frame, payload: &[u8]) {
        self.on_the_way.extend(frame.descriptor.to_le_bytes());
        self.on_the_way.extend(frame.words.map(u64::to_le_bytes).as_flattened());
        self.on_the_way.extend(payload);
    }

    fn misbehave(&mut self, mischief: &Mischief) {
        match mischief {
            Mischief::Bytes(bytes) => self.on_the_way.extend(bytes),
            Mischief::Trickle(len) => self.per_read = len.size(),
        }
    }

    fn drain(&mut self) {
        while self.far_end.read(&mut self.scratch).is_ok_and(|len| len > 0) {}
    }
}

libfuzzer_sys::fuzz_target!(|steps: Vec<Step<Mischief>>| rig::run::<Stream>(&steps));
