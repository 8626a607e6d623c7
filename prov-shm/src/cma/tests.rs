//! The gate and the cookie, against the real kernel.
#![allow(unsafe_code)]

use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::time::Duration;
use std::{io, thread};

use rustix::process::{self, Pid, Signal, WaitOptions};
use weft_fabric::Buffer;
use weft_os::Fd;

use super::gate::{Gate, Writer};
use super::syscalls::{self, Reads};
use crate::segment::Segment;

const OLD: u64 = 1;
const NEW: u64 = 2;

/// A connection whose two ends are in this process, and a word for them to copy.
struct Pair {
    segment: Segment,
    gate: Gate,
    socket: Fd,
    far_socket: Option<UnixStream>,
    word: Box<AtomicU64>,
}

impl Pair {
    fn new() -> Self {
        let ((segment, _), gate) = (Segment::create().unwrap(), Gate::open().unwrap());
        segment.ours.cma().publish(*b"a cookie");
        segment.ours.cma().gate.store(gate.address(), Relaxed);
        let (near, far) = UnixStream::pair().unwrap();
        let (socket, word) = (Fd::new(near.into()), Box::new(AtomicU64::new(OLD)));
        Self { segment, gate, socket, far_socket: Some(far), word }
    }

    fn put(&self, pid: i32) -> io::Result<()> {
        let to = self.word.as_ptr().expose_provenance();
        syscalls::put(pid, self.segment.ours.cma(), 1, &NEW.to_ne_bytes(), to)
    }

    fn get(&self, pid: i32) -> io::Result<u64> {
        let (mut word, mut reads) = (0u64, Reads::default());
        // SAFETY: the word outlives the buffer, and is not read until the copy is over.
        let sink = unsafe { Buffer::host((&raw mut word).cast(), 8) };
        reads.add(self.word.as_ptr().expose_provenance(), &sink, 0, 8);
        reads.run(pid, self.segment.ours.cma()).map(|()| word)
    }

    /// Leaves things as they are while a put is between the gate and its last step.
    fn begin_put(&self) {
        syscalls::put(own_pid(), self.segment.ours.cma(), 1, &[0], 0).unwrap_err();
        assert_eq!(self.segment.ours.cma().finished.swap(0, Relaxed), 1);
    }

    /// Closes the gate against a source that never reports. Fails unless that returns after
    /// `release`, and not before.
    fn close(mut self, pid: i32, release: Option<&dyn Fn(&Segment)>) -> Self {
        let (done, closed) = mpsc::channel();
        let (ours, theirs) = (self.segment.ours.clone(), self.segment.theirs.clone());
        thread::spawn(move || {
            let finished = &self.segment.ours.cma().finished;
            self.gate.close(&Writer { pid, socket: &self.socket, finished }, || false);
            done.send(self)
        });
        if let Some(release) = release {
            assert!(closed.recv_timeout(Duration::from_millis(50)).is_err(), "it did not wait");
            release(&Segment { ours, theirs });
        }
        closed.recv_timeout(Duration::from_secs(20)).expect("closing hangs")
    }
}

fn own_pid() -> i32 {
    std::process::id() as i32
}

/// A forked copy of this process. It has the same buffers at the same addresses, so it is the
/// worst process to get a dead peer's PID.
struct Child(Pid);

impl Child {
    fn fork() -> Self {
        // SAFETY: the child makes only system calls, and closes the descriptors of other tests.
        unsafe {
            let pid = libc::fork();
            if pid == 0 {
                libc::syscall(libc::SYS_close_range, 0, u32::MAX, 0);
                libc::sleep(60);
                libc::_exit(0);
            }
            assert!(pid > 0);
            Self(Pid::from_raw(pid).unwrap())
        }
    }

    fn pid(&self) -> i32 {
        self.0.as_raw_nonzero().get()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        process::kill_process(self.0, Signal::KILL).unwrap();
        process::waitpid(Some(self.0), WaitOptions::empty()).unwrap();
    }
}

#[test]
fn a_put_passes_an_open_gate() {
    let pair = Pair::new();
    pair.put(own_pid()).unwrap();
    assert_eq!(pair.close(own_pid(), None).get(own_pid()).unwrap(), NEW);
}

#[test]
fn a_put_that_begins_after_the_close_writes_nothing() {
    let pair = Pair::new().close(own_pid(), None);
    pair.put(own_pid()).unwrap_err();
    assert_eq!(pair.word.load(Relaxed), OLD);
}

#[test]
fn a_gate_that_may_still_be_tried_keeps_its_address() {
    let is_mapped = |address: usize| {
        let page = std::ptr::with_exposed_provenance_mut(address);
        // SAFETY: the advice changes nothing.
        unsafe { rustix::mm::madvise(page, 1, rustix::mm::Advice::Normal) }.is_ok()
    };
    let idle = Pair::new().gate.address();
    let closed = Pair::new().close(own_pid(), None).gate.address();
    assert!(!is_mapped(idle) && is_mapped(closed));
}

#[test]
fn closing_waits_for_a_put_to_finish() {
    let pair = Pair::new();
    pair.begin_put();
    pair.close(own_pid(), Some(&|segment| segment.ours.cma().finished.store(1, Relaxed)));
}

#[test]
fn closing_waits_only_until_the_source_dies() {
    let mut pair = Pair::new();
    let far_socket = std::cell::Cell::new(pair.far_socket.take());
    pair.begin_put();
    pair.close(own_pid(), Some(&|_| drop(far_socket.take())));
}

#[test]
fn closing_waits_only_until_the_source_is_stopped() {
    let (pair, source) = (Pair::new(), Child::fork());
    pair.begin_put();
    pair.close(source.pid(), Some(&|_| process::kill_process(source.0, Signal::STOP).unwrap()));
}

#[test]
fn no_copy_reaches_a_process_that_took_over_the_pid() {
    let (pair, stranger) = (Pair::new(), Child::fork());
    pair.get(stranger.pid()).unwrap_err();
    pair.put(stranger.pid()).unwrap_err();

    // Now the stranger does have something at the cookie's address.
    let control = pair.segment.ours.cma();
    control.address.store(pair.word.as_ptr().addr(), Relaxed);
    pair.get(stranger.pid()).unwrap_err();
    control.cookie.store(OLD, Relaxed);
    assert_eq!(pair.get(stranger.pid()).unwrap(), OLD);
}
