//! The way that payloads take out of GPU memory and into it, on the stand-in GPUs.
#![allow(unsafe_code)]

use std::sync::Arc;

use weft_fabric::atomic::{Atomic, Datatype, Op};
use weft_fabric::hmem::testing::{self, BufferKind, Gpu};
use weft_fabric::hmem::{Config, Iface, Registration};
use weft_fabric::{Action, Buffer, CompletionLevel, Header, Iov, RmaIov};
use weft_stand_ins::StandIn::{self, Cuda, CudaGdrcopy};

use super::network::FaultModel;
use super::pattern;
use super::world::World;
use crate::protocol::Rules;

/// A medium message of this many packets.
const PACKETS: u64 = 5;
const MEDIUM: usize = 40_000;

struct Bench {
    world: World,
    allocations: Vec<testing::Buffer>,
    gpu: Gpu,
}

impl Bench {
    /// Two nodes that have each other's handshakes.
    fn new(reaches_gpus: bool) -> Self {
        let faults = FaultModel { reaches_gpus, ..FaultModel::default() };
        let mut world = World::simulated(2, faults, Rules::default(), 64 << 20, 1);
        // Enough traffic for the receiver to have widened the sender's credit.
        for _ in 0..3 {
            let received = world.receive(0, 1, None, Buffer::default());
            let source = world.holding(vec![0; 20_000]);
            let sent = world.post(0, 1, send(CompletionLevel::Match), source);
            world.finish([received, sent]);
        }
        Self { world, allocations: Vec::new(), gpu: Gpu::open(Iface::Cuda, 0).unwrap() }
    }

    fn on_gpu(&mut self, bytes: &[u8]) -> Buffer {
        let allocation = self.gpu.allocate(BufferKind::Device, bytes.len()).unwrap();
        allocation.write(0, bytes).unwrap();
        let (address, len) = (allocation.address(), bytes.len());
        let device = Some(Arc::new(
            Registration::new(address, len, Iface::Cuda, &Config::default()).unwrap(),
        ));
        self.allocations.push(allocation);
        // SAFETY: the allocation outlives the world.
        unsafe { Buffer::from_iovs([Iov { address, len, device }]) }
    }

    /// Sends `len` bytes into GPU memory, from the host or from a GPU.
    fn transfer(&mut self, len: usize, from_gpu: bool) {
        let bytes = pattern(1, len);
        let source = if from_gpu { self.on_gpu(&bytes) } else { self.world.holding(bytes.clone()) };
        let sink = self.on_gpu(&vec![0; len]);
        let contexts = [
            self.world.receive(0, 1, None, sink),
            self.world.post(0, 1, send(CompletionLevel::Inject), source),
        ];
        self.world.finish(contexts);
        assert_eq!(contexts.map(|context| self.world.ended[&context].1), [Ok(()); 2]);
        assert!(self.allocations.last().unwrap().read(0, len).unwrap() == bytes);
    }

    fn counters<const N: usize>(&self, node: usize, names: [&str; N]) -> [u64; N] {
        names.map(|name| self.world.counter(node, name))
    }

    fn device_copies(&self) -> [u64; 3] {
        self.counters(1, ["efa_copies_at_once", "efa_copies_batched", "efa_copies_local_read"])
    }

    fn copies(&self, node: usize) -> [u64; 2] {
        self.counters(node, ["copies_gdrcopy", "copies_cuda"])
    }
}

fn send(level: CompletionLevel) -> Action {
    Action::Send { header: Header::default(), level }
}

/// What `count` copies by the dispatch look like on a stand-in.
fn by(stand_in: StandIn, count: u64) -> [u64; 2] {
    if stand_in == CudaGdrcopy { [count, 0] } else { [0, count] }
}

#[test]
fn an_eager_message_is_copied_once_at_each_end() {
    weft_stand_ins::run(&[CudaGdrcopy, Cuda], |stand_in| {
        let mut bench = Bench::new(false);
        bench.transfer(1000, true);
        assert_eq!([bench.copies(0), bench.copies(1)], [by(stand_in, 1); 2]);
    });
}

#[test]
fn payloads_are_batched_but_gdrcopy_takes_the_last_at_once() {
    weft_stand_ins::run(&[CudaGdrcopy, Cuda], |stand_in| {
        let mut bench = Bench::new(false);
        bench.transfer(MEDIUM, false);
        let at_once = u64::from(stand_in == CudaGdrcopy);
        assert_eq!(bench.device_copies(), [at_once, PACKETS - at_once, 0]);
        assert_eq!(bench.copies(1), by(stand_in, PACKETS));
    });
}

#[test]
fn a_device_that_reaches_the_gpu_reads_locally_unless_there_is_gdrcopy() {
    weft_stand_ins::run(&[CudaGdrcopy, Cuda], |stand_in| {
        let mut bench = Bench::new(true);
        bench.transfer(MEDIUM, false);
        assert_eq!(
            bench.device_copies(),
            if stand_in == Cuda { [0, 0, PACKETS] } else { [1, PACKETS - 1, 0] }
        );
    });
}

#[test]
fn a_fifth_receive_at_a_time_is_left_to_the_device() {
    weft_stand_ins::run(&[CudaGdrcopy], |_| {
        let (mut bench, len) = (Bench::new(true), 100_000);
        let mut contexts = Vec::new();
        for _ in 0..5 {
            let sink = bench.on_gpu(&vec![0; len]);
            contexts.push(bench.world.receive(0, 1, None, sink));
            let source = bench.world.holding(pattern(1, len));
            contexts.push(bench.world.post(0, 1, send(CompletionLevel::Inject), source));
        }
        // Every request is in before any receive can go on.
        bench.world.poll(0);
        bench.world.wait(100);
        bench.world.poll(1);
        bench.world.finish(contexts);
        // A message is 12 packets, or 13 if its source is in two pieces.
        let [at_once, _, local] = bench.device_copies();
        assert!(at_once == 4 && (12..=13).contains(&local), "{at_once} and {local}");
        assert!(bench.allocations.iter().all(|sink| sink.read(0, len).unwrap() == pattern(1, len)));
    });
}

#[test]
fn long_gpu_messages_go_by_runt_read_or_else_are_staged() {
    weft_stand_ins::run(&[CudaGdrcopy, Cuda], |_| {
        for (reaches_gpus, from_gpu, expected) in
            [(true, true, [1, 0, 0, 0]), (false, true, [0, 1, 0, 0]), (false, false, [0, 0, 1, 1])]
        {
            let mut bench = Bench::new(reaches_gpus);
            bench.transfer(2 << 20, from_gpu);
            assert_eq!(
                bench.counters(
                    0,
                    ["efa_runt_read", "efa_long_cts", "efa_long_read", "efa_read_nacks"]
                ),
                expected
            );
        }
    });
}

#[test]
fn an_atomic_on_gpu_memory_is_copied_out_and_back() {
    weft_stand_ins::run(&[CudaGdrcopy, Cuda], |stand_in| {
        let mut bench = Bench::new(false);
        let region = bench.on_gpu(&40u64.to_ne_bytes());
        bench.world.open_region(region, 1);
        let (atomic, operands) =
            (Atomic::new(Datatype::U64, Op::Sum, false).unwrap(), 2u64.to_ne_bytes().into());
        let action = Action::Atomic {
            rma_iovs: [RmaIov::new(0, 8, 1)].into(),
            atomic,
            operands,
            data: None,
        };
        let context = bench.world.post(0, 1, action, Buffer::default());
        bench.world.finish([context]);
        assert_eq!(bench.allocations[0].read(0, 8).unwrap(), 42u64.to_ne_bytes());
        assert_eq!(bench.copies(1), by(stand_in, 2));
    });
}
