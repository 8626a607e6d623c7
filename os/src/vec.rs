//! Pushing to a vector without the code that would grow it.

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
