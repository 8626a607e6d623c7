//! The fabrics and domains that are open, which `fi_getinfo` points its answers to.

use std::ffi::{CString, c_int};

use libfabric_sys::*;
use parking_lot::Mutex;
use weft::Provider;
use weft_os::PerProcess;

use crate::format::Format;

/// What was fixed when a domain was opened.
#[derive(Clone)]
pub struct DomainConfig {
    pub name: Option<CString>,
    pub format: Format,
    pub mr_mode: c_int,
    pub has_hmem: bool,
    pub has_rma_event: bool,
    pub automatic_progress: bool,
    pub job_key: Option<Vec<u8>>,
    pub tclass: u32,
}

/// An open fabric or domain. Its handles are addresses, which nothing here follows.
#[derive(Clone)]
pub struct Opened {
    pub provider: Provider,
    pub api_version: u32,
    pub fabric: usize,
    pub fabric_name: CString,
    /// The handle and the configuration, if it is a domain.
    pub domain: Option<(usize, DomainConfig)>,
}

fn objects() -> &'static Mutex<Vec<Opened>> {
    static OBJECTS: PerProcess<Mutex<Vec<Opened>>> = PerProcess::new();
    OBJECTS.get()
}

pub fn add(opened: Opened) {
    objects().lock().push(opened);
}

pub fn remove(handle: fid_t) {
    let own_handle =
        |opened: &Opened| opened.domain.as_ref().map_or(opened.fabric, |(own, _)| *own);
    objects().lock().retain(|opened| own_handle(opened) != handle.addr());
}

/// Those of `provider`, the oldest first.
pub fn of(provider: Provider) -> Vec<Opened> {
    objects().lock().iter().filter(|opened| opened.provider == provider).cloned().collect()
}
