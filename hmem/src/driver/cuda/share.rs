//! CUDA's three ways of sharing memory between processes, and its way of sharing it with a card.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use cudarc::driver::sys;

use super::call::cu;
use super::classify::{extent, pool};
use super::vmm::{self, Access, Location, POSIX_DESCRIPTOR, Physical};
use crate::driver::interface::{Allocation, Handle, IpcMethod, Mapped, NO_DESCRIPTOR};
use crate::error::{Error, Result, log_failure};
use crate::range::AddrRange;

/// How many imports use each pool and each pooled address. Importing either again gives the same
/// one, but the driver does not count that, so only the last user may let go.
static POOL_USERS: Mutex<Users> = Mutex::new(Users(BTreeMap::new()));

struct Users(BTreeMap<PoolPart, usize>);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum PoolPart {
    Pool(usize),
    Address(u64),
}

impl Users {
    fn add(&mut self, part: PoolPart) {
        *self.0.entry(part).or_default() += 1;
    }

    /// True if nobody else uses `part`.
    fn remove(&mut self, part: PoolPart) -> bool {
        let others = self.0.remove(&part).map_or(0, |users| users - 1);
        self.0.extend((others > 0).then_some((part, others)));
        others == 0
    }

    /// # Safety
    /// The caller is done with the pool.
    unsafe fn leave_pool(&mut self, pool: usize) -> Result<()> {
        if self.remove(PoolPart::Pool(pool)) {
            // SAFETY: so is everybody else.
            unsafe { cu!(cuMemPoolDestroy(pool as _)) }
        } else {
            Ok(())
        }
    }
}

pub fn handle(allocation: &Allocation) -> Result<Handle> {
    let mut handle: Handle = [0; _];
    let (output, base) = (&raw mut handle, allocation.range.start as u64);
    // SAFETY: both C types are 64 plain bytes.
    unsafe {
        match allocation.method {
            IpcMethod::Legacy => cu!(cuIpcGetMemHandle(output.cast(), base))?,
            IpcMethod::Pool => {
                // The driver exports pointers only from a pool that has itself been exported.
                drop(descriptor(allocation)?);
                cu!(cuMemPoolExportPointer(output.cast(), base))?
            }
            IpcMethod::Vmm | IpcMethod::Pointer => {}
        }
    }
    Ok(handle)
}

pub fn descriptor(allocation: &Allocation) -> Result<OwnedFd> {
    let mut descriptor: RawFd = -1;
    let (output, base) = ((&raw mut descriptor).cast(), allocation.range.start);
    match allocation.method {
        IpcMethod::Vmm => {
            let physical = Physical::under(base)?;
            // SAFETY: the handle is live, and the output for this type is an `int`.
            unsafe { cu!(cuMemExportToShareableHandle(output, physical.0, POSIX_DESCRIPTOR, 0)) }?;
        }
        IpcMethod::Pool => {
            let pool = pool(base)?;
            // SAFETY: the pool holds a live allocation, and the output for this type is an `int`.
            unsafe { cu!(cuMemPoolExportToShareableHandle(output, pool, POSIX_DESCRIPTOR, 0)) }?;
        }
        IpcMethod::Legacy | IpcMethod::Pointer => return Err(NO_DESCRIPTOR),
    }
    // SAFETY: the driver has just opened it for us.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}

pub fn dma_buf(pages: AddrRange) -> Result<OwnedFd> {
    let mut descriptor: RawFd = -1;
    let (output, start) = ((&raw mut descriptor).cast(), pages.start as u64);
    let kind = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
    // SAFETY: the output for this type is an `int`, which the driver opens for us.
    unsafe {
        cu!(cuMemGetHandleForAddressRange(output, start, pages.len, kind, 0))?;
        Ok(OwnedFd::from_raw_fd(descriptor))
    }
}

pub fn open(
    method: IpcMethod,
    handle: &Handle,
    descriptor: Option<BorrowedFd>,
    len: usize,
    device: u32,
) -> Result<Mapped> {
    let descriptor = descriptor.map(|fd| fd.as_raw_fd() as usize).ok_or(Error::NeedsDescriptor);
    let access = Access::read_write(Location::device(device));
    let mapped = match method {
        IpcMethod::Pointer => return Err(Error::Malformed("a pointer of another process")),
        IpcMethod::Legacy => open_legacy(handle)?,
        IpcMethod::Pool => open_pooled(handle, descriptor?, &access)?,
        // Mapping fails if `len` is more than the allocation holds.
        IpcMethod::Vmm => return open_virtual(descriptor?, len, access),
    };
    match extent(mapped.range.start) {
        Ok(whole) => Ok(Mapped {
            pool: mapped.pool,
            ..Mapped::new(mapped.range.start, whole.end() - mapped.range.start)
        }),
        Err(error) => {
            // SAFETY: nobody else has seen the mapping.
            log_failure(unsafe { close(method, mapped) });
            Err(error)
        }
    }
}

fn open_legacy(handle: &Handle) -> Result<Mapped> {
    let handle = sys::CUipcMemHandle { reserved: handle.map(|byte| byte as _) };
    let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
    let mut base = 0;
    // SAFETY: the output is a local.
    unsafe { cu!(cuIpcOpenMemHandle_v2(&mut base, handle, flags)) }?;
    Ok(Mapped::new(base as usize, 0))
}

fn open_virtual(descriptor: usize, len: usize, access: Access) -> Result<Mapped> {
    let mut handle = 0;
    // SAFETY: the output is a local, and the "pointer" is a descriptor.
    unsafe { cu!(cuMemImportFromShareableHandle(&mut handle, descriptor as _, POSIX_DESCRIPTOR)) }?;
    let range = vmm::map(&[Physical(handle)], len, &[access])?;
    Ok(Mapped::new(range.start, range.len))
}

fn open_pooled(handle: &Handle, descriptor: usize, access: &Access) -> Result<Mapped> {
    let mut data = sys::CUmemPoolPtrExportData { reserved: *handle };
    let (mut pool, mut base) = (null_mut(), 0);
    let mut users = POOL_USERS.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: the outputs are locals, the "pointer" is a descriptor, and we count as a user.
    unsafe {
        cu!(cuMemPoolImportFromShareableHandle(&mut pool, descriptor as _, POSIX_DESCRIPTOR, 0))?;
        users.add(PoolPart::Pool(pool as usize));
        cu!(cuMemPoolSetAccess(pool, std::ptr::from_ref(access).cast(), 1))
            .and_then(|()| cu!(cuMemPoolImportPointer(&mut base, pool, &mut data)))
            .inspect_err(|_| log_failure(users.leave_pool(pool as usize)))?;
    }
    users.add(PoolPart::Address(base));
    Ok(Mapped { pool: pool as usize, ..Mapped::new(base as usize, 0) })
}

/// # Safety
/// `mapped` was made by this method, and nothing uses it any more.
pub unsafe fn close(method: IpcMethod, mapped: Mapped) -> Result<()> {
    let base = mapped.range.start as u64;
    // SAFETY: the caller's promise.
    unsafe {
        match method {
            IpcMethod::Pointer => Ok(()),
            IpcMethod::Legacy => cu!(cuIpcCloseMemHandle(base)),
            IpcMethod::Vmm => vmm::unmap(mapped.range, mapped.range.len),
            IpcMethod::Pool => {
                let mut users = POOL_USERS.lock().unwrap_or_else(PoisonError::into_inner);
                if users.remove(PoolPart::Address(base)) {
                    log_failure(cu!(cuMemFree_v2(base)));
                }
                users.leave_pool(mapped.pool)
            }
        }
    }
}
