//! Kinds of memory: classify, copy, share between processes.
//!
//! A [`Registration`] says what kind of memory a buffer is. A [`Copier`], one per endpoint, moves
//! bytes between such a buffer and host memory, and between processes by way of an [`Export`].
//! CUDA, HIP and gdrcopy are loaded when first asked for; without them only system memory exists.
//!
//! ```
//! use weft_hmem::{Config, Copier, Direction, Iface, Registration};
//!
//! let config = Config::default();
//! let buffer = *b"any kind of memory";
//! let (address, len) = (buffer.as_ptr() as usize, buffer.len());
//! let memory = Registration::new(address, len, Iface::System, &config)?;
//!
//! let mut host = vec![0; len];
//! let mut copier = Copier::new(&config);
//! // SAFETY: both buffers hold `len` bytes and outlive the call.
//! unsafe { copier.copy_now(&memory, Direction::FromDevice, address, host.as_mut_ptr(), len) }?;
//! assert_eq!(host, buffer);
//! # Ok::<(), weft_hmem::Error>(())
//! ```

mod config;
mod context;
mod copier;

mod counters;
mod driver;
mod error;
mod gdrcopy;
mod host_memory;
mod ipc;
mod kind;
mod mapping;
mod marker;
mod pinned;
mod range;
mod registration;
mod slice;
mod stream;
mod streams;
#[cfg(feature = "testing")]
pub mod testing;

pub use config::Config;
pub use copier::{Copied, Copier};
pub use cudarc;
pub use error::{Error, Result};
pub use ipc::{Export, Import, Traffic, prefers_ipc, process_token};
pub use kind::{Direction, GpuUuid, Iface, Kind};
pub use marker::StreamMarker;
pub use pinned::Pinned;
pub use registration::Registration;
pub use slice::{alloc_shareable, settle};

/// Whether the library for `iface` loads and finds a device. Cached; makes no context.
pub fn available(iface: Iface) -> bool {
    iface == Iface::System || driver::load(iface).is_ok()
}

/// Has this process make its copies without the copy kernel, from the next endpoint on.
pub fn disable_kernel() {
    driver::cuda::kernel::disable();
}

/// The PCI address of the GPU that this thread has chosen, such as `0000:53:00.0`. Only the
/// libraries that the process already uses are asked.
pub fn current_pci_address() -> Option<String> {
    driver::in_use().find_map(|driver| driver.pci_address(driver.current_place()?.device).ok())
}

/// Whether CUDA is available and gdrcopy opens. Pinning a given buffer may still fail.
pub fn gdrcopy_available() -> bool {
    available(Iface::Cuda) && gdrcopy::load().is_ok()
}

/// For each of CUDA, ROCm and gdrcopy: its name, and what was found or why it cannot be used.
pub fn diagnose() -> [(&'static str, Result<String>); 3] {
    let describe = |iface| {
        let driver = driver::load(iface).map_err(Error::clone)?;
        Ok(format!("version {}, devices: {}", driver.version(), driver.uuids().len()))
    };
    let gdrcopy = match gdrcopy::load() {
        Ok(_) if !available(Iface::Cuda) => Err(Error::Unsupported("gdrcopy needs CUDA")),
        Ok(library) => Ok(format!("version {}", library.version())),
        Err(error) => Err(error.clone()),
    };
    [("CUDA", describe(Iface::Cuda)), ("ROCm", describe(Iface::Rocr)), ("gdrcopy", gdrcopy)]
}
