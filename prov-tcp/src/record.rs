//! What a connection carries.
//!
//! Frames and acknowledgements make up the session's stream, and count towards its positions. A
//! resume says where in the stream a main connection begins. Chunks are apart from the stream.

use weft_prov_util::channel::{Fields, Frame};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The low byte of the descriptor, for the kinds that a channel leaves to its transport.
const ACK: u32 = 0x00;
const RESUME: u32 = 0x10;
const CHUNK: u32 = 0x0f;
const LEN_SHIFT: u32 = 8;

/// How every record begins.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Head {
    descriptor: U32,
    words: [U64; 2],
}

/// What precedes the payload of a chunk.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ChunkHead {
    head: Head,
    number: U64,
    after: U64,
}

/// What a head says.
pub enum Record {
    Frame(Frame),
    /// The sender has the stream up to `position`, and all chunks before `next_chunk`. The payload,
    /// if any, has a bit for that chunk and each one after it.
    Ack {
        position: u64,
        next_chunk: u64,
    },
    Resume {
        position: u64,
    },
    /// The head is the start of a [`ChunkHead`].
    Chunk,
}

impl Head {
    pub const LEN: usize = size_of::<Self>();

    #[inline]
    fn new(descriptor: u32, words: [u64; 2]) -> Self {
        Self { descriptor: descriptor.into(), words: words.map(U64::new) }
    }

    #[inline]
    pub fn of_frame(frame: Frame) -> Self {
        Self::new(frame.descriptor, frame.words)
    }

    pub fn ack(position: u64, next_chunk: u64, len: usize) -> Self {
        Self::new(ACK | (len as u32) << LEN_SHIFT, [position, next_chunk])
    }

    pub fn resume(position: u64) -> Self {
        Self::new(RESUME, [position, 0])
    }

    #[inline]
    pub fn payload_len(&self) -> usize {
        (self.descriptor.get() >> LEN_SHIFT) as usize
    }

    #[inline]
    pub fn record(&self) -> Record {
        let (descriptor, words @ [first, second]) =
            (self.descriptor.get(), self.words.map(U64::get));
        match descriptor & 0xff {
            ACK => Record::Ack { position: first, next_chunk: second },
            RESUME => Record::Resume { position: first },
            CHUNK => Record::Chunk,
            _ => Record::Frame(Frame { descriptor, words }),
        }
    }
}

impl ChunkHead {
    pub const LEN: usize = size_of::<Self>();

    /// For `len` bytes at `offset` of the flow `key`, which was opened before the position `after`.
    pub fn new(number: u64, after: u64, (key, offset, len): (u64, usize, usize)) -> Self {
        let head = Head::new(CHUNK | (len as u32) << LEN_SHIFT, [key, offset as u64]);
        Self { head, number: number.into(), after: after.into() }
    }

    pub fn number(&self) -> u64 {
        self.number.get()
    }

    /// The receiver must have the stream up to here before it takes the chunk.
    pub fn after(&self) -> u64 {
        self.after.get()
    }

    /// The data frame that the chunk stands for.
    pub fn frame(&self) -> Frame {
        let [key, offset] = self.head.words.map(U64::get);
        Frame::new(Fields::Data { key, offset }, self.head.payload_len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_record_has_its_documented_bytes() {
        let words =
            |words: &[u8]| words.iter().flat_map(|&word| u64::from(word).to_le_bytes()).collect();
        let expected =
            |descriptor: [u8; 4], rest: &[u8]| [descriptor.to_vec(), words(rest)].concat();
        assert_eq!(Head::ack(1, 2, 16).as_bytes(), expected([0, 16, 0, 0], &[1, 2]));
        assert_eq!(Head::resume(1).as_bytes(), expected([0x10, 0, 0, 0], &[1, 0]));
        let chunk = ChunkHead::new(3, 4, (1, 2, 0x01_0203));
        assert_eq!(chunk.as_bytes(), expected([15, 3, 2, 1], &[1, 2, 3, 4]));
    }
}
