//! Flushing, at exit, the endpoints that were never closed.

use std::sync::{Once, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// How long `exit` waits for other threads to leave their calls.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);

/// The endpoints of one domain.
pub trait FlushAtExit: Send + Sync {
    /// Sends what was reported sent, for each endpoint that can be locked before `deadline`.
    /// It does not wait for peers. False if it is to be called again.
    fn flush(&self, deadline: Instant) -> bool;
}

static DOMAINS: Mutex<Vec<Weak<dyn FlushAtExit>>> = Mutex::new(Vec::new());

pub fn register(domain: Weak<dyn FlushAtExit>) {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| weft_os::at_exit(flush_all));
    let mut domains = DOMAINS.lock();
    domains.retain(|domain| domain.strong_count() > 0);
    domains.push(domain);
}

fn flush_all() {
    let deadline = Instant::now() + LOCK_TIMEOUT;
    let domains = DOMAINS.try_lock_until(deadline).map(|all| all.clone()).unwrap_or_default();
    let mut domains: Vec<_> = domains.iter().filter_map(Weak::upgrade).collect();
    // They take turns, so that one with a stopped peer does not use up the time of the others.
    weft_os::wait_at_exit(|| {
        domains.retain(|domain| !domain.flush(deadline));
        domains.is_empty()
    });
}
