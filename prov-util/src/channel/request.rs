//! The payload of the frames that open a flow.

use smallvec::SmallVec;
use weft_fabric::{IOV_LIMIT, RmaIov, RmaIovs};
use weft_os::RawBytes;
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::frame::{is_from_peer, mirror};

/// When the initiator of a message wants to hear that it is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Receipt {
    /// Only if some bytes wait at the sender.
    IfHeld,
    OnDelivery,
    OnMatch,
}

/// These share a byte with the receipt. Each RMA iov is an operation of its own, and has data.
const MERGED: u8 = 1 << 6;
const MERGED_DATA: u8 = 1 << 7;

/// What opens a flow. On the wire, the fixed fields are followed by the RMA iovs, the data of merged
/// writes, the remote descriptor and the first bytes.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Request<'a> {
    pub key: u64,
    pub len: usize,
    /// The bytes that are sent without being asked for.
    pub eager_len: usize,
    pub receipt: Receipt,
    pub rma_iovs: RmaIovs,
    /// If each RMA iov is a read or write of its own: the data of each, or of none.
    pub merged: Option<Vec<u64>>,
    pub remote: &'a [u8],
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Fixed {
    key: U64,
    len: U64,
    eager_len: U64,
    remote_len: U16,
    rma_iov_count: u8,
    receipt: u8,
}

/// The longest remote descriptor that a transport may write.
pub const DESCRIPTOR_LIMIT: usize = 2048;

/// The most that a request adds to the bytes it carries.
pub const REQUEST_LIMIT: usize =
    size_of::<Fixed>() + IOV_LIMIT * (size_of::<RmaIov>() + size_of::<U64>()) + DESCRIPTOR_LIMIT;

impl Fixed {
    fn data_count(&self) -> usize {
        if self.receipt & MERGED_DATA != 0 { self.rma_iov_count.into() } else { 0 }
    }
}

impl<'a> Request<'a> {
    pub fn encode(&self) -> SmallVec<[u8; 192]> {
        let merged = match self.merged.as_deref() {
            None => 0,
            Some([]) => MERGED,
            Some(_) => MERGED | MERGED_DATA,
        };
        let fixed = Fixed {
            key: self.key.into(),
            len: (self.len as u64).into(),
            eager_len: (self.eager_len as u64).into(),
            remote_len: (self.remote.len() as u16).into(),
            rma_iov_count: self.rma_iovs.len() as u8,
            receipt: self.receipt as u8 | merged,
        };
        let mut bytes = SmallVec::from_slice(fixed.as_bytes());
        bytes.extend_from_slice(self.rma_iovs.as_bytes());
        for data in self.merged.iter().flatten() {
            bytes.extend_from_slice(&data.to_le_bytes());
        }
        bytes.extend_from_slice(self.remote);
        bytes
    }

    /// How long the request at the start of `payload` says that it is.
    pub fn encoded_len(payload: RawBytes) -> usize {
        let mut fixed = Fixed::new_zeroed();
        payload.copy_to_slice(fixed.as_mut_bytes());
        let rma_iovs = usize::from(fixed.rma_iov_count) * size_of::<RmaIov>();
        let data = fixed.data_count() * size_of::<U64>();
        size_of::<Fixed>() + rma_iovs + data + usize::from(fixed.remote_len.get())
    }

    /// The request, under the receiver's key, and the bytes that follow it.
    pub fn parse(payload: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (fixed, rest) = Fixed::read_from_prefix(payload).ok()?;
        let (rma_iovs, rest) =
            <[RmaIov]>::ref_from_prefix_with_elems(rest, fixed.rma_iov_count.into()).ok()?;
        let (data, rest) = <[U64]>::ref_from_prefix_with_elems(rest, fixed.data_count()).ok()?;
        let (remote, rest) = rest.split_at_checked(fixed.remote_len.get().into())?;
        let receipts = [Receipt::IfHeld, Receipt::OnDelivery, Receipt::OnMatch];
        let request = Self {
            key: mirror(fixed.key.get()),
            len: fixed.len.get().try_into().ok()?,
            eager_len: fixed.eager_len.get().try_into().ok()?,
            receipt: *receipts.get(usize::from(fixed.receipt & !(MERGED | MERGED_DATA)))?,
            rma_iovs: RmaIovs::from_slice(rma_iovs),
            merged: (fixed.receipt & MERGED != 0)
                .then(|| data.iter().map(|data| data.get()).collect()),
            remote,
        };
        let within_limits = rma_iovs.len() <= IOV_LIMIT && remote.len() <= DESCRIPTOR_LIMIT;
        let consistent = is_from_peer(request.key) && request.eager_len <= request.len;
        (within_limits && consistent).then_some((request, rest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[rustfmt::skip]
    const BYTES: [u8; 54] = [
        2, 1, 0, 0, 0, 0, 0, 0, // key
        4, 3, 0, 0, 0, 0, 0, 0, // length
        5, 0, 0, 0, 0, 0, 0, 0, // eager length
        2, 0, 1, 2, // remote descriptor length, RMA iov count, receipt
        7, 6, 0, 0, 0, 0, 0, 0, 4, 3, 0, 0, 0, 0, 0, 0, 9, 8, 0, 0, 0, 0, 0, 0, // RMA iov
        0xaa, 0xbb, // remote descriptor
    ];

    #[test]
    fn merged_writes_have_their_data_before_the_remote_descriptor() {
        let mut bytes = [&BYTES[..52], &[9, 0, 0, 0, 0, 0, 0, 0], &BYTES[52..]].concat();
        bytes[27] |= 0xc0;
        let (request, _) = Request::parse(&bytes).unwrap();
        assert_eq!(
            (request.merged.as_deref(), request.remote),
            (Some(&[9][..]), &[0xaa, 0xbb][..])
        );
        assert_eq!(Request { key: 0x0102, ..request }.encode()[..], bytes);
        assert_eq!(Request::encoded_len(bytes[..].into()), bytes.len());
    }

    #[test]
    fn a_request_has_its_documented_bytes() {
        let request = Request {
            key: 0x0102,
            len: 0x0304,
            eager_len: 5,
            receipt: Receipt::OnMatch,
            rma_iovs: [RmaIov::new(0x0607, 0x0304, 0x0809)].into(),
            merged: None,
            remote: &[0xaa, 0xbb],
        };
        assert_eq!(request.encode()[..], BYTES);
        let payload = [&BYTES[..], b"first"].concat();
        assert_eq!(
            Request::parse(&payload),
            Some((Request { key: 0x0103, ..request }, &b"first"[..]))
        );
    }

    #[test]
    fn a_short_or_inconsistent_request_is_refused() {
        assert!((0..BYTES.len()).all(|len| Request::parse(&BYTES[..len]).is_none()));
        let (odd_key, eager_beyond_end, too_many_iovs, unknown_receipt) =
            ((0, 3), (17, 4), (26, IOV_LIMIT as u8 + 1), (27, 3));
        let long_remote = (25, 9);
        for (offset, byte) in
            [odd_key, eager_beyond_end, long_remote, too_many_iovs, unknown_receipt]
        {
            let mut payload = [&BYTES[..], &[0; 4096]].concat();
            payload[offset] = byte;
            assert_eq!(Request::parse(&payload), None, "with byte {offset} changed");
        }
    }
}
