//! Once under way, small messages allocate nothing, from the C ABI down to the wire.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::{Duration, Instant};

use libfabric_sys::*;
use weft_fabtests::api::*;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it is the system's allocator, and the counter needs no allocation.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn open(name: &str) -> Result<(Domain, Av, Endpoint)> {
    let mut hints =
        Hints { node: Some(c"127.0.0.1".into()), flags: FI_SOURCE, ..Hints::new(FI_TAGGED) };
    (hints.domain.threading, hints.domain.data_progress) = (FI_THREAD_DOMAIN, FI_PROGRESS_MANUAL);
    let info = Provider::load(name, true).unwrap().getinfo(&hints)?.remove(0);
    let domain = Fabric::open(&info)?.domain(&info)?;
    let (av, cq) =
        (domain.av(FI_AV_TABLE, None)?, domain.cq(FI_CQ_FORMAT_TAGGED, FI_WAIT_NONE, 0)?);
    let endpoint = domain.endpoint(&av, &cq, &cq, 0)?;
    endpoint.enable().map(|()| (domain, av, endpoint))
}

/// An inject that may come before its receive, and a send that comes after it.
fn pass_two(from: &RawTransfer, to: &RawTransfer) {
    let (start, mut completions) = (Instant::now(), 0);
    let mut poll_until = |is_done: &dyn Fn(isize) -> bool| {
        while !is_done(completions) {
            completions += from.read_cq(8).max(0) + to.read_cq(8).max(0);
            assert!(start.elapsed() < Duration::from_secs(20), "timed out");
        }
    };
    poll_until(&|_| from.inject(1) == 0);
    to.read_cq(0);
    assert_eq!([to.recv(0, 1, 0), to.recv(1, 2, 0), from.send(2, 2)], [0; 3]);
    poll_until(&|completions| completions == 3);
}

fn assert_allocates_nothing(name: &str) {
    let sides = [open(name).unwrap(), open(name).unwrap()];
    let [one, other] = [0, 1].map(|side| {
        let (domain, av, endpoint) = &sides[side];
        let peer = av.insert(&sides[1 - side].2.name()).unwrap();
        endpoint.raw_transfer(&domain.buffer(Memory::HOST, 8).unwrap(), peer, 3)
    });
    let count_stretch = |_| {
        let before = ALLOCATIONS.get();
        for _ in 0..1000 {
            pass_two(&one, &other);
            pass_two(&other, &one);
        }
        ALLOCATIONS.get() - before
    };
    // Connecting allocates, and so may the check on a connection's health once a second.
    let counts: Vec<_> = (0..5).map(count_stretch).collect();
    assert!(counts[0] > 0 && counts.contains(&0), "in stretches of 4,000 messages: {counts:?}");
}

#[test]
fn routed() {
    assert_allocates_nothing("weft");
}

#[test]
fn shm() {
    assert_allocates_nothing("weft_shm");
}

#[test]
fn tcp() {
    assert_allocates_nothing("weft_tcp");
}

#[test]
fn efa() {
    assert_allocates_nothing("weft_efa");
}
