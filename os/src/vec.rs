//! Changing a vector without the code that would grow it or drop its elements.

#![allow(unsafe_code)]

/// Appends `value`, or hands it back if that would allocate.
#[inline(always)]
pub fn push_within_capacity<T>(vec: &mut Vec<T>, value: T) -> Result<(), T> {
    let len = vec.len();
    if len >= vec.capacity() {
        return Err(value);
    }
    // SAFETY: there is room for it, and it is written before it is counted.
    unsafe {
        vec.as_mut_ptr().add(len).write(value);
        vec.set_len(len + 1);
    }
    Ok(())
}

/// Empties a vector whose elements need no drop.
#[inline(always)]
pub fn forget_all<T>(vec: &mut Vec<T>) {
    // SAFETY: a shorter length exposes nothing.
    unsafe { vec.set_len(0) };
}
