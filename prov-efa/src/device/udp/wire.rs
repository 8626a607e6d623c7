//! The layout of a datagram.

use weft_fabric::Cause;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub const VERSION: u8 = 1;

/// The most sequence numbers that may be unacknowledged.
pub const SPAN: usize = 1024;

/// In [`Header::flags`]: the sender waits for an acknowledgement.
pub const ACK_REQUEST: u8 = 1;
/// In [`Header::flags`]: the sender has turned datagrams away for lack of room.
pub const NOT_READY: u8 = 1 << 1;

macro_rules! layouts {
    ($($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
        #[repr(C)]
        pub struct $name { $($(#[$field_doc])* pub $field: $type,)* }
    )*};
}

layouts! {
    /// What every datagram starts with.
    Header {
        version: u8,
        kind: u8,
        flags: u8,
        unused: u8,
        /// The receiver's number for the link, and the secret that it gave out for it.
        link: U32,
        secret: U64,
        sequence: U32,
        /// Counts transmissions, so a datagram that is sent again has a new one.
        stamp: U32,
        /// Every sequence number before this has arrived.
        ack: U32,
        /// The latest stamp that has arrived.
        echo: U32,
    }

    /// Precedes a piece of a packet that is too long for the path.
    Fragment {
        offset: U16,
        total: U16,
        /// How many fragments follow.
        following: U16,
    }

    /// The reader's name for a read.
    ReadId {
        slot: U32,
        flow_id: U32,
    }

    /// Asks for bytes of an exposed buffer.
    ReadRequest {
        id: ReadId,
        key: U64,
        offset: U64,
        len: U64,
    }

    /// Precedes bytes that were asked for. The offset counts from the first of those.
    ReadData {
        id: ReadId,
        offset: U64,
    }

    /// What a peer needs to know to reach a link. It travels over TCP.
    Introduction {
        magic: [u8; 3],
        version: u8,
        link: U32,
        secret: U64,
        /// Unspecified if the socket takes any of the host's addresses.
        ip: [u8; 16],
        port: U16,
        /// The longest datagram, and how many bytes the socket holds.
        datagram: U16,
        room: U32,
    }
}

pub const MAGIC: [u8; 3] = *b"udp";

/// What follows the header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    /// A bit for each sequence number from [`Header::ack`] on. It has none itself.
    Ack,
    Packet,
    Fragment,
    ReadRequest,
    ReadData,
    ReadRefusal,
    /// Nothing. It stands in for a datagram that has been withdrawn.
    Void,
}

/// A datagram's content, checked against its length.
#[derive(Clone, Copy, Debug)]
pub enum Content<'a> {
    Ack(&'a [u8]),
    Packet,
    Fragment(Fragment, &'a [u8]),
    ReadRequest(ReadRequest),
    ReadData(ReadData, &'a [u8]),
    ReadRefusal(ReadId),
    Void,
}

impl Header {
    pub const LEN: usize = size_of::<Self>();

    /// The header of `datagram`, and the rest.
    #[inline]
    pub fn split(datagram: &[u8]) -> Option<(Self, &[u8])> {
        Self::read_from_prefix(datagram).ok().filter(|(header, _)| header.version == VERSION)
    }

    #[inline]
    pub fn content<'a>(&self, rest: &'a [u8]) -> Result<Content<'a>, Cause> {
        let is = |kind| self.kind == kind as u8;
        let content = if is(Kind::Packet) {
            Some(Content::Packet)
        } else if is(Kind::Ack) {
            (rest.len() <= SPAN / 8).then_some(Content::Ack(rest))
        } else if is(Kind::ReadData) {
            ReadData::read_from_prefix(rest)
                .ok()
                .map(|(data, bytes)| Content::ReadData(data, bytes))
        } else if is(Kind::Fragment) {
            let fits = |(fragment, bytes): &(Fragment, &[u8])| {
                usize::from(fragment.offset.get()) + bytes.len() <= fragment.total.get().into()
            };
            let parsed = Fragment::read_from_prefix(rest).ok().filter(fits);
            parsed.map(|(fragment, bytes)| Content::Fragment(fragment, bytes))
        } else if is(Kind::ReadRequest) {
            ReadRequest::read_from_bytes(rest).ok().map(Content::ReadRequest)
        } else if is(Kind::ReadRefusal) {
            ReadId::read_from_bytes(rest).ok().map(Content::ReadRefusal)
        } else {
            is(Kind::Void).then_some(Content::Void)
        };
        content.ok_or(Cause::Protocol)
    }
}

/// Whether the counter `a` is later than `b`, though both wrap.
#[inline]
pub fn is_after(a: u32, b: u32) -> bool {
    a.wrapping_sub(b).cast_signed() > 0
}
