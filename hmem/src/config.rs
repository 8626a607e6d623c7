//! The settings of this crate. The caller reads them from wherever it likes.

/// How copies are made and how much is kept for later.
#[derive(Clone, Debug)]
pub struct Config {
    /// Map CUDA registrations with gdrcopy where that works.
    pub gdrcopy: bool,
    /// The longest copy to a device that gdrcopy makes.
    pub gdrcopy_to_device_limit: usize,
    /// The longest copy from a device that gdrcopy makes. Reads across PCIe are slow.
    pub gdrcopy_from_device_limit: usize,
    /// Events per stream: the most batches of copies that are on a GPU at once.
    pub event_pool: usize,
    /// Make streams and events with the [`Copier`](crate::Copier), on the caller's current device.
    pub early_setup: bool,
    /// Bytes of peers' memory that one endpoint keeps mapped while no copy needs them.
    pub ipc_cache_limit: usize,
}

impl Default for Config {
    fn default() -> Self {
        Config {
            gdrcopy: true,
            gdrcopy_to_device_limit: 64 << 10,
            gdrcopy_from_device_limit: 3 << 10,
            event_pool: 16,
            early_setup: false,
            ipc_cache_limit: 16 << 30,
        }
    }
}
