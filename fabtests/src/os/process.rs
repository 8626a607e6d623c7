//! What an application, a container or a batch system may do to the process around a provider.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::OwnedFd;
use std::time::Duration;
use std::{fs, io, mem, ptr};

use rustix::mount::{self, MountFlags, MountPropagationFlags};
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions};
use rustix::thread::UnshareFlags;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

/// A forked process.
pub struct Child(Pid);

impl Child {
    /// Runs `body` in a copy of this process, which then calls `exit`.
    pub fn fork(body: impl FnOnce()) -> Child {
        Self::split().unwrap_or_else(|| {
            body();
            std::process::exit(0)
        })
    }

    /// `None` in the child.
    fn split() -> Option<Child> {
        // SAFETY: a rank's only other threads are the provider's, which must allow for this.
        let pid = unsafe { libc::fork() };
        assert!(pid >= 0, "fork: {}", io::Error::last_os_error());
        Pid::from_raw(pid).map(Child)
    }

    /// Waits for its end, and returns its exit status unless a signal ended it.
    pub fn wait(self) -> Option<i32> {
        process::waitpid(Some(self.0), WaitOptions::empty()).unwrap()?.1.exit_status()
    }
}

/// Moves the calling thread into new namespaces.
pub(super) fn unshare(flags: UnshareFlags) -> io::Result<()> {
    // SAFETY: the table of descriptors is never among what is unshared.
    Ok(unsafe { rustix::thread::unshare_unsafe(flags) }?)
}

/// Changes the environment of a rank that has not started a thread yet.
pub fn set_variable(name: &str, value: &str) {
    // A thread that has just been joined may still be listed.
    let is_alone = |_| {
        std::thread::sleep(Duration::from_millis(1));
        crate::job::usage::threads() == 1
    };
    assert!((0..1000).any(is_alone), "another thread may be reading the environment");
    // SAFETY: there is no other thread.
    unsafe { std::env::set_var(name, value) };
}

/// Ends this process without running any handler, as the workers of Python's `multiprocessing` do.
pub fn exit_at_once() -> ! {
    // SAFETY: it takes no pointer.
    unsafe { libc::_exit(0) }
}

/// Has this process killed when its parent ends.
pub fn die_with_parent() {
    process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
}

/// Carries on as process 1 of a new PID namespace.
pub fn enter_pid_namespace() -> io::Result<()> {
    unshare(UnshareFlags::NEWPID)?;
    if let Some(child) = Child::split() {
        std::process::exit(child.wait().unwrap_or(1));
    }
    die_with_parent();
    Ok(())
}

/// Gives this process a `/dev/shm` of its own, in which there is no room.
pub fn fill_dev_shm() -> io::Result<()> {
    unshare(UnshareFlags::NEWNS)?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    mount::mount("tmpfs", "/dev/shm", "tmpfs", MountFlags::empty(), c"size=1")?;
    fs::write("/dev/shm/full", [0])
}

/// Carries on as the user `nobody`.
pub fn become_nobody() -> io::Result<()> {
    const NOBODY: u32 = 65534;
    // SAFETY: it takes no pointer.
    if !process::geteuid().is_root() || unsafe { libc::setuid(NOBODY) } != 0 {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    // As a program that this user had started would be.
    process::set_dumpable_behavior(process::DumpableBehavior::Dumpable)?;
    die_with_parent();
    Ok(())
}

/// Has these system calls fail with `errno` from now on, on every thread.
pub fn deny(calls: &[libc::c_long], errno: c_int) -> Result<(), seccompiler::Error> {
    let rules = calls.iter().map(|&call| (call, Vec::new())).collect();
    let (refuse, arch) = (SeccompAction::Errno(errno as u32), std::env::consts::ARCH);
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refuse, arch.try_into()?)?;
    seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter)?)
}

/// Lets `SIGPIPE` end the process, as it does a C program.
pub fn restore_sigpipe() {
    // SAFETY: the default action needs no handler.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
}

/// Has a signal interrupt this process's system calls once every `period`.
pub fn interrupt_every(period: Duration) {
    extern "C" fn do_nothing(_: c_int) {}
    let period = libc::timeval { tv_sec: 0, tv_usec: period.subsec_micros().into() };
    let timer = libc::itimerval { it_interval: period, it_value: period };
    // SAFETY: both structs are plain data, and the handler touches nothing.
    unsafe {
        let handler = do_nothing as extern "C" fn(c_int) as usize;
        let action = libc::sigaction { sa_sigaction: handler, ..mem::zeroed() };
        libc::sigaction(libc::SIGALRM, &action, ptr::null_mut());
        libc::setitimer(libc::ITIMER_REAL, &timer, ptr::null_mut());
    }
}

/// Sends one thread of this process a signal whose handler does nothing, and asks for restarts.
pub fn interrupt(thread: Pid) {
    extern "C" fn do_nothing(_: c_int) {}
    // SAFETY: the struct is plain data, and the handler touches nothing.
    unsafe {
        let sa_sigaction = do_nothing as extern "C" fn(c_int) as usize;
        let action = libc::sigaction { sa_sigaction, sa_flags: libc::SA_RESTART, ..mem::zeroed() };
        libc::sigaction(libc::SIGUSR1, &action, ptr::null_mut());
        libc::syscall(libc::SYS_tgkill, libc::getpid(), thread.as_raw_pid(), libc::SIGUSR1);
    }
}

/// The DSCP of each IPv4 socket of this process that is connected, or is for datagrams.
pub fn socket_dscps() -> Vec<u8> {
    let entries = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let numbers = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let dscp = |number| {
        // SAFETY: it is only asked about, which fails if it has been closed meanwhile.
        let fd = unsafe { std::os::fd::BorrowedFd::borrow_raw(number) };
        let is_listener = rustix::net::sockopt::socket_acceptconn(fd).ok()?;
        rustix::net::sockopt::ip_tos(fd).ok().filter(|_| !is_listener).map(|tos| tos >> 2)
    };
    numbers.filter_map(dscp).collect()
}

/// Sets the soft limit on a resource. False if the hard limit is lower.
pub fn limit(resource: Resource, value: u64) -> bool {
    let limits = Rlimit { current: Some(value), ..process::getrlimit(resource) };
    process::setrlimit(resource, limits).is_ok()
}

/// Takes every descriptor that is left. Dropping one gives it back.
pub fn exhaust_descriptors() -> Vec<OwnedFd> {
    assert!(limit(Resource::Nofile, 256));
    std::iter::from_fn(|| rustix::io::fcntl_dupfd_cloexec(io::stdin(), 0).ok()).collect()
}

/// Holds all the memory that `malloc` had left, until it is dropped.
pub struct MemoryHog(&'static [usize]);

impl MemoryHog {
    /// What a rank needs, or `malloc` would have room left in the arenas of other threads.
    pub fn environment(_rank: usize) -> Vec<(&'static str, &'static str)> {
        vec![("MALLOC_ARENA_MAX", "1")]
    }

    /// Lets the process grow by 128 MiB and never again, and takes all of that.
    pub fn take() -> Self {
        // For the case's own allocations, where the provider has its own allocator.
        weft_os::fill_reserve().unwrap();
        let mut blocks = Vec::with_capacity(1 << 20);
        assert!(limit(Resource::As, crate::job::usage::virtual_bytes() as u64 + (128 << 20)));
        for size in [1 << 16, 1 << 12, 1 << 8] {
            // SAFETY: it takes no pointer.
            let more = std::iter::repeat_with(|| unsafe { libc::malloc(size) }.expose_provenance());
            blocks.extend(more.take_while(|&block| block != 0));
        }
        Self(blocks.leak())
    }
}

impl Drop for MemoryHog {
    /// A few blocks are left, so that `malloc` keeps the rest instead of unmapping it.
    fn drop(&mut self) {
        for block in self.0.chunks(256).flat_map(|blocks| &blocks[1..]) {
            // SAFETY: each block came from `malloc`, and is freed once.
            unsafe { libc::free(std::ptr::with_exposed_provenance_mut(*block)) };
        }
    }
}

/// Hands freed memory back to the kernel, so that what stays resident is in use.
pub fn trim_heap() {
    // SAFETY: it takes no pointer.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}
