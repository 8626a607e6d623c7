//! Asynchronous copies: their bytes, their order and their failures.

use weft_hmem::testing::BufferKind;
use weft_hmem::{Config, Copied, Copier, Error, Iface};
use weft_stand_ins::{StandIn, calls, fail, live};

use crate::support::*;

#[test]
fn every_kind_is_copied_exactly_at_every_size() {
    anywhere(|iface| {
        let (gpu, mut copier) = (last_gpu(iface), copier());
        for &kind in BufferKind::all(iface) {
            let memory = Memory::new(&gpu, kind, &vec![0; 4 * MIB]);
            for len in [1, 2, 3, 8, 127, 131, 4097, 24571, 24576, 24577, 65537, MIB + 1] {
                for is_pinned in [false, true] {
                    // Straddles two allocations where there are two.
                    let offset = 2 * MIB - len / 2;
                    let mut host = pattern(len, 2 * len + 16);
                    // SAFETY: the vector outlives the pin.
                    let pin = || unsafe {
                        copier.pin(&memory.registration, host.as_mut_ptr(), host.len())
                    };
                    let _pinned = is_pinned.then(pin).transpose().unwrap();
                    memory.buffer.write(offset - 8, &vec![0; len + 16]).unwrap();
                    let (sent, received) = host.split_at_mut(len);
                    memory.upload(&mut copier, offset, sent, 1).unwrap();
                    memory.download(&mut copier, offset - 8, received, 2).unwrap();
                    settle(&mut copier);
                    let expected = [&[0; 8], &*sent, &[0; 8]].concat();
                    assert!(*received == expected, "{kind:?}, {len} bytes");
                    assert!(memory.buffer.read(offset - 8, len + 16).unwrap() == expected);
                }
            }
        }
    });
}

#[test]
fn overlapping_copies_take_effect_in_order() {
    anywhere(|iface| {
        let gpu = last_gpu(iface);
        let kind = if iface == Iface::Cuda { BufferKind::VmmSpanning } else { BufferKind::Device };
        let memory = Memory::new(&gpu, kind, &vec![0; 4 * MIB]);
        let mut copier = Copier::new(&Config { event_pool: 2, ..Config::default() });
        let (source, mut model) = (pattern(1, 4096), vec![0; 4 * MIB]);
        let mut reads = Vec::new();
        let mut state = 1usize;
        let mut random = |bound| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (state >> 33) % bound
        };
        for ticket in 0..3000 {
            let (offset, len) = (2 * MIB - 1020 + 8 * random(256), 8 << (random(8) / 7));
            if random(6) == 0 {
                let mut bytes = vec![0; len];
                memory.download(&mut copier, offset, &mut bytes, ticket).unwrap();
                reads.push((bytes, model[offset..][..len].to_vec()));
            } else {
                let bytes = &source[random(4000)..][..len];
                memory.upload(&mut copier, offset, bytes, ticket).unwrap();
                model[offset..][..len].copy_from_slice(bytes);
            }
        }
        let outcomes = outcomes(&mut copier);
        assert!(outcomes.is_sorted() && outcomes.iter().all(|&(_, worked)| worked));
        assert!(reads.iter().all(|(read, expected)| read == expected));
        assert!(memory.bytes() == model);
    });
}

#[test]
fn a_ticket_is_reported_only_once_its_bytes_have_landed() {
    simulated(BOTH_MAKES, |iface| {
        let (sent, mut received, mut copier) = (pattern(1, 64), [0; 64], copier());
        let memory = Memory::new(&last_gpu(iface), BufferKind::Device, &sent);
        assert_eq!(memory.download(&mut copier, 0, &mut received, 7), Ok(Copied::Queued));
        assert_eq!(live("copy"), 1, "a lone copy starts at once");
        copier.poll(|_, _| panic!("the stand-in has not run the copy"));
        assert!(received == [0; 64] && !copier.is_idle());
        assert_eq!(memory.download_now(&mut copier, 1, 63).unwrap(), sent[1..]);
        assert_eq!(outcomes(&mut copier), [(7, true)]);
        assert_eq!(received[..], sent);
        assert_eq!(counter(&copier, call(iface, "bytes_cuda", "bytes_rocm")), 127);
    });
}

#[test]
fn a_stream_is_batched_and_an_exchange_avoids_the_compute_engine() {
    simulated(&[StandIn::Cuda], |iface| {
        let (sent, mut copier) = (pattern(1, 512), copier());
        let memory = Memory::new(&last_gpu(iface), BufferKind::Device, &[0; 512]);
        let plain = calls("cuMemcpyAsync");
        let mut send = |order: &mut dyn Iterator<Item = usize>| {
            for index in order {
                memory.upload(&mut copier, 8 * index, &sent[8 * index..][..8], 0).unwrap();
            }
            outcomes(&mut copier);
            ["cuMemcpy2DAsync_v2", "cuMemcpyBatchAsync_v2", "cuEventRecord"].map(calls)
        };
        assert_eq!(send(&mut (0..4).rev()), [4, 0, 2]);
        assert_eq!(send(&mut (0..64).rev()), [5, 2, 5]);
        memory.buffer.write(0, &[0; 512]).unwrap();
        assert_eq!(send(&mut (0..64)), [8, 2, 8], "evenly spaced copies are rows");
        assert_eq!(calls("cuMemcpyAsync"), plain + 1);
        assert_eq!(memory.bytes(), sent);
    });
}

#[test]
fn a_refused_copy_fails_alone() {
    simulated(BOTH_MAKES, |iface| {
        let (sent, mut received, mut copier) = (pattern(1, 32), [0; 32], copier());
        let memory = Memory::new(&last_gpu(iface), BufferKind::Device, &sent);
        assert_eq!(memory.upload(&mut copier, 1, &sent, 0), Err(Error::OutOfBounds));
        fail("cuMemcpy2DAsync_v2", 0, 1, FAILURE);
        fail(call(iface, "cuMemcpyAsync", "hipMemcpyAsync"), 2, 1, FAILURE);
        for (index, piece) in received.chunks_mut(8).enumerate() {
            memory.download(&mut copier, 8 * index, piece, index as u64).unwrap();
        }
        assert_eq!(outcomes(&mut copier), [(0, true), (1, true), (2, false), (3, true)]);
        assert_eq!(received[..], [&sent[..16], &[0; 8], &sent[24..]].concat());
    });
}

#[test]
fn a_failed_event_leaves_no_copy_running() {
    simulated(BOTH_MAKES, |iface| {
        let (sent, mut copier) = (pattern(1, 32), copier());
        let memory = Memory::new(&last_gpu(iface), BufferKind::Device, &[0; 32]);
        let record = call(iface, "cuEventRecord", "hipEventRecord");
        for (failing, works) in
            [(record, true), (call(iface, "cuEventQuery", "hipEventQuery"), false)]
        {
            fail(failing, 0, 1, FAILURE);
            memory.upload(&mut copier, 0, &sent, 1).unwrap();
            assert_eq!(outcomes(&mut copier), [(1, works)]);
            assert_eq!(live("copy"), 0);
        }
    });
}

#[test]
fn a_single_byte_avoids_the_compute_engine_if_it_can() {
    simulated(&[StandIn::Cuda], |iface| {
        let memory = Memory::new(&last_gpu(iface), BufferKind::Device, &[0; 3]);
        for (value, plain_copies) in [(200, 0), (100, 1)] {
            fail("cuMemCreate", 0, plain_copies, FAILURE);
            let (byte, before, mut copier) = ([value], calls("cuMemcpyAsync"), copier());
            memory.upload(&mut copier, 1, &byte, 0).unwrap();
            settle(&mut copier);
            assert_eq!(calls("cuMemcpyAsync") - before, plain_copies);
            assert_eq!(memory.bytes(), [0, value, 0]);
        }
    });
}

#[test]
fn an_upload_sees_the_download_queued_before_it() {
    anywhere(|iface| {
        let memory = Memory::new(&last_gpu(iface), BufferKind::Managed, &[7]);
        let target = Memory::new(&last_gpu(iface), BufferKind::Device, &[0]);
        let (mut relay, mut copier) = ([0], copier());
        memory.download(&mut copier, 0, &mut relay, 1).unwrap();
        target.upload(&mut copier, 0, &relay, 2).unwrap();
        settle(&mut copier);
        assert_eq!(target.bytes(), [7]);
    });
}
