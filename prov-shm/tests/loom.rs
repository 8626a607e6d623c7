//! The protocols of `src/sync/`, compiled with loom's atomics and run under every interleaving.

mod atomic {
    pub use loom::sync::atomic::{AtomicU32, AtomicU64, fence};
}
#[path = "../src/sync/claims.rs"]
mod claims;
#[path = "../src/sync/invalidations.rs"]
mod invalidations;
#[path = "../src/sync/sleep.rs"]
mod sleep;

use std::iter::once;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use loom::sync::Mutex;
use loom::thread;

use atomic::AtomicU32;
use claims::Slot;
use invalidations::Invalidations;
use sleep::{SleepFlags, Sleeper, WakeFor};

/// One side writes a frame while the other goes to sleep. The sleeper must find the frame, or be woken.
fn check_wake_up(waker_gets_barriers: bool, has_barrier: bool, has_slept: bool) {
    loom::model(move || {
        // A barrier interrupts the waker between two steps, and orders all before it with all after
        // it. So does taking a lock that the waker holds during each step.
        let shared = Arc::new((SleepFlags::default(), AtomicU32::new(0), Mutex::new(())));
        let (flags, ring, step) = &*shared;
        let barrier = || {
            assert!(has_barrier);
            !waker_gets_barriers || step.lock().is_ok()
        };
        let mut sleeper = Sleeper::new(has_barrier);
        sleeper.add(flags);
        if has_slept {
            assert!(sleeper.arm(once((flags, WakeFor::RoomToo)), barrier));
            assert!(must_wake(flags, WakeFor::RoomToo));
            sleeper.tick(once(flags));
        }

        let waker = thread::spawn({
            let shared = shared.clone();
            move || {
                let (flags, ring, step) = &*shared;
                if waker_gets_barriers {
                    flags.accept_barriers();
                }
                step.lock().map(|_step| ring.store(1, Release)).unwrap();
                step.lock().map(|_step| must_wake(flags, WakeFor::Frames)).unwrap()
            }
        });
        assert!(sleeper.arm(once((flags, WakeFor::Frames)), barrier));
        let found_frame = ring.load(Acquire) == 1;
        assert!(waker.join().unwrap() || found_frame, "the sleeper missed a frame");
    });
}

#[test]
fn a_sleeper_never_misses_a_frame() {
    for bits in 0..8 {
        check_wake_up(bits & 1 != 0, bits & 2 != 0, bits & 4 != 0);
    }
}

#[test]
fn after_a_failed_barrier_peers_always_fence() {
    loom::model(|| {
        let (flags, mut sleeper) = (SleepFlags::default(), Sleeper::new(true));
        flags.accept_barriers();
        sleeper.add(&flags);
        assert!(!sleeper.arm(once((&flags, WakeFor::Frames)), || false));
        (0..100).for_each(|_| sleeper.tick(once(&flags)));
        assert!(must_wake(&flags, WakeFor::Frames));
        assert!(!sleeper.arm(once((&flags, WakeFor::Frames)), || unreachable!()));
    });
}

const CHUNKS: u16 = 3;

/// A slot, and how often each chunk has been copied.
type Copy = (Slot, [AtomicU32; CHUNKS as usize]);

fn spawn_source(shared: &Arc<Copy>, generation: u32, succeeds: bool) -> thread::JoinHandle<()> {
    let shared = shared.clone();
    thread::spawn(move || {
        let (slot, copies) = &*shared;
        while let Some(chunk) = slot.claim_back(generation) {
            copies[usize::from(chunk)].fetch_add(succeeds.into(), Relaxed);
            slot.report(succeeds);
        }
    })
}

/// Copies the chunks that it can claim, and returns how many it has left to the source.
fn run_sink((slot, copies): &Copy, generation: u32) -> u16 {
    let mut unclaimed = 0..CHUNKS;
    while !unclaimed.is_empty() {
        unclaimed = slot.claim_front(generation, unclaimed, 1);
        if let Some(chunk) = unclaimed.next() {
            copies[usize::from(chunk)].fetch_add(1, Relaxed);
        }
    }
    CHUNKS - unclaimed.start
}

#[test]
fn a_copy_succeeds_only_once_each_chunk_is_there_exactly_once() {
    for succeeds in [true, false] {
        loom::model(move || {
            let shared = Arc::<Copy>::default();
            let (slot, copies) = &*shared;
            slot.open(1, CHUNKS);
            let source = spawn_source(&shared, 1, succeeds);
            let left = run_sink(&shared, 1);
            if slot.outcome(left) == Some(true) {
                assert!(copies.iter().all(|count| count.load(Relaxed) == 1));
            }
            source.join().unwrap();
            assert_eq!(slot.outcome(left), Some(succeeds || left == 0));
        });
    }
}

/// The slot is opened again at once, while the source may still be trying the old copy.
#[test]
fn a_source_writes_nothing_once_a_cancelled_copy_has_an_outcome() {
    loom::model(|| {
        let shared = Arc::<Copy>::default();
        let (slot, copies) = &*shared;
        let copied = || copies.iter().map(|count| count.load(Relaxed)).sum::<u32>();
        slot.open(1, CHUNKS);
        let source = spawn_source(&shared, 1, true);
        let left = CHUNKS - slot.claim_front(1, 0..CHUNKS, u16::MAX).end;
        if slot.outcome(left).is_some() {
            assert_eq!(copied(), left.into());
            slot.open(2, CHUNKS);
        }
        source.join().unwrap();
        assert_eq!(copied(), left.into());
    });
}

#[test]
fn a_sink_never_keeps_bytes_that_were_written_after_an_invalidation() {
    loom::model(|| {
        let shared = Arc::new((Invalidations::default(), AtomicU32::new(0)));
        let (invalidations, buffer) = &*shared;
        let count = invalidations.count();
        let sink = thread::spawn({
            let shared = shared.clone();
            move || {
                let (invalidations, buffer) = &*shared;
                Some(buffer.load(Relaxed)).filter(|_| invalidations.is_still(count))
            }
        });
        invalidations.invalidate();
        buffer.store(1, Relaxed);
        assert_ne!(sink.join().unwrap(), Some(1));
    });
}

fn must_wake(flags: &SleepFlags, event: WakeFor) -> bool {
    flags.may_sleep() && flags.take_sleeper(event)
}
