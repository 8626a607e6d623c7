//! What every test needs.

use std::time::{Duration, Instant};

use weft_hmem::testing::{Buffer, BufferKind, Gpu};
use weft_hmem::{Config, Copied, Copier, Direction, Iface, Registration, Result};
use weft_stand_ins::StandIn;

pub const MIB: usize = 1 << 20;
pub const FAILURE: i32 = 999;
pub const BOTH_MAKES: &[StandIn] = &[StandIn::Cuda, StandIn::Rocm];

/// Runs a test that needs a stand-in's controls, unless the real GPU was asked for.
pub fn simulated(stand_ins: &[StandIn], test: impl FnOnce(Iface)) {
    if std::env::var_os("WEFT_TEST_GPU").is_some() {
        return eprintln!("not run: it needs a stand-in");
    }
    weft_stand_ins::run(stand_ins, |stand_in| match stand_in {
        StandIn::Cuda | StandIn::CudaGdrcopy => test(Iface::Cuda),
        StandIn::Rocm | StandIn::Rocm6 | StandIn::Rocm5 => test(Iface::Rocr),
    });
}

/// Runs a test on the real GPU if one was asked for, and otherwise on every stand-in.
pub fn anywhere(test: impl FnOnce(Iface)) {
    match std::env::var("WEFT_TEST_GPU").as_deref() {
        Ok("cuda") => test(Iface::Cuda),
        Ok("rocm") => test(Iface::Rocr),
        Ok(other) => panic!("WEFT_TEST_GPU must be cuda or rocm, not {other}"),
        Err(_) => simulated(&StandIn::ALL, test),
    }
}

/// The name of a call in the library of `iface`.
pub fn call(iface: Iface, cuda: &'static str, hip: &'static str) -> &'static str {
    if iface == Iface::Cuda { cuda } else { hip }
}

/// The last device, so that code which assumes device 0 fails wherever there are two.
pub fn last_gpu(iface: Iface) -> Gpu {
    Gpu::open(iface, Gpu::count(iface).unwrap() - 1).unwrap()
}

/// Bytes that differ by seed, and do not repeat at any power of two.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|index| ((index + seed * 37) % 251 + 1) as u8).collect()
}

/// A registered buffer. The registration is dropped first.
pub struct Memory {
    pub registration: Registration,
    pub buffer: Buffer,
}

impl Memory {
    pub fn new(gpu: &Gpu, kind: BufferKind, bytes: &[u8]) -> Memory {
        let buffer = gpu.allocate(kind, bytes.len()).unwrap();
        buffer.write(0, bytes).unwrap();
        Memory { registration: register(&buffer, 0, bytes.len()), buffer }
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.buffer.read(0, self.buffer.size()).unwrap()
    }

    /// Copies `bytes` to `offset`. The caller keeps them until the ticket is reported.
    pub fn upload(
        &self,
        copier: &mut Copier,
        offset: usize,
        bytes: &[u8],
        ticket: u64,
    ) -> Result<Copied> {
        let (device, host) = (self.buffer.address() + offset, bytes.as_ptr().cast_mut());
        // SAFETY: see above.
        unsafe {
            copier.copy(&self.registration, Direction::ToDevice, device, host, bytes.len(), ticket)
        }
    }

    /// Copies from `offset` into `bytes`. The caller keeps them until the ticket is reported.
    pub fn download(
        &self,
        copier: &mut Copier,
        offset: usize,
        bytes: &mut [u8],
        ticket: u64,
    ) -> Result<Copied> {
        let (device, host) = (self.buffer.address() + offset, bytes.as_mut_ptr());
        // SAFETY: see above.
        unsafe {
            copier.copy(
                &self.registration,
                Direction::FromDevice,
                device,
                host,
                bytes.len(),
                ticket,
            )
        }
    }

    pub fn download_now(&self, copier: &mut Copier, offset: usize, len: usize) -> Result<Vec<u8>> {
        let (device, mut bytes) = (self.buffer.address() + offset, vec![0; len]);
        let host = bytes.as_mut_ptr();
        // SAFETY: the vector holds `len` bytes.
        unsafe { copier.copy_now(&self.registration, Direction::FromDevice, device, host, len) }?;
        Ok(bytes)
    }
}

/// Registers part of a buffer, wrongly labelled as system memory.
pub fn register(buffer: &Buffer, offset: usize, len: usize) -> Registration {
    Registration::new(buffer.address() + offset, len, Iface::System, &Config::default()).unwrap()
}

pub fn copier() -> Copier {
    Copier::new(&Config::default())
}

/// Polls until the copier is idle, and gives each ticket with whether its copy worked.
pub fn outcomes(copier: &mut Copier) -> Vec<(u64, bool)> {
    let (mut outcomes, start) = (Vec::new(), Instant::now());
    while !copier.is_idle() {
        copier.poll(|ticket, result| outcomes.push((ticket, result.is_ok())));
        assert!(start.elapsed() < Duration::from_secs(20), "a copy was never reported");
    }
    outcomes
}

/// Polls until every copy has worked.
pub fn settle(copier: &mut Copier) {
    assert!(outcomes(copier).iter().all(|&(_, worked)| worked));
}

pub fn counter(copier: &Copier, name: &str) -> u64 {
    copier.counters().find(|(counter, _)| *counter == name).unwrap().1
}
