//! A memory barrier that one thread runs on behalf of all the threads of its process.
//!
//! It lets the frequent side of a Dekker-style handshake do without a fence of its own.

use std::io;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::thread::{CpuSet, MembarrierCommand, membarrier, sched_getaffinity, sched_setaffinity};

static REGISTERED: LazyLock<AtomicBool> = LazyLock::new(|| {
    AtomicBool::new(membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok())
});

/// Call it early: once a process has threads, this takes the kernel many milliseconds.
pub fn register() {
    LazyLock::force(&REGISTERED);
}

/// Whether [`on_all_threads`] is cheap enough to rely on.
pub fn is_available() -> bool {
    REGISTERED.load(Relaxed)
}

/// Returns once every other thread has passed a full barrier.
pub fn on_all_threads() -> io::Result<()> {
    membarrier(MembarrierCommand::PrivateExpedited).or_else(|_| {
        // The program has installed a seccomp filter since the registration.
        REGISTERED.store(false, Relaxed);
        run_on_each_cpu()
    })
}

/// A context switch is a full barrier for the thread that it displaces.
fn run_on_each_cpu() -> io::Result<()> {
    let original = sched_getaffinity(None)?;
    let mut visited = 0;
    for cpu in 0..CpuSet::MAX_CPU {
        let mut only = CpuSet::new();
        only.set(cpu);
        // This fails for a CPU that is absent or outside the cgroup, where no thread of ours runs.
        visited += usize::from(sched_setaffinity(None, &only).is_ok());
    }
    sched_setaffinity(None, &original)?;
    if visited == 0 { Err(io::ErrorKind::PermissionDenied.into()) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fallback_leaves_the_affinity_as_it_was() {
        let before = sched_getaffinity(None).unwrap();
        run_on_each_cpu().unwrap();
        assert_eq!(sched_getaffinity(None).unwrap(), before);
    }
}
