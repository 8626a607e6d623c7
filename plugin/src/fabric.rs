//! `fid_fabric`.

use std::ffi::CString;

use libfabric_sys::*;
use weft::Provider;

use crate::object::Class;

/// The API version that Weft claims. libfabric hides a provider from programs that ask for a newer
/// one, although a new version only adds fields and flags, and Weft refuses flags it does not know.
pub const API_VERSION: u32 = FI_VERSION(i16::MAX as u32, 0);

/// Whether a program of this version has `auth_key` in its structs. Some give 0 for the newest.
pub fn has_auth_keys(api_version: u32) -> bool {
    !(1..FI_VERSION(1, 5)).contains(&api_version)
}

pub struct Fabric {
    pub provider: Provider,
    pub name: CString,
}

impl Class for Fabric {
    type Head = fid_fabric;
    const CLASS: usize = FI_CLASS_FABRIC;
}
