use std::hint::{black_box, spin_loop};
use std::thread;
use std::time::Duration;

use super::bias::STREAK;
use super::*;

fn earn_bias<T>(lock: &Lock<T>) {
    (0..STREAK).for_each(|_| drop(lock.lock().unwrap()));
}

/// Loses counts unless the lock excludes.
fn slowly_add_one(mut count: Guard<u64>) {
    let before = black_box(*count);
    (0..20).for_each(|_| spin_loop());
    *count = before + 1;
}

#[test]
fn a_streak_earns_the_bias_and_another_thread_ends_it() {
    let lock = Lock::new(());
    assert!(lock.try_lock_biased().is_none());
    earn_bias(&lock);
    assert!(lock.try_lock_biased().is_some());
    thread::scope(|scope| {
        scope.spawn(|| {
            assert!(lock.try_lock_biased().is_none());
            drop(lock.lock().unwrap());
        });
    });
    drop(lock.lock().unwrap());
    assert!(lock.try_lock_biased().is_none());
}

#[test]
fn a_visit_costs_the_owner_one_slow_acquisition() {
    let lock = Lock::new(());
    earn_bias(&lock);
    thread::scope(|scope| drop(scope.spawn(|| drop(lock.lock_unbiased(None).unwrap()))));
    assert!(lock.try_lock_biased().is_none());
    drop(lock.lock().unwrap());
    assert!(lock.try_lock_biased().is_some());
}

#[test]
fn the_owner_cannot_lock_twice() {
    let lock = Lock::new(());
    (1..STREAK).for_each(|_| drop(lock.lock().unwrap()));
    for _ in ["by the mutex", "by the bias"] {
        let _held = lock.lock().unwrap();
        assert!(lock.try_lock_biased().is_none());
        let deadline = Instant::now() + Duration::from_millis(1);
        assert_eq!(lock.lock_unbiased(Some(deadline)).err(), Some(LockError::TimedOut));
    }
}

#[test]
fn a_visitor_never_meets_the_owner() {
    const VISITS: u64 = 2000;
    let (lock, mut entries) = (Lock::new(0), 0);
    earn_bias(&lock);
    thread::scope(|scope| {
        let visitor = scope
            .spawn(|| (0..VISITS).for_each(|_| slowly_add_one(lock.lock_unbiased(None).unwrap())));
        while !visitor.is_finished() {
            slowly_add_one(lock.lock().unwrap());
            entries += 1;
        }
    });
    assert_eq!(*lock.lock().unwrap(), entries + VISITS);
}

#[test]
fn no_count_is_lost_while_locks_are_joined_under_their_users() {
    const EACH: u64 = 20_000;
    let locks = [(); 4].map(|()| Lock::new(0));
    thread::scope(|scope| {
        for (index, lock) in locks.iter().enumerate() {
            let next = &locks[(index + 1) % locks.len()];
            scope.spawn(move || {
                for round in 0..EACH {
                    if round == 2000 * index as u64 + 1000 {
                        lock.join(next, |sum, other| *sum += other).unwrap();
                    }
                    slowly_add_one(lock.lock().unwrap());
                }
            });
        }
    });
    assert!(locks.iter().all(|lock| *lock.lock().unwrap() == 4 * EACH));
}

#[test]
fn a_forked_child_cannot_use_the_bias_of_its_parent() {
    let lock = Lock::new(());
    earn_bias(&lock);
    // SAFETY: the child only loads atomics before it exits.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::_exit((lock.lock().err() != Some(LockError::Inherited)).into());
        }
        let mut status = -1;
        libc::waitpid(child, &mut status, 0);
        assert_eq!(status, 0);
    }
}
