//! `fid_mr`.

use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use libfabric_sys::*;
use parking_lot::Mutex;
use weft_fabric::hmem::{Iface, Registration};
use weft_fabric::pinning::Registered;
use weft_fabric::{Access, Buffer, Iov, Key, REGION_IOV_LIMIT, RegionSpec};

use crate::boundary::{
    Result, array, forbid_flags, given, put, put_bytes, read_start, refuse, require, status,
};
use crate::cntr::Cntr;
use crate::descriptor::{Descriptor, NEEDS_HMEM};
use crate::domain::{Domain, Parent};
use crate::endpoint::Endpoint;
use crate::fabric::has_auth_keys;
use crate::names::{self, BINDING_FLAGS, CAPABILITIES, Names, names};
use crate::object::{self, Class, Use, bind_once, downcast, expect, fid_of, unknown_command};

const FLAGS: u64 =
    FI_RMA_EVENT | FI_HMEM_DEVICE_ONLY | FI_HMEM_HOST_ALLOC | FI_MR_SINGLE_USE | FI_MR_DMABUF;
const OTHER_FLAGS: Names = names!(FI_RMA_PMEM FI_AUTH_KEY);
const REMOTE_ACCESS: u64 = FI_REMOTE_READ | FI_REMOTE_WRITE;
/// fi_mr(3) lets a provider allow more local access than was asked for, and Weft allows all.
const LOCAL_ACCESS: u64 = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_COLLECTIVE;

pub struct Mr {
    parent: Parent,
    key: u64,
    /// Whether peers may reach it by that key.
    is_remote: bool,
    segments: Vec<Iov>,
    descriptor: Box<Descriptor>,
    /// The address by which peers name its first byte.
    base: u64,
    counter: Mutex<Option<Use>>,
    _base_mr: Option<Use>,
    _registered: Vec<Registered>,
}

impl Class for Mr {
    type Head = fid_mr;
    const CLASS: usize = FI_CLASS_MR;

    fn close(&self) -> Result {
        if self.is_remote {
            self.parent.close_with(|core| core.close_region(self.key))
        } else {
            Ok(())
        }
    }

    unsafe fn bind(&self, other: fid_t, flags: u64) -> Result {
        // SAFETY: the caller vouches for it.
        unsafe {
            // A region is open to every endpoint of its domain already.
            if let Some((endpoint, _)) = downcast::<Endpoint>(other) {
                forbid_flags(flags & !REMOTE_ACCESS, FI_EBADFLAGS, "fi_mr_bind", BINDING_FLAGS)?;
                return self.parent.require_same(&endpoint.parent);
            }
            let (counter, in_use) = expect::<Cntr, _>(other)?;
            self.parent.require_same(&counter.parent)?;
            forbid_flags(
                flags & !FI_REMOTE_WRITE,
                FI_EBADFLAGS,
                "a region's counter",
                BINDING_FLAGS,
            )?;
            require(flags != 0, FI_EBADFLAGS, "bind a region's counter with FI_REMOTE_WRITE")?;
            self.parent.core.require_own()?;
            bind_once(&mut self.counter.lock(), in_use, "the region has a counter already")?;
            if self.is_remote {
                self.parent.core.count_region(self.key, &counter.counter)?;
            }
        }
        Ok(())
    }

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        // SAFETY: the caller vouches for both.
        unsafe {
            match command {
                FI_ENABLE => Ok(()),
                // Host memory is reached by its addresses alone, so it has nothing to refresh.
                FI_REFRESH => require(
                    self.descriptor.is_host(),
                    FI_ENOSYS,
                    "fi_mr_refresh does not support GPU memory",
                ),
                FI_GET_RAW_MR => {
                    let raw: &fi_mr_raw_attr = given(argument.cast())?;
                    forbid_flags(raw.flags, FI_EBADFLAGS, "fi_mr_raw_attr", &[])?;
                    put_bytes(&self.key.to_le_bytes(), raw.raw_key.cast(), raw.key_size)?;
                    put(raw.base_addr, self.base)
                }
                _ => Err(unknown_command(command)),
            }
        }
    }
}

pub static OPS: fi_ops_mr = fi_ops_mr {
    size: size_of::<fi_ops_mr>(),
    reg: Some(reg),
    regv: Some(regv),
    regattr: Some(regattr),
};

unsafe extern "C" fn reg(
    domain: fid_t,
    start: *const c_void,
    len: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    let iov = iovec { iov_base: start.cast_mut(), iov_len: len };
    // SAFETY: by the contract.
    unsafe { regv(domain, &iov, 1, access, offset, requested_key, flags, out, context) }
}

unsafe extern "C" fn regv(
    domain: fid_t,
    mr_iov: *const iovec,
    iov_count: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    let attr = fi_mr_attr {
        mr_iov,
        iov_count,
        access,
        offset,
        requested_key,
        context,
        ..Default::default()
    };
    // SAFETY: by the contract.
    unsafe { regattr(domain, &attr, flags, out) }
}

unsafe extern "C" fn regattr(
    domain: fid_t,
    attr: *const fi_mr_attr,
    flags: u64,
    out: *mut *mut fid_mr,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let (domain, parent) = Parent::of(domain)?;
        let attr = read_attr(attr, domain)?;
        forbid_flags(flags & !FLAGS, FI_EBADFLAGS, "fi_mr_reg", OTHER_FLAGS)?;
        let other_access = attr.access & !(LOCAL_ACCESS | REMOTE_ACCESS);
        forbid_flags(other_access, FI_EINVAL, "a region's access", CAPABILITIES)?;
        require(attr.offset == 0, FI_EINVAL, "a region's offset is reserved, and must be 0")?;
        require(attr.hmem_data.is_null(), FI_EINVAL, "hmem_data is reserved, and must be NULL")?;
        require(attr.iov_count <= REGION_IOV_LIMIT, FI_EINVAL, "iov_count is above mr_iov_limit")?;
        let dma_bufs =
            (flags & FI_MR_DMABUF != 0).then(|| array(attr.mr_iov.cast(), attr.iov_count));
        let dma_bufs: Option<&[fi_mr_dmabuf]> = dma_bufs.transpose()?;
        let ranges = match dma_bufs {
            Some(dma_bufs) => {
                dma_bufs.iter().map(|dma_buf| range_of(domain, dma_buf)).collect::<Result<_>>()?
            }
            None => array(attr.mr_iov, attr.iov_count)?.to_vec(),
        };
        let total = ranges.iter().try_fold(0usize, |sum, range| sum.checked_add(range.iov_len));
        require(total.is_some(), FI_EINVAL, "the segments are too long")?;

        let base_mr = (!attr.base_mr.is_null()).then(|| expect::<Mr, _>(attr.base_mr.cast_mut()));
        let base_mr = base_mr.transpose()?;
        require(
            base_mr.is_none() || dma_bufs.is_none(),
            FI_EINVAL,
            "a dma-buf cannot have a base_mr",
        )?;
        let segments = ranges.iter().enumerate().map(|(index, range)| match &base_mr {
            Some((base_mr, _)) => {
                parent.require_same(&base_mr.parent).and_then(|()| base_mr.part(range))
            }
            None => segment(domain, attr.iface, range, dma_bufs.map(|all| &all[index])),
        });
        let segments = segments.collect::<Result<Vec<Iov>>>()?;
        let base = match segments.first() {
            Some(first) if domain.config.mr_mode & FI_MR_VIRT_ADDR != 0 => first.address as u64,
            _ => 0,
        };

        let is_pinnable =
            |iov: &Iov| domain.pins_host_memory() || (iov.device.is_some() && domain.uses_efa());
        let is_source = attr.access & (FI_SEND | FI_WRITE) != 0;
        let mut _registered = Vec::new();
        for segment in segments.iter().filter(|iov| is_pinnable(iov)) {
            _registered.extend(parent.core.register_memory(segment.clone(), is_source)?);
        }
        let descriptor = Descriptor::new(
            segments.iter().filter_map(|iov| iov.device.clone()).collect(),
            _registered.iter().map(|registered| registered.pinnable.clone()).collect(),
        );

        // Local registrations need no key, and Open MPI gives them all the same.
        let (is_remote, mut key) = (attr.access & REMOTE_ACCESS != 0, attr.requested_key);
        if is_remote {
            let mut access = Access::empty();
            access.set(Access::READ, attr.access & FI_REMOTE_READ != 0);
            access.set(Access::WRITE, attr.access & FI_REMOTE_WRITE != 0);
            let auth_key = match array(attr.auth_key, attr.auth_key_size)? {
                [] => domain.config.job_key.clone(),
                own => Some(own.to_vec()),
            };
            let mut memory = Buffer::from_iovs(segments.clone());
            memory.add_pinnables(&descriptor.pinnables);
            key = parent.core.open_region(RegionSpec {
                takes_offsets: domain.config.has_rma_event,
                single_use: flags & FI_MR_SINGLE_USE != 0,
                auth_key,
                is_pinnable: segments.iter().all(is_pinnable),
                ..RegionSpec::new(memory, base, access, choose_key(domain, attr.requested_key)?)
            })?;
        }
        let head = fid_mr { fid: fid_of::<Mr>(attr.context), mem_desc: descriptor.as_ptr(), key };
        let (counter, _base_mr) = (Mutex::default(), base_mr.map(|(_, in_use)| in_use));
        object::open(
            out,
            head,
            Mr {
                parent,
                key,
                is_remote,
                segments,
                descriptor,
                base,
                counter,
                _base_mr,
                _registered,
            },
        )
    })
}

/// The caller's attributes, with zeros for the fields that its version lacks.
///
/// # Safety
///
/// `attr` must be null, or valid in the version that `domain` was opened with.
unsafe fn read_attr(attr: *const fi_mr_attr, domain: &Domain) -> Result<fi_mr_attr> {
    require(!attr.is_null(), FI_EINVAL, "the attributes are NULL")?;
    let version = domain.api_version;
    let len = if version >= FI_VERSION(2, 0) {
        size_of::<fi_mr_attr>()
    } else if version >= FI_VERSION(1, 19) {
        offset_of!(fi_mr_attr, page_size)
    } else if version >= FI_VERSION(1, 9) || domain.config.has_hmem {
        offset_of!(fi_mr_attr, hmem_data)
    } else if has_auth_keys(version) {
        offset_of!(fi_mr_attr, iface)
    } else {
        offset_of!(fi_mr_attr, auth_key_size)
    };
    // SAFETY: the caller vouches for it.
    Ok(unsafe { read_start(attr, len) })
}

/// The addresses of a range of a dma-buf, by which Weft reaches it.
fn range_of(domain: &Domain, dma_buf: &fi_mr_dmabuf) -> Result<iovec> {
    require(domain.config.has_hmem, FI_EINVAL, "FI_MR_DMABUF needs a domain with FI_HMEM")?;
    require(dma_buf.fd >= 0, FI_EINVAL, "the dma-buf has no descriptor")?;
    let reason = "a dma-buf without a base_addr cannot be reached; map it, and give its address";
    require(!dma_buf.base_addr.is_null(), FI_ENOSYS, reason)?;
    let start = dma_buf.base_addr.addr().checked_add(dma_buf.offset as usize);
    let start = start.ok_or_else(|| refuse(FI_EINVAL, "the offset in the dma-buf is too high"))?;
    Ok(iovec { iov_base: dma_buf.base_addr.with_addr(start), iov_len: dma_buf.len })
}

/// Finds out what memory `range` is, which may be part of a dma-buf.
fn segment(
    domain: &Domain,
    iface: fi_hmem_iface,
    range: &iovec,
    dma_buf: Option<&fi_mr_dmabuf>,
) -> Result<Iov> {
    let (address, len) = (range.iov_base.expose_provenance(), range.iov_len);
    if !domain.config.has_hmem {
        // fi_mr(3) has the iface ignored here, but the CPU would fault on what really is a GPU's.
        require(len == 0 || !Registration::is_closed_to_cpu(address), FI_ENOSYS, NEEDS_HMEM)?;
        return Ok(Iov { address, len, device: None });
    }
    let iface = match iface {
        FI_HMEM_SYSTEM => Iface::System,
        FI_HMEM_CUDA => Iface::Cuda,
        FI_HMEM_ROCR => Iface::Rocr,
        other => {
            let name = names::of_value(other, names!(FI_HMEM_ZE FI_HMEM_NEURON FI_HMEM_SYNAPSEAI));
            return Err(refuse(FI_ENOSYS, format!("iface {name} is not supported")));
        }
    };
    let memory = Registration::new(address, len, iface, &domain.core.settings().hmem());
    let mut memory = memory.map_err(weft_fabric::Error::from)?;
    // Only a card needs the descriptor, and for CUDA memory Weft can make a dma-buf at any time.
    let is_needed = memory.iface() == Iface::Rocr && domain.uses_efa();
    if let Some(dma_buf) = dma_buf.filter(|_| is_needed) {
        // SAFETY: the number is not negative, and the kernel checks the rest.
        let copy = unsafe { BorrowedFd::borrow_raw(dma_buf.fd) }.try_clone_to_owned();
        let copy =
            copy.map_err(|error| refuse(FI_EINVAL, format!("the dma-buf's descriptor: {error}")))?;
        memory = memory.with_dma_buf(copy, dma_buf.base_addr.addr());
    }
    Ok(Iov { address, len, device: (!memory.is_host()).then(|| Arc::new(memory)) })
}

/// Programs that count remote writes, libfabric's own tests among them, often exchange neither keys
/// nor addresses, whatever modes they offer. So their regions also answer to the key that was asked
/// for, and to offsets.
fn choose_key(domain: &Domain, requested: u64) -> Result<Key> {
    let is_usable = requested != FI_KEY_NOTAVAIL;
    if domain.config.mr_mode & FI_MR_PROV_KEY == 0 {
        require(is_usable, FI_EKEYREJECTED, "the requested_key is FI_KEY_NOTAVAIL")?;
        Ok(Key::Chosen(requested))
    } else if domain.config.has_rma_event && is_usable {
        Ok(Key::Preferred(requested))
    } else {
        Ok(Key::Random)
    }
}

impl Mr {
    /// A segment of a sub-region, which is the same memory as the segment here that holds it.
    fn part(&self, range: &iovec) -> Result<Iov> {
        let (address, len) = (range.iov_base.expose_provenance(), range.iov_len);
        let holds = |whole: &&Iov| {
            let room =
                address.checked_sub(whole.address).and_then(|skip| whole.len.checked_sub(skip));
            room.is_some_and(|room| len <= room)
        };
        let whole = self.segments.iter().find(holds);
        let whole =
            whole.ok_or_else(|| refuse(FI_EINVAL, "the region is not within its base_mr"))?;
        Ok(Iov { address, len, device: whole.device.clone() })
    }
}
