//! ROCm, through each copy of HIP 5, 6 or 7 that the process has loaded.

pub mod library;
mod runtime;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};

pub(super) use runtime::Hip;

use super::loaded;
use crate::error::Error;

/// The runtimes that found a device, oldest first.
static RUNTIMES: [OnceLock<Hip>; 8] = [const { OnceLock::new() }; _];

/// Why the first runtime could not be used.
static FAILURE: OnceLock<Error> = OnceLock::new();

/// Whether the process has loaded a runtime. Asking loads none.
pub(super) fn is_loaded() -> bool {
    static LIBRARY: loaded::Watch = loaded::Watch::new(library::PREFIX);
    LIBRARY.is_loaded()
}

/// The oldest runtime, or why there is none.
pub(super) fn first() -> Result<&'static Hip, &'static Error> {
    let runtime = RUNTIMES[0].get().or_else(|| all().next());
    runtime.ok_or_else(|| FAILURE.get().expect("a scan finds a runtime or a failure"))
}

/// The runtime with this [`id`](Hip::id).
pub(super) fn with_id(id: usize) -> Option<&'static Hip> {
    RUNTIMES.iter().map_while(OnceLock::get).find(|runtime| runtime.id() == id)
}

/// Every runtime, including any that was loaded since the last call.
pub(super) fn all() -> impl Iterator<Item = &'static Hip> {
    static SCANNED_AT: AtomicU64 = AtomicU64::new(u64::MAX);
    let count = loaded::load_count();
    // Pairs with the store below, which follows the scan's results.
    if SCANNED_AT.load(Ordering::Acquire) != count {
        scan();
        SCANNED_AT.store(count, Ordering::Release);
    }
    RUNTIMES.iter().map_while(OnceLock::get)
}

#[cold]
fn scan() {
    static SEEN: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let mut seen = SEEN.lock().unwrap_or_else(PoisonError::into_inner);
    let fail = |error| drop(FAILURE.set(error));
    if seen.is_empty() && FAILURE.get().is_none() {
        library::open_first().map_or_else(fail, std::mem::forget);
    }
    for path in loaded::paths(library::PREFIX) {
        if seen.contains(&path) {
            continue;
        }
        let free = RUNTIMES.iter().find(|slot| slot.get().is_none());
        match (library::open(&path).and_then(Hip::new), free) {
            (Ok(runtime), Some(slot)) => drop(slot.set(runtime)),
            (Ok(_), None) => log::warn!("{path} is one copy of HIP too many, and is ignored"),
            (Err(error), _) => fail(error),
        }
        seen.push(path);
    }
}
