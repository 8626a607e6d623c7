//! The GPU libraries, behind one interface.

pub(crate) mod cuda;
pub(crate) mod hip;
mod interface;

use std::sync::LazyLock;

pub(crate) use interface::*;

use crate::error::{Error, Result};
use crate::kind::Iface;

/// The driver for `iface`, loaded on first use, or why there is none.
pub(crate) fn load(iface: Iface) -> Result<&'static dyn Driver, &'static Error> {
    static CUDA: LazyLock<Result<cuda::Cuda>> = LazyLock::new(cuda::Cuda::load);
    static HIP: LazyLock<Result<hip::Hip>> = LazyLock::new(hip::Hip::load);
    static NONE: Error = Error::Unsupported("system memory belongs to no GPU");
    match iface {
        Iface::System => Err(&NONE),
        Iface::Cuda => Ok(CUDA.as_ref()?),
        Iface::Rocr => Ok(HIP.as_ref()?),
    }
}

/// Every driver that loads.
pub(crate) fn all() -> impl Iterator<Item = &'static dyn Driver> {
    [Iface::Cuda, Iface::Rocr].into_iter().filter_map(|iface| load(iface).ok())
}
