//! The `weft` command: a conformance suite and benchmarks for any libfabric provider.
//!
//! | Module | Its job |
//! |---|---|
//! | [`api`] | Wraps libfabric's C ABI |
//! | [`job`] | Runs a task as several processes, on one host or two, and carries their messages |
//! | [`node`] | Gives each of those processes an endpoint that is ready to use |
//! | [`suite`] | `weft test` |
//! | [`mod@bench`] | `weft bench` |
//!
//! The process that the user starts never loads a provider. It starts ranks, and they do.

#![deny(unsafe_code)]

pub mod api;
pub mod bench;
pub mod job;
pub mod node;
pub mod options;
pub mod suite;
pub mod task;
pub mod text;

/// The result of a command. Its error is a sentence for the user.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
