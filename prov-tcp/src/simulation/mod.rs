//! Two real endpoints, whose session runs on simulated connections that can be cut at any byte.

mod pair;
mod tests;
mod wire;
