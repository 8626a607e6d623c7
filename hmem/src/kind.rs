//! The plain types that describe memory.

/// The library that owns some memory: libfabric's `fi_hmem_iface`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Iface {
    /// None.
    System,
    /// NVIDIA's CUDA.
    Cuda,
    /// AMD's ROCm.
    Rocr,
}

/// How some memory was allocated, which decides how it is copied and shared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Ordinary host memory.
    System,
    /// Host memory that a GPU library has page-locked.
    Pinned,
    /// Memory that migrates between host and GPU.
    Managed,
    /// GPU memory from `cudaMalloc` or `hipMalloc`.
    Device,
    /// GPU memory from `cuMemCreate`.
    VmmDevice,
    /// Host memory from `cuMemCreate`, which the CPU may touch only if granted access.
    VmmHost,
    /// Memory from a stream-ordered pool.
    Pool,
}

/// Which way a copy goes, seen from the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From host memory into the registered memory.
    ToDevice,
    /// From the registered memory into host memory.
    FromDevice,
}

/// Names one GPU in every process of a host, whatever its ordinal is there.
pub type GpuUuid = [u8; 16];
