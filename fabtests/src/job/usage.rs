//! What this process is using.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// Processor time, over all threads.
pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

/// Address space, in bytes.
pub fn virtual_bytes() -> usize {
    memory_figure(0)
}

/// Resident memory, in bytes.
pub fn resident_bytes() -> usize {
    memory_figure(1)
}

fn memory_figure(column: usize) -> usize {
    let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
    pages.split(' ').nth(column).unwrap().parse::<usize>().unwrap() * rustix::param::page_size()
}

/// Open file descriptors.
pub fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// Running threads.
pub fn threads() -> usize {
    std::fs::read_dir("/proc/self/task").unwrap().count()
}

/// Whether this thread of the process is asleep in the kernel.
pub fn is_asleep(thread: rustix::thread::Pid) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/self/task/{}/stat", thread.as_raw_pid()));
    stat.is_ok_and(|stat| stat.rsplit_once(") ").unwrap().1.starts_with('S'))
}

/// Whether it sleeps on descriptors, rather than on a lock.
pub fn is_polling(thread: rustix::thread::Pid) -> bool {
    let call = std::fs::read_to_string(format!("/proc/self/task/{}/syscall", thread.as_raw_pid()));
    call.is_ok_and(|call| call.starts_with(&format!("{} ", libc::SYS_ppoll)))
}

/// Mapped ranges.
pub fn mappings() -> usize {
    std::fs::read_to_string("/proc/self/maps").unwrap().lines().count()
}

/// The memory that this host could still give it, in bytes.
pub fn available_bytes() -> usize {
    let table = std::fs::read_to_string("/proc/meminfo").unwrap();
    let row = table.lines().find_map(|row| row.strip_prefix("MemAvailable:")).unwrap();
    row.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}
