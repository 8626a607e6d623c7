//! What the C functions return, and which devices there are.

pub const DEVICES: u32 = 2;

/// An error is the code that the C function returns. CUDA and HIP agree on those used here.
pub type Result<T = ()> = std::result::Result<T, i32>;
pub const INVALID_VALUE: i32 = 1;
pub const OUT_OF_MEMORY: i32 = 2;
pub const NOT_INITIALIZED: i32 = 3;
pub const INVALID_CONTEXT: i32 = 201;
pub const INVALID_HANDLE: i32 = 400;
pub const NOT_READY: i32 = 600;
pub const CAPTURE_UNSUPPORTED: i32 = 900;
pub const CAPTURE_INVALIDATED: i32 = 901;
pub const UNKNOWN: i32 = 999;

/// Fails with "invalid value" unless `condition` holds.
pub fn require(condition: bool) -> Result {
    if condition { Ok(()) } else { Err(INVALID_VALUE) }
}

/// The UUID of a device, the same in every process.
pub fn uuid(device: u32) -> Result<[u8; 16]> {
    require(device < DEVICES).map(|()| [device as u8 + 1; 16])
}

/// Writes the PCI address of a device, in capitals as the drivers do.
pub fn write_pci_address(output: &mut [u8; 13], len: i32, device: u32) -> Result {
    require(device < DEVICES && len >= 13)?;
    output.copy_from_slice(format!("0000:{:02X}:00.0\0", 0x1a + 0x80 * device).as_bytes());
    Ok(())
}
