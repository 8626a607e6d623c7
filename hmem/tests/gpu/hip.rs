//! What is peculiar to HIP.

use libloading::Library;
use weft_hmem::testing::BufferKind;
use weft_hmem::{Config, Copier, Direction, Kind, Registration};
use weft_stand_ins::{StandIn, spin};

use crate::support::*;

const RELEASES: &[StandIn] = &[StandIn::Rocm5, StandIn::Rocm6, StandIn::Rocm];
const INVALID_VALUE: i32 = 1;

/// A runtime as the application calls it. It is never unloaded.
struct Runtime(&'static Library);

impl Runtime {
    fn load(path: &std::path::Path) -> Runtime {
        // SAFETY: the library is the stand-in.
        Runtime(Box::leak(Box::new(unsafe { Library::new(path) }.unwrap())))
    }

    fn first() -> Runtime {
        Runtime::load(&StandIn::current().unwrap().library())
    }

    fn call(&self, name: &str, first: usize, second: usize) -> i32 {
        // SAFETY: the functions called here take at most two integers or pointers.
        unsafe { self.0.get::<extern "C" fn(usize, usize) -> i32>(name) }.unwrap()(first, second)
    }
}

#[test]
fn the_applications_last_error_is_kept() {
    simulated(RELEASES, |iface| {
        let runtime = Runtime::first();
        assert_eq!(runtime.call("hipSetDevice", 99, 0), INVALID_VALUE);
        assert!(weft_hmem::available(iface));
        assert_eq!(runtime.call("hipGetLastError", 0, 0), INVALID_VALUE, "after loading");

        let memory = Memory::new(&last_gpu(iface), BufferKind::Device, &[0; 8]);
        for device in [0, 99] {
            let error = runtime.call("hipSetDevice", device, 0);
            let mut copier = Copier::new(&Config { early_setup: true, ..Config::default() });
            assert!(Registration::detect(4096, 1).unwrap().is_none());
            memory.upload(&mut copier, 0, &[7; 8], 0).unwrap();
            settle(&mut copier);
            assert_eq!(memory.download_now(&mut copier, 0, 8).unwrap(), [7; 8]);
            drop(copier);
            assert_eq!(runtime.call("hipGetLastError", 0, 0), error);
        }
    });
}

#[test]
fn a_copy_does_not_queue_behind_a_kernel() {
    simulated(&[StandIn::Rocm], |iface| {
        let (memory, mut copier) =
            (Memory::new(&last_gpu(iface), BufferKind::Device, &[0]), copier());
        spin(memory.buffer.address(), 0);
        memory.upload(&mut copier, 0, &[1], 0).unwrap();
        copier.drain(|_, result| result.unwrap());
        assert_eq!(memory.bytes(), [1]);
    });
}

#[test]
fn memory_of_a_runtime_that_is_loaded_later_is_recognised() {
    simulated(&[StandIn::Rocm], |iface| {
        let first = Memory::new(&last_gpu(iface), BufferKind::Device, &[1]);
        let library = StandIn::Rocm.library();
        let copy = library.with_file_name(format!("libamdhip64-{}.so.6", std::process::id()));
        std::fs::copy(library, &copy).unwrap();
        let (runtime, mut address) = (Runtime::load(&copy), 0usize);
        std::fs::remove_file(copy).unwrap();
        assert_eq!(runtime.call("hipMalloc", &raw mut address as usize, 8), 0);

        let memory = Registration::detect(address, 8).unwrap().expect("it is not host memory");
        assert_eq!(memory.kind(), Kind::Device);
        let (mut copier, mut bytes) = (copier(), [[7; 8], [0; 8]]);
        for (direction, host) in [Direction::ToDevice, Direction::FromDevice].iter().zip(&mut bytes)
        {
            // SAFETY: both buffers hold 8 bytes.
            unsafe { copier.copy_now(&memory, *direction, address, host.as_mut_ptr(), 8) }.unwrap();
        }
        assert_eq!(bytes[1], [7; 8]);
        assert_eq!(first.download_now(&mut copier, 0, 1).unwrap(), [1]);
        assert_eq!(runtime.call("hipFree", address, 0), 0);
    });
}
