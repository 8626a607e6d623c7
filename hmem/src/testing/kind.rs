//! The ways to allocate a test buffer, and to capture a graph.

use crate::kind::Iface;

/// How to allocate a [`Buffer`](super::Buffer).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BufferKind {
    /// As `cudaMalloc` or `hipMalloc` does.
    Device,
    /// Managed memory.
    Managed,
    /// Page-locked host memory.
    Pinned,
    /// One shareable VMM allocation on the device.
    Vmm,
    /// Shareable VMM allocations of 2 MiB side by side, like PyTorch's expandable segments.
    VmmSpanning,
    /// One VMM allocation on the device that cannot be shared.
    VmmPrivate,
    /// From a shareable pool.
    Pool,
    /// VMM memory on a host NUMA node, open to the CPU.
    VmmHost,
    /// VMM memory on a host NUMA node that faults under the CPU.
    VmmHostClosed,
}

impl BufferKind {
    /// The kinds that `iface` has.
    pub fn all(iface: Iface) -> &'static [BufferKind] {
        use BufferKind::*;
        match iface {
            Iface::System => &[],
            Iface::Cuda => &[
                Device,
                Managed,
                Pinned,
                Vmm,
                VmmSpanning,
                VmmPrivate,
                Pool,
                VmmHost,
                VmmHostClosed,
            ],
            Iface::Rocr => &[Device, Managed, Pinned],
        }
    }

    /// A name for command lines and reports.
    pub fn name(self) -> &'static str {
        match self {
            BufferKind::Device => "device",
            BufferKind::Managed => "managed",
            BufferKind::Pinned => "pinned",
            BufferKind::Vmm => "vmm",
            BufferKind::VmmSpanning => "vmm-spanning",
            BufferKind::VmmPrivate => "vmm-private",
            BufferKind::Pool => "pool",
            BufferKind::VmmHost => "vmm-host",
            BufferKind::VmmHostClosed => "vmm-host-closed",
        }
    }
}

/// Which threads a graph capture restricts, numbered as in CUDA and HIP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CaptureMode {
    /// All of them.
    Global = 0,
    /// The one that captures.
    ThreadLocal = 1,
    /// None.
    Relaxed = 2,
}

impl CaptureMode {
    /// Every mode.
    pub const ALL: [CaptureMode; 3] = [Self::Global, Self::ThreadLocal, Self::Relaxed];
}
