//! When gdrcopy is used, and when it is not.

use weft_hmem::testing::{BufferKind, Gpu};
use weft_hmem::{Config, Copied, Error, Iface, Registration};
use weft_stand_ins::{StandIn, calls, fail, live};

use crate::support::*;

fn with_gdrcopy(test: impl FnOnce(Gpu)) {
    simulated(&[StandIn::CudaGdrcopy], |iface| test(last_gpu(iface)));
}

fn is_mapped(memory: &Registration) -> bool {
    assert_eq!(memory.flags() & Registration::GDRCOPY != 0, !memory.hmem_data().is_null());
    !memory.hmem_data().is_null()
}

#[test]
fn each_direction_has_its_own_limit() {
    with_gdrcopy(|gpu| {
        let (memory, mut copier) = (Memory::new(&gpu, BufferKind::Device, &vec![0; MIB]), copier());
        assert!(is_mapped(&memory.registration) && memory.registration.device() == 1);
        let (up, down) = (64 << 10, 3 << 10);
        let (sent, mut received) = (pattern(1, up + 1), vec![0; down + 1]);
        assert_eq!(memory.upload(&mut copier, 70_001, &sent[..up], 0), Ok(Copied::Done));
        assert_eq!(
            memory.download(&mut copier, 70_001, &mut received[..down], 0),
            Ok(Copied::Done)
        );
        assert_eq!(received[..down], sent[..down]);
        assert_eq!(live("stream"), 0);

        let before = calls("gdr_copy_to_mapping") + calls("gdr_copy_from_mapping");
        assert_eq!(memory.upload(&mut copier, 0, &sent, 1), Ok(Copied::Queued));
        assert_eq!(memory.download(&mut copier, 500_000, &mut received, 2), Ok(Copied::Queued));
        settle(&mut copier);
        assert_eq!(calls("gdr_copy_to_mapping") + calls("gdr_copy_from_mapping"), before);
        assert_eq!(["copies_gdrcopy", "copies_cuda"].map(|name| counter(&copier, name)), [2, 2]);
    });
}

#[test]
fn registrations_on_one_page_share_a_pin() {
    with_gdrcopy(|gpu| {
        let buffer = gpu.allocate(BufferKind::Device, 200_000).unwrap();
        buffer.write(0, &pattern(1, 200_000)).unwrap();
        let (first, second) = (register(&buffer, 66_000, 100), register(&buffer, 67_000, 100));
        assert_eq!((live("gdrcopy-pin"), first.hmem_data()), (1, second.hmem_data()));
        let wider = register(&buffer, 67_000, 133_000);
        assert!(is_mapped(&wider) && live("gdrcopy-pin") == 2);
        drop((first, wider));
        let (memory, mut copier) = (Memory { registration: second, buffer }, copier());
        assert_eq!(
            memory.download_now(&mut copier, 67_000, 100).unwrap(),
            pattern(1, 67_100)[67_000..]
        );
        assert_eq!(memory.download_now(&mut copier, 67_000, 101), Err(Error::OutOfBounds));
        assert_eq!((counter(&copier, "copies_gdrcopy"), live("gdrcopy-pin")), (1, 1));
    });
}

#[test]
fn a_registration_works_without_its_mapping() {
    with_gdrcopy(|gpu| {
        // The last claims success and copies nothing, which only the trial read can notice.
        for (failing, code) in
            [("gdr_pin_buffer", 22), ("gdr_map", 22), ("gdr_copy_from_mapping", 0)]
        {
            fail(failing, 0, 1, code);
            let memory = Memory::new(&gpu, BufferKind::Device, &pattern(1, 64));
            assert!(!is_mapped(&memory.registration) && live("gdrcopy-pin") == 0, "{failing}");
            assert_eq!(memory.download_now(&mut copier(), 0, 64).unwrap(), pattern(1, 64));
        }
    });
}

#[test]
fn a_library_that_does_not_open_is_not_used() {
    with_gdrcopy(|gpu| {
        fail("gdr_open", 0, 1, 19);
        assert!(!weft_hmem::gdrcopy_available());
        assert!(!is_mapped(&Memory::new(&gpu, BufferKind::Device, &[1]).registration));
    });
}

#[test]
fn only_explicit_registrations_of_one_device_allocation_are_mapped() {
    with_gdrcopy(|gpu| {
        use BufferKind::*;
        for &kind in BufferKind::all(Iface::Cuda) {
            let buffer = gpu.allocate(kind, 3 * MIB).unwrap();
            let expected = matches!(kind, Device | Vmm | VmmPrivate | Pool);
            assert_eq!(is_mapped(&register(&buffer, 0, 3 * MIB)), expected, "{kind:?}");
            let off = Config { gdrcopy: false, ..Config::default() };
            assert!(!is_mapped(
                &Registration::new(buffer.address(), 8, Iface::Cuda, &off).unwrap()
            ));
            assert!(!Registration::detect(buffer.address(), 8).unwrap().iter().any(is_mapped));
        }
    });
}

#[test]
fn a_failed_copy_is_an_error() {
    with_gdrcopy(|gpu| {
        let memory = Memory::new(&gpu, BufferKind::Device, &[0; 8]);
        fail("gdr_copy_to_mapping", 0, 1, 22);
        let expected = Error::Call { call: "gdr_copy_to_mapping", code: 22 };
        assert_eq!(memory.upload(&mut copier(), 0, &[1], 0), Err(expected));
    });
}

#[test]
fn it_does_not_overtake_a_queued_copy() {
    with_gdrcopy(|gpu| {
        let (memory, mut copier) = (Memory::new(&gpu, BufferKind::Device, &vec![0; MIB]), copier());
        let first = vec![1; MIB];
        memory.upload(&mut copier, 0, &first, 1).unwrap();
        memory.upload(&mut copier, 1, &[2], 2).unwrap();
        settle(&mut copier);
        assert_eq!(memory.bytes()[..3], [1, 2, 1]);
    });
}

#[test]
fn forbidding_gpu_calls_leaves_only_gdrcopy() {
    with_gdrcopy(|gpu| {
        let mapped = Memory::new(&gpu, BufferKind::Device, &pattern(1, MIB));
        let unmapped = Memory::new(&gpu, BufferKind::Managed, &[0; 8]);
        let (mut copier, before) = (copier(), calls(""));
        copier.forbid_gpu_calls();
        assert!(mapped.download_now(&mut copier, 0, MIB).unwrap() == pattern(1, MIB));
        assert_eq!(unmapped.download_now(&mut copier, 0, 8), Err(Error::Forbidden));
        let export = copier.export(&mapped.registration, mapped.buffer.address(), 8, 0);
        assert_eq!(export.unwrap_err(), Error::Forbidden);
        assert_eq!(calls(""), before + 1);
    });
}
