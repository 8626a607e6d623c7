//! The tables through which C opens objects. They import the objects, and no object imports them.

mod domain;
mod fabric;
mod provider;

pub use provider::{load, provider};
