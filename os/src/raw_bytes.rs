//! Bytes that another process may change at any moment.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};
use std::{ptr, slice};

use smallvec::SmallVec;

/// A view of bytes that can only be copied out.
///
/// A `&[u8]` promises that its bytes do not change, and code that checks a value and then uses it
/// relies on that. Memory that a peer can write keeps no such promise, so parse a copy of it.
#[derive(Clone, Copy, Debug)]
pub struct RawBytes<'a> {
    start: *const u8,
    len: usize,
    memory: PhantomData<&'a [u8]>,
}

impl<'a, T: AsRef<[u8]> + ?Sized> From<&'a T> for RawBytes<'a> {
    #[inline(always)]
    fn from(bytes: &'a T) -> Self {
        let bytes = bytes.as_ref();
        Self { start: bytes.as_ptr(), len: bytes.len(), memory: PhantomData }
    }
}

impl Default for RawBytes<'_> {
    #[inline(always)]
    fn default() -> Self {
        Self::from(&[])
    }
}

impl RawBytes<'_> {
    /// # Safety
    ///
    /// The `len` bytes at `start` must stay readable for as long as the view lives, and nothing
    /// in this process may have a `&mut` to them meanwhile.
    #[inline(always)]
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        Self { start, len, memory: PhantomData }
    }

    /// How many bytes there are.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are none.
    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The first `count` bytes, or all if there are fewer.
    #[inline(always)]
    pub fn take(self, count: usize) -> Self {
        Self { len: self.len.min(count), ..self }
    }

    /// What follows the first `count` bytes.
    #[inline(always)]
    pub fn skip(self, count: usize) -> Self {
        let count = count.min(self.len);
        Self { start: self.start.wrapping_add(count), len: self.len - count, ..self }
    }

    /// `memcpy`, but without the call for the few bytes that latency is measured with.
    ///
    /// # Safety
    ///
    /// `to` must be valid for writing [`Self::len`] bytes that do not overlap these.
    #[inline(always)]
    pub unsafe fn copy_to(self, to: *mut u8) {
        let Self { start: from, len, .. } = self;
        // SAFETY: the caller vouches for `to`, and each width is between half of `len` and all.
        unsafe {
            if (8..=16).contains(&len) {
                return copy_both_ends::<8>(from, to, len);
            }
            std::hint::cold_path();
            match len {
                65.. => ptr::copy_nonoverlapping(from, to, len),
                32.. => copy_both_ends::<32>(from, to, len),
                16.. => copy_both_ends::<16>(from, to, len),
                4.. => copy_both_ends::<4>(from, to, len),
                2.. => copy_both_ends::<2>(from, to, len),
                1 => copy_both_ends::<1>(from, to, len),
                0 => {}
            }
        }
    }

    /// Copies as many bytes as fit to the start of `to`, and returns their number.
    #[inline(always)]
    pub fn copy_to_slice(self, to: &mut [u8]) -> usize {
        // SAFETY: only initialised bytes are written through the new reference.
        let space = unsafe { slice::from_raw_parts_mut(to.as_mut_ptr().cast(), to.len()) };
        self.copy_to_uninit(space).len()
    }

    /// Copies as many bytes as fit to the start of `space`, and returns the copy.
    #[inline(always)]
    pub fn copy_to_uninit(self, space: &mut [MaybeUninit<u8>]) -> &[u8] {
        let (bytes, to) = (self.take(space.len()), space.as_mut_ptr().cast());
        // SAFETY: `space` has the room, and being `&mut` it overlaps no view.
        unsafe { bytes.copy_to(to) };
        // Without this the compiler could read the original again in place of the copy.
        compiler_fence(SeqCst);
        // SAFETY: so many bytes have just been written.
        unsafe { slice::from_raw_parts(to, bytes.len) }
    }

    /// A copy of all the bytes.
    #[inline]
    pub fn to_smallvec<const N: usize>(self) -> SmallVec<[u8; N]> {
        let mut copy = SmallVec::<[u8; N]>::with_capacity(self.len);
        // SAFETY: the vector has the capacity, and the bytes are written before they are counted.
        unsafe {
            self.copy_to_uninit(slice::from_raw_parts_mut(copy.as_mut_ptr().cast(), self.len));
            copy.set_len(self.len);
        }
        copy
    }
}

/// Copies `len` bytes as their first and their last `WIDTH`.
///
/// # Safety
///
/// As for [`ptr::copy_nonoverlapping`], and `len` must be at least `WIDTH`.
#[inline(always)]
unsafe fn copy_both_ends<const WIDTH: usize>(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: both copies lie within the two ranges.
    unsafe {
        ptr::copy_nonoverlapping(from, to, WIDTH);
        ptr::copy_nonoverlapping(from.add(len - WIDTH), to.add(len - WIDTH), WIDTH);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_every_length_and_no_more() {
        let bytes: Vec<u8> = (1..=70).collect();
        for len in 0..=bytes.len() {
            let (view, mut to) = (RawBytes::from(&bytes).skip(len), [0; 40]);
            assert_eq!(view.to_smallvec::<16>()[..], bytes[len..]);
            let count = view.copy_to_slice(&mut to);
            assert_eq!(count, to.len().min(bytes.len() - len));
            assert_eq!(to[..count], bytes[len..][..count]);
            assert!(to[count..].iter().all(|&byte| byte == 0));
        }
    }
}
