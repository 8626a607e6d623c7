//! `libcuda`: virtual memory management and pools.

use std::os::fd::IntoRawFd;
use std::sync::Arc;

use crate::cuda::{array, current};
use crate::machine::Machine;
use crate::memory::{Backing, GRANULE, Handle, Sort};
use crate::objects::{Physical, Pool};
use crate::status::{DEVICES, INVALID_HANDLE, INVALID_VALUE, OUT_OF_MEMORY, Result, require};

const POSIX_DESCRIPTOR: u32 = 1;
const READ_WRITE: u32 = 3;
const DEVICE: u32 = 1;
const HOST_NUMA: u32 = 3;

#[repr(C)]
#[derive(Clone, Copy)]
struct Location {
    kind: u32,
    id: u32,
}

#[repr(C)]
struct Access {
    location: Location,
    flags: u32,
}

/// How both a `CUmemAllocationProp` and a `CUmemPoolProps` begin.
#[repr(C)]
struct Properties {
    kind: u32,
    handle_types: u32,
    location: Location,
}

impl Machine {
    fn add_handle(&mut self, physical: Physical) -> usize {
        let id = self.new_id();
        self.handles.insert(id, physical);
        id
    }

    fn physical(&self, handle: usize) -> Result<Physical> {
        self.handles.get(&handle).cloned().ok_or(INVALID_HANDLE)
    }

    fn add_pool(&mut self, device: Option<u32>) -> usize {
        let id = self.new_id();
        self.pools.insert(id, Pool { device, exported: false });
        id
    }

    fn pool_device(&self, pool: usize) -> Result<u32> {
        self.pools.get(&pool).and_then(|pool| pool.device).ok_or(INVALID_VALUE)
    }

    /// The starts of the VMM mappings that exactly fill a range.
    fn mappings(&mut self, start: usize, len: usize) -> Result<Vec<usize>> {
        let (mut starts, mut next) = (Vec::new(), start);
        while next < start + len {
            let region = self.memory.at(next)?;
            require(region.span.start == next && matches!(region.sort, Sort::Vmm { .. }))?;
            starts.push(next);
            next = region.span.end;
        }
        require(next == start + len).map(|()| starts)
    }
}

fn descriptor_of(backing: &Backing) -> Result<i32> {
    Ok(backing.file.try_clone().or(Err(OUT_OF_MEMORY))?.into_raw_fd())
}

fn from_descriptor(descriptor: usize, kind: u32) -> Result<Arc<Backing>> {
    require(kind == POSIX_DESCRIPTOR)?;
    Backing::reopen(&format!("/proc/self/fd/{descriptor}"))
}

exports! { gpu;
    fn cuMemCreate(handle: &mut usize, len: usize, properties: &Properties, flags: u64) {
        let Properties { location, handle_types, .. } = *properties;
        require(len.is_multiple_of(GRANULE) && location.id < DEVICES)?;
        let shareable = handle_types == POSIX_DESCRIPTOR;
        let sort = Sort::Vmm { on_host: location.kind != DEVICE, shareable };
        let backing = Backing::create(len)?;
        *handle = gpu.add_handle(Physical { backing, sort, device: location.id, imported: false });
    }
    fn cuMemRetainAllocationHandle(handle: &mut usize, address: usize) {
        let region = gpu.memory.at(address)?;
        require(matches!(region.sort, Sort::Vmm { .. }))?;
        let (sort, device, imported) = (region.sort, region.device, region.imported);
        let backing = region.backing.clone();
        *handle = gpu.add_handle(Physical { backing, sort, device, imported });
    }
    fn cuMemRelease(handle: usize) {
        let existed = gpu.handles.remove(&handle).is_some();
        gpu.insist(existed, "released an allocation handle twice")?;
    }
    fn cuMemGetAllocationPropertiesFromHandle(properties: &mut Properties, handle: usize) {
        let physical = gpu.physical(handle)?;
        let Sort::Vmm { on_host, shareable } = physical.sort else { return Err(INVALID_VALUE) };
        let location = Location { kind: if on_host { HOST_NUMA } else { DEVICE }, id: physical.device };
        *properties = Properties { kind: 1, handle_types: shareable.into(), location };
    }
    fn cuMemExportToShareableHandle(descriptor: &mut i32, handle: usize, kind: u32, flags: u64) {
        let physical = gpu.physical(handle)?;
        require(kind == POSIX_DESCRIPTOR && matches!(physical.sort, Sort::Vmm { shareable: true, .. }))?;
        *descriptor = descriptor_of(&physical.backing)?;
    }
    fn cuMemImportFromShareableHandle(handle: &mut usize, descriptor: usize, kind: u32) {
        let backing = from_descriptor(descriptor, kind)?;
        let sort = Sort::Vmm { on_host: false, shareable: false };
        *handle = gpu.add_handle(Physical { backing, sort, device: current()?, imported: true });
    }

    fn cuMemAddressReserve(base: &mut usize, len: usize, alignment: usize, hint: usize, flags: u64) {
        require(len.is_multiple_of(GRANULE))?;
        *base = gpu.memory.reserve(len)?;
    }
    fn cuMemAddressFree(base: usize, len: usize) {
        let is_empty = gpu.memory.regions.range(base..base + len).next().is_none();
        let is_reserved = gpu.memory.reservations.get(&base) == Some(&len);
        gpu.insist(is_empty && is_reserved, "freed addresses that are mapped or not reserved")?;
        gpu.memory.reservations.remove(&base);
    }
    fn cuMemMap(start: usize, len: usize, offset: usize, handle: usize, flags: u64) {
        let Physical { backing, sort, device, imported } = gpu.physical(handle)?;
        require(offset == 0 && len == backing.len && gpu.memory.at(start).is_err())?;
        gpu.place(start, backing, sort, device).imported = imported;
    }
    fn cuMemUnmap(start: usize, len: usize) {
        for mapping in gpu.mappings(start, len)? {
            gpu.displace(mapping)?;
        }
    }
    fn cuMemSetAccess(start: usize, len: usize, access: *const Access, count: usize) {
        for mapping in gpu.mappings(start, len)? {
            let region = gpu.memory.at(mapping)?;
            for Access { location, flags } in array(access, count) {
                require(*flags == READ_WRITE && location.id < DEVICES)?;
                if location.kind == DEVICE {
                    region.gpu_access[location.id as usize] = true;
                } else {
                    require(!region.is_on_device())?;
                    region.open_to_cpu();
                }
            }
        }
    }
    fn cuMemGetAccess(flags: &mut u64, location: &Location, address: usize) {
        let region = gpu.memory.at(address)?;
        let granted = match location.kind {
            DEVICE => *region.gpu_access.get(location.id as usize).ok_or(INVALID_VALUE)?,
            HOST_NUMA => region.cpu_access,
            // Like the real driver, this claims access for a CPU that would fault.
            _ => true,
        };
        *flags = if granted { READ_WRITE.into() } else { 0 };
    }

    fn cuMemPoolCreate(pool: &mut usize, properties: &Properties) {
        require(properties.location.kind == DEVICE && properties.handle_types == POSIX_DESCRIPTOR)?;
        *pool = gpu.add_pool(Some(properties.location.id));
    }
    fn cuMemPoolDestroy(pool: usize) {
        let existed = gpu.pools.remove(&pool).is_some();
        gpu.insist(existed, "destroyed a pool twice")?;
    }
    fn cuMemAllocFromPoolAsync(base: &mut usize, len: usize, pool: usize, stream: usize) {
        *base = gpu.allocate(Sort::Pool(pool), len, gpu.pool_device(pool)?)?;
    }
    fn cuMemPoolSetAccess(pool: usize, access: &Access, count: usize) {
        require(count == 1 && access.location.kind == DEVICE && access.flags == READ_WRITE)?;
        gpu.pools.get_mut(&pool).ok_or(INVALID_VALUE)?.device = Some(access.location.id);
    }
    fn cuMemPoolExportToShareableHandle(descriptor: &mut i32, pool: usize, kind: u32, flags: u64) {
        require(kind == POSIX_DESCRIPTOR)?;
        gpu.pools.get_mut(&pool).ok_or(INVALID_VALUE)?.exported = true;
        *descriptor = descriptor_of(&*Backing::create(1)?)?;
    }
    fn cuMemPoolImportFromShareableHandle(pool: &mut usize, descriptor: usize, kind: u32, flags: u64) {
        from_descriptor(descriptor, kind)?;
        *pool = gpu.add_pool(None);
    }
    fn cuMemPoolExportPointer(handle: *mut Handle, base: usize) {
        let Sort::Pool(pool) = gpu.memory.at(base)?.sort else { return Err(INVALID_VALUE) };
        require(gpu.pools.get(&pool).is_some_and(|pool| pool.exported))?;
        gpu.export(base, |_| true)?.store(handle);
    }
    fn cuMemPoolImportPointer(base: &mut usize, pool: usize, handle: *const Handle) {
        *base = gpu.import(&Handle::load(handle), Sort::Pool(pool), gpu.pool_device(pool)?)?;
    }
}
