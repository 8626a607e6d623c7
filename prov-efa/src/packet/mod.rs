//! The packets of EFA RDM version 4, as checked values.
//!
//! A parsed packet agrees with itself: its payload lies within its message, and its ranges add up
//! to its length. Whether it agrees with what came before is for the protocol to say.

mod encode;
mod parse;
#[cfg(test)]
mod tests;

use weft_fabric::atomic::{ATOMIC_LIMIT, Atomic};
use weft_fabric::{Access, RemoteRegion, RmaIovs};
use weft_prov_util::credit::Grant;

use crate::address::RawAddress;

const VERSION: u8 = 4;

/// The most RMA iovs in a packet, which is all that libfabric's provider has room for.
pub const RMA_IOV_LIMIT: usize = 4;

/// The most bytes that precede a payload, including a runt-read's list of sources.
pub const LONGEST_HEADER: usize = 192;

/// The bytes that precede the payload of a [`Body::Data`] or a [`Body::ReadResponse`], at most.
pub const DATA_HEADER: usize = 32;

/// The longest packet that cannot be split: an atomic with its compare values.
pub const LONGEST_ATOMIC: usize = LONGEST_HEADER + 2 * ATOMIC_LIMIT;

/// The first byte of a packet. For a message, the next number is its tagged form.
mod kind {
    pub const CTS: u8 = 3;
    pub const CTS_DATA: u8 = 4;
    pub const READ_RESPONSE: u8 = 5;
    pub const END_OF_READ: u8 = 7;
    pub const ATOMIC_RESPONSE: u8 = 8;
    pub const HANDSHAKE: u8 = 9;
    pub const RECEIPT: u8 = 10;
    pub const READ_NACK: u8 = 11;
    pub const PEER_ERROR: u8 = 12;
    /// These six go only between peers with [`Features::WEFT`](super::Features::WEFT).
    pub const ACCESSED: u8 = 58;
    pub const KEY_REQUEST: u8 = 59;
    pub const KEY_RESPONSE: u8 = 60;
    pub const MATCHED: u8 = 61;
    pub const CANCEL: u8 = 62;
    pub const CREDIT: u8 = 63;

    /// From here on, packets open an operation.
    pub const FIRST_REQUEST: u8 = 64;
    pub const EAGER: u8 = 64;
    pub const MEDIUM: u8 = 66;
    pub const LONG_CTS: u8 = 68;
    pub const EAGER_WRITE: u8 = 70;
    pub const LONG_CTS_WRITE: u8 = 71;
    pub const SHORT_READ: u8 = 72;
    pub const LONG_CTS_READ: u8 = 73;
    pub const WRITE_ATOMIC: u8 = 74;
    pub const FETCH_ATOMIC: u8 = 75;
    pub const COMPARE_ATOMIC: u8 = 76;
    pub const LONG_READ: u8 = 128;
    pub const LONG_READ_WRITE: u8 = 130;
    pub const DC_EAGER: u8 = 133;
    pub const DC_MEDIUM: u8 = 135;
    pub const DC_LONG_CTS: u8 = 137;
    pub const DC_EAGER_WRITE: u8 = 139;
    pub const DC_LONG_CTS_WRITE: u8 = 140;
    pub const DC_WRITE_ATOMIC: u8 = 141;
    pub const RUNT_READ: u8 = 145;
    pub const TAGGED_RUNT_READ: u8 = 146;
}

/// The flags of the base header. Their meaning depends on the kind.
mod flag {
    pub const CONNID: u16 = 0x8000;

    pub const RAW_ADDRESS: u16 = 0x1;
    pub const CQ_DATA: u16 = 0x2;
    pub const MESSAGE: u16 = 0x4;
    pub const TAGGED: u16 = 0x8;
    pub const ATOMIC: u16 = 0x20;
    pub const AFTER_NACK: u16 = 0x2000;
    /// Only between peers with [`Features::WEFT`](super::Features::WEFT).
    pub const RECEIPT_WHEN_HELD: u16 = 0x4000;

    pub const CTS_OF_READ: u16 = 0x80;

    pub const HOST_ID: u16 = 0x1;
    pub const DEVICE_VERSION: u16 = 0x2;
    pub const SECOND_QP: u16 = 0x4;
    pub const PEER_TO_PEER: u16 = 0x8;

    pub const TAKES_OFFSETS: u16 = 0x1;
    pub const MAY_KEEP: u16 = 0x2;

    pub const WAS_WRITE: u16 = 0x1;
}

bitflags::bitflags! {
    /// The first feature word of a handshake.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Features: u64 {
        /// Its card reads, and the keys of its regions are the card's. Weft's are not, so it offers [`Self::READS_SOURCES`] instead.
        const RDMA_READ = 1;
        const DELIVERY_COMPLETE = 1 << 1;
        /// It wants the raw address in every request.
        const CONSTANT_HEADER = 1 << 2;
        const CONNID = 1 << 3;
        const RUNT = 1 << 4;
        /// Its card writes, and the keys of its regions are the card's.
        const RDMA_WRITE = 1 << 5;
        const READ_NACK = 1 << 6;
        const PEER_ERROR = 1 << 9;
        /// It reads the sources that a long-read or runt-read request lists.
        const READS_SOURCES = 1 << 62;
        /// Version 2 of Weft's extensions: credits, refusals, and receipts before a match. Version 1
        /// had bit 63, so the two speak the plain protocol to each other.
        const WEFT = 1 << 61;
    }
}

/// One datagram.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packet<'a> {
    pub from: Sender,
    pub body: Body,
    pub payload: &'a [u8],
}

/// What a packet says of its sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sender {
    Unnamed,
    Connid(u32),
    /// In anything but a request, only the connection id is sent.
    Address(RawAddress),
}

impl Sender {
    pub fn connid(self) -> Option<u32> {
        match self {
            Self::Unnamed => None,
            Self::Connid(connid) | Self::Address(RawAddress { connid, .. }) => Some(connid),
        }
    }
}

/// A `send_id` is chosen by the end that has the bytes, and a `recv_id` by the end that wants them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Body {
    Message(Message),
    /// The form is never medium or runt-read.
    Write {
        rma_iovs: RmaIovs,
        data: Option<u64>,
        form: Form,
    },
    /// A `short` read is answered by one packet.
    Read {
        rma_iovs: RmaIovs,
        recv_id: u32,
        window: u32,
        short: bool,
    },
    /// `reply_to` is for the old values or, unless it fetches, for a receipt.
    Atomic {
        msg_id: u32,
        rma_iovs: RmaIovs,
        data: Option<u64>,
        atomic: Atomic,
        reply_to: Option<u32>,
    },
    /// Clear to send `window` more bytes.
    Cts {
        send_id: u32,
        recv_id: u32,
        window: usize,
        of_read: bool,
    },
    Data {
        recv_id: u32,
        offset: usize,
    },
    ReadResponse {
        send_id: u32,
        recv_id: u32,
    },
    AtomicResponse {
        recv_id: u32,
    },
    EndOfRead {
        send_id: u32,
        recv_id: u32,
    },
    ReadNack {
        send_id: u32,
        recv_id: u32,
    },
    Receipt {
        send_id: u32,
        msg_id: u32,
    },
    /// The recipient's own `id` has failed with a libfabric error number.
    PeerError {
        id: u32,
        errno: u32,
    },
    Handshake {
        features: Features,
        device_version: u32,
    },
    Credit(Grant),
    /// Drop the message with the id `of`, unless it has been matched. If it `is_final`, the source
    /// has gone. It has a message id of its own, so that it cannot overtake that message.
    Cancel {
        msg_id: u32,
        of: u32,
        is_final: bool,
    },
    /// The message has been matched, and cannot be cancelled.
    Matched {
        send_id: u32,
    },
    /// Asks how a card can reach the region with `key`.
    KeyRequest {
        key: u64,
    },
    /// A region without access is a refusal. Unless the asker `may_keep` it, the answer is only for
    /// the operations that wait for it.
    KeyResponse {
        key: u64,
        region: RemoteRegion,
        may_keep: bool,
    },
    /// The sender's card has read or written these ranges, which is to be reported and receipted.
    Accessed {
        send_id: u32,
        access: Access,
        rma_iovs: RmaIovs,
        /// That of the region, whose key may be another's by now.
        serial: u64,
        data: Option<u64>,
    },
}

/// A request to receive a message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub msg_id: u32,
    pub header: weft_fabric::Header,
    pub form: Form,
    /// The receipt or the end-of-read packet, if there is one, need not wait for a receive.
    pub receipt_when_held: bool,
    /// It goes on with a message whose read was declined.
    pub after_nack: bool,
}

/// How the bytes of a message or a write travel. A `receipt` holds the `send_id` to quote in one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Form {
    /// All in this packet.
    Eager { receipt: Option<u32> },
    /// In packets like this one, without a CTS.
    Medium { len: usize, offset: usize, receipt: Option<u32> },
    /// The first in this packet, and the rest as the receiver allows.
    LongCts { len: usize, send_id: u32, receipt: bool },
    /// The receiver reads them.
    LongRead { len: usize, send_id: u32, sources: RmaIovs },
    /// The first `runt` as for medium, and the receiver reads the rest.
    RuntRead { len: usize, send_id: u32, sources: RmaIovs, offset: usize, runt: usize },
}

impl Form {
    /// The length of the whole, given that of this packet's payload.
    pub fn len(&self, payload: usize) -> usize {
        match *self {
            Self::Eager { .. } => payload,
            Self::Medium { len, .. }
            | Self::LongCts { len, .. }
            | Self::LongRead { len, .. }
            | Self::RuntRead { len, .. } => len,
        }
    }

    /// How many bytes come without a CTS.
    pub fn eager_len(&self, payload: usize) -> usize {
        match *self {
            Self::Eager { .. } | Self::LongCts { .. } => payload,
            Self::Medium { len, .. } => len,
            Self::LongRead { .. } => 0,
            Self::RuntRead { runt, .. } => runt,
        }
    }

    /// Where this packet's payload goes, if the message may have several such packets.
    pub fn segment(&self) -> Option<usize> {
        match *self {
            Self::Medium { offset, .. } | Self::RuntRead { offset, .. } => Some(offset),
            _ => None,
        }
    }
}
