//! The crate against simulated GPUs, or with `WEFT_TEST_GPU=cuda` or `rocm` against a real one.

mod capture;
mod classify;
mod copies;
mod gdrcopy;
mod hip;
mod ipc;
mod kernel;
mod peer;
mod setup;
mod stand_ins;
mod support;
mod teardown;
