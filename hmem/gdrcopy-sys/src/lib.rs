//! Declarations of libgdrapi, loaded at run time.
//!
//! [`Api`] holds only calls that every 2.x release has. They return 0 or a positive errno.
//! Pinning, mapping and their opposites must not run concurrently; copies may.
#![allow(non_camel_case_types)]

use std::ffi::{c_int, c_ulong, c_void};

pub use libloading::Error;
use libloading::Library;

/// The file that [`Api::load`] opens. Its suffix is the ABI's major version.
pub const LIBRARY: &str = "libgdrapi.so.2";

/// Pinned ranges start and end on multiples of this.
pub const GPU_PAGE_SIZE: usize = 64 << 10;

/// A connection to the kernel module.
pub type gdr_t = *mut c_void;

/// A pinned range.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct gdr_mh_t {
    /// Opaque.
    pub h: c_ulong,
}

/// The attribute that is nonzero if the library maps dma-bufs, and does without the kernel module.
/// It came with 2.6.
pub const GDR_ATTR_USING_DMA_BUF_MMAP: c_int = 3;

/// Reads an attribute of the connection.
pub type gdr_get_attribute = unsafe extern "C" fn(gdr_t, c_int, *mut c_int) -> c_int;

/// Finds `gdr_get_attribute`, which came with 2.5. [`LIBRARY`] then stays loaded.
pub fn load_gdr_get_attribute() -> Option<gdr_get_attribute> {
    // SAFETY: the library's initialisers have no preconditions.
    let library = std::mem::ManuallyDrop::new(unsafe { Library::new(LIBRARY) }.ok()?);
    // SAFETY: the type is that of the C declaration, and the code is never unloaded.
    unsafe { library.get("gdr_get_attribute") }.ok().map(|function| *function)
}

macro_rules! api {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        /// The library's functions.
        pub struct Api {
            $($(#[$doc])* pub $name: unsafe extern "C" fn($($argument: $type),*) $(-> $result)?,)*
        }

        impl Api {
            /// Loads [`LIBRARY`], which then stays loaded.
            pub fn load() -> Result<Api, Error> {
                // SAFETY: the library's initialisers have no preconditions.
                let library = unsafe { Library::new(LIBRARY) }?;
                // SAFETY: each type is that of the C declaration, and the code is never unloaded.
                let api = unsafe { Api { $($name: *library.get(stringify!($name))?,)* } };
                std::mem::forget(library);
                Ok(api)
            }
        }
    };
}

api! {
    /// Gives the library's version.
    fn gdr_runtime_get_version(major: *mut c_int, minor: *mut c_int);
    /// Connects to the kernel module; null if it is absent or of an incompatible version.
    fn gdr_open() -> gdr_t;
    /// Pins device memory. Both tokens are 0.
    fn gdr_pin_buffer(
        gdr: gdr_t, address: c_ulong, len: usize, token: u64, space: u32, pin: *mut gdr_mh_t
    ) -> c_int;
    /// Undoes `gdr_pin_buffer`.
    fn gdr_unpin_buffer(gdr: gdr_t, pin: gdr_mh_t) -> c_int;
    /// Maps a pinned range for the CPU.
    fn gdr_map(gdr: gdr_t, pin: gdr_mh_t, mapping: *mut *mut c_void, len: usize) -> c_int;
    /// Undoes `gdr_map`.
    fn gdr_unmap(gdr: gdr_t, pin: gdr_mh_t, mapping: *mut c_void, len: usize) -> c_int;
    /// Writes to a mapping, then fences. Checks no bounds.
    fn gdr_copy_to_mapping(pin: gdr_mh_t, to: *mut c_void, from: *const c_void, len: usize) -> c_int;
    /// Reads from a mapping. Checks no bounds.
    fn gdr_copy_from_mapping(pin: gdr_mh_t, to: *mut c_void, from: *const c_void, len: usize) -> c_int;
}
