//! An `fi_info` in C's memory: reading one safely, and allocating one that libfabric can free.

use std::ffi::{CString, c_void};
use std::mem::offset_of;
use std::ptr;

use libfabric_sys::*;
use weft_fabric::address::Address;

use crate::boundary::{Errno, Result, array, require, string};
use crate::format::{self, Format};

/// Zeroed room behind each struct, for the fields that a newer libfabric will read there.
const GROWTH: usize = 256;

/// An `fi_info` by value. Its pointers are stale: what they pointed to is in the other fields.
#[derive(Clone, Default)]
pub struct Attributes {
    pub info: fi_info,
    pub transmit: fi_tx_attr,
    pub receive: fi_rx_attr,
    pub endpoint: fi_ep_attr,
    pub domain: fi_domain_attr,
    pub fabric_name: Option<CString>,
    pub domain_name: Option<CString>,
    pub source: Option<Address>,
    pub destination: Option<Address>,
    pub endpoint_key: Option<Vec<u8>>,
    pub domain_key: Option<Vec<u8>>,
}

/// # Safety
///
/// `from` must be null or valid for `len` bytes, and `T` plain data of at least that size.
unsafe fn read_start<T: Default>(from: *const T, len: usize) -> T {
    let mut value = T::default();
    if !from.is_null() {
        // SAFETY: the caller vouches for it.
        unsafe { ptr::copy(from.cast::<u8>(), (&raw mut value).cast(), len) };
    }
    value
}

impl Attributes {
    /// Whatever is absent reads as zero, which in hints means "any".
    ///
    /// # Safety
    ///
    /// `info` must be null or a valid `fi_info`.
    pub unsafe fn read(info: *const fi_info) -> Result<Self> {
        // SAFETY: the caller vouches for it. Of the domain, only what 1.17 has is read.
        unsafe {
            let info = read_start(info, size_of::<fi_info>());
            let endpoint = read_start(info.ep_attr, size_of::<fi_ep_attr>());
            let domain = read_start(info.domain_attr, offset_of!(fi_domain_attr, max_ep_auth_key));
            let fabric = read_start(info.fabric_attr, size_of::<fi_fabric_attr>());
            require(
                domain.auth_key_size != FI_AV_AUTH_KEY,
                FI_ENODATA,
                "keys per address are not supported",
            )?;
            let key = |key: *mut u8, len| {
                array(key, if key.is_null() { 0 } else { len })
                    .ok()
                    .filter(|key| !key.is_empty())
                    .map(<[u8]>::to_vec)
            };
            let address =
                |start, len| format::decode_field(start, len).map_err(|_| Errno(FI_ENODATA));
            let is_known = Format::from_number(info.addr_format).is_some();
            Ok(Self {
                transmit: read_start(info.tx_attr, size_of::<fi_tx_attr>()),
                receive: read_start(info.rx_attr, size_of::<fi_rx_attr>()),
                fabric_name: string(fabric.name).map(Into::into),
                domain_name: string(domain.name).map(Into::into),
                source: if is_known { address(info.src_addr, info.src_addrlen)? } else { None },
                destination: if is_known {
                    address(info.dest_addr, info.dest_addrlen)?
                } else {
                    None
                },
                endpoint_key: key(endpoint.auth_key, endpoint.auth_key_size),
                domain_key: key(domain.auth_key, domain.auth_key_size),
                info,
                endpoint,
                domain,
            })
        }
    }

    /// The same in memory from `calloc`. Its own pointers must all be null.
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
        self.info.fabric_attr = heap.value(fi_fabric_attr { name, ..Default::default() })?;
        let info = heap.value(self.info)?;
        heap.0.clear();
        Ok(info)
    }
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
pub unsafe extern "C" fn free_info(info: *mut fi_info) {
    // SAFETY: `allocate` made all of these.
    unsafe {
        let Some(parts) = info.as_ref() else { return };
        drop(Heap(vec![
            parts.src_addr,
            parts.dest_addr,
            (*parts.ep_attr).auth_key.cast(),
            (*parts.domain_attr).auth_key.cast(),
            (*parts.domain_attr).name.cast(),
            (*parts.fabric_attr).name.cast(),
            parts.tx_attr.cast(),
            parts.rx_attr.cast(),
            parts.ep_attr.cast(),
            parts.domain_attr.cast(),
            parts.fabric_attr.cast(),
            info.cast(),
        ]));
    }
}
