//! The frames of a channel. Each transport adds its own way of delimiting them.

use smallvec::SmallVec;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::credit::Grant;
use weft_fabric::{Cause, Header, IOV_LIMIT, RmaIov, RmaIovs};

/// What a frame is for. `key` is the sender's number for a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    /// Tag, data; a whole message.
    Eager = 1,
    /// Tag, data; a request that begins a message.
    Rts,
    /// 0, data; a request to write.
    Write,
    /// 0, 0; a request to read.
    Read,
    /// Datatype | op << 8 | fetch << 16, data; a request with operands.
    Atomic,
    /// Key, offset; bytes.
    Data,
    /// Key, 0; the transport's description of where to fetch what was asked for.
    RemoteDescriptor,
    /// Key, end: send the bytes up to there.
    Cts,
    /// Key, status: the flow is over.
    Fin,
    /// Bytes granted, the window they belong to.
    Credit,
    /// For the transport's own use.
    Transport,
    /// Address, data; a key and the bytes of a small write.
    Put,
    /// Count, status: so many more puts succeeded, and unless the status is 0 the next failed.
    Applied,
}

const KINDS: [Kind; 13] = {
    use Kind::*;
    [
        Eager,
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
    ]
};

const TAGGED: u32 = 1 << 4;
const HAS_DATA: u32 = 1 << 5;
const CONGESTED: u32 = 1 << 6;
const LEN_SHIFT: u32 = 8;

/// The fixed part of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    /// The kind in bits 0-3, flags in bits 4-7, and the length of the payload above them.
    pub descriptor: u32,
    /// Two words whose meaning depends on the [`Kind`].
    pub words: [u64; 2],
}

impl Frame {
    /// A frame with `len` bytes of payload, which is less than 16 MiB.
    #[inline]
    pub fn new(kind: Kind, words: [u64; 2], len: usize) -> Self {
        Self { descriptor: kind as u32 | (len as u32) << LEN_SHIFT, words }
    }

    #[inline]
    pub(super) fn with_header(kind: Kind, Header { tag, data }: Header, len: usize) -> Self {
        let mut frame = Self::new(kind, [tag.unwrap_or(0), data.unwrap_or(0)], len);
        frame.descriptor |= tag.map_or(0, |_| TAGGED) | data.map_or(0, |_| HAS_DATA);
        frame
    }

    pub(super) fn credit(Grant { bytes, window, congested }: Grant) -> Self {
        let mut frame = Self::new(Kind::Credit, [bytes as u64, window as u64], 0);
        frame.descriptor |= if congested { CONGESTED } else { 0 };
        frame
    }

    pub(super) fn fin(key: u64, outcome: Result<(), Cause>) -> Self {
        Self::new(Kind::Fin, [key, status(outcome)], 0)
    }

    pub(super) fn applied(count: u64, next: Result<(), Cause>) -> Self {
        Self::new(Kind::Applied, [count, status(next)], 0)
    }

    pub(super) fn outcome(&self) -> Result<(), Cause> {
        match self.words[1] {
            0 => Ok(()),
            1 => Err(Cause::Denied),
            _ => Err(Cause::Device),
        }
    }

    /// Its kind, unless that is unknown.
    pub fn kind(&self) -> Option<Kind> {
        KINDS.get((self.descriptor as usize & 0xf).checked_sub(1)?).copied()
    }

    /// Whether it is of `kind`.
    #[inline]
    pub fn is(&self, kind: Kind) -> bool {
        self.descriptor & 0xf == kind as u32
    }

    /// The length of its payload.
    #[inline]
    pub fn payload_len(&self) -> usize {
        (self.descriptor >> LEN_SHIFT) as usize
    }

    /// The receiver's number for the flow that the frame names.
    pub fn key(&self) -> u64 {
        mirror(self.words[0])
    }

    /// Cuts a [`Kind::Data`] frame in two, after `len` bytes of its payload.
    pub fn split_at(&self, len: usize) -> (Self, Self) {
        let [key, offset] = self.words;
        let rest = [key, offset.saturating_add(len as u64)];
        (
            Self::new(Kind::Data, self.words, len),
            Self::new(Kind::Data, rest, self.payload_len() - len),
        )
    }

    #[inline]
    pub(super) fn header(&self) -> Header {
        let word = |flag, index: usize| (self.descriptor & flag != 0).then_some(self.words[index]);
        Header { tag: word(TAGGED, 0), data: word(HAS_DATA, 1) }
    }

    pub(super) fn grant(&self) -> Grant {
        let [bytes, window] = self.words.map(|word| word as usize);
        Grant { bytes, window, congested: self.descriptor & CONGESTED != 0 }
    }
}

fn status(outcome: Result<(), Cause>) -> u64 {
    match outcome {
        Ok(()) => 0,
        Err(Cause::Denied) => 1,
        Err(_) => 2,
    }
}

/// A flow's key is even at its initiator and odd at the other end, so the two never clash.
pub(super) fn mirror(key: u64) -> u64 {
    key ^ 1
}

/// When the initiator of a message wants to hear that it is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Receipt {
    /// Only if some bytes wait at the sender.
    IfHeld,
    OnDelivery,
    OnMatch,
}

/// What opens a flow. On the wire: the fixed fields, the RMA iovs, the remote descriptor, the first bytes.
#[derive(Debug)]
pub(super) struct Request<'a> {
    pub key: u64,
    pub len: usize,
    /// The bytes that are sent without being asked for.
    pub eager_len: usize,
    pub receipt: Receipt,
    pub rma_iovs: RmaIovs,
    pub remote: &'a [u8],
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Fixed {
    key: U64,
    len: U64,
    eager_len: U64,
    remote_len: zerocopy::little_endian::U16,
    rma_iov_count: u8,
    receipt: u8,
}

/// The longest remote descriptor that a transport may write.
pub const DESCRIPTOR_LIMIT: usize = 2048;

/// The most that a request adds to the bytes it carries.
pub const REQUEST_LIMIT: usize =
    size_of::<Fixed>() + IOV_LIMIT * size_of::<RmaIov>() + DESCRIPTOR_LIMIT;

impl<'a> Request<'a> {
    pub fn encode(&self) -> SmallVec<[u8; 192]> {
        let fixed = Fixed {
            key: self.key.into(),
            len: (self.len as u64).into(),
            eager_len: (self.eager_len as u64).into(),
            remote_len: (self.remote.len() as u16).into(),
            rma_iov_count: self.rma_iovs.len() as u8,
            receipt: self.receipt as u8,
        };
        let mut bytes = SmallVec::from_slice(fixed.as_bytes());
        bytes.extend_from_slice(self.rma_iovs.as_bytes());
        bytes.extend_from_slice(self.remote);
        bytes
    }

    /// The request, under the receiver's key, and the bytes that follow it.
    pub fn parse(payload: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (fixed, rest) = Fixed::read_from_prefix(payload).ok()?;
        let (rma_iovs, rest) =
            <[RmaIov]>::ref_from_prefix_with_elems(rest, fixed.rma_iov_count.into()).ok()?;
        let (remote, rest) = rest.split_at_checked(fixed.remote_len.get().into())?;
        let receipts = [Receipt::IfHeld, Receipt::OnDelivery, Receipt::OnMatch];
        let request = Self {
            key: mirror(fixed.key.get()),
            len: fixed.len.get().try_into().ok()?,
            eager_len: fixed.eager_len.get().try_into().ok()?,
            receipt: *receipts.get(usize::from(fixed.receipt))?,
            rma_iovs: RmaIovs::from_slice(rma_iovs),
            remote,
        };
        let within_limits = rma_iovs.len() <= IOV_LIMIT && remote.len() <= DESCRIPTOR_LIMIT;
        let consistent = request.key % 2 == 1 && request.eager_len <= request.len;
        (within_limits && consistent).then_some((request, rest))
    }
}
