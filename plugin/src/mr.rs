//! `fid_mr`.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use libfabric_sys::*;
use parking_lot::Mutex;
use weft_fabric::hmem::{Iface, Registration};
use weft_fabric::{Access, Buffer, IOV_LIMIT, Iov, Key, RegionSpec};

use crate::boundary::{Errno, Result, array, given, put, put_bytes, refuse, require, status};
use crate::cntr::Cntr;
use crate::descriptor::Descriptor;
use crate::domain::Parent;
use crate::endpoint::Endpoint;
use crate::object::{self, Class, Use, downcast, expect, fid_of};

pub struct Mr {
    parent: Parent,
    /// Its key, if peers may reach it.
    region: Option<u64>,
    _descriptor: Box<Descriptor>,
    base: u64,
    counter: Mutex<Option<Use>>,
}

impl Class for Mr {
    type Head = fid_mr;
    const CLASS: usize = FI_CLASS_MR;

    fn close(&self) -> Result {
        let Some(key) = self.region else { return Ok(()) };
        self.parent.close_with(|core| core.close_region(key))
    }

    unsafe fn bind(&self, other: fid_t, flags: u64) -> Result {
        // SAFETY: the caller vouches for it.
        unsafe {
            // A region is open to every endpoint of its domain already.
            if let Some((endpoint, _)) = downcast::<Endpoint>(other) {
                return self.parent.require_same(&endpoint.parent);
            }
            let (counter, in_use) = expect::<Cntr, _>(other)?;
            self.parent.require_same(&counter.parent)?;
            require(
                flags == FI_REMOTE_WRITE,
                FI_EBADFLAGS,
                "a region's counter counts FI_REMOTE_WRITE",
            )?;
            let mut bound = self.counter.lock();
            if let Some(key) = self.region {
                self.parent.core.count_region(key, &counter.counter)?;
            }
            *bound = Some(in_use);
        }
        Ok(())
    }

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        // SAFETY: the caller vouches for both.
        unsafe {
            match command {
                // Nothing is pinned or cached, so there is nothing to enable or refresh.
                FI_ENABLE | FI_REFRESH => Ok(()),
                FI_GET_RAW_MR => {
                    let raw: &fi_mr_raw_attr = given(argument.cast())?;
                    let key = self.region.unwrap_or(FI_KEY_NOTAVAIL);
                    put_bytes(&key.to_le_bytes(), raw.raw_key.cast(), raw.key_size)?;
                    put(raw.base_addr, self.base)
                }
                _ => Err(Errno(FI_ENOSYS)),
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
    const HARMLESS: u64 =
        FI_RMA_EVENT | FI_HMEM_DEVICE_ONLY | FI_HMEM_HOST_ALLOC | FI_MR_SINGLE_USE;
    // SAFETY: by the contract. Fields are read one by one, as an older caller's struct is shorter.
    status(|| unsafe {
        let (domain, parent) = Parent::of(domain)?;
        require(!attr.is_null(), FI_EINVAL, "the attributes are NULL")?;
        require(
            flags & !HARMLESS == 0,
            FI_EBADFLAGS,
            "a flag of this registration is not supported",
        )?;
        require((*attr).iov_count <= IOV_LIMIT, FI_EINVAL, "too many segments")?;
        let segments = array((*attr).mr_iov, (*attr).iov_count)?;
        let total =
            segments.iter().try_fold(0usize, |sum, segment| sum.checked_add(segment.iov_len));
        require(total.is_some(), FI_EINVAL, "the segments are too long")?;
        // fi_mr(3): the iface is ignored unless FI_HMEM was asked for.
        let claimed = match domain.has_hmem.then(|| (*attr).iface) {
            None => None,
            Some(FI_HMEM_SYSTEM) => Some(Iface::System),
            Some(FI_HMEM_CUDA) => Some(Iface::Cuda),
            Some(FI_HMEM_ROCR) => Some(Iface::Rocr),
            Some(_) => {
                return Err(refuse(FI_ENOSYS, "of device memory only CUDA and ROCr are supported"));
            }
        };
        let is_device = domain.api_version >= FI_VERSION(1, 9) && (*attr).iface != FI_HMEM_SYSTEM;
        require(claimed.is_some() || !is_device, FI_ENOSYS, "device memory needs FI_HMEM")?;

        let config = parent.core.settings().hmem();
        let iovs = segments.iter().map(|segment| {
            let (address, len) = (segment.iov_base.expose_provenance(), segment.iov_len);
            let memory =
                claimed.map(|iface| Registration::new(address, len, iface, &config)).transpose()?;
            Ok(Iov {
                address,
                len,
                device: memory.filter(|memory| !memory.is_host()).map(Arc::new),
            })
        });
        let iovs = iovs.collect::<weft_fabric::Result<Vec<Iov>>>()?;
        let devices = iovs.iter().filter_map(|iov| iov.device.clone()).collect();
        let descriptor = Descriptor::new(devices);

        let mut access = Access::empty();
        access.set(Access::READ, (*attr).access & FI_REMOTE_READ != 0);
        access.set(Access::WRITE, (*attr).access & FI_REMOTE_WRITE != 0);
        let base = match iovs.first() {
            Some(first) if domain.mr_mode & FI_MR_VIRT_ADDR != 0 => first.address as u64,
            _ => (*attr).offset,
        };
        let requested = (*attr).requested_key;
        let key =
            if domain.mr_mode & FI_MR_PROV_KEY != 0 { Key::Random } else { Key::Chosen(requested) };
        // Local registrations need no key, and Open MPI gives them all the same.
        let spec = RegionSpec { memory: Buffer::from_iovs(iovs), base, access, key };
        let region = (!access.is_empty()).then(|| parent.core.open_region(spec)).transpose()?;

        let (mem_desc, key) = (descriptor.as_ptr(), region.unwrap_or(requested));
        let head = fid_mr { fid: fid_of::<Mr>((*attr).context), mem_desc, key };
        object::open(
            out,
            head,
            Mr { parent, region, _descriptor: descriptor, base, counter: Mutex::default() },
        )
    })
}
