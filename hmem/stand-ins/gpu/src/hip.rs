//! `libamdhip64`, behaving as the release in the file name that it was loaded by.

use std::cell::Cell;

use crate::memory::{CAPACITY, Handle, Sort};
use crate::status::{DEVICES, INVALID_VALUE, require, uuid, write_pci_address};
use crate::thread::{HIP_ERROR, HIP_MAJOR};

thread_local! {
    static DEVICE: Cell<u32> = const { Cell::new(0) };
}

#[unsafe(no_mangle)]
extern "C" fn hipGetLastError() -> i32 {
    HIP_ERROR.take()
}

#[unsafe(no_mangle)]
extern "C" fn hipPeekAtLastError() -> i32 {
    HIP_ERROR.get()
}

#[repr(C)]
#[derive(Default)]
struct Attributes {
    memory_type: u32,
    device: u32,
    device_pointer: usize,
    host_pointer: usize,
    is_managed: u32,
    allocation_flags: u32,
}

exports! { gpu;
    fn hipRuntimeGetVersion(version: &mut u32) { *version = *HIP_MAJOR * 10_000_000 + 200_000 }

    fn hipGetDeviceCount(count: &mut u32) { *count = DEVICES }
    fn hipDeviceGetUuid(output: &mut [u8; 16], device: u32) { *output = uuid(device)? }
    fn hipDeviceGetPCIBusId(output: &mut [u8; 13], len: i32, device: u32) { write_pci_address(output, len, device)? }
    fn hipMemGetHandleForAddressRange(descriptor: &mut i32, start: usize, len: usize, kind: u32, flags: u64) {
        require(*HIP_MAJOR >= 7 && kind == 1 && flags == 0)?;
        *descriptor = gpu.dma_buf(start, len)?;
    }
    fn hipGetDevice(device: &mut u32) { *device = DEVICE.get() }
    fn hipSetDevice(device: u32) {
        require(device < DEVICES)?;
        DEVICE.set(device);
    }

    fn hipPointerGetAttributes(attributes: &mut Attributes, address: usize) {
        let host = u32::from(*HIP_MAJOR >= 6);
        let is_locked = gpu.memory.is_page_locked(address);
        *attributes = Attributes::default();
        match gpu.memory.at(address) {
            Ok(region) => {
                attributes.memory_type = host + u32::from(region.is_on_device());
                attributes.device = region.device;
                attributes.is_managed = (region.sort == Sort::Managed).into();
            }
            Err(_) if is_locked => attributes.memory_type = host,
            Err(_) if *HIP_MAJOR < 6 => return Err(INVALID_VALUE),
            Err(_) => {}
        }
    }
    fn hipPointerGetAttribute(buffer_id: &mut u32, name: u32, address: usize) {
        require(name == 7)?;
        *buffer_id = gpu.memory.at(address)?.id as u32;
    }
    fn hipMemGetAddressRange(base: &mut usize, len: &mut usize, address: usize) {
        let span = &gpu.memory.at(address)?.span;
        (*base, *len) = (span.start, span.len());
    }
    fn hipMemGetInfo(free: &mut usize, total: &mut usize) {
        (*free, *total) = (gpu.memory.free_bytes(), CAPACITY);
    }

    fn hipMalloc(base: &mut usize, len: usize) { *base = gpu.allocate(Sort::Device, len, DEVICE.get())? }
    fn hipMallocManaged(base: &mut usize, len: usize, flags: u32) {
        *base = gpu.allocate(Sort::Managed, len, DEVICE.get())?;
    }
    fn hipHostMalloc(base: &mut usize, len: usize, flags: u32) {
        *base = gpu.allocate(Sort::Pinned, len, DEVICE.get())?;
    }
    fn hipFree(base: usize) { gpu.free(base, |region| !region.imported && region.sort != Sort::Pinned)? }
    fn hipHostFree(base: usize) { gpu.free(base, |region| region.sort == Sort::Pinned)? }
    fn hipHostRegister(start: usize, len: usize, flags: u32) { gpu.lock_pages(start, len)? }
    fn hipHostUnregister(start: usize) { gpu.unlock_pages(start)? }

    fn hipIpcGetMemHandle(handle: *mut Handle, base: usize) {
        gpu.export(base, |sort| sort == Sort::Device)?.store(handle);
    }
    fn hipIpcOpenMemHandle(base: &mut usize, handle: Handle, flags: u32) {
        require(flags == u32::from(*HIP_MAJOR >= 6))?;
        *base = gpu.import(&handle, Sort::Device, DEVICE.get())?;
    }
    fn hipIpcCloseMemHandle(base: usize) {
        gpu.free(base, |region| region.imported && region.device == DEVICE.get())?;
    }

    fn hipStreamCreateWithPriority(stream: &mut usize, flags: u32, priority: i32) {
        *stream = gpu.create_stream(flags, priority == 0, DEVICE.get())?;
    }
    fn hipStreamDestroy(stream: usize) { gpu.destroy_stream(stream, DEVICE.get())? }
    fn hipStreamSynchronize(stream: usize) { gpu.synchronize(stream, DEVICE.get())? }
    fn hipEventCreateWithFlags(event: &mut usize, flags: u32) { *event = gpu.create_event(DEVICE.get()) }
    fn hipEventDestroy(event: usize) { gpu.destroy_event(event, DEVICE.get())? }
    fn hipEventRecord(event: usize, stream: usize) { gpu.record(event, stream, DEVICE.get())? }
    fn hipEventQuery(event: usize) { gpu.query(event, DEVICE.get())? }
    fn hipMemcpyAsync(to: usize, from: usize, len: usize, direction: u32, stream: usize) {
        require(direction == 4)?;
        gpu.queue_copy(to, from, len, stream, DEVICE.get())?;
    }
}
