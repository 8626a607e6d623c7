//! Batches that the copy kernel makes, and what happens when it cannot run.

use weft_hmem::testing::{BufferKind, Gpu};
use weft_hmem::{Config, Copier, Direction, Iface, Import};
use weft_stand_ins::{StandIn, calls, fail};

use crate::ipc::shareable;
use crate::peer::*;
use crate::support::*;

const LEN: usize = 4 * MIB;

/// A buffer on the GPU that the [`Exporter`] uses.
fn target(iface: Iface, kind: BufferKind) -> Memory {
    Memory::new(&last_gpu(iface), kind, &vec![0; LEN])
}

fn without_gdrcopy() -> Copier {
    Copier::new(&Config {
        gdrcopy_to_device_limit: 0,
        gdrcopy_from_device_limit: 0,
        ..Config::default()
    })
}

/// A mebibyte of the exporter's, and its bytes.
fn source(
    peer: &mut Exporter,
    copier: &mut Copier,
    kind: BufferKind,
    near: &Memory,
) -> (Import, Vec<u8>) {
    let (pieces, bytes) = peer.export(kind, 1, 1);
    (pieces[0].import(copier, near).unwrap(), bytes)
}

fn fetch_block(copier: &mut Copier, import: &Import, into: &Memory, [to, from, len]: [usize; 3]) {
    let address = into.buffer.address() + to;
    // SAFETY: tests keep their buffers until their copies are reported.
    unsafe { copier.copy_from_peer(import, from, Some(&into.registration), address, len, 0) }
        .unwrap();
}

/// Targets, sources and lengths of every alignment, up to `longest` bytes. The targets overlap, and
/// straddle two allocations where there are two.
fn blocks(count: usize, longest: usize) -> Vec<[usize; 3]> {
    let mut random = fastrand::Rng::with_seed(count as u64);
    let block = |_| {
        let len = 1 + (random.usize(..longest) >> random.u32(..12));
        let (to, from) =
            (2 * MIB - 2 * longest + random.usize(..3 * longest), random.usize(16..MIB / 2));
        [to, if random.bool() { from } else { from - (from + OFFSET).wrapping_sub(to) % 16 }, len]
    };
    (0..count).map(block).collect()
}

fn apply(model: &mut [u8], source: &[u8], [to, from, len]: [usize; 3]) {
    model[to..][..len].copy_from_slice(&source[from..][..len]);
}

/// Runs a test on the real GPU or on a stand-in, if that is one of CUDA's.
fn with_cuda(test: impl FnOnce(Iface)) {
    anywhere(
        |iface| {
            if iface == Iface::Cuda { test(iface) } else { eprintln!("not run: it needs CUDA") }
        },
    );
}

#[test]
fn copies_from_a_peer_share_launches_and_keep_their_order() {
    anywhere(|iface| {
        Exporter::beside(iface, |peer| {
            for &kind in shareable(iface) {
                let (memory, mut copier, mut model) = (target(iface, kind), copier(), vec![0; LEN]);
                let (import, bytes) = source(peer, &mut copier, kind, &memory);
                for block in blocks(1000, 100_000) {
                    fetch_block(&mut copier, &import, &memory, block);
                    apply(&mut model, &bytes, block);
                }
                settle(&mut copier);
                assert!(memory.bytes() == model, "{kind:?}");
                let counts =
                    ["copies_kernel", "kernel_launches"].map(|name| counter(&copier, name));
                assert_eq!(
                    counts,
                    if iface == Iface::Cuda { [1000, 6] } else { [0, 0] },
                    "{kind:?}"
                );
            }
        });
    });
}

#[test]
fn staging_takes_the_kernel_only_for_memory_that_it_can_reach() {
    with_cuda(|iface| {
        for &kind in BufferKind::all(iface) {
            for is_pinned in [true, false] {
                let (memory, mut copier, mut model) =
                    (target(iface, kind), without_gdrcopy(), vec![0; LEN]);
                let (sent, mut received) = (pattern(1, MIB), vec![0; MIB]);
                let pin = |host: &[u8]| {
                    is_pinned.then(|| {
                        // SAFETY: the vectors outlive the pins.
                        unsafe { copier.pin(&memory.registration, host.as_ptr() as _, MIB) }
                            .unwrap()
                    })
                };
                let _pins = [&sent, &received].map(Vec::as_slice).map(pin);

                copier.expect_more(true);
                let blocks = blocks(64, 8000);
                for &block @ [to, from, len] in &blocks {
                    memory.upload(&mut copier, to, &sent[from..][..len], 0).unwrap();
                    apply(&mut model, &sent, block);
                }
                for (&[to, _, len], into) in blocks.iter().zip(received.chunks_mut(8003)) {
                    memory.download(&mut copier, to, &mut into[..len], 0).unwrap();
                }
                settle(&mut copier);

                assert!(memory.bytes() == model, "{kind:?}");
                for (&[to, _, len], found) in blocks.iter().zip(received.chunks(8003)) {
                    assert!(found[..len] == model[to..][..len], "{kind:?}");
                }
                let is_reachable = is_pinned && memory.registration.is_resident();
                assert_eq!(
                    counter(&copier, "copies_kernel") > 0,
                    is_reachable,
                    "{kind:?}, {is_pinned}"
                );
            }
        }
    });
}

#[test]
fn a_copy_that_reads_an_earlier_one_gets_a_launch_of_its_own() {
    with_cuda(|iface| {
        let (memory, mut copier) = (target(iface, BufferKind::Device), without_gdrcopy());
        let mut host = pattern(1, MIB);
        // SAFETY: the vector outlives the pin.
        let _pinned = unsafe { copier.pin(&memory.registration, host.as_mut_ptr(), MIB) }.unwrap();
        let (sent, received) = host.split_at_mut(MIB / 2);
        copier.expect_more(true);
        for (index, block) in sent.chunks(1000).take(40).enumerate() {
            memory.upload(&mut copier, 2000 * index, block, 0).unwrap();
        }
        memory.download(&mut copier, 2000, &mut received[..1000], 0).unwrap();
        settle(&mut copier);
        assert_eq!(received[..1000], sent[1000..2000]);
        assert!(counter(&copier, "copies_kernel") >= 40);
    });
}

#[test]
fn a_message_arrives_while_a_kernel_that_waits_for_it_fills_the_gpu() {
    with_cuda(|iface| {
        Exporter::beside(iface, |peer| {
            let (memory, mut copier) = (target(iface, BufferKind::Device), copier());
            let (import, bytes) = source(peer, &mut copier, BufferKind::Device, &memory);
            let mut model = vec![0; LEN];
            for round in 1..=3 {
                // The byte that ends the kernel comes last.
                let blocks = [blocks(200 * round, 3000), vec![[round, 0, 1]]].concat();
                let receive = || {
                    blocks
                        .iter()
                        .for_each(|&block| fetch_block(&mut copier, &import, &memory, block));
                    if round == 2 {
                        copier.drain(|_, result| result.unwrap())
                    } else {
                        settle(&mut copier)
                    }
                };
                memory.buffer.spin_everywhere(round, 0, receive).unwrap();
                assert_eq!(counter(&copier, "kernel_revocations"), round as u64);

                // The revoked launches now run, and must leave these bytes alone.
                memory.buffer.write(2 * MIB, &[0; 100]).unwrap();
                blocks.iter().for_each(|&block| apply(&mut model, &bytes, block));
                model[2 * MIB..][..100].fill(0);
                apply(&mut model, &bytes, [100, 0, 100]);
                let launches = counter(&copier, "kernel_launches");
                until("the kernel to be used again", || {
                    fetch_block(&mut copier, &import, &memory, [100, 0, 100]);
                    settle(&mut copier);
                    counter(&copier, "kernel_launches") > launches
                });
                assert!(memory.bytes() == model);
            }
        });
    });
}

#[test]
fn the_kernel_is_not_loaded_under_one_that_waits_for_a_message() {
    in_new_process(&[StandIn::Cuda], &[], |iface| {
        if iface != Iface::Cuda {
            return eprintln!("not run: the test kernel needs CUDA");
        }
        let buffer = last_gpu(iface).allocate(BufferKind::Device, LEN).unwrap();
        let bytes = [vec![0; LEN / 2], pattern(1, LEN / 2)].concat();
        buffer.write(0, &bytes).unwrap();
        let mut copier = copier();
        let receive = || {
            let (memory, half) = (register(&buffer, 0, LEN), LEN / 2);
            let exports =
                copier.export(&memory, buffer.address() + half, half, weft_hmem::process_token());
            let import = copier.import(PEER, &exports.unwrap()[0], None, Some(&memory)).unwrap();
            // SAFETY: the buffer outlives the copy.
            unsafe { copier.copy_from_peer(&import, 0, Some(&memory), buffer.address(), half, 0) }
                .unwrap();
            settle(&mut copier);
        };
        buffer.spin_everywhere(LEN / 2 - 1, 0, receive).unwrap();
        assert!(buffer.read(0, LEN / 2).unwrap() == bytes[LEN / 2..]);
        assert_eq!(counter(&copier, "copies_through_host"), 1);
    });
}

#[test]
fn copy_calls_serve_where_the_kernel_is_off_or_refused() {
    simulated(&[StandIn::Cuda], |iface| {
        Exporter::beside(iface, |peer| {
            let memory = target(iface, BufferKind::Device);
            let causes: [&dyn Fn(); 3] = [
                &|| fail("cuLaunchKernel", 1, 1, FAILURE),
                &|| fail("cuStreamCreateWithPriority", 0, 1, FAILURE),
                &weft_hmem::disable_kernel,
            ];
            for (cause, launches) in causes.into_iter().zip([1, 0, 0]) {
                let (mut copier, mut model) = (copier(), vec![0; LEN]);
                memory.buffer.write(0, &model).unwrap();
                let (import, bytes) = source(peer, &mut copier, BufferKind::Device, &memory);
                cause();
                for block in blocks(400, 3000) {
                    fetch_block(&mut copier, &import, &memory, block);
                    apply(&mut model, &bytes, block);
                }
                settle(&mut copier);
                assert!(memory.bytes() == model);
                assert_eq!(counter(&copier, "kernel_launches"), launches);
            }
        });
    });
}

#[test]
fn a_launch_that_is_reported_as_failed_copies_nothing_afterwards() {
    simulated(&[StandIn::Cuda], |iface| {
        Exporter::beside(iface, |peer| {
            let (memory, mut copier) = (target(iface, BufferKind::Device), copier());
            let (import, _) = source(peer, &mut copier, BufferKind::Device, &memory);
            fail("cuStreamQuery", 0, 1, FAILURE);
            fetch_block(&mut copier, &import, &memory, [0, 0, 100]);
            assert_eq!(outcomes(&mut copier), [(0, false)]);
            drop((import, copier));
            assert_eq!(memory.buffer.read(0, 100).unwrap(), [0; 100]);
        });
    });
}

#[test]
fn of_short_uploads_to_one_place_only_the_last_is_made() {
    simulated(&[StandIn::Cuda], |iface| {
        let (memory, mut copier) = (target(iface, BufferKind::Device), copier());
        let sent = pattern(1, 80);
        copier.expect_more(true);
        for (id, word) in sent.chunks(8).enumerate() {
            memory.upload(&mut copier, 0, word, id as u64).unwrap();
        }
        assert_eq!(outcomes(&mut copier), (0..10).map(|id| (id, true)).collect::<Vec<_>>());
        assert_eq!((calls("cuMemcpy2DAsync_v2"), calls("cuEventRecord")), (1, 1));
        assert_eq!(memory.buffer.read(0, 8).unwrap(), sent[72..]);
    });
}

#[test]
fn memory_of_every_kind_is_read_from_another_gpu_of_the_process() {
    simulated(&[StandIn::Cuda], |iface| {
        let (landing, mut copier) = (target(iface, BufferKind::Device), copier());
        for &kind in shareable(iface) {
            let memory = Memory::new(&Gpu::open(iface, 0).unwrap(), kind, &pattern(1, MIB));
            let (address, token) = (memory.buffer.address(), weft_hmem::process_token());
            let export =
                copier.export(&memory.registration, address, MIB, token).unwrap().remove(0);
            let import = copier.import(PEER, &export, None, Some(&landing.registration)).unwrap();

            fail("cuMemcpyPeerAsync", 0, 1, FAILURE);
            assert!(fetch(&mut copier, &import, &landing, 0, MIB).is_err(), "so that it is staged");
            landing.buffer.write(0, &[0; 64]).unwrap();
            fetch(&mut copier, &import, &landing, 0, MIB).unwrap();
            assert_eq!(outcomes(&mut copier), [(0, true)]);
            assert!(landing.buffer.read(0, MIB).unwrap() == pattern(1, MIB), "{kind:?}");
        }
    });
}

#[test]
fn a_lone_copy_waits_only_if_more_are_announced() {
    simulated(&[StandIn::Cuda], |iface| {
        let (memory, mut copier, mut bytes) =
            (target(iface, BufferKind::Device), copier(), [0u8; 8]);
        for (more, queued) in [(true, 0), (false, 1), (true, 0)] {
            copier.expect_more(more);
            let (address, host) = (memory.buffer.address(), bytes.as_mut_ptr());
            // SAFETY: the array outlives the copy.
            unsafe {
                copier.copy(&memory.registration, Direction::FromDevice, address, host, 8, 0)
            }
            .unwrap();
            assert_eq!(weft_stand_ins::live("copy"), queued);
            settle(&mut copier);
        }
    });
}
