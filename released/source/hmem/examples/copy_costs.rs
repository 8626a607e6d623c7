//! Times the copies behind short messages, with two processes sharing GPU 0.
//!
//! Run it with `cargo run --release -p weft-hmem --example copy_costs`.

use std::error::Error;
use std::os::fd::AsFd;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rustix::{fs, mm};
use weft_hmem::testing::{BufferKind, Gpu};
use weft_hmem::{Config, Copier, Direction, Iface, Registration};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const LEN: usize = 1 << 20;
const SIZES: [usize; 12] = [1, 2, 3, 8, 131, 4096, 4097, 16383, 24571, 24576, 32767, 65536];
const ROUNDS: u32 = 200;
const WINDOW: usize = 64;

/// One of the two processes. The first word of the shared memory says whose turn it is.
struct Side {
    copier: Copier,
    memory: Registration,
    device: usize,
    shared: *mut u8,
    next_turn: u64,
}

impl Side {
    /// Queues `count` copies of `len` bytes, and polls until they have landed.
    fn copy(&mut self, direction: Direction, len: usize, count: usize) -> Result {
        for offset in (1..=count).map(|index| index * 128) {
            let (device, host) = (self.device + offset, self.shared.wrapping_add(offset));
            // SAFETY: both buffers hold `LEN` bytes and outlive the copier's work.
            unsafe { self.copier.copy(&self.memory, direction, device, host, len, 0) }?;
        }
        let mut outcome = Ok(());
        while !self.copier.is_idle() {
            self.copier.poll(|_, result| outcome = outcome.clone().and(result));
        }
        Ok(outcome?)
    }

    /// The microseconds that `work` takes when the two processes do it in turn.
    fn in_turn(&mut self, work: impl Fn(&mut Side) -> Result) -> Result<f64> {
        // SAFETY: the mapping is aligned, and its first word is used only atomically.
        let turn = unsafe { AtomicU64::from_ptr(self.shared.cast()) };
        let mut start = Instant::now();
        for round in 0..2 * ROUNDS {
            while turn.load(Ordering::Acquire) != self.next_turn {
                if start.elapsed() > Duration::from_secs(20) {
                    return Err("the other process has stopped".into());
                }
            }
            if round == ROUNDS {
                start = Instant::now();
            }
            work(self)?;
            turn.fetch_add(1, Ordering::Release);
            self.next_turn += 2;
        }
        Ok(start.elapsed().as_secs_f64() * 1e6 / f64::from(2 * ROUNDS - 1))
    }
}

fn main() -> Result {
    let is_first = std::env::args().len() == 1;
    let (file, second) = if is_first {
        let file = fs::memfd_create("copy-costs", fs::MemfdFlags::CLOEXEC)?;
        fs::ftruncate(&file, LEN as u64)?;
        let second = Command::new(std::env::current_exe()?)
            .arg("second")
            .stdin(file.try_clone()?)
            .spawn()?;
        (file, Some(second))
    } else {
        (std::io::stdin().as_fd().try_clone_to_owned()?, None)
    };
    let access = mm::ProtFlags::READ | mm::ProtFlags::WRITE;
    // SAFETY: the kernel picks the address.
    let shared =
        unsafe { mm::mmap(std::ptr::null_mut(), LEN, access, mm::MapFlags::SHARED, file, 0) }?
            .cast();

    let iface = if weft_hmem::available(Iface::Rocr) { Iface::Rocr } else { Iface::Cuda };
    let (config, buffer) =
        (Config::default(), Gpu::open(iface, 0)?.allocate(BufferKind::Device, LEN)?);
    let memory = Registration::new(buffer.address(), LEN, iface, &config)?;
    let mut copier = Copier::new(&config);
    // SAFETY: the memory is never unmapped.
    let _pinned = unsafe { copier.pin(&memory, shared, LEN) }?;
    let mut side =
        Side { copier, memory, device: buffer.address(), shared, next_turn: (!is_first).into() };

    let mut report = String::new();
    for len in SIZES {
        let hop = side.in_turn(|side| {
            side.copy(Direction::ToDevice, len, 1)?;
            side.copy(Direction::FromDevice, len, 1)
        })?;
        report += &format!("hop of {len:5} B: {hop:6.1} µs\n");
    }
    // In a stream one process only reads its GPU and the other only writes it.
    let direction = if is_first { Direction::FromDevice } else { Direction::ToDevice };
    let each = side.in_turn(|side| side.copy(direction, 8, WINDOW))? / WINDOW as f64;
    report += &format!("8 B copies, {WINDOW} at a time: {each:.2} µs each\n");
    if let Some(mut second) = second {
        print!("{report}");
        second.wait()?;
    }
    Ok(())
}
