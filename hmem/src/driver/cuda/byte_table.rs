//! Every byte value, in host memory that the driver cannot read with the CPU.
//!
//! One byte cannot be copied as rows. But a batch of two or more copies from such memory goes to
//! a copy engine, so a byte is uploaded by copying its entry in this table, twice.

use super::call::cu;
use super::vmm::{self, Access, GRANULE, Location, Physical};
use crate::driver::interface::ByteTable;
use crate::error::{Result, log_failure};

/// A table for the current device. The GPU finds a value at that offset in the closed mapping.
pub fn create() -> Result<ByteTable> {
    let mut device = 0;
    // SAFETY: the output is a local.
    unsafe { cu!(cuCtxGetDevice(&mut device)) }?;
    let (gpu, node) = (Location::device(device as u32), Location::FIRST_NODE);
    let memory = [Physical::create(GRANULE, node, 0)?];
    let open = vmm::map(&memory, GRANULE, &[gpu, node].map(Access::read_write))?;
    let closed = vmm::map(&memory, GRANULE, &[Access::read_write(gpu)])
        // SAFETY: nobody else has seen the mapping.
        .inspect_err(|_| log_failure(unsafe { vmm::unmap(open, GRANULE) }))?;
    let values: [u8; 256] = std::array::from_fn(|value| value as u8);
    // SAFETY: the CPU was just given access to this mapping.
    unsafe { (open.start as *mut [u8; 256]).write_volatile(values) };
    Ok(ByteTable { open, closed })
}

/// # Safety
/// Nothing uses the table any more.
pub unsafe fn destroy(table: &ByteTable) {
    for mapping in [table.open, table.closed] {
        // SAFETY: the caller's promise.
        log_failure(unsafe { vmm::unmap(mapping, GRANULE) });
    }
}
