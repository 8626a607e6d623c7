//! Calling into the CUDA driver.

use cudarc::driver::sys;

/// Calls a driver function. cudarc would panic if it were missing, so that is checked first.
macro_rules! cu {
    ($name:ident($($argument:expr),* $(,)?)) => {{
        static PRESENT: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
            $crate::driver::cuda::call::symbol::<*const ()>(stringify!($name)).is_some()
        });
        if *PRESENT {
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
