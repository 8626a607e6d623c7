//! The frames of a channel. Each transport adds its own way of delimiting them.
//!
//! A [`Frame`] is what a transport carries, and [`Fields`] is what it means.

use weft_fabric::atomic::{Atomic, Datatype, Op};
use weft_fabric::{Cause, Header};

use crate::credit::Grant;
use crate::release::Step;

/// The number of each kind of [`Fields`] on the wire. Transports may use 0 and 15 as they like.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
#[allow(missing_docs, reason = "`Fields` describes each")]
pub enum Kind {
    Eager = 1,
    Rts,
    Write,
    Read,
    Atomic,
    Data,
    RemoteDescriptor,
    Cts,
    Fin,
    Credit,
    Transport,
    Put,
    Applied,
    Get,
}

impl Kind {
    /// All of them, in the order of their numbers.
    const ALL: [Self; 14] = [
        Self::Eager,
        Self::Rts,
        Self::Write,
        Self::Read,
        Self::Atomic,
        Self::Data,
        Self::RemoteDescriptor,
        Self::Cts,
        Self::Fin,
        Self::Credit,
        Self::Transport,
        Self::Put,
        Self::Applied,
        Self::Get,
    ];
}

/// What a frame says before its payload. `key` is the sender's number for a flow, and `data` a
/// value for the target's completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Fields {
    /// The payload is a whole message.
    Eager(Header),
    /// The payload is a request that begins a message.
    Rts(Header),
    /// The payload is a request to write.
    Write { data: Option<u64> },
    /// The payload is a request to read.
    Read,
    /// The payload is `rma_iov_count` RMA iovs, the operands and the compare values.
    Atomic { atomic: Atomic, rma_iov_count: u8, data: Option<u64> },
    /// The payload is the bytes of a flow from `offset`.
    Data { key: u64, offset: u64 },
    /// The payload tells the reader's transport where to get what was asked for.
    RemoteDescriptor { key: u64 },
    /// Send the bytes up to `end`.
    Cts { key: u64, end: u64 },
    /// The flow is over.
    Fin { key: u64, status: Result<(), Cause> },
    /// Drop the message of this flow, unless it has been matched. It travels as a kind of FIN.
    Cancel { key: u64 },
    /// The message has been matched, and cannot be cancelled. It travels as a kind of FIN.
    Matched { key: u64 },
    /// A step towards closing the link. It travels as a kind of FIN.
    Release(Step),
    /// The sender's endpoint is closing. It travels as a kind of FIN.
    Closing,
    /// More credit for messages.
    Credit(Grant),
    /// `value` and the payload are for the transport itself.
    Transport { key: u64, value: u64 },
    /// The payload is a region's key, and a few bytes to write at `address` in it.
    Put { address: u64, data: Option<u64> },
    /// `count` more puts, gets and atomics succeeded, and the payload is what the last of them
    /// fetched. If `next` is an error, the one after them failed with it.
    Applied { count: u64, next: Result<(), Cause> },
    /// The payload is the RMA iovs of a small read.
    Get,
}

const KIND_MASK: u32 = 0xf;
const TAGGED: u32 = 1 << 4;
const HAS_DATA: u32 = 1 << 5;
const CONGESTED: u32 = 1 << 6;
const LEN_SHIFT: u32 = 8;
/// In the place of a FIN's status, this says that it is about the whole link.
const RELEASE: u64 = 32;
const CLOSING: u64 = 33;

/// In the place of a FIN's status, these say that the flow is not over.
const CANCEL: u64 = 16;
const MATCHED: u64 = 17;

/// The fixed part of a frame, as it travels. A peer may have written anything into it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    /// The kind in bits 0-3, flags in bits 4-7, and the length of the payload above them.
    pub descriptor: u32,
    /// The encoded [`Fields`], which a transport only copies.
    pub words: [u64; 2],
}

impl Frame {
    /// A frame with `len` bytes of payload, which is less than 16 MiB.
    #[inline(always)]
    pub fn new(fields: Fields, len: usize) -> Self {
        let flag = |flag: u32, is_set: bool| if is_set { flag } else { 0 };
        let plain = |kind: Kind, first, second| (kind as u32, [first, second]);
        let with_data = |kind: Kind, first, data: Option<u64>| {
            (kind as u32 | flag(HAS_DATA, data.is_some()), [first, data.unwrap_or(0)])
        };
        let message = |kind, Header { tag, data }| {
            let (bits, words) = with_data(kind, tag.unwrap_or(0), data);
            (bits | flag(TAGGED, tag.is_some()), words)
        };
        let (bits, words) = match fields {
            Fields::Eager(header) => message(Kind::Eager, header),
            Fields::Rts(header) => message(Kind::Rts, header),
            Fields::Write { data } => with_data(Kind::Write, 0, data),
            Fields::Read => plain(Kind::Read, 0, 0),
            Fields::Atomic { atomic, rma_iov_count, data } => {
                let (datatype, op) = (atomic.datatype() as u8, atomic.op() as u8);
                let bytes = [datatype, op, atomic.fetches().into(), rma_iov_count];
                with_data(Kind::Atomic, u32::from_le_bytes(bytes).into(), data)
            }
            Fields::Data { key, offset } => plain(Kind::Data, key, offset),
            Fields::RemoteDescriptor { key } => plain(Kind::RemoteDescriptor, key, 0),
            Fields::Cts { key, end } => plain(Kind::Cts, key, end),
            Fields::Fin { key, status } => plain(Kind::Fin, key, encode_status(status)),
            Fields::Cancel { key } => plain(Kind::Fin, key, CANCEL),
            Fields::Matched { key } => plain(Kind::Fin, key, MATCHED),
            Fields::Credit(Grant { bytes, window, congested }) => {
                (Kind::Credit as u32 | flag(CONGESTED, congested), [bytes as u64, window as u64])
            }
            Fields::Transport { key, value } => plain(Kind::Transport, key, value),
            Fields::Put { address, data } => with_data(Kind::Put, address, data),
            Fields::Applied { count, next } => plain(Kind::Applied, count, encode_status(next)),
            Fields::Get => plain(Kind::Get, 0, 0),
            Fields::Closing => plain(Kind::Fin, 0, CLOSING),
            Fields::Release(step) => plain(Kind::Fin, step as u64, RELEASE),
        };
        Self { descriptor: bits | (len as u32) << LEN_SHIFT, words }
    }

    /// What it says, unless that is nonsense.
    #[inline(always)]
    pub fn fields(&self) -> Option<Fields> {
        let [first, second] = self.words;
        let header @ Header { data, .. } = self.header();
        Some(match Kind::ALL.get((self.descriptor & KIND_MASK).checked_sub(1)? as usize)? {
            Kind::Eager => Fields::Eager(header),
            Kind::Rts => Fields::Rts(header),
            Kind::Write => Fields::Write { data },
            Kind::Read => Fields::Read,
            Kind::Atomic => {
                let [datatype, op, fetch, rma_iov_count, ..] = first.to_le_bytes();
                let datatype = Datatype::from_number(datatype.into())?;
                let atomic = Atomic::new(datatype, Op::from_number(op.into())?, fetch != 0)?;
                Fields::Atomic { atomic, rma_iov_count, data }
            }
            Kind::Data => Fields::Data { key: first, offset: second },
            Kind::RemoteDescriptor => Fields::RemoteDescriptor { key: first },
            Kind::Cts => Fields::Cts { key: first, end: second },
            Kind::Fin if second == CANCEL => Fields::Cancel { key: first },
            Kind::Fin if second == MATCHED => Fields::Matched { key: first },
            Kind::Fin if second == RELEASE => Fields::Release(Step::from_number(first)?),
            Kind::Fin if second == CLOSING => Fields::Closing,
            Kind::Fin => Fields::Fin { key: first, status: parse_status(second) },
            Kind::Credit => Fields::Credit(Grant {
                bytes: first as usize,
                window: second as usize,
                congested: self.descriptor & CONGESTED != 0,
            }),
            Kind::Transport => Fields::Transport { key: first, value: second },
            Kind::Put => Fields::Put { address: first, data },
            Kind::Applied => Fields::Applied { count: first, next: parse_status(second) },
            Kind::Get => Fields::Get,
        })
    }

    /// Whether it is of `kind`.
    #[inline]
    pub fn is(&self, kind: Kind) -> bool {
        self.descriptor & KIND_MASK == kind as u32
    }

    /// The length of its payload.
    #[inline]
    pub fn payload_len(&self) -> usize {
        (self.descriptor >> LEN_SHIFT) as usize
    }

    /// The header of an eager message or an RTS.
    #[inline]
    pub fn header(&self) -> Header {
        let [tag, data] = self.words;
        let has = |flag| self.descriptor & flag != 0;
        Header { tag: has(TAGGED).then_some(tag), data: has(HAS_DATA).then_some(data) }
    }

    /// The receiver's number for the flow, in a frame that has a key.
    pub fn key(&self) -> u64 {
        let [key, _] = self.words;
        mirror(key)
    }

    /// Cuts a data frame in two, after `len` bytes of its payload.
    pub fn split_at(&self, len: usize) -> (Self, Self) {
        let [key, offset] = self.words;
        let rest = Fields::Data { key, offset: offset.saturating_add(len as u64) };
        (Self::new(Fields::Data { key, offset }, len), Self::new(rest, self.payload_len() - len))
    }
}

fn encode_status(status: Result<(), Cause>) -> u64 {
    match status {
        Ok(()) => 0,
        Err(Cause::Denied) => 1,
        Err(Cause::Canceled) => 3,
        Err(_) => 2,
    }
}

fn parse_status(word: u64) -> Result<(), Cause> {
    match word {
        0 => Ok(()),
        1 => Err(Cause::Denied),
        3 => Err(Cause::Canceled),
        _ => Err(Cause::Device),
    }
}

/// The other end's key for a flow. A key is even at the flow's initiator and odd at the other end,
/// so the flows of the two never clash.
pub(super) fn mirror(key: u64) -> u64 {
    key ^ 1
}

/// Whether the peer initiated the flow that this end knows by `key`.
pub(super) fn is_from_peer(key: u64) -> bool {
    key % 2 == 1
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: u64 = 0x0807_0605_0403_0201;
    const B: u64 = 0x1817_1615_1413_1211;

    /// The descriptor and the two words, as TCP sends them.
    fn hex(frame: Frame) -> String {
        let [first, second] = frame.words.map(u64::swap_bytes);
        format!("{:08x} {first:016x} {second:016x}", frame.descriptor.swap_bytes())
    }

    #[test]
    fn every_kind_has_its_documented_bytes() {
        let header = |tag, data| Header { tag, data };
        let grant = |congested| Grant { bytes: 0x0102, window: 0x0304, congested };
        let atomic = Atomic::new(Datatype::U64, Op::Sum, true).unwrap();
        #[rustfmt::skip]
        let frames = [
            ("01030201 0000000000000000 0000000000000000", Fields::Eager(header(None, None))),
            ("11030201 0102030405060708 0000000000000000", Fields::Eager(header(Some(A), None))),
            ("21030201 0000000000000000 1112131415161718", Fields::Eager(header(None, Some(B)))),
            ("32030201 0102030405060708 1112131415161718", Fields::Rts(header(Some(A), Some(B)))),
            ("23030201 0000000000000000 1112131415161718", Fields::Write { data: Some(B) }),
            ("04030201 0000000000000000 0000000000000000", Fields::Read),
            ("25030201 0702010300000000 1112131415161718", Fields::Atomic { atomic, rma_iov_count: 3, data: Some(B) }),
            ("06030201 0102030405060708 1112131415161718", Fields::Data { key: A, offset: B }),
            ("07030201 0102030405060708 0000000000000000", Fields::RemoteDescriptor { key: A }),
            ("08030201 0102030405060708 1112131415161718", Fields::Cts { key: A, end: B }),
            ("09030201 0102030405060708 0000000000000000", Fields::Fin { key: A, status: Ok(()) }),
            ("09030201 0102030405060708 0100000000000000", Fields::Fin { key: A, status: Err(Cause::Denied) }),
            ("09030201 0102030405060708 0200000000000000", Fields::Fin { key: A, status: Err(Cause::Device) }),
            ("09030201 0102030405060708 0300000000000000", Fields::Fin { key: A, status: Err(Cause::Canceled) }),
            ("09030201 0102030405060708 1000000000000000", Fields::Cancel { key: A }),
            ("09030201 0102030405060708 1100000000000000", Fields::Matched { key: A }),
            ("09030201 0000000000000000 2000000000000000", Fields::Release(Step::Ask)),
            ("09030201 0100000000000000 2000000000000000", Fields::Release(Step::Agree)),
            ("09030201 0200000000000000 2000000000000000", Fields::Release(Step::Decline)),
            ("09030201 0000000000000000 2100000000000000", Fields::Closing),
            ("0a030201 0201000000000000 0403000000000000", Fields::Credit(grant(false))),
            ("4a030201 0201000000000000 0403000000000000", Fields::Credit(grant(true))),
            ("0b030201 0102030405060708 1112131415161718", Fields::Transport { key: A, value: B }),
            ("2c030201 0102030405060708 1112131415161718", Fields::Put { address: A, data: Some(B) }),
            ("0d030201 0102030405060708 0100000000000000", Fields::Applied { count: A, next: Err(Cause::Denied) }),
            ("0e030201 0000000000000000 0000000000000000", Fields::Get),
        ];
        for (bytes, fields) in frames {
            let frame = Frame::new(fields, 0x01_0203);
            assert_eq!(hex(frame), bytes, "{fields:?}");
            assert_eq!((frame.fields(), frame.payload_len()), (Some(fields), 0x01_0203));
        }
        let is_covered = |kind| frames.iter().any(|(_, fields)| Frame::new(*fields, 0).is(kind));
        assert!(Kind::ALL.into_iter().all(is_covered));
    }

    #[test]
    fn unknown_kinds_and_undefined_atomics_mean_nothing() {
        let bitwise_or_of_floats = 0x0608;
        for (descriptor, first) in [(0, 0), (15, 0), (5, 0xff), (5, bitwise_or_of_floats)] {
            assert_eq!(Frame { descriptor, words: [first, 0] }.fields(), None);
        }
    }
}
