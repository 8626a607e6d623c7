//! The GPU libraries, behind one interface.

mod capture;
pub(crate) mod cuda;
pub(crate) mod hip;
mod interface;
mod loaded;

use std::sync::LazyLock;

pub(crate) use interface::*;

use crate::error::{Error, Result};
use crate::kind::Iface;

/// The driver for `iface`, loaded on first use, or why there is none.
pub(crate) fn load(iface: Iface) -> Result<&'static dyn Driver, &'static Error> {
    static CUDA: LazyLock<Result<cuda::Cuda>> = LazyLock::new(cuda::Cuda::load);

    static NONE: Error = Error::Unsupported("system memory belongs to no GPU");
    match iface {
        Iface::System => Err(&NONE),
        Iface::Cuda => Ok(CUDA.as_ref()?),
        Iface::Rocr => Ok(hip::first()?),
    }
}

/// The driver that owns the memory at `place`.
pub(crate) fn of(place: Place) -> Result<&'static dyn Driver> {
    match hip::with_id(place.context) {
        Some(runtime) if place.iface == Iface::Rocr => Ok(runtime),
        _ => load(place.iface).map_err(Error::clone),
    }
}

/// Every driver that loads.
pub(crate) fn all() -> impl Iterator<Item = &'static dyn Driver> {
    let runtimes = std::iter::once_with(hip::all).flatten();
    load(Iface::Cuda).into_iter().chain(runtimes.map(|runtime| runtime as &dyn Driver))
}

/// The drivers that the process uses already. Asking loads none.
pub(crate) fn in_use() -> impl Iterator<Item = &'static dyn Driver> {
    let cuda = cuda::is_started().then(|| load(Iface::Cuda).ok()).flatten();
    let runtimes = hip::is_loaded().then(hip::all).into_iter().flatten();
    cuda.into_iter().chain(runtimes.map(|runtime| runtime as &dyn Driver))
}
