//! `libcuda`: contexts, plain allocations, streams and copies.

use std::cell::Cell;

use crate::machine::Machine;
use crate::memory::{CAPACITY, Handle, Sort};
use crate::status::{
    DEVICES, INVALID_CONTEXT, INVALID_VALUE, NOT_INITIALIZED, NOT_READY, Result, require, uuid,
    write_pci_address,
};

/// Device 0's primary context; the others follow.
const FIRST_CONTEXT: usize = 0x1000;

thread_local! {
    /// The context stack, four bits to an entry, each the device plus one.
    static STACK: Cell<u64> = const { Cell::new(0) };
}

/// The device of the thread's current context.
pub fn current() -> Result<u32> {
    (STACK.get() as u32 & 15).checked_sub(1).ok_or(INVALID_CONTEXT)
}

/// One side of a `CUDA_MEMCPY2D`.
#[repr(C)]
struct Side {
    x: usize,
    y: usize,
    memory_type: u32,
    host: usize,
    device: usize,
    array: usize,
    pitch: usize,
}

#[repr(C)]
struct Rows {
    from: Side,
    to: Side,
    width: usize,
    height: usize,
}

pub fn array<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: the C caller passes an array of this length, which outlives the call.
    unsafe { std::slice::from_raw_parts(first, count) }
}

/// An attribute's value and its width in bytes. Foreign memory has all zeroes.
fn attribute(gpu: &mut Machine, name: u32, address: usize) -> Result<(usize, usize)> {
    let width = match name {
        2 | 6 | 8 | 9 | 10 | 16 => 4,
        1 | 3 | 7 | 14 | 17 => 8,
        _ => return Err(INVALID_VALUE),
    };
    if matches!(name, 3 | 16) {
        let is_reachable = gpu.reachable(address, current()?).is_some();
        return Ok((usize::from(is_reachable) * if name == 3 { address } else { 3 }, width));
    }
    let is_locked = gpu.memory.is_page_locked(address);
    let value = match (gpu.memory.at(address), name) {
        (Err(_), 1) if is_locked => FIRST_CONTEXT,
        (Err(_), 2) if is_locked => 1,
        (Err(_), _) => 0,
        (Ok(region), _) => match (name, region.sort) {
            (1, Sort::Device | Sort::Managed | Sort::Pinned) => {
                FIRST_CONTEXT + region.device as usize
            }
            (2, Sort::Pinned | Sort::Vmm { on_host: true, .. }) => 1,
            (2, _) => 2,
            (6, _) => region.synchronous.into(),
            (7, _) => region.id,
            (9, _) => region.device as usize,
            (8, Sort::Managed) | (10, Sort::Device) => 1,
            (14, Sort::Pool(_) | Sort::Vmm { shareable: true, .. }) => 1,
            (17, Sort::Pool(pool)) => pool,
            _ => 0,
        },
    };
    Ok((value, width))
}

exports! { gpu;
    fn cuInit(flags: u32) {
        require(flags == 0)?;
        gpu.is_initialised = true;
    }
    fn cuDriverGetVersion(version: &mut i32) { *version = 13000 }
    fn cuDeviceGetCount(count: &mut u32) { *count = gpu.is_initialised.then_some(DEVICES).ok_or(NOT_INITIALIZED)? }
    fn cuDeviceGetPCIBusId(output: &mut [u8; 13], len: i32, device: u32) { write_pci_address(output, len, device)? }
    fn cuDeviceGetUuid_v2(output: &mut [u8; 16], device: u32) { *output = uuid(device)? }

    fn cuDevicePrimaryCtxGetState(device: u32, flags: &mut u32, active: &mut i32) {
        *active = (*gpu.contexts.get(device as usize).ok_or(INVALID_VALUE)? > 0).into();
    }
    fn cuDevicePrimaryCtxRetain(context: &mut usize, device: u32) {
        let count = gpu.contexts.get_mut(device as usize).ok_or(INVALID_VALUE)?;
        gpu.context_starts[device as usize] += u64::from(*count == 0);
        *count += 1;
        *context = FIRST_CONTEXT + device as usize;
    }
    fn cuDevicePrimaryCtxRelease_v2(device: u32) {
        let is_retained = gpu.contexts.get(device as usize).is_some_and(|&count| count > 0);
        gpu.insist(is_retained, "released a context that was not retained")?;
        gpu.contexts[device as usize] -= 1;
    }
    fn cuCtxPushCurrent_v2(context: usize) {
        let device = context.wrapping_sub(FIRST_CONTEXT);
        let is_alive = gpu.contexts.get(device).is_some_and(|&count| count > 0);
        gpu.insist(is_alive, "entered a context that does not exist")?;
        STACK.set(STACK.get() << 4 | (device as u64 + 1));
    }
    fn cuCtxSetCurrent(context: usize) {
        let device = context.wrapping_sub(FIRST_CONTEXT);
        require(gpu.contexts.get(device).is_some_and(|&count| count > 0))?;
        STACK.set(STACK.get() & !15 | (device as u64 + 1));
    }
    fn cuCtxPopCurrent_v2(context: &mut usize) {
        *context = FIRST_CONTEXT + current()? as usize;
        STACK.set(STACK.get() >> 4);
    }
    fn cuCtxGetCurrent(context: &mut usize) {
        *context = current().map_or(0, |device| FIRST_CONTEXT + device as usize);
    }
    fn cuCtxRecordEvent(context: usize, event: usize) {
        require(context == FIRST_CONTEXT + current()? as usize)?;
        gpu.record_all(event, current()?)?
    }
    fn cuCtxGetDevice(device: &mut u32) { *device = current()? }

    fn cuCtxGetId(context: usize, id: &mut u64) {
        require(context == 0)?;
        *id = gpu.context_starts[current()? as usize] * u64::from(DEVICES) + u64::from(current()?);
    }



    fn cuPointerGetAttributes(count: u32, names: *const u32, outputs: *const usize, address: usize) {
        for (&name, &output) in array(names, count as usize).iter().zip(array(outputs, count as usize)) {
            // SAFETY: the C caller passes outputs as wide as their attributes.
            unsafe {
                match attribute(gpu, name, address)? {
                    (value, 4) => *(output as *mut u32) = value as u32,
                    (value, _) => *(output as *mut usize) = value,
                }
            }
        }
    }
    fn cuPointerSetAttribute(value: &u32, name: u32, address: usize) {
        let region = gpu.memory.at(address)?;
        require(name == 6 && !matches!(region.sort, Sort::Vmm { .. }))?;
        region.synchronous = *value != 0;
    }
    fn cuMemGetAddressRange_v2(base: &mut usize, len: &mut usize, address: usize) {
        current()?;
        let locked = gpu.reachable(address, current()?).ok_or(INVALID_VALUE);
        let span = gpu.memory.at(address).map(|region| region.span.clone()).or(locked)?;
        (*base, *len) = (span.start, span.len());
    }
    fn cuMemGetHandleForAddressRange(descriptor: &mut i32, start: usize, len: usize, kind: u32, flags: u64) {
        current()?;
        require(kind == 1 && flags == 0)?;
        *descriptor = gpu.dma_buf(start, len)?;
    }
    fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize) {
        (*free, *total) = (gpu.memory.free_bytes(), CAPACITY);
    }

    fn cuMemAlloc_v2(base: &mut usize, len: usize) { *base = gpu.allocate(Sort::Device, len, current()?)? }
    fn cuMemAllocManaged(base: &mut usize, len: usize, flags: u32) {
        *base = gpu.allocate(Sort::Managed, len, current()?)?;
    }
    fn cuMemHostAlloc(base: &mut usize, len: usize, flags: u32) {
        *base = gpu.allocate(Sort::Pinned, len, current()?)?;
    }
    fn cuMemFree_v2(base: usize) {
        if !matches!(gpu.memory.at(base)?.sort, Sort::Pool(_)) {
            gpu.wait_for_kernels()?;
        }
        gpu.free(base, |region| match region.sort {
            Sort::Device | Sort::Managed => !region.imported,
            sort => matches!(sort, Sort::Pool(_)),
        })?;
    }
    fn cuMemFreeHost(base: usize) {
        gpu.wait_for_kernels()?;
        gpu.free(base, |region| region.sort == Sort::Pinned)?;
    }
    fn cuMemHostRegister_v2(start: usize, len: usize, flags: u32) {
        current()?;
        gpu.lock_pages(start, len)?;
    }
    fn cuMemHostUnregister(start: usize) {
        current()?;
        gpu.wait_for_kernels()?;
        gpu.unlock_pages(start)?;
    }

    fn cuIpcGetMemHandle(handle: *mut Handle, base: usize) {
        current()?;
        gpu.export(base, |sort| sort == Sort::Device)?.store(handle);
    }
    fn cuIpcOpenMemHandle_v2(base: &mut usize, handle: Handle, flags: u32) {
        require(flags == 1)?;
        *base = gpu.import(&handle, Sort::Device, current()?)?;
    }
    fn cuIpcCloseMemHandle(base: usize) {
        gpu.wait_for_kernels()?;
        let device = current()?;
        gpu.free(base, |region| region.imported && (region.sort, region.device) == (Sort::Device, device))?;
    }

    fn cuStreamCreate(stream: &mut usize, flags: u32) { *stream = gpu.create_stream(flags, false, current()?)? }
    fn cuStreamCreateWithPriority(stream: &mut usize, flags: u32, priority: i32) {
        *stream = gpu.create_stream(flags, false, current()?)?;
    }
    fn cuStreamDestroy_v2(stream: usize) { gpu.destroy_stream(stream, current()?)? }
    fn cuStreamSynchronize(stream: usize) {
        let has_room = gpu.run_launches(stream, current()?) != Err(NOT_READY);
        gpu.insist(has_room, "waited for a kernel that has no room")?;
        gpu.synchronize(stream, current()?)?;
    }
    fn cuStreamWriteValue32_v2(stream: usize, word: usize, value: u32, flags: u32) {
        gpu.signal(stream, word, value, current()?)?;
    }
    fn cuEventCreate(event: &mut usize, flags: u32) { *event = gpu.create_event(current()?) }
    fn cuEventDestroy_v2(event: usize) { gpu.destroy_event(event, current()?)? }
    fn cuEventRecord(event: usize, stream: usize) { gpu.record(event, stream, current()?)? }
    fn cuEventQuery(event: usize) { gpu.query(event, current()?)? }

    fn cuMemcpyAsync(to: usize, from: usize, len: usize, stream: usize) {
        gpu.queue_copy(to, from, len, stream, current()?)?;
    }
    fn cuMemcpyPeerAsync(to: usize, target: usize, from: usize, source: usize, len: usize, stream: usize) {
        let [target, source] = [target, source].map(|context| context.wrapping_sub(FIRST_CONTEXT) as u32);
        require(target < DEVICES && source < DEVICES)?;
        gpu.queue_peer_copy((to, target), (from, source), len, stream, current()?)?;
    }
    fn cuMemcpy2DAsync_v2(rows: &Rows, stream: usize) {
        const UNIFIED: u32 = 4;
        let Rows { from, to, width, height } = rows;
        require([from, to].iter().all(|side| side.memory_type == UNIFIED && side.pitch >= *width))?;
        for row in 0..*height {
            let start = |side: &Side| side.device + (side.y + row) * side.pitch + side.x;
            gpu.queue_copy(start(to), start(from), *width, stream, current()?)?;
        }
    }
    fn cuMemcpyBatchAsync_v2(
        to: *const usize,
        from: *const usize,
        len: *const usize,
        count: usize,
        attributes: usize,
        attribute_starts: usize,
        attribute_count: usize,
        stream: usize,
    ) {
        let (to, from, len) = (array(to, count), array(from, count), array(len, count));
        for index in (0..count).rev() {
            let pair = [to[index], from[index]];
            let is_pageable = pair.iter().any(|&at| gpu.reachable(at, 0).is_none() && gpu.memory.at(at).is_err());
            let is_closed = pair.iter().any(|&at| gpu.memory.at(at).is_ok_and(|region| !region.is_on_device() && !region.cpu_access));
            gpu.insist(!(is_pageable && is_closed), "the driver would copy this with the CPU, and fault")?;
            gpu.queue_copy(to[index], from[index], len[index], stream, current()?)?;
        }
    }
}
