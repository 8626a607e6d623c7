//! An `fi_info` in C's memory: reading one safely, and allocating one that libfabric can free.

use std::ffi::{CString, c_void};
use std::mem::offset_of;
use std::ptr;

use libfabric_sys::*;
use weft_fabric::address::Address;
use weft_os::Nic;

use super::nic;
use crate::boundary::{Errno, Result, array, read_start, string};
use crate::fabric::has_auth_keys;
use crate::format::Format;
use crate::opened::DomainConfig;

/// Zeroed room behind each struct, for the fields that a newer libfabric will read there.
const GROWTH: usize = 256;

/// An `fi_info` by value. What its pointers led to is in the other fields, except that addresses
/// are read only by a caller that needs them.
#[derive(Clone, Default)]
pub struct Attributes {
    pub info: fi_info,
    pub transmit: fi_tx_attr,
    pub receive: fi_rx_attr,
    pub endpoint: fi_ep_attr,
    pub domain: fi_domain_attr,
    pub fabric: fi_fabric_attr,
    pub provider_name: Option<CString>,
    pub fabric_name: Option<CString>,
    pub domain_name: Option<CString>,
    pub source: Option<Address>,
    pub destination: Option<Address>,
    pub endpoint_key: Option<Vec<u8>>,
    pub domain_key: Option<Vec<u8>>,
    /// Only an answer has it.
    pub nic: Option<Nic>,
}

impl Attributes {
    /// Whatever is absent reads as zero, which in hints means "any".
    ///
    /// # Safety
    ///
    /// `info` must be null or a valid `fi_info` of API `version`.
    pub unsafe fn read(info: *const fi_info, version: u32) -> Result<Self> {
        let domain_len = if version >= FI_VERSION(2, 0) {
            // The later fields ask for a counter's range, and Weft's counters have all of it.
            offset_of!(fi_domain_attr, max_cntr_value)
        } else if version >= FI_VERSION(1, 20) {
            offset_of!(fi_domain_attr, max_group_id)
        } else {
            offset_of!(fi_domain_attr, max_ep_auth_key)
        };
        // SAFETY: the caller vouches for it.
        unsafe {
            let info = read_start(info, size_of::<fi_info>());
            let mut endpoint = read_start(info.ep_attr, size_of::<fi_ep_attr>());
            let mut domain = read_start(info.domain_attr, domain_len);
            let fabric = read_start(info.fabric_attr, size_of::<fi_fabric_attr>());
            if !has_auth_keys(version) {
                (endpoint.auth_key_size, domain.auth_key_size) = (0, 0);
            }
            let key = |key: *mut u8, len| -> Result<_> {
                let is_given = !key.is_null() && len != 0 && len != FI_AV_AUTH_KEY;
                Ok(if is_given { Some(array(key, len)?.to_vec()) } else { None })
            };
            Ok(Self {
                transmit: read_start(info.tx_attr, size_of::<fi_tx_attr>()),
                receive: read_start(info.rx_attr, size_of::<fi_rx_attr>()),
                provider_name: string(fabric.prov_name).map(Into::into),
                fabric_name: string(fabric.name).map(Into::into),
                domain_name: string(domain.name).map(Into::into),
                source: None,
                destination: None,
                nic: None,
                endpoint_key: key(endpoint.auth_key, endpoint.auth_key_size)?,
                domain_key: key(domain.auth_key, domain.auth_key_size)?,
                info,
                endpoint,
                domain,
                fabric,
            })
        }
    }

    /// What a domain that is opened with these attributes is like.
    pub fn domain_config(&self, format: Format) -> DomainConfig {
        DomainConfig {
            name: self.domain_name.clone(),
            format,
            mr_mode: match self.domain.mr_mode {
                FI_MR_BASIC => FI_MR_VIRT_ADDR | FI_MR_PROV_KEY | FI_MR_ALLOCATED,
                FI_MR_SCALABLE => 0,
                mode => mode,
            },
            has_hmem: self.info.caps & FI_HMEM != 0,
            has_rma_event: self.info.caps & FI_RMA_EVENT != 0,
            automatic_progress: self.domain.data_progress == FI_PROGRESS_AUTO,
            job_key: self.domain_key.clone(),
            tclass: self.domain.tclass,
        }
    }

    /// The same in memory from `calloc`. Its own pointers must be null, or lead to open objects.
    pub fn allocate(mut self, format: Format) -> Result<*mut fi_info> {
        let mut heap = Heap::default();
        let mut address = |address: Option<Address>| heap.bytes(address.map(|a| format.encode(&a)));
        (self.info.src_addr, self.info.src_addrlen) = address(self.source)?;
        (self.info.dest_addr, self.info.dest_addrlen) = address(self.destination)?;
        (self.endpoint.auth_key, self.endpoint.auth_key_size) = heap.bytes(self.endpoint_key)?;
        (self.domain.auth_key, self.domain.auth_key_size) = heap.bytes(self.domain_key)?;
        self.domain.name = heap.bytes(self.domain_name.map(CString::into_bytes_with_nul))?.0;
        let name = heap.bytes(self.fabric_name.map(CString::into_bytes_with_nul))?.0;

        self.info.tx_attr = heap.value(self.transmit)?;
        self.info.rx_attr = heap.value(self.receive)?;
        self.info.ep_attr = heap.value(self.endpoint)?;
        self.info.domain_attr = heap.value(self.domain)?;
        let prov_name = heap.bytes(self.provider_name.map(CString::into_bytes_with_nul))?.0;
        self.info.fabric_attr = heap.value(fi_fabric_attr { name, prov_name, ..self.fabric })?;
        let info = heap.value(self.info)?;
        heap.0.clear();
        // SAFETY: it has just been allocated.
        unsafe { (*info).nic = self.nic.map_or(ptr::null_mut(), nic::allocate) };
        Ok(info)
    }
}

/// The answers as a list in C's memory.
pub fn allocate_list(answers: Vec<(Attributes, Format)>) -> Result<*mut fi_info> {
    answers.into_iter().rev().try_fold(ptr::null_mut(), |next, (mut answer, format)| {
        answer.info.next = next;
        // SAFETY: `allocate` made the rest of the list, and nobody else has it.
        answer.allocate(format).inspect_err(|_| unsafe { free_info(next) })
    })
}

/// Allocations that are freed again unless they are all handed over.
#[derive(Default)]
struct Heap(Vec<*mut c_void>);

impl Heap {
    fn zeroed<T>(&mut self, len: usize) -> Result<*mut T> {
        // SAFETY: `calloc` has no preconditions.
        let block = unsafe { libc::calloc(1, len) };
        self.0.push(block);
        if block.is_null() { Err(Errno(FI_ENOMEM)) } else { Ok(block.cast()) }
    }

    fn value<T>(&mut self, value: T) -> Result<*mut T> {
        let block = self.zeroed::<T>(size_of::<T>() + GROWTH)?;
        // SAFETY: the block is large enough, and aligned for any C type.
        unsafe { block.write(value) };
        Ok(block)
    }

    fn bytes<T>(&mut self, bytes: Option<Vec<u8>>) -> Result<(*mut T, usize)> {
        let Some(bytes) = bytes else { return Ok((ptr::null_mut(), 0)) };
        let block = self.zeroed::<u8>(bytes.len())?;
        // SAFETY: the block is large enough.
        unsafe { ptr::copy(bytes.as_ptr(), block, bytes.len()) };
        Ok((block.cast(), bytes.len()))
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        // SAFETY: each block came from `calloc`, and nobody else has it.
        self.0.iter().for_each(|&block| unsafe { libc::free(block) });
    }
}

/// `fi_freeinfo`, for a program that calls a [`provider`](crate::provider()) without libfabric.
///
/// # Safety
///
/// `info` must be null, or an answer of such a provider's `getinfo` that is not used again.
pub unsafe extern "C" fn free_info(mut info: *mut fi_info) {
    while !info.is_null() {
        // SAFETY: the caller vouches for it.
        info = unsafe { free_first(info) };
    }
}

/// Returns the rest of the list.
///
/// # Safety
///
/// `info` must be from [`Attributes::allocate`], and not be used again.
unsafe fn free_first(info: *mut fi_info) -> *mut fi_info {
    // SAFETY: `allocate` made all of these.
    unsafe {
        let parts = *info;
        if !parts.nic.is_null() {
            nic::close(parts.nic.cast());
        }
        drop(Heap(vec![
            parts.src_addr,
            parts.dest_addr,
            (*parts.ep_attr).auth_key.cast(),
            (*parts.domain_attr).auth_key.cast(),
            (*parts.domain_attr).name.cast(),
            (*parts.fabric_attr).name.cast(),
            (*parts.fabric_attr).prov_name.cast(),
            parts.tx_attr.cast(),
            parts.rx_attr.cast(),
            parts.ep_attr.cast(),
            parts.domain_attr.cast(),
            parts.fabric_attr.cast(),
            info.cast(),
        ]));
        parts.next
    }
}
