//! The `weft` command: diagnosis, a launcher, and tests and benchmarks for any libfabric provider.
//!
//! | Module | Its job |
//! |---|---|
//! | [`api`] | Wraps libfabric's C ABI |
//! | `job` | Runs a task as several processes, on one host or two, and carries their messages |
//! | `node` | Gives each of those processes an endpoint that is ready to use |
//! | `os` | Puts those processes under forks, filters, limits and namespaces |
//! | `suite` | The cases of `weft test` |
//! | `soak` | The ranks of `weft test --soak` |
//! | `bench` | The measurements of `weft bench` |
//! | `task` | Names those three kinds of work, which `job` carries without knowing them |
//! | `command` | Reads the command line, and runs the jobs of `weft test` and `weft bench` |
//! | `info` | `weft info` |
//! | `launch` | `weft run` |
//!
//! The process that the user starts never loads a provider. It starts ranks, and they do.

#![deny(unsafe_code)]

pub mod api;
mod bench;
mod command;
mod info;
mod job;
mod launch;
mod node;
mod os;
mod output;
mod provider_files;
mod soak;
mod suite;
mod task;
mod text;

pub use command::main;

/// The result of a command. Its error is a sentence for the user.
type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
