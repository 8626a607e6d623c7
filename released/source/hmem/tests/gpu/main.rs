//! The crate against simulated GPUs, or with `WEFT_TEST_GPU=cuda` or `rocm` against a real one.

mod classify;
mod copies;
mod gdrcopy;
mod ipc;
mod peer;
mod setup;
mod stand_ins;
mod support;
mod teardown;
