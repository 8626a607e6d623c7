//! Kinds of memory: classify, copy, share between processes.
#![allow(missing_docs, clippy::missing_safety_doc)]
mod config;
mod error;
pub use config::Config;
pub use error::{Error, Result};
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Iface {
    System,
    Cuda,
    Rocr,
}
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    ToDevice,
    FromDevice,
}
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Copied {
    Done,
    Queued,
}
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    System,
}
pub fn available(iface: Iface) -> bool {
    iface == Iface::System
}
pub fn gdrcopy_available() -> bool {
    false
}
const NO_GPU: Error = Error::Unsupported("only system memory is supported");
#[derive(Debug)]
pub struct Registration {
    address: usize,
    len: usize,
}
impl Registration {
    pub fn new(address: usize, len: usize, claimed: Iface, _: &Config) -> Result<Registration> {
        if available(claimed) { Ok(Registration { address, len }) } else { Err(NO_GPU) }
    }
    pub fn detect(_: usize, _: usize) -> Result<Option<Registration>> {
        Ok(None)
    }
    pub fn is_host(&self) -> bool {
        true
    }
    pub fn covers(&self, address: usize, len: usize) -> bool {
        address >= self.address && len <= self.len && address - self.address <= self.len - len
    }
    pub fn iface(&self) -> Iface {
        Iface::System
    }
    pub fn device(&self) -> u32 {
        0
    }
    pub fn flags(&self) -> u64 {
        0
    }
    pub fn hmem_data(&self) -> *mut std::ffi::c_void {
        std::ptr::null_mut()
    }
    pub fn kind(&self) -> Kind {
        Kind::System
    }
}
#[derive(Debug)]
pub struct Pinned;
pub struct Copier;
impl Copier {
    pub fn new(_: &Config) -> Copier {
        Copier
    }
    pub fn forbid_gpu_calls(&mut self) {}
    pub unsafe fn copy(
        &mut self,
        _: &Registration,
        _: Direction,
        _: usize,
        _: *mut u8,
        _: usize,
        _: u64,
    ) -> Result<Copied> {
        Err(NO_GPU)
    }
    pub unsafe fn copy_now(
        &mut self,
        _: &Registration,
        _: Direction,
        _: usize,
        _: *mut u8,
        _: usize,
    ) -> Result<()> {
        Err(NO_GPU)
    }
    pub fn is_idle(&self) -> bool {
        true
    }
    pub fn poll(&mut self, _: impl FnMut(u64, Result<()>)) {}
    pub fn drain(&mut self, _: impl FnMut(u64, Result<()>)) {}
    pub unsafe fn pin(&mut self, _: &Registration, _: *mut u8, _: usize) -> Result<Pinned> {
        Err(NO_GPU)
    }
    pub fn counters(&self) -> impl Iterator<Item = (&'static str, u64)> {
        std::iter::empty()
    }
}
