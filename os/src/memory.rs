//! Turning a failed `malloc` into an error, where Rust would abort the process.
//!
//! Some address space is kept in reserve, and given up piece by piece when an allocation fails. So
//! what has begun can end. Until the reserve is whole again memory is *short*, and nothing that
//! takes more may begin.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::io;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::Relaxed};

use rustix::mm::{self, MapFlags, ProtFlags};

/// More than `malloc` asks of the kernel for a small block, and too little for others to run off with.
const PIECE: Layout = Layout::new::<[u64; (2 << 20) / 8]>();

/// Added to the address of a piece that came from `malloc`.
const IS_BLOCK: usize = 1;

/// Enough for the messages that peers have credit for, and for a large table to double.
static RESERVE: [AtomicPtr<u8>; 16] = [const { AtomicPtr::new(null_mut()) }; _];

static SHORT: AtomicBool = AtomicBool::new(false);

/// Makes the reserve whole.
#[cold]
pub fn fill_reserve() -> io::Result<()> {
    for slot in RESERVE.iter().filter(|slot| slot.load(Relaxed).is_null()) {
        give_up(slot.swap(new_piece()?, Relaxed));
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
pub fn memory_was_short() -> bool {
    SHORT.load(Relaxed)
}

/// A mapping that is never touched, so that it takes no pages. Failing that a block, since `malloc`
/// may be keeping all that has been freed.
fn new_piece() -> io::Result<*mut u8> {
    // Writable, so that it counts against every kind of limit.
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel chooses the place, so nothing is replaced.
    let mapped = unsafe { mm::mmap_anonymous(null_mut(), PIECE.size(), access, MapFlags::PRIVATE) };
    mapped.map(<*mut _>::cast).or_else(|errno| {
        // SAFETY: the size is not zero.
        let block = unsafe { System.alloc(PIECE) };
        if block.is_null() { Err(errno.into()) } else { Ok(block.wrapping_add(IS_BLOCK)) }
    })
}

/// False if there was no piece.
fn give_up(iov: *mut u8) -> bool {
    if iov.addr() & IS_BLOCK != 0 {
        // SAFETY: whoever takes a piece out of its slot owns it, and nothing points into it.
        unsafe { System.dealloc(iov.wrapping_sub(IS_BLOCK), PIECE) };
    } else if !iov.is_null() {
        // SAFETY: likewise.
        let _ = unsafe { mm::munmap(iov.cast(), PIECE.size()) };
    }
    !iov.is_null()
}

#[inline]
fn insist(allocate: impl Fn() -> *mut u8) -> *mut u8 {
    #[cold]
    fn give_up_piece() -> bool {
        SHORT.store(true, Relaxed);
        RESERVE.iter().any(|slot| give_up(slot.swap(null_mut(), Relaxed)))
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
