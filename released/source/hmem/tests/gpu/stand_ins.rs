//! The stand-ins catch what the other tests rely on them to catch.

use weft_hmem::Iface;
use weft_hmem::testing::{Buffer, BufferKind};
use weft_stand_ins::{StandIn, finish, this_test};

use crate::support::*;

/// Checks how a process ends after `mistake`: with this code, or by a signal.
fn ends_with(code: Option<i32>, kind: BufferKind, mistake: impl FnOnce(Buffer)) {
    if StandIn::current().is_some() {
        return mistake(last_gpu(Iface::Cuda).allocate(kind, MIB).unwrap());
    }
    assert_eq!(finish(StandIn::Cuda.apply(&mut this_test())), code);
}

fn touch(buffer: Buffer) {
    let no_core = rustix::process::Rlimit { current: Some(0), maximum: Some(0) };
    rustix::process::setrlimit(rustix::process::Resource::Core, no_core).unwrap();
    // SAFETY: none; this process exists to fault here.
    unsafe { (buffer.address() as *const u8).read_volatile() };
}

#[test]
fn device_memory_faults_under_the_cpu() {
    ends_with(None, BufferKind::Device, touch);
}

#[test]
fn closed_host_memory_faults_under_the_cpu() {
    ends_with(None, BufferKind::VmmHostClosed, touch);
}

#[test]
fn a_leak_fails_the_process() {
    ends_with(Some(97), BufferKind::Device, std::mem::forget);
}

#[test]
fn freeing_under_a_queued_copy_fails_the_process() {
    ends_with(Some(97), BufferKind::Device, |buffer| {
        let (memory, mut copier) =
            (Memory { registration: register(&buffer, 0, 8), buffer }, copier());
        memory.upload(&mut copier, 0, &[1; 8], 0).unwrap();
        drop(memory);
        assert_eq!(outcomes(&mut copier), [(0, false)]);
    });
}
