//! Streams and events are made late, on the buffer's device.

use weft_hmem::testing::{BufferKind, Gpu};
use weft_hmem::{Config, Copier, Registration};
use weft_stand_ins::{calls, fail, live};

use crate::support::*;

#[test]
fn nothing_exists_until_a_gpu_buffer_is_used() {
    simulated(BOTH_MAKES, |iface| {
        let mut copier = Copier::new(&Config { event_pool: 3, ..Config::default() });
        copier.poll(|_, _| unreachable!());
        assert_eq!(calls(""), 0);
        assert!(weft_hmem::available(iface) && Registration::detect(4096, 1).unwrap().is_none());
        assert_eq!(["context", "stream", "event"].map(live), [0; 3]);

        // The stand-in fails the process if a stream serves another device's memory.
        for (device, streams) in [(1, 1), (1, 1), (0, 2)] {
            let memory = Memory::new(&Gpu::open(iface, device).unwrap(), BufferKind::Device, &[5]);
            assert_eq!(memory.download_now(&mut copier, 0, 1).unwrap(), [5]);
            assert_eq!(["stream", "event"].map(live), [streams, 3 * streams]);
        }
    });
}

#[test]
fn early_setup_uses_the_current_device() {
    simulated(BOTH_MAKES, |iface| {
        let gpu = last_gpu(iface);
        let config = Config { early_setup: true, ..Config::default() };
        let mut copier = gpu.as_current(|| Copier::new(&config)).unwrap();
        assert_eq!(live("stream"), 1);
        Memory::new(&gpu, BufferKind::Device, &[5]).download_now(&mut copier, 0, 1).unwrap();
        assert_eq!(live("stream"), 1);
    });
}

#[test]
fn any_thread_may_copy_and_keeps_its_own_device() {
    anywhere(|iface| {
        let memory = Memory::new(&last_gpu(iface), BufferKind::Device, &vec![0; MIB]);
        let (sent, mut copier) = (pattern(1, MIB), copier());
        let mut copy = || {
            let before = Gpu::current(iface);
            memory.upload(&mut copier, 0, &sent, 1).unwrap();
            settle(&mut copier);
            assert_eq!(Gpu::current(iface), before);
        };
        std::thread::scope(|scope| scope.spawn(&mut copy).join().unwrap());
        Gpu::open(iface, 0).unwrap().as_current(copy).unwrap();
        assert!(memory.bytes() == sent);
    });
}

#[test]
fn a_setup_that_fails_halfway_leaves_nothing_and_can_be_repeated() {
    simulated(BOTH_MAKES, |iface| {
        let (memory, mut copier) =
            (Memory::new(&last_gpu(iface), BufferKind::Device, &[5]), copier());
        let before = ["context", "stream", "event"].map(live);
        fail(call(iface, "cuEventCreate", "hipEventCreateWithFlags"), 2, 1, FAILURE);
        assert!(memory.upload(&mut copier, 0, &[6], 1).is_err() && copier.is_idle());
        assert_eq!(["context", "stream", "event"].map(live), before);
        assert_eq!(memory.download_now(&mut copier, 0, 1).unwrap(), [5]);
    });
}
