//! `libgdrapi`. Its mapping of an allocation is the simulation's shadow.

use crate::machine::{Machine, call};
use crate::status::{Result, require};

const PAGE: usize = 64 << 10;
const HOST_PAGE: usize = 4 << 10;
const CONNECTION: usize = 0x6d72;

/// Whether to act as release 2.6 does without its kernel module. The variable is gdrcopy's own.
fn uses_dma_buf() -> bool {
    std::env::var_os("GDRCOPY_USE_DMABUF_MMAP").is_some_and(|value| value == "1")
}

/// Checks that a copy stays within a mapped pin, which the real library does not, and makes it.
fn copy(
    gpu: &mut Machine,
    pin: usize,
    window: usize,
    to: usize,
    from: usize,
    len: usize,
) -> Result {
    let pages =
        gpu.gdrcopy_pins.get(&pin).filter(|(_, mapped)| *mapped).map(|(pages, _)| pages.clone());
    let is_inside = pages.is_some_and(|pages| {
        gpu.memory.at(pages.start).is_ok_and(|region| {
            let start = window.wrapping_sub(region.backing.shadow).wrapping_add(region.span.start);
            start >= pages.start && start.saturating_add(len) <= pages.end.min(region.span.end)
        })
    });
    gpu.insist(is_inside, "gdrcopy was asked to copy outside a mapping")?;
    // SAFETY: one side is within a live shadow, and the program vouched for the other.
    unsafe { std::ptr::copy(from as *const u8, to as *mut u8, len) };
    Ok(())
}

/// Notes that a pin has been mapped or unmapped, and gives its first address.
fn set_mapped(gpu: &mut Machine, pin: usize, len: usize, mapped: bool) -> Result<usize> {
    let entry =
        gpu.gdrcopy_pins.get_mut(&pin).filter(|entry| entry.0.len() == len && entry.1 != mapped);
    let start = entry.map(|entry| {
        entry.1 = mapped;
        entry.0.start
    });
    gpu.insist(start.is_some(), "gdrcopy was asked to map or unmap what it cannot")?;
    Ok(start.unwrap_or_default())
}

#[unsafe(no_mangle)]
extern "C" fn gdr_open() -> usize {
    if call("gdr_open", |_| Ok(())) == 0 { CONNECTION } else { 0 }
}

exports! { gpu;
    fn gdr_runtime_get_version(major: &mut i32, minor: &mut i32) { (*major, *minor) = (2, 6) }
    fn gdr_get_attribute(gdr: usize, name: i32, value: &mut i32) {
        require(name == 3)?;
        *value = uses_dma_buf().into();
    }
    fn gdr_pin_buffer(gdr: usize, start: usize, len: usize, token: u64, space: u32, pin: &mut usize) {
        let page = if uses_dma_buf() { HOST_PAGE } else { PAGE };
        require(gdr == CONNECTION && start.is_multiple_of(page) && len.is_multiple_of(page))?;
        if uses_dma_buf() {
            gpu.check_captures("cuMemGetHandleForAddressRange")?;
        }
        let region = gpu.memory.at(start)?;
        let is_pinnable = region.is_on_device() && start + len <= region.span.end.next_multiple_of(page);
        gpu.insist(is_pinnable, "gdrcopy pins only device memory, within one allocation")?;
        let descriptor = uses_dma_buf().then(|| gpu.memory.at(start)?.backing.file.try_clone().or(Err(libc::EMFILE)));
        *pin = gpu.new_id();
        gpu.gdrcopy_descriptors.extend(descriptor.transpose()?.map(|file| (*pin, file)));
        gpu.gdrcopy_pins.insert(*pin, (start..start + len, false));
    }
    fn gdr_unpin_buffer(gdr: usize, pin: usize) {
        gpu.gdrcopy_descriptors.remove(&pin);
        let existed = gpu.gdrcopy_pins.remove(&pin).is_some();
        gpu.insist(existed, "gdrcopy was asked to unpin twice")?;
    }
    fn gdr_map(gdr: usize, pin: usize, window: &mut usize, len: usize) {
        let start = set_mapped(gpu, pin, len, true)?;
        let region = gpu.memory.at(start)?;
        *window = region.backing.shadow + (start - region.span.start);
    }
    fn gdr_unmap(gdr: usize, pin: usize, window: usize, len: usize) { set_mapped(gpu, pin, len, false)?; }
    fn gdr_copy_to_mapping(pin: usize, to: usize, from: usize, len: usize) {
        copy(gpu, pin, to, to, from, len)?;
    }
    fn gdr_copy_from_mapping(pin: usize, to: usize, from: usize, len: usize) {
        copy(gpu, pin, from, to, from, len)?;
    }
}
