//! The descriptors by which buffers say what memory they are.

use std::ffi::c_void;
use std::sync::Arc;

use weft_fabric::Error;
use weft_fabric::hmem::Registration;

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
}

impl Descriptor {
    pub fn new(devices: Vec<Arc<Registration>>) -> Box<Self> {
        let mut descriptor = Box::new(Self { itself: std::ptr::null(), devices });
        descriptor.itself = &raw const *descriptor;
        descriptor
    }

    pub fn as_ptr(&self) -> *mut c_void {
        self.itself.cast_mut().cast()
    }

    /// Whether the CPU may simply copy all that it describes.
    #[inline(always)]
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
