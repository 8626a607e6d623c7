//! The descriptors by which buffers say what memory they are.

use std::ffi::c_void;
use std::sync::Arc;

use weft_fabric::Error;
use weft_fabric::hmem::Registration;
use weft_fabric::pinning::Pinnable;

use crate::boundary::Result;

pub const NEEDS_HMEM: &str =
    "the buffer is GPU memory, but the program did not ask for FI_HMEM in fi_getinfo";

/// What `fi_mr_desc` points to.
#[repr(C)]
pub struct Descriptor {
    /// Points here, since Open MPI's matched receive passes a descriptor for an array of them.
    itself: *const Self,
    /// Those of the segments that the CPU may not simply copy.
    devices: Vec<Arc<Registration>>,
    /// Those of the segments that a card may pin.
    pub pinnables: Vec<Arc<Pinnable>>,
    /// Whether it has neither, and so adds nothing to a buffer's address.
    pub is_plain: bool,
}

impl Descriptor {
    pub fn new(devices: Vec<Arc<Registration>>, pinnables: Vec<Arc<Pinnable>>) -> Box<Self> {
        let is_plain = devices.is_empty() && pinnables.is_empty();
        let mut descriptor =
            Box::new(Self { itself: std::ptr::null(), devices, pinnables, is_plain });
        descriptor.itself = &raw const *descriptor;
        descriptor
    }

    pub fn as_ptr(&self) -> *mut c_void {
        self.itself.cast_mut().cast()
    }

    /// Whether the CPU may simply copy all that it describes.
    pub fn is_host(&self) -> bool {
        self.devices.is_empty()
    }

    /// What the memory at `address` is, according to a descriptor. `None` for host memory.
    ///
    /// # Safety
    ///
    /// `descriptor` must be null or that of an open registration.
    pub unsafe fn device_of(
        descriptor: *const c_void,
        address: usize,
        len: usize,
        is_required: bool,
    ) -> Result<Option<Arc<Registration>>> {
        // SAFETY: the caller vouches for it.
        let devices = unsafe { descriptor.cast::<Self>().as_ref() }.map(|known| &known.devices[..]);
        match devices {
            _ if len == 0 => Ok(None),
            None if is_required => Ok(None),
            Some([]) => Ok(None),
            _ => match devices.into_iter().flatten().find(|device| device.covers(address, len)) {
                Some(device) => Ok(Some(device.clone())),
                None => Ok(Registration::detect(address, len).map_err(Error::from)?.map(Arc::new)),
            },
        }
    }
}
