//! `fid_domain`.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::Arc;

use libfabric_sys::*;
use parking_lot::Mutex;
use weft::{Provider, Router};
use weft_fabric::handle::CounterHandle;

use crate::boundary::{Result, array, forbid_flags, given, put, refuse, require};
use crate::eq::Eq;
use crate::names::names;
use crate::object::{Class, Held, Use, bind_once, expect, unknown_command};
use crate::opened::DomainConfig;

pub type CoreDomain = weft_fabric::domain::Domain<Router>;

pub struct Domain {
    pub core: Arc<CoreDomain>,
    pub provider: Provider,
    /// The version that the application was written for, which fixes the size of its structs.
    pub api_version: u32,
    pub config: DomainConfig,
    pub eq: Mutex<Option<Held<Eq>>>,
    /// The open counters for which deferred work has been queued, by their handles.
    pub triggers: Mutex<BTreeMap<usize, CounterHandle<Router>>>,
    /// Answers the commands for deferred work, which concern objects that are opened from this one.
    pub control_work: unsafe fn(&Self, c_int, *mut c_void) -> Result,
    pub _fabric: Use,
}

/// What an object keeps of the domain it was opened from.
#[derive(Clone)]
pub struct Parent {
    pub core: Arc<CoreDomain>,
    pub domain: Held<Domain>,
}

impl Domain {
    /// Whether a card may pin its registered GPU memory.
    pub fn uses_efa(&self) -> bool {
        self.provider.uses_efa(self.core.settings())
    }

    /// Only under `FI_MR_ALLOCATED` does a host address keep its pages while it is registered.
    pub fn pins_host_memory(&self) -> bool {
        self.uses_efa() && self.config.mr_mode & FI_MR_ALLOCATED != 0
    }

    /// Call it when a counter closes.
    pub fn forget_trigger(&self, counter: *mut fid_cntr) {
        self.triggers.lock().remove(&counter.addr());
    }
}

impl Parent {
    /// # Safety
    ///
    /// `handle` must be null or an open object.
    pub unsafe fn of<'a, H>(handle: *mut H) -> Result<(&'a Domain, Self)> {
        // SAFETY: the caller vouches for it.
        let (domain, in_use) = unsafe { expect::<Domain, _>(handle) }?;
        weft_os::require_memory()?;
        domain.core.require_own()?;
        Ok((domain, Self { core: domain.core.clone(), domain: Held::new((domain, in_use)) }))
    }

    pub fn require_same(&self, other: &Self) -> Result {
        require(
            Arc::ptr_eq(&self.core, &other.core),
            FI_EDOMAIN,
            "the objects are of different domains",
        )
    }

    /// Runs the closing of an object, unless this is a forked child, which only forgets it.
    pub fn close_with(&self, close: impl FnOnce(&CoreDomain) -> weft_fabric::Result<()>) -> Result {
        if self.core.is_inherited() { Ok(()) } else { Ok(close(&self.core)?) }
    }
}

impl Class for Domain {
    type Head = fid_domain;
    const CLASS: usize = FI_CLASS_DOMAIN;

    unsafe fn bind(&self, other: fid_t, flags: u64) -> Result {
        // SAFETY: the caller vouches for it.
        let in_use = unsafe { Held::<Eq>::expect(other) }?;
        forbid_flags(flags, FI_ENOSYS, "fi_domain_bind", names!(FI_REG_MR))?;
        self.core.require_own()?;
        bind_once(&mut self.eq.lock(), in_use, "the domain has an event queue already")
    }

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        // SAFETY: the caller vouches for it.
        unsafe {
            match command {
                FI_QUEUE_WORK | FI_CANCEL_WORK | FI_FLUSH_WORK => {
                    (self.control_work)(self, command, argument)
                }
                _ => control_raw_key(command, argument),
            }
        }
    }
}

/// Answers `fi_mr_map_raw` and `fi_mr_unmap_key`, which are calls on the domain.
///
/// # Safety
///
/// `argument` must be what fi_control(3) prescribes for `command`.
unsafe fn control_raw_key(command: c_int, argument: *mut c_void) -> Result {
    match command {
        // SAFETY: the caller vouches for it.
        FI_MAP_RAW_MR => unsafe {
            let raw: &fi_mr_map_raw = given(argument.cast())?;
            forbid_flags(raw.flags, FI_EBADFLAGS, "fi_mr_map_raw", &[])?;
            let key = array(raw.raw_key, raw.key_size)?.try_into();
            let key = key.map_err(|_| refuse(FI_EINVAL, "the key_size of a raw key must be 8"))?;
            put(raw.key, u64::from_le_bytes(key))
        },
        FI_UNMAP_KEY => Ok(()),
        _ => Err(unknown_command(command)),
    }
}
