//! Every byte value, in host memory that the driver cannot read with the CPU.
//!
//! One byte cannot be copied as rows. But a batch of two or more copies from such memory goes to
//! a copy engine, so a byte is uploaded by copying its entry in this table, twice.

use super::vmm::{self, Access, GRANULE, Location, Physical};
use crate::Result;
use crate::error::log_failure;
use crate::range::AddrRange;

/// A mapping of the table's memory.
#[derive(Debug)]
struct View(AddrRange);

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: a table is dropped with its stream, which has been waited for.
        log_failure(unsafe { vmm::unmap(self.0, self.0.len) });
    }
}

#[derive(Debug)]
pub struct ByteTable {
    _open: View,
    closed: View,
}

impl ByteTable {
    /// A table for the current device.
    pub fn new() -> Result<ByteTable> {
        let mut device = 0;
        // SAFETY: the output is a local.
        unsafe { cu!(cuCtxGetDevice(&mut device)) }?;
        let (gpu, node) = (Location::device(device as u32), Location::FIRST_NODE);
        let memory = [Physical::create(GRANULE, node, 0)?];
        let open = View(vmm::map(&memory, GRANULE, &[gpu, node].map(Access::read_write))?);
        let closed = View(vmm::map(&memory, GRANULE, &[Access::read_write(gpu)])?);
        let values: [u8; 256] = std::array::from_fn(|value| value as u8);
        // SAFETY: the CPU was just given access to this mapping.
        unsafe { (open.0.start as *mut [u8; 256]).write_volatile(values) };
        Ok(ByteTable { _open: open, closed })
    }

    /// Where the GPU finds `value`.
    pub fn address_of(&self, value: u8) -> usize {
        self.closed.0.start + usize::from(value)
    }
}
