//! Calling into the CUDA driver.

use std::sync::LazyLock;

use cudarc::driver::sys;

use crate::driver::capture::{ExchangeMode, Relaxed};

/// Calls a driver function, in a way that leaves the application's graph captures intact.
/// cudarc would panic if the function were missing, so that is checked first.
macro_rules! cu {
    ($name:ident($($argument:expr),* $(,)?)) => {{
        static PRESENT: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
            $crate::driver::cuda::call::symbol::<*const ()>(stringify!($name)).is_some()
        });
        if *PRESENT {
            let _relaxed = $crate::driver::cuda::call::relaxed();
            let code = cudarc::driver::sys::$name($($argument),*) as i32;
            $crate::error::check(stringify!($name), code)
        } else {
            Err($crate::Error::Unsupported(concat!("the CUDA driver lacks ", stringify!($name))))
        }
    }};
}
pub(crate) use cu;

/// Looks up a function, as the pointer type `F`. Only for use once the library is known to load.
pub fn symbol<F: Copy>(name: &str) -> Option<F> {
    // SAFETY: the library is never unloaded, and calling the result is unsafe in its turn.
    unsafe { sys::culib().get::<F>(name).ok().map(|function| *function) }
}

/// Lets this thread make calls during a graph capture, until the result is dropped.
pub fn relaxed() -> Relaxed {
    static EXCHANGE: LazyLock<Option<ExchangeMode>> =
        LazyLock::new(|| symbol("cuThreadExchangeStreamCaptureMode"));
    Relaxed::enter(*EXCHANGE)
}
