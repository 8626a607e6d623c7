//! The application's graph captures and running kernels are left alone.

use std::thread;

use weft_hmem::cudarc::driver::CudaContext;
use weft_hmem::testing::{BufferKind, CaptureMode, Gpu};
use weft_hmem::{Direction, Iface};
use weft_stand_ins::StandIn;

use crate::ipc::{landing, read, shareable};
use crate::peer::*;
use crate::support::*;

/// An endpoint's whole life: it registers, pins, copies, imports, unmaps and closes.
fn use_everything(memory: &Memory, pieces: &[Piece], bytes: &[u8]) {
    let (mut copier, mut staging) = (copier(), pattern(1, MIB));
    drop(register(&memory.buffer, 0, MIB));
    // SAFETY: the vector outlives the pin.
    let pinned = unsafe { copier.pin(&memory.registration, staging.as_mut_ptr(), MIB) }.unwrap();
    for index in 0..100 {
        let offset = index * index;
        memory.upload(&mut copier, offset, &staging[offset..][..index + 1], 0).unwrap();
    }
    settle(&mut copier);
    assert_eq!(memory.download_now(&mut copier, 0, 2).unwrap(), staging[..2]);
    copier.export(&memory.registration, memory.buffer.address(), MIB, 0).unwrap();
    assert!(read(&mut copier, pieces, memory) == bytes);
    copier.forget_peer(PEER);
    until("the import to be unmapped", || !copier.tidy());
    until("the GPU to be idle", || !pinned.would_block());
}

#[test]
fn no_call_from_any_thread_ends_a_capture() {
    anywhere(|iface| {
        Exporter::beside(iface, |peer| {
            let (gpu, memory) = (Gpu::open(iface, 0).unwrap(), landing(iface));
            for (mode, &kind) in CaptureMode::ALL.into_iter().zip(shareable(iface).iter().cycle()) {
                let (pieces, bytes) = peer.export(kind, 1, 1);
                let work = || use_everything(&memory, &pieces, &bytes);
                assert_eq!(gpu.capture(mode, work), Ok(()), "{mode:?}");
                let elsewhere = || thread::scope(|scope| scope.spawn(work).join().unwrap());
                assert_eq!(gpu.capture(mode, elsewhere), Ok(()), "{mode:?}, another thread");
            }
        });
    });
}

#[test]
fn the_first_gpu_buffer_may_come_during_a_capture() {
    let variables = [("GDRCOPY_USE_DMABUF_MMAP", "1")];
    in_new_process(&[StandIn::CudaGdrcopy, StandIn::Rocm], &variables, |iface| {
        let gpu = last_gpu(iface);
        let buffer = gpu.allocate(BufferKind::Device, MIB).unwrap();
        let captured = gpu.capture(CaptureMode::Global, || {
            let (memory, mut bytes) = (register(&buffer, 0, MIB), vec![0; MIB]);
            let (from, host) = (Direction::FromDevice, bytes.as_mut_ptr());
            // SAFETY: both buffers hold this many bytes.
            unsafe { copier().copy_now(&memory, from, buffer.address(), host, MIB) }.unwrap();
        });
        assert_eq!(captured, Ok(()));
    });
}

#[test]
fn the_first_gpu_buffer_may_come_while_a_kernel_waits_for_it() {
    in_new_process(&[StandIn::Cuda], &[], |iface| {
        if iface != Iface::Cuda {
            return eprintln!("not run: the test kernel needs CUDA");
        }
        let buffer = last_gpu(iface).allocate(BufferKind::Device, 8).unwrap();
        buffer.write(0, &[0; 8]).unwrap();
        let (mut copier, mut message) = (copier(), [1; 8]);
        let receive = || {
            let (memory, to) = (register(&buffer, 0, 8), Direction::ToDevice);
            // SAFETY: both buffers hold 8 bytes.
            unsafe { copier.copy_now(&memory, to, buffer.address(), message.as_mut_ptr(), 8) }
                .unwrap();
        };
        buffer.spin(0, 0, receive).unwrap();
    });
}

#[test]
fn unmapping_waits_until_no_kernel_runs_even_after_a_capture() {
    anywhere(|iface| {
        if iface != Iface::Cuda {
            return eprintln!("not run: the test kernel needs CUDA");
        }
        Exporter::beside(iface, |peer| {
            let (memory, mut copier) = (landing(iface), copier());
            Gpu::open(iface, 0).unwrap().capture(CaptureMode::Global, || {}).unwrap();
            for round in 0..3 {
                read(&mut copier, &peer.export(BufferKind::Device, 1, 1).0, &memory);
                memory.buffer.write(0, &[round; 2]).unwrap();
                copier.forget_peer(PEER);
                let receive = || {
                    assert!((0..100).all(|_| copier.tidy()), "it stays mapped");
                    memory.upload(&mut copier, 0, &[99; 2], 0).unwrap();
                    settle(&mut copier);
                };
                memory.buffer.spin(0, round, receive).unwrap();
                until("the import to be unmapped", || !copier.tidy());
            }
        });
    });
}

#[test]
fn settling_a_slice_keeps_the_capture_and_the_current_context() {
    anywhere(|iface| {
        if iface != Iface::Cuda {
            return eprintln!("not run: cudarc needs CUDA");
        }
        let context = CudaContext::new(0).unwrap();
        let stream = context.new_stream().unwrap();
        let mut slice = stream.alloc_zeros::<u8>(8).unwrap();
        let elsewhere = || {
            weft_hmem::settle(&mut slice).unwrap();
            assert_eq!(Gpu::current(iface), None);
        };
        let captured = Gpu::open(iface, 0).unwrap().capture(CaptureMode::Global, || {
            thread::scope(|scope| scope.spawn(elsewhere).join().unwrap());
        });
        assert_eq!(captured, Ok(()));
    });
}
