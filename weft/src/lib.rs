//! Tagged messages and RMA between processes, from host or GPU memory.
#![deny(unsafe_code)]

mod provider;
mod router;

pub use provider::Provider;
#[doc(hidden)]
pub use provider::Site;
