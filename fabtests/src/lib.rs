//! The `weft` command: diagnosis, a launcher, and tests and benchmarks for any libfabric provider.
//!
//! | Module | Its job |
//! |---|---|
//! | [`api`] | Wraps libfabric's C ABI |
//! | [`job`] | Runs a task as several processes, on one host or two, and carries their messages |
//! | [`node`] | Gives each of those processes an endpoint that is ready to use |
//! | [`os`] | Puts those processes under forks, filters, limits and namespaces |
//! | [`suite`] | `weft test` |
//! | [`soak`] | `weft test --soak` |
//! | [`mod@bench`] | `weft bench` |
//! | [`info`] | `weft info` |
//! | [`launch`] | `weft run` |
//!
//! The process that the user starts never loads a provider. It starts ranks, and they do.

#![deny(unsafe_code)]

pub mod api;
pub mod bench;
pub mod info;
pub mod job;
pub mod launch;
pub mod node;
pub mod options;
pub mod os;
pub mod provider_files;
pub mod soak;
pub mod suite;
pub mod task;
pub mod text;

/// The result of a command. Its error is a sentence for the user.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
