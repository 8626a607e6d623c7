//! Flushing, at exit, the endpoints that were never closed.

use std::sync::{Once, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// How long `exit` waits for other threads to leave their calls.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);

/// The endpoints of one domain.
pub trait FlushAtExit: Send + Sync {
    /// Sends what was reported sent, for each endpoint that can be locked before `deadline`.
    fn flush(&self, deadline: Instant);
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
    domains.iter().filter_map(Weak::upgrade).for_each(|domain| domain.flush(deadline));
}
