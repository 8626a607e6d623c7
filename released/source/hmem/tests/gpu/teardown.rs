//! Copies finish, then importers close, then exporters free.

use weft_hmem::testing::{BufferKind, Gpu, cached_import_bytes};
use weft_stand_ins::{calls, fail, live};

use crate::ipc::{landing, read, shareable};
use crate::peer::*;
use crate::support::*;

#[test]
fn dropping_the_copier_finishes_its_copies() {
    anywhere(|iface| {
        let (sent, mut copier) = (pattern(1, 40), copier());
        let memory = Memory::new(&last_gpu(iface), BufferKind::Device, &[0; 40]);
        for (index, piece) in sent.chunks(8).enumerate() {
            memory.upload(&mut copier, 8 * index, piece, 0).unwrap();
        }
        drop(copier);
        assert_eq!(memory.bytes(), sent);
    });
}

#[test]
fn a_forgotten_import_outlives_the_copy_that_reads_it() {
    simulated(BOTH_MAKES, |iface| {
        Exporter::beside(iface, |peer| {
            for &kind in shareable(iface) {
                let (landing, mut copier) = (landing(iface), copier());
                let (pieces, bytes) = peer.export(kind, 1, 1);
                let import = pieces[0].import(&mut copier, &landing).unwrap();
                fetch(&mut copier, &import, &landing, 0, bytes.len()).unwrap();
                drop(import);
                copier.forget_peer(PEER);
                copier.forget_peer(PEER);
                assert!(copier.tidy());
                assert_eq!(live("import"), 1);
                copier.drain(|_, result| result.unwrap());
                assert!(!copier.tidy());
                assert_eq!(live("import"), 0);
                assert!(landing.bytes()[..bytes.len()] == bytes);
            }
        });
    });
}

#[test]
fn closing_does_not_wait_for_a_dead_peer() {
    anywhere(|iface| {
        Exporter::exit_code(iface, |peer| {
            let (landing, mut copier) = (landing(iface), copier());
            for &kind in shareable(iface) {
                let (pieces, bytes) = peer.export(kind, 1, 1);
                assert!(read(&mut copier, &pieces, &landing) == bytes);
            }
            peer.child.kill().unwrap();
            peer.child.wait().unwrap();
            copier.forget_peer(PEER);
            assert_eq!(cached_import_bytes(&copier), 0);
            landing.download_now(&mut copier, 0, MIB).unwrap();
        });
    });
}

#[test]
fn a_failed_step_does_not_stop_the_rest() {
    let test = |iface| {
        let (memory, mut copier) =
            (Memory::new(&last_gpu(iface), BufferKind::Device, &[5]), copier());
        memory.download_now(&mut copier, 0, 1).unwrap();
        let destroy = call(iface, "cuEventDestroy_v2", "hipEventDestroy");
        fail(destroy, 1, 1, FAILURE);
        drop((copier, memory));
        assert_eq!(["event", "stream", "context"].map(live), [1, 0, 0]);
        assert_eq!(calls(destroy), 16);
    };
    if weft_stand_ins::StandIn::current().is_some() {
        return simulated(BOTH_MAKES, test);
    }
    for stand_in in BOTH_MAKES {
        let mut command = weft_stand_ins::this_test();
        stand_in.apply(&mut command).env("WEFT_STAND_IN_TOLERATE", "leak");
        assert_eq!(weft_stand_ins::finish(&mut command), Some(0));
    }
}

#[test]
fn a_hundred_lifetimes_use_no_more_gpu_memory_than_one() {
    anywhere(|iface| {
        Exporter::beside(iface, |peer| {
            let (gpu, landing) = (Gpu::open(iface, 0).unwrap(), landing(iface));
            let mut live_once = |round: u8| {
                let kinds = shareable(iface);
                let (pieces, bytes) =
                    peer.export(kinds[usize::from(round) % kinds.len()], 1, round);
                let (mut copier, mut staging) = (copier(), vec![0; MIB]);
                // SAFETY: the vector outlives the pin.
                let pinned =
                    unsafe { copier.pin(&landing.registration, staging.as_mut_ptr(), MIB) };
                assert!(read(&mut copier, &pieces, &landing) == bytes);
                drop((copier, pinned.unwrap(), pieces));
                peer.free_all();
            };
            (0..4).for_each(&mut live_once);
            let before = gpu.free_bytes().unwrap();
            (4..100).for_each(live_once);
            assert!(gpu.free_bytes().unwrap() >= before);
        });
    });
}
