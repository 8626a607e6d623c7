//! The remote descriptor of a GPU buffer.

use weft_fabric::hmem::GpuUuid;
use weft_fabric::transport::Extent;
use weft_prov_util::channel::{DESCRIPTOR_LIMIT, RemoteDescriptor};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::control::GPU;

/// Follows `GPU` if the buffer might be exported.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Fixed {
    gpu: GpuUuid,
    in_batch: U32,
    invalidations: U32,
}

/// An allocation's id, an offset in it and a length.
type WireExtent = [U64; 3];

/// What the source says about a buffer that it might export.
pub struct Offer<'a> {
    /// The GPU that holds the start of it.
    pub gpu: GpuUuid,
    /// Whether it is one of many that the source offers together.
    pub in_batch: bool,
    /// The extents hold for as long as the source's count of invalidations is this.
    pub invalidations: u32,
    extents: &'a [WireExtent],
}

impl<'a> Offer<'a> {
    /// The descriptor of a GPU buffer that has to be staged.
    pub fn of_staging() -> RemoteDescriptor {
        RemoteDescriptor::from_slice(GPU.as_bytes())
    }

    /// An offer without extents, and with room for one for each of this many `pieces`.
    pub fn encode(
        gpu: GpuUuid,
        in_batch: bool,
        invalidations: u32,
        pieces: usize,
    ) -> RemoteDescriptor {
        let fixed = Fixed {
            gpu,
            in_batch: u32::from(in_batch).into(),
            invalidations: invalidations.into(),
        };
        let mut descriptor = Self::of_staging();
        descriptor.reserve(size_of::<Fixed>() + pieces * size_of::<WireExtent>());
        descriptor.extend_from_slice(fixed.as_bytes());
        descriptor
    }

    /// Adds the next extent of the buffer to an offer. False if there is no room for it.
    pub fn append(descriptor: &mut RemoteDescriptor, extent: Extent) -> bool {
        let wire: WireExtent =
            [extent.allocation, extent.offset as u64, extent.len as u64].map(U64::new);
        let has_room = descriptor.len() + size_of::<WireExtent>() <= DESCRIPTOR_LIMIT;
        if has_room {
            descriptor.extend_from_slice(wire.as_bytes());
        }
        has_room
    }

    /// Takes all the extents out again.
    pub fn clear_extents(descriptor: &mut RemoteDescriptor) {
        descriptor.truncate(size_of_val(&GPU) + size_of::<Fixed>());
    }

    pub fn parse(descriptor: &'a [u8]) -> Option<Self> {
        let (fixed, rest) =
            Fixed::ref_from_prefix(descriptor.strip_prefix(GPU.as_bytes())?).ok()?;
        Some(Self {
            gpu: fixed.gpu,
            in_batch: fixed.in_batch != 0,
            invalidations: fixed.invalidations.get(),
            extents: <[WireExtent]>::ref_from_bytes(rest).ok()?,
        })
    }

    /// Where all of the buffer lies, if that is in allocations that the sink was given before.
    pub fn extents(&self) -> impl ExactSizeIterator<Item = Extent> {
        self.extents.iter().map(|[allocation, offset, len]| Extent {
            allocation: allocation.get(),
            offset: offset.get() as usize,
            len: len.get() as usize,
        })
    }
}
