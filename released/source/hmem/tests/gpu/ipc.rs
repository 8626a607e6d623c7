//! Exports, imports and the cache between them.

use std::os::fd::AsFd;

use weft_hmem::testing::{BufferKind, Gpu, cached_import_bytes};
use weft_hmem::{Config, Copier, Error, Export, Iface, Kind, process_token};
use weft_stand_ins::{StandIn, fail, live};

use crate::peer::*;
use crate::support::*;

/// The kinds that can be exported, one for each route and one that spans allocations.
pub fn shareable(iface: Iface) -> &'static [BufferKind] {
    use BufferKind::*;
    if iface == Iface::Cuda { &[Device, Vmm, VmmSpanning, Pool] } else { &[Device] }
}

/// Reads all of `pieces` by way of `landing`.
pub fn read(copier: &mut Copier, pieces: &[Piece], landing: &Memory) -> Vec<u8> {
    let mut offset = 0;
    for piece in pieces {
        let import = piece.import(copier, landing).unwrap();
        fetch(copier, &import, landing, offset, piece.export.size()).unwrap();
        offset += piece.export.size();
    }
    settle(copier);
    landing.buffer.read(0, offset).unwrap()
}

pub fn landing(iface: Iface) -> Memory {
    Memory::new(&Gpu::open(iface, 0).unwrap(), BufferKind::Device, &vec![0; 5 * MIB])
}

#[test]
fn shareable_memory_is_mapped_once_and_the_rest_is_refused() {
    anywhere(|iface| {
        Exporter::beside(iface, |peer| {
            for &kind in BufferKind::all(iface) {
                let (landing, mut copier) = (landing(iface), copier());
                let (pieces, bytes) = peer.export(kind, 5, 1);
                let count = if kind == BufferKind::VmmSpanning { 3 } else { 1 };
                let count = if shareable(iface).contains(&kind) { count } else { 0 };
                assert_eq!(pieces.len(), count, "{kind:?}");
                for _ in 0..count.min(1) * 2 {
                    assert!(read(&mut copier, &pieces, &landing) == bytes, "{kind:?}");
                }
                let counts = ["ipc_opens", "copies_ipc"].map(|name| counter(&copier, name));
                assert_eq!(counts, [count as u64, 2 * count as u64]);
            }
        });
    });
}

#[test]
fn a_peer_copy_can_land_in_host_memory() {
    anywhere(|iface| {
        Exporter::beside(iface, |peer| {
            for &kind in shareable(iface) {
                let (mut copier, mut host) = (copier(), [0u8; 100]);
                let (pieces, bytes) = peer.export(kind, 1, 1);
                let Piece { export, descriptor } = &pieces[0];
                if export.has_descriptor() {
                    assert_eq!(
                        copier.import(PEER, export, None, None).unwrap_err(),
                        Error::NeedsDescriptor
                    );
                }
                copier.import(PEER, export, descriptor.as_ref().map(AsFd::as_fd), None).unwrap();
                let import = copier.import(PEER, export, None, None).unwrap();
                // SAFETY: the array outlives the copy.
                unsafe {
                    copier.copy_from_peer(&import, 7, None, host.as_mut_ptr() as usize, 100, 9)
                }
                .unwrap();
                assert_eq!(outcomes(&mut copier), [(9, true)]);
                assert_eq!(host, bytes[7..107]);
            }
        });
    });
}

#[test]
fn reallocating_at_one_address_never_yields_old_data() {
    anywhere(|iface| {
        // Memory that was never registered is freed without notice, which a stand-in reports.
        let code = Exporter::exit_code(iface, |peer| {
            for &kind in shareable(iface) {
                let (landing, mut copier) = (landing(iface), copier());
                for seed in 0..4 {
                    let (pieces, bytes) = peer.export(kind, 4, seed);
                    assert!(
                        read(&mut copier, &pieces, &landing) == bytes,
                        "{kind:?}, round {seed}"
                    );
                    peer.free_all();
                }
                assert!(StandIn::current().is_none() || cached_import_bytes(&copier) == 4 * MIB);
            }
        });
        assert!(code.is_none_or(|code| code == if StandIn::current().is_some() { 97 } else { 0 }));
    });
}

#[test]
fn peers_in_one_process_use_the_pointer() {
    anywhere(|iface| {
        let (landing, mut sender, mut receiver) = (landing(iface), copier(), copier());
        for &kind in BufferKind::all(iface) {
            let memory = Memory::new(&Gpu::open(iface, 0).unwrap(), kind, &pattern(1, 3 * MIB));
            // A real driver may not say where a host allocation begins, and then it is staged.
            if matches!(memory.registration.kind(), Kind::Pinned | Kind::VmmHost) {
                continue;
            }
            let exports = sender.export(
                &memory.registration,
                memory.buffer.address(),
                3 * MIB,
                process_token(),
            );
            let pieces =
                exports.unwrap().into_iter().map(|export| Piece { export, descriptor: None });
            let pieces: Vec<_> = pieces.collect();
            assert!(read(&mut receiver, &pieces, &landing) == pattern(1, 3 * MIB), "{kind:?}");
            drop(memory);
            let _successor = Gpu::open(iface, 0).unwrap().allocate(kind, 3 * MIB).unwrap();
            assert!(pieces[0].import(&mut receiver, &landing).is_err());
        }
        assert_eq!(counter(&receiver, "ipc_opens"), 0);
    });
}

#[test]
fn an_export_that_overstates_its_allocation_is_refused() {
    anywhere(|iface| {
        Exporter::beside(iface, |peer| {
            for &kind in shareable(iface) {
                let (landing, mut copier) = (landing(iface), copier());
                let mut piece = peer.export(kind, 2, 1).0.remove(0);
                let (honest, mut bytes) = (piece.export.clone(), piece.export.to_bytes());
                // The allocation's size and the piece's offset both grow by a gibibyte.
                bytes[35] += 64;
                bytes[43] += 64;
                let overstated = Export::from_bytes(&bytes).unwrap();
                for (export, works) in
                    [(overstated.clone(), false), (honest, true), (overstated, false)]
                {
                    piece.export = export;
                    let import = piece.import(&mut copier, &landing);
                    assert_eq!(import.is_ok(), works, "{kind:?}");
                    if let Ok(import) = import {
                        let too_long = piece.export.size() + 1;
                        assert_eq!(
                            fetch(&mut copier, &import, &landing, 0, too_long),
                            Err(Error::OutOfBounds)
                        );
                        assert_eq!(
                            fetch(&mut copier, &import, &landing, 5 * MIB, 1),
                            Err(Error::OutOfBounds)
                        );
                    }
                }
                assert_eq!(counter(&copier, "ipc_fallbacks"), 2);
            }
        });
    });
}

#[test]
fn malformed_exports_do_not_decode() {
    simulated(&[StandIn::Cuda], |iface| {
        let memory = Memory::new(&last_gpu(iface), BufferKind::Device, &[0; 64]);
        let exports =
            copier().export(&memory.registration, memory.buffer.address(), 64, 0).unwrap();
        let good = exports[0].to_bytes();
        assert_eq!(
            Export::from_bytes(&good).unwrap().gpu_uuid(),
            memory.registration.gpu_uuid().unwrap()
        );
        assert!(Export::from_bytes(&good[1..]).is_err());
        // The version, library, route, size, offset and length.
        for (field, value) in
            [(0..1, 2), (1..2, 0), (2..3, 4), (32..40, 255), (40..48, 255), (48..56, 0)]
        {
            let mut bad = good;
            bad[field.clone()].fill(value);
            assert!(matches!(Export::from_bytes(&bad), Err(Error::Malformed(_))), "{field:?}");
        }
    });
}

#[test]
fn the_cache_keeps_to_its_limit_and_forgets_on_request() {
    simulated(BOTH_MAKES, |iface| {
        Exporter::beside(iface, |peer| {
            let landing = landing(iface);
            let mut copier = Copier::new(&Config { ipc_cache_limit: 2 * MIB, ..Config::default() });
            let pieces =
                [1, 1, 1, 3].map(|size| peer.export(BufferKind::Device, size, 1).0.remove(0));
            for (index, opens) in [(0, 1), (1, 2), (0, 2), (2, 3), (0, 3), (1, 4), (3, 5), (0, 5)] {
                pieces[index].import(&mut copier, &landing).unwrap();
                copier.tidy();
                assert!(counter(&copier, "ipc_opens") == opens && live("import") <= 2);
            }
            copier.forget_peer(PEER + 1);
            copier.forget_allocation(PEER, pieces[0].export.allocation());
            copier.tidy();
            assert_eq!(live("import"), 1);
            copier.import(PEER + 1, &pieces[1].export, None, Some(&landing.registration)).unwrap();
            assert_eq!(counter(&copier, "ipc_opens"), 6, "another incarnation shares nothing");
            copier.forget_peer(PEER);
            copier.tidy();
            assert_eq!(live("import"), 1);
        });
    });
}

#[test]
fn an_import_that_fails_halfway_closes_what_it_opened() {
    simulated(&[StandIn::Cuda], |iface| {
        Exporter::beside(iface, |peer| {
            use BufferKind::*;
            let (landing, mut copier) = (landing(iface), copier());
            landing.download_now(&mut copier, 0, 1).unwrap();
            let census = || ["import", "reservation", "handle", "pool"].map(live);
            for (kind, failing) in [
                (Device, "cuIpcOpenMemHandle_v2"),
                (Device, "cuMemGetAddressRange_v2"),
                (Vmm, "cuMemAddressReserve"),
                (Vmm, "cuMemMap"),
                (Vmm, "cuMemSetAccess"),
                (Pool, "cuMemPoolSetAccess"),
                (Pool, "cuMemPoolImportPointer"),
                (Pool, "cuMemGetAddressRange_v2"),
            ] {
                let (before, pieces) = (census(), peer.export(kind, 1, 1).0);
                fail(failing, 0, 1, FAILURE);
                assert!(pieces[0].import(&mut copier, &landing).is_err(), "{failing}");
                assert_eq!(census(), before, "{failing}");
            }
        });
    });
}

#[test]
fn a_stale_mapping_is_closed_before_its_successor_opens() {
    simulated(BOTH_MAKES, |iface| {
        let code = Exporter::exit_code(iface, |peer| {
            let (landing, mut copier) = (landing(iface), copier());
            let (old, bytes) = peer.export(BufferKind::Device, 1, 1);
            let import = old[0].import(&mut copier, &landing).unwrap();
            fetch(&mut copier, &import, &landing, 0, bytes.len()).unwrap();
            drop(import);
            peer.free_all();
            peer.export(BufferKind::Device, 1, 2).0[0].import(&mut copier, &landing).unwrap();
            assert_eq!(["copy", "import"].map(live), [0, 1]);
            assert_eq!(outcomes(&mut copier), [(0, true)]);
        });
        assert!(code.is_none_or(|code| code == 97), "the stand-in reports a free while imported");
    });
}

#[test]
fn two_endpoints_of_one_process_import_independently() {
    anywhere(|iface| {
        Exporter::beside(iface, |peer| {
            for &kind in shareable(iface) {
                let (landing, mut first, mut second) = (landing(iface), copier(), copier());
                let (pieces, bytes) = peer.export(kind, 1, 1);
                assert!(read(&mut first, &pieces, &landing) == bytes, "{kind:?}");
                assert!(read(&mut second, &pieces, &landing) == bytes, "{kind:?}");
                drop(first);
                landing.buffer.write(0, &[0; 64]).unwrap();
                assert!(read(&mut second, &pieces, &landing) == bytes, "{kind:?}");
            }
        });
    });
}
