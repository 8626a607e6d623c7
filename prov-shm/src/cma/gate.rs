//! How a sink takes its buffers back from a source that may be about to write into them.
//!
//! Each put is one `process_vm_writev`, which writes its remote iovecs in order and ends at the
//! first that faults. A process cannot be stopped in between. The iovecs are:
//!
//! 1. the put's number, to the *gate*, which is a private page of the sink;
//! 2. the same again;
//! 3. the payload;
//! 4. the put's number, to the word `finished` in the segment.
//!
//! The sink closes the gate by making it read-only. The kernel checks access for each iovec under
//! the lock that `mprotect` takes, but copies after releasing it. So step 1 can still land on a
//! closed gate, unseen, and then step 2 fails. A put that passes step 2 had finished step 1 before
//! the gate closed. The sink therefore knows of every put that can reach the payload, and waits
//! for just that one.
//!
//! The gate has a random address and no child inherits it. So a put that reaches another process,
//! because the sink has died and its PID has been reused, fails at step 1.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::{fs, io, process};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::param::page_size;
use weft_os::{Fd, Mapping};

/// How often a wait checks whether it is over.
const CHECK_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000 };

/// Gates lie between here and twice this, far from where the kernel puts heaps and mappings.
const GATES_FROM: u64 = 1 << 45;

pub struct Gate {
    page: Mapping,
    is_closed: bool,
}

/// The source, as the sink can observe it.
pub struct Writer<'a> {
    pub pid: i32,
    pub socket: &'a Fd,
    /// The number of its last put that is over.
    pub finished: &'a AtomicU64,
}

impl Gate {
    pub fn open() -> io::Result<Self> {
        Ok(Self { page: Mapping::private_at(next_address()?, page_size())?, is_closed: false })
    }

    pub fn address(&self) -> usize {
        self.page.as_ptr().addr()
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Closes the gate for good, and returns once `writer` can no longer write behind it.
    /// `has_reported` tells whether it has reported all the chunks that matter.
    pub fn close(&mut self, writer: &Writer, has_reported: impl Fn() -> bool) {
        // SAFETY: this process never writes to the page.
        self.is_closed |= unsafe { self.page.make_read_only() }.is_ok();
        while !writer.hangs_up_within(Timespec::default()) && !has_reported() {
            // A put that fails midway never reaches step 4, and its thread can be stopped before
            // it says so.
            let has_left =
                || writer.finished.load(Acquire) >= self.entered() || writer.is_stopped();
            if self.is_closed && has_left() {
                // It may yet try a chunk that it has claimed, so nothing else may get this address.
                return self.page.never_unmap();
            }
            writer.hangs_up_within(CHECK_INTERVAL);
        }
    }

    /// The number of the last put that has done step 1.
    fn entered(&self) -> u64 {
        // SAFETY: the page is readable and aligned, and only the kernel writes to it.
        unsafe { self.page.as_ptr().cast::<u64>().read_volatile() }
    }
}

impl Writer<'_> {
    /// The socket hangs up only once no thread of the writer is in a put.
    fn hangs_up_within(&self, time: Timespec) -> bool {
        let mut sockets = [PollFd::new(self.socket, PollFlags::empty())];
        poll(&mut sockets, Some(&time)).is_ok() && sockets[0].revents().contains(PollFlags::HUP)
    }

    /// Whether `/proc` shows each of its threads stopped, and so outside any system call.
    fn is_stopped(&self) -> bool {
        let is_stopped = |thread: io::Result<fs::DirEntry>| {
            let stat = thread.and_then(|thread| fs::read(thread.path().join("stat")));
            // The state follows the thread's name, which is in parentheses.
            let after_name = stat.as_ref().ok().and_then(|stat| stat.rsplit(|&c| c == b')').next());
            matches!(after_name, Some([b' ', b'T' | b't', ..]))
        };
        // A `/proc` of another PID namespace would describe some other process.
        let own_pid = process::id().to_string();
        fs::read_link("/proc/self").is_ok_and(|pid| pid.as_os_str() == own_pid.as_str())
            && fs::read_dir(format!("/proc/{}/task", self.pid))
                .is_ok_and(|mut threads| threads.all(is_stopped))
    }
}

/// The gates of a process lie together, to share page tables, from a start that it picks at random.
fn next_address() -> io::Result<usize> {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    static PICKED_BY: AtomicU32 = AtomicU32::new(0);
    // The gaps keep each gate a mapping of its own, so closing one never needs a further mapping.
    let stride = 2 * page_size() as u64;
    if PICKED_BY.load(Acquire) != process::id() {
        let offset = u64::from_ne_bytes(weft_os::random()?) % GATES_FROM;
        NEXT.store(GATES_FROM + offset - offset % stride, Relaxed);
        PICKED_BY.store(process::id(), Release);
    }
    Ok(NEXT.fetch_add(stride, Relaxed) as usize)
}
