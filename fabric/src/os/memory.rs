//! Turning a failed `malloc` into an error, where Rust would abort the process.
//!
//! Some address space is kept in reserve, and given up piece by piece when an allocation fails. So
//! what has begun can end. Until the reserve is whole again memory is *short*, and nothing that
//! takes more may begin.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::c_void;
use std::io;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::Relaxed};

use rustix::mm::{self, MapFlags, ProtFlags};

/// More than `malloc` asks of the kernel for a small block, and too little for others to run off with.
const PIECE: usize = 2 << 20;

/// Enough for the messages that peers have credit for, and for a large table to double.
static RESERVE: [AtomicPtr<c_void>; 16] = [const { AtomicPtr::new(null_mut()) }; _];

static SHORT: AtomicBool = AtomicBool::new(false);

/// Makes the reserve whole. It is never touched, so it takes no pages.
#[cold]
pub fn fill_reserve() -> io::Result<()> {
    for slot in RESERVE.iter().filter(|slot| slot.load(Relaxed).is_null()) {
        // Writable, so that it counts against every kind of limit.
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the place, so nothing is replaced.
        let piece = unsafe { mm::mmap_anonymous(null_mut(), PIECE, access, MapFlags::PRIVATE) }?;
        unmap(slot.swap(piece, Relaxed));
    }
    SHORT.store(false, Relaxed);
    Ok(())
}

/// Fails while memory is short.
#[inline]
pub fn require_memory() -> io::Result<()> {
    if SHORT.load(Relaxed) { fill_reserve() } else { Ok(()) }
}

/// Whether memory has been short, for a path that leaves [`require_memory`] to a slower one.
#[inline(always)]
pub(crate) fn memory_was_short() -> bool {
    SHORT.load(Relaxed)
}

/// False if there was no piece.
fn unmap(piece: *mut c_void) -> bool {
    // SAFETY: whoever takes a piece out of its slot owns it, and nothing points into it.
    !piece.is_null() && unsafe { mm::munmap(piece, PIECE) }.is_ok()
}

#[inline]
fn insist(allocate: impl Fn() -> *mut u8) -> *mut u8 {
    #[cold]
    fn give_up_piece() -> bool {
        SHORT.store(true, Relaxed);
        RESERVE.iter().any(|slot| unmap(slot.swap(null_mut(), Relaxed)))
    }
    loop {
        let block = allocate();
        if !block.is_null() || !give_up_piece() {
            return block;
        }
    }
}

/// The system's allocator, which draws on the reserve before it fails.
pub struct Allocator;

// SAFETY: every block comes from the system's allocator and goes back to it.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        insist(|| unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        insist(|| unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promises are passed on, and a failure leaves the block as it was.
        insist(|| unsafe { System.realloc(block, layout, size) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(block, layout) }
    }
}
