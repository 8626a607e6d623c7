//! `fid_fabric`.

use libfabric_sys::*;
use weft::Provider;

use crate::object::Class;

/// The newest API that is understood. An older libfabric does not mind the claim.
pub const API_VERSION: u32 = FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION);

pub struct Fabric {
    pub provider: Provider,
}

impl Class for Fabric {
    type Head = fid_fabric;
    const CLASS: usize = FI_CLASS_FABRIC;
}
