//! Virtual memory management: physical allocations, and where they are mapped.

use cudarc::driver::sys;

use super::call::cu;
use crate::error::{Result, log_failure};
use crate::range::AddrRange;

/// Allocations are made and mapped in multiples of this.
pub const GRANULE: usize = 2 << 20;

pub const POSIX_DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// A `CUmemLocation`. Newer drivers report kinds that cudarc's enum cannot hold.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Location {
    pub kind: u32,
    pub id: u32,
}

impl Location {
    pub const DEVICE: u32 = 1;
    pub const HOST: u32 = 2;
    pub const HOST_NUMA: u32 = 3;
    pub const HOST_NUMA_CURRENT: u32 = 4;

    pub const FIRST_NODE: Location = Location { kind: Location::HOST_NUMA, id: 0 };

    pub fn device(id: u32) -> Location {
        Location { kind: Location::DEVICE, id }
    }

    pub fn is_host(self) -> bool {
        matches!(self.kind, Location::HOST | Location::HOST_NUMA | Location::HOST_NUMA_CURRENT)
    }
}

/// A `CUmemAccessDesc`.
#[repr(C)]
pub struct Access {
    location: Location,
    flags: u32,
}

impl Access {
    pub const READ_WRITE: u32 = 3;

    pub fn read_write(location: Location) -> Access {
        Access { location, flags: Access::READ_WRITE }
    }
}

/// A `CUmemAllocationProp`.
#[repr(C)]
#[derive(Default)]
pub struct Properties {
    pub kind: u32,
    pub handle_types: u32,
    pub location: Location,
    pub win32: usize,
    pub flags: [u8; 8],
}

const _: () = {
    assert!(size_of::<Location>() == size_of::<sys::CUmemLocation>());
    assert!(size_of::<Access>() == size_of::<sys::CUmemAccessDesc>());
    assert!(size_of::<Properties>() == size_of::<sys::CUmemAllocationProp>());
};

/// One reference to a physical allocation. If it leaked, the memory could never be freed.
pub struct Physical(pub sys::CUmemGenericAllocationHandle);

impl Physical {
    pub fn create(len: usize, location: Location, handle_types: u32) -> Result<Physical> {
        let kind = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED as u32;
        let properties = Properties { kind, handle_types, location, ..Properties::default() };
        let mut handle = 0;
        // SAFETY: the output is a local, and `Properties` has the C layout.
        unsafe { cu!(cuMemCreate(&mut handle, len, (&raw const properties).cast(), 0)) }?;
        Ok(Physical(handle))
    }

    /// The allocation mapped at `address`; an error if that is not VMM memory.
    pub fn under(address: usize) -> Result<Physical> {
        let mut handle = 0;
        // SAFETY: the output is a local, and the driver only looks the address up.
        unsafe { cu!(cuMemRetainAllocationHandle(&mut handle, address as _)) }?;
        Ok(Physical(handle))
    }

    pub fn properties(&self) -> Result<Properties> {
        let mut properties = Properties::default();
        let output = (&raw mut properties).cast();
        // SAFETY: the handle is live and the output has the C layout.
        unsafe { cu!(cuMemGetAllocationPropertiesFromHandle(output, self.0)) }.map(|()| properties)
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        // SAFETY: this is the one release of this reference.
        log_failure(unsafe { cu!(cuMemRelease(self.0)) });
    }
}

/// Maps `pieces`, each `piece_len` long, one after another at a new address.
pub fn map(pieces: &[Physical], piece_len: usize, access: &[Access]) -> Result<AddrRange> {
    let (len, mut base) = (pieces.len() * piece_len, 0);
    // SAFETY: the output is a local.
    unsafe { cu!(cuMemAddressReserve(&mut base, len, 0, 0, 0)) }?;
    let mut mapped = 0;
    let result = pieces.iter().try_for_each(|piece| {
        // SAFETY: the range is ours and still empty.
        unsafe { cu!(cuMemMap(base + mapped as u64, piece_len, 0, piece.0, 0)) }?;
        mapped += piece_len;
        Ok(())
    });
    let result = result.and_then(|()| {
        // SAFETY: the range is ours, and `Access` has the C layout.
        unsafe { cu!(cuMemSetAccess(base, len, access.as_ptr().cast(), access.len())) }
    });
    let range = AddrRange::new(base as usize, len);
    // SAFETY: nobody else has seen the range.
    result.map(|()| range).inspect_err(|_| log_failure(unsafe { unmap(range, mapped) }))
}

/// Unmaps the first `mapped` bytes of `reserved`, and gives all its addresses back.
///
/// # Safety
/// Nothing uses the range any more.
pub unsafe fn unmap(reserved: AddrRange, mapped: usize) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        if mapped > 0 {
            log_failure(cu!(cuMemUnmap(reserved.start as u64, mapped)));
        }
        cu!(cuMemAddressFree(reserved.start as u64, reserved.len))
    }
}
