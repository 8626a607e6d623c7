//! The conformance suite, which `weft test` runs.
//!
//! A case is a function that each of several fresh processes runs. To add one, write it in the file
//! of its topic under `cases/`, and list it at the top of that file.

#[macro_use]
mod case;
mod cases;
mod catalog;
pub mod report;
mod reshaped;
mod together;

pub use case::Case;
pub use catalog::{all, find};
