//! Telling kinds of memory apart.

use weft_hmem::testing::{BufferKind, Gpu};
use weft_hmem::{Config, Iface, Kind, Registration};
use weft_stand_ins::{StandIn, calls, fail, live};

use crate::support::*;

#[test]
fn every_kind_is_recognised_whatever_it_is_labelled() {
    anywhere(|iface| {
        let gpu = last_gpu(iface);
        for &allocated in BufferKind::all(iface) {
            let (kind, is_host) = match allocated {
                BufferKind::Device => (Kind::Device, false),
                BufferKind::Managed => (Kind::Managed, false),
                BufferKind::Pinned => (Kind::Pinned, true),
                BufferKind::Pool => (Kind::Pool, false),
                BufferKind::VmmHost => (Kind::VmmHost, true),
                BufferKind::VmmHostClosed => (Kind::VmmHost, false),
                BufferKind::Vmm | BufferKind::VmmSpanning | BufferKind::VmmPrivate => {
                    (Kind::VmmDevice, false)
                }
            };
            let buffer = gpu.allocate(allocated, 5 * MIB).unwrap();
            let memory = register(&buffer, 100, 5 * MIB - 100);
            let found = (memory.iface(), memory.kind(), memory.is_host(), memory.device() + 1);
            assert_eq!(found, (iface, kind, is_host, Gpu::count(iface).unwrap()), "{allocated:?}");
            let detected = Registration::detect(buffer.address() + 100, 8).unwrap();
            assert_eq!(detected.map(|memory| memory.kind()), (!is_host).then_some(kind));
        }
    });
}

#[test]
fn system_memory_is_system_memory_whatever_it_is_labelled() {
    anywhere(|iface| {
        let bytes = [0u8; 64];
        let address = bytes.as_ptr() as usize;
        let memory = Registration::new(address, 64, iface, &Config::default()).unwrap();
        assert_eq!(
            (memory.iface(), memory.kind(), memory.flags()),
            (Iface::System, Kind::System, 0)
        );
        assert!(Registration::detect(address, 64).unwrap().is_none());
        assert!(memory.covers(address + 60, 4));
        assert!(!memory.covers(address + 60, 5) && !memory.covers(address + 1, usize::MAX));
    });
}

#[test]
fn a_library_that_does_not_start_is_not_offered() {
    simulated(BOTH_MAKES, |iface| {
        fail(call(iface, "cuInit", "hipGetDeviceCount"), 0, 1, 100);
        assert!(!weft_hmem::available(iface));
        let error = Registration::new(4096, 1, iface, &Config::default()).unwrap_err();
        assert!(error.is_unsupported() && error.to_string().contains("no device"), "{error}");
        assert!(weft_hmem::diagnose().iter().any(|(_, finding)| *finding == Err(error.clone())));
    });
}

#[test]
fn a_retained_handle_is_released_when_classifying_fails() {
    simulated(&[StandIn::Cuda], |iface| {
        let buffer = last_gpu(iface).allocate(BufferKind::VmmHostClosed, 64).unwrap();
        for failing in [
            "cuMemGetAllocationPropertiesFromHandle",
            "cuMemGetAccess",
            "cuMemRetainAllocationHandle",
        ] {
            fail(failing, 0, u64::MAX, FAILURE);
            assert!(Registration::detect(buffer.address(), 64).is_err(), "{failing}");
            assert_eq!(live("handle"), 0);
            fail(failing, 0, 0, 0);
        }
    });
}

#[test]
fn device_memory_is_made_synchronous_once() {
    simulated(&[StandIn::Cuda], |iface| {
        let buffer = last_gpu(iface).allocate(BufferKind::Device, 64).unwrap();
        for _ in 0..3 {
            Registration::detect(buffer.address(), 64).unwrap().unwrap();
        }
        assert_eq!(calls("cuPointerSetAttribute"), 1);
    });
}

#[test]
fn a_failed_hip_probe_leaves_no_error_for_the_application() {
    simulated(&[StandIn::Rocm5], |_| {
        assert!(Registration::detect(4096, 1).unwrap().is_none());
        assert_eq!(calls("hipGetLastError"), 1);
    });
}

#[test]
fn memory_that_we_pinned_is_still_the_cpus() {
    anywhere(|iface| {
        let (near, mut host) =
            (Memory::new(&last_gpu(iface), BufferKind::Device, &[0]), vec![0; MIB]);
        // SAFETY: the vector outlives the pin.
        let pinned = unsafe { copier().pin(&near.registration, host.as_mut_ptr(), MIB) }.unwrap();
        let kind = || {
            Registration::new(host.as_ptr() as usize, MIB, iface, &Config::default())
                .unwrap()
                .kind()
        };
        assert_eq!(kind(), Kind::Pinned);
        drop(pinned);
        assert_eq!(kind(), Kind::System);
    });
}
