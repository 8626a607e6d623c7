//! Makes each element's change indivisible.
//!
//! Aligned host elements of up to 8 bytes use the CPU's compare-and-swap, so they are atomic
//! against the target's own threads too. All others are read, changed and written back under one
//! lock for the whole process.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;
use smallvec::SmallVec;
use weft_hmem::{Copier, Direction};

use super::{Atomic, Op, arithmetic};
use crate::Buffer;

static WIDE_ELEMENTS: Mutex<()> = Mutex::new(());

/// Applies `atomic` to all of `target`, and leaves the previous values in `old`.
#[inline(always)]
pub(crate) fn apply(
    atomic: Atomic,
    target: &Buffer,
    operands: &[u8],
    old: &mut [u8],
    copier: &mut Copier,
) -> Result<(), weft_hmem::Error> {
    // Nearly every atomic is one aligned element of host memory.
    let (size, address) = (atomic.datatype.size(), target.address());
    if old.len() == size && size <= 8 && target.can_copy_in(size) && address & (size - 1) == 0 {
        // SAFETY: the element is aligned host memory within a region that is open.
        unsafe { exchange(address, old, |element| change(atomic, operands, size, 0, element)) };
        return Ok(());
    }
    apply_to_each(atomic, target, operands, old, copier)
}

/// Computes the new value of the `element` at `offset` in a target of `len` bytes.
#[inline(always)]
fn change(atomic: Atomic, operands: &[u8], len: usize, offset: usize, element: &mut [u8]) {
    if atomic.op != Op::Read {
        let (rule, size) = (arithmetic::rule(atomic.datatype), element.len());
        let compare = operands.get(len + offset..len + offset + size).unwrap_or_default();
        rule(atomic.op, element, &operands[offset..][..size], compare);
    }
}

#[inline(never)]
fn apply_to_each(
    atomic: Atomic,
    target: &Buffer,
    operands: &[u8],
    old: &mut [u8],
    copier: &mut Copier,
) -> Result<(), weft_hmem::Error> {
    let (len, size) = (old.len(), atomic.datatype.size());
    let change = |offset, element: &mut [u8]| change(atomic, operands, len, offset, element);

    let native = size <= 8
        && target.is_host()
        && target.iovs(0, len).all(|iov| (iov.address | iov.len) % size == 0);
    if native {
        let addresses =
            target.iovs(0, len).flat_map(|p| (p.address..p.address + p.len).step_by(size));
        for (index, (address, old)) in addresses.zip(old.chunks_exact_mut(size)).enumerate() {
            // SAFETY: the element is aligned host memory within a region that is open.
            unsafe { exchange(address, old, |element| change(index * size, element)) };
        }
        return Ok(());
    }

    let _indivisible = WIDE_ELEMENTS.lock();
    target.copy_now(copier, Direction::FromDevice, 0, old)?;
    let mut new = SmallVec::<[u8; 64]>::from_slice(old);
    new.chunks_exact_mut(size).enumerate().for_each(|(index, new)| change(index * size, new));
    if new[..] == *old { Ok(()) } else { target.copy_now(copier, Direction::ToDevice, 0, &mut new) }
}

/// # Safety
///
/// `address` must be valid host memory, aligned to the 1, 2, 4 or 8 bytes of `old`.
#[inline(always)]
unsafe fn exchange(address: usize, old: &mut [u8], change: impl Fn(&mut [u8])) {
    macro_rules! exchange_as {
        ($atomic:ty, $integer:ty) => {{
            // SAFETY: the caller vouches for the address.
            let cell = unsafe { <$atomic>::from_ptr(ptr::with_exposed_provenance_mut(address)) };
            let previous = cell.fetch_update(SeqCst, SeqCst, |value| {
                let mut bytes = value.to_ne_bytes();
                change(&mut bytes);
                // No store without a change, since a region open only to reads may be read-only.
                Some(<$integer>::from_ne_bytes(bytes)).filter(|&new| new != value)
            });
            old.copy_from_slice(&previous.unwrap_or_else(|value| value).to_ne_bytes());
        }};
    }
    match old.len() {
        1 => exchange_as!(AtomicU8, u8),
        2 => exchange_as!(AtomicU16, u16),
        4 => exchange_as!(AtomicU32, u32),
        _ => exchange_as!(AtomicU64, u64),
    }
}
