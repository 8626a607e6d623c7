//! Threads, `exit`, standard error and random bytes.
#![allow(unsafe_code)]

use std::fmt::Display;
use std::io::Write;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::*};
use std::sync::{Once, OnceLock};
use std::time::{Duration, Instant};
use std::{io, mem, ptr, thread};

/// The longest that `exit` waits for accepted bytes to leave, for all endpoints together.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// The count of delays, and above it the number of forks under which they began.
static EXIT_DELAYS: AtomicU64 = AtomicU64::new(0);
static EXITING: AtomicBool = AtomicBool::new(false);
static EXIT_DEADLINE: OnceLock<Instant> = OnceLock::new();
static EXIT_HOOKS: std::sync::Mutex<Vec<fn()>> = std::sync::Mutex::new(Vec::new());

/// Random bytes from the operating system.
pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes)
}

/// Tells the user something on standard error, whatever the log level.
pub fn announce(text: impl Display) {
    // One write, so that the lines of several ranks do not mix.
    let _ = io::stderr().write_all(format!("weft: {text}\n").as_bytes());
}

/// Whether `exit` has begun, after which other libraries may be gone.
pub fn is_exiting() -> bool {
    EXITING.load(SeqCst)
}

/// The end of a wait of at most `timeout`, which during `exit` is no later than its one deadline.
pub fn deadline_after(timeout: Duration) -> Instant {
    let deadline = Instant::now() + timeout;
    EXIT_DEADLINE.get().map_or(deadline, |&at_exit| at_exit.min(deadline))
}

/// Calls `is_done` until it says so, or the deadline of `exit` has passed.
pub fn wait_at_exit(mut is_done: impl FnMut() -> bool) {
    let deadline = deadline_after(EXIT_TIMEOUT);
    while !is_done() && Instant::now() < deadline {
        thread::sleep(Duration::from_micros(200));
    }
}

/// Has `hook` run at exit, before the wait for [`ExitDelay`]s.
pub fn at_exit(hook: fn()) {
    watch_exit();
    if let Ok(mut hooks) = EXIT_HOOKS.lock() {
        hooks.push(hook);
    }
}

/// Those of an ancestor do not count, since their threads have not come along.
fn own_delays(word: u64) -> u64 {
    if word >> 32 == u64::from(crate::fork::watch_forks()) { word & u64::from(u32::MAX) } else { 0 }
}

fn watch_exit() {
    extern "C" fn on_exit() {
        EXIT_DEADLINE.get_or_init(|| Instant::now() + EXIT_TIMEOUT);
        EXITING.store(true, SeqCst);
        if let Ok(hooks) = EXIT_HOOKS.try_lock() {
            hooks.iter().for_each(|hook| drop(std::panic::catch_unwind(hook)));
        }
        wait_at_exit(|| own_delays(EXIT_DELAYS.load(SeqCst)) == 0);
    }

    static REGISTERED: Once = Once::new();
    // SAFETY: the handler does not unwind, and the library is never unloaded.
    REGISTERED.call_once(|| unsafe {
        libc::atexit(on_exit);
    });
}

/// How often the calling thread has had to give its core to another.
pub fn preemptions() -> i64 {
    // SAFETY: `rusage` is plain data, which the call fills or leaves zeroed.
    unsafe {
        let mut usage = mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_nivcsw
    }
}

/// Asks that the calling thread get a core as soon as it wakes, although others compute. Since
/// Linux 6.12 a thread with shorter time slices goes first, and gets no greater share.
pub fn prefer_prompt_wake_ups() {
    const SHORTEST_SLICE_NS: u64 = 100_000;
    // SAFETY: the struct is plain data of the size given, which the first call fills.
    unsafe {
        let mut attr: libc::sched_attr = mem::zeroed();
        let size = size_of_val(&attr);
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attr, size, 0) == 0
            && attr.sched_policy == libc::SCHED_OTHER as u32
        {
            attr.sched_runtime = SHORTEST_SLICE_NS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attr, 0);
        }
    }
}

/// While one exists, `exit` waits, for a few seconds at most.
pub struct ExitDelay(());

impl ExitDelay {
    /// Begins the delay.
    pub fn begin() -> Self {
        watch_exit();
        let forks = u64::from(crate::fork::watch_forks()) << 32;
        let _ =
            EXIT_DELAYS.fetch_update(SeqCst, SeqCst, |word| Some(forks | (own_delays(word) + 1)));
        Self(())
    }
}

impl Drop for ExitDelay {
    fn drop(&mut self) {
        EXIT_DELAYS.fetch_sub(1, SeqCst);
    }
}

/// Starts a thread that takes none of the application's signals.
pub fn spawn(
    name: &str,
    body: impl FnOnce() + Send + 'static,
) -> io::Result<thread::JoinHandle<()>> {
    // SAFETY: both sets are plain data, and the caller's mask is put back.
    unsafe {
        let (mut all, mut previous) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut previous);
        let spawned = thread::Builder::new().name(name.into()).spawn(body);
        libc::pthread_sigmask(libc::SIG_SETMASK, &previous, ptr::null_mut());
        spawned
    }
}
