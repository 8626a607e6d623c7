//! The remote memory of a read, write or atomic.

use smallvec::SmallVec;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

bitflags::bitflags! {
    /// What peers may do to a region.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Access: u8 {
        /// Read it.
        const READ = 1;
        /// Write it.
        const WRITE = 1 << 1;
    }
}

/// A range in a peer's region.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned,
)]
#[repr(C)]
pub struct RmaIov {
    /// An offset into the region or a virtual address, whichever the target's domain uses.
    pub address: U64,
    /// The length in bytes.
    pub len: U64,
    /// The region's key.
    pub key: U64,
}

impl RmaIov {
    /// `len` bytes at `address` of the region with `key`.
    pub fn new(address: u64, len: usize, key: u64) -> Self {
        Self { address: address.into(), len: (len as u64).into(), key: key.into() }
    }

    /// The length of all `rma_iovs` together, unless it overflows.
    pub fn total(rma_iovs: &[Self]) -> Option<usize> {
        rma_iovs
            .iter()
            .try_fold(0usize, |sum, rma_iov| sum.checked_add(rma_iov.len.get().try_into().ok()?))
    }
}

/// The ranges that one operation touches.
pub type RmaIovs = SmallVec<[RmaIov; 1]>;
