//! What the fuzzer chooses: the frames of a hostile peer, between the calls of an honest program.

use arbitrary::Arbitrary;
use weft_fabric::RmaIov;
use weft_prov_util::channel::Frame;

/// Small values, which name real flows and regions, are as likely as wild ones.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Number {
    Tiny(u8),
    Short(u16),
    /// So many times 512.
    Long(u8),
    Any(u64),
}

impl Number {
    pub fn get(self) -> u64 {
        match self {
            Self::Tiny(value) => u64::from(value % 16),
            Self::Short(value) => value.into(),
            Self::Long(value) => u64::from(value) << 9,
            Self::Any(value) => value,
        }
    }

    /// As the length of a real buffer.
    pub fn size(self) -> usize {
        self.get() as usize % (128 << 10)
    }
}

#[derive(Arbitrary, Debug)]
pub enum Payload {
    Bytes(Vec<u8>),
    Filler(Number),
    Words(Vec<Number>),
    Request {
        key: Number,
        len: Number,
        eager_len: Number,
        receipt: u8,
        rma_iovs: Vec<[Number; 3]>,
        remote: Vec<Number>,
        first: Number,
    },
}

impl Payload {
    pub fn encode(&self) -> Vec<u8> {
        let words = |numbers: &[Number]| -> Vec<u8> {
            numbers.iter().flat_map(|number| number.get().to_le_bytes()).collect()
        };
        match self {
            Self::Bytes(bytes) => bytes.clone(),
            Self::Filler(len) => vec![1; len.size()],
            Self::Words(numbers) => words(numbers),
            Self::Request { key, len, eager_len, receipt, rma_iovs, remote, first } => [
                words(&[*key, *len, *eager_len]),
                (8 * remote.len() as u16).to_le_bytes().into(),
                vec![rma_iovs.len() as u8, receipt % 4],
                words(rma_iovs.as_flattened()),
                words(remote),
                vec![1; first.size()],
            ]
            .concat(),
        }
    }
}

#[derive(Arbitrary, Debug)]
pub struct Forgery {
    kind_and_flags: u8,
    words: [Number; 2],
    payload: Payload,
}

impl Forgery {
    pub fn encode(&self) -> (Frame, Vec<u8>) {
        let payload = self.payload.encode();
        let descriptor = u32::from(self.kind_and_flags) | (payload.len() as u32) << 8;
        (Frame { descriptor, words: self.words.map(Number::get) }, payload)
    }
}

#[derive(Arbitrary, Debug)]
pub enum Step<M> {
    /// The peer sends a frame that is well delimited.
    Frame(Forgery),
    /// The peer does something that only this transport allows.
    Mischief(M),
    /// The peer takes what was sent to it.
    Drain,
    Poll,
    Call(Call),
}

#[derive(Arbitrary, Debug)]
pub enum Call {
    Receive { tag: Option<bool>, len: Number, directed: bool, multi: bool },
    Probe { tag: bool, claim: bool },
    ReceiveClaimed(Number),
    Send { len: Number, level: u8, fence: bool },
    Write(Number),
    Read(Number),
    Add { fetch: bool },
    CloseRegion,
}

pub fn rma_iov(len: usize) -> weft_fabric::RmaIovs {
    [RmaIov::new(0, len, 0)].into()
}
