//! Endpoints on a seeded network, for tests and for the fuzz targets.
#![cfg_attr(not(test), expect(dead_code, reason = "the fuzz targets need only part of it"))]

pub mod fuzz;
#[cfg(test)]
mod gpu_tests;
#[cfg(test)]
mod guard_tests;
#[cfg(test)]
mod mixed;
mod network;
mod relay;
#[cfg(test)]
mod tests;
mod world;

/// `len` bytes that depend on `seed` and on their place.
#[cfg(test)]
fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
