//! GPU memory that peers have mapped, while it and they come and go.

use std::time::Duration;

use weft_hmem::testing::CaptureMode;

use super::gpu::{LONG, has_ipc, is_cuda, is_resident, pass};
use super::prelude::*;
use crate::job::{Action, usage};

pub const CASES: &[Case] = &[
    case!(reallocation_yields_no_old_data).gpu_only().one_host(),
    case!(deregistering_unmaps).gpu_only().one_host(),
    case!(death_unmaps).gpu_only().one_host(),
    case!(closed_region_is_not_read).gpu_only().one_host(),
    case!(kernel_waits_for_the_message).gpu_only().one_host(),
    case!(kernel_fills_the_gpu_and_waits).gpu_only().one_host(),
    case!(graph_capture_survives_polling).gpu_only().one_host(),
    case!(eight_ranks_reopen).gpu_only().one_host().ranks(8).slow(300),
];

/// Several times as long as an endpoint takes to let go of what a peer no longer shares.
const SETTLING: Duration = Duration::from_millis(300);

#[track_caller]
fn await_unmapping(node: &Node) {
    node.until("the peer's memory to be unmapped", || {
        (statistic(node, "ipc_mappings") == 0).then_some(())
    });
}

fn reallocation_yields_no_old_data(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    // Each round frees its buffers, and the next is given their addresses.
    for seed in each(0..4) {
        pass(&node, LONG, seed);
    }
    assert_eq!(
        statistic(&node, "bytes_ipc"),
        if has_ipc(rank) && rank.is(1) { 4 * LONG } else { 0 }
    );
}

fn deregistering_unmaps(rank: Rank) {
    let node = rank.join(FI_TAGGED | FI_RMA);
    let target = node.expose(node.buffer(LONG));
    if rank.is(1) {
        node.run(read(&target.buffer, target.remote));
        if has_ipc(rank) {
            node.poll_for(SETTLING);
            assert!(statistic(&node, "ipc_mappings") > 0, "registered memory stays mapped");
        }
    }
    rank.barrier();
    if rank.is(0) {
        drop(target.region);
    } else {
        await_unmapping(&node);
    }
    // The owner makes no call, and frees only afterwards.
    rank.barrier_without_polling();
}

fn death_unmaps(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    let buffer = node.buffer(LONG);
    node.run(if rank.is(0) { send(&buffer) } else { recv(&buffer) }.tag(1));
    assert_eq!(statistic(&node, "ipc_mappings") > 0, has_ipc(rank) && rank.is(1));
    rank.barrier();
    if rank.is(1) {
        rank.act(Action::Kill, 0);
        await_unmapping(&node);
    } else {
        rank.barrier();
    }
}

/// The reader is held back at each step of the read in turn, while the region is closed and reused.
fn closed_region_is_not_read(rank: Rank) {
    let node = rank.open(FI_TAGGED | FI_RMA);
    node.exchange_addresses();
    node.trade(8, 1);
    for steps in each(1..4) {
        let target = node.expose(node.filled(LONG, 1));
        let copy = node.buffer(LONG);
        let fetched = statistic(&node, "bytes_ipc");
        let op = rank.is(1).then(|| node.post(read(&copy, target.remote)));
        for turn in 0..2 * steps {
            rank.barrier_without_polling();
            if !rank.is(turn % 2) {
                (0..3).for_each(|_| node.poll());
            }
        }
        drop(target.region);
        target.buffer.fill(2);
        rank.barrier_without_polling();
        // The progress thread may have made steps too, and a copy that is on the GPU cannot be stopped.
        let was_queued = statistic(&node, "bytes_ipc") > fetched;
        let is_done = || op.as_ref().is_none_or(Op::is_done);
        while rank.exchange(is_done()).contains(&false) {
            node.poll_briefly();
        }
        match op.map(|op| node.outcome(&op).err) {
            Some(FI_SUCCESS) => copy.check(1),
            Some(_) if !was_queued => {
                assert!(copy.load()[..64] != pattern(2, 64), "new bytes leaked")
            }
            _ => {}
        }
    }
}

fn kernel_waits_for_the_message(rank: Rank) {
    receive_beside_kernels(rank, false);
}

fn kernel_fills_the_gpu_and_waits(rank: Rank) {
    receive_beside_kernels(rank, true);
}

/// They wait from the endpoint's first GPU copy on, and while a mapping is due to be dropped.
fn receive_beside_kernels(rank: Rank, fill_gpu: bool) {
    if !is_cuda(rank) || !is_resident(rank) {
        rank.skip("the test kernel needs CUDA device memory");
    }
    let node = rank.join(FI_TAGGED);
    let sizes = [1, 8, 100_003, LONG, LONG];
    let mut buffers = sizes.map(|size| Some(node.buffer(size)));
    for round in each(0..sizes.len()) {
        let buffer = buffers[round].clone().unwrap();
        if rank.is(0) {
            buffer.store(&vec![!POISON; buffer.len()]);
            rank.barrier();
            if round == sizes.len() - 1 {
                buffers[round - 1] = None;
                node.poll_for(SETTLING);
            }
            node.run(send(&buffer).tag(1));
            continue;
        }
        buffer.awaited_by_kernel(fill_gpu, || {
            rank.barrier();
            node.run(recv(&buffer).tag(1));
        });
        buffer.check_bytes(&vec![!POISON; buffer.len()]);
    }
    rank.barrier();
}

/// As an inference server captures while transfers are alive: messages come in, and their sender
/// frees the buffers that this rank has mapped.
fn graph_capture_survives_polling(rank: Rank) {
    let (node, gpu) = (rank.join(FI_TAGGED), rank.memory().gpu().unwrap());
    for mode in each(CaptureMode::ALL) {
        let buffer = if rank.is(0) { node.filled(LONG, 1) } else { node.buffer(LONG) };
        if rank.is(0) {
            rank.barrier();
            (0..2).for_each(|_| drop(node.run(send(&buffer).tag(1))));
            drop(buffer);
            rank.barrier();
            continue;
        }
        let captured = gpu.capture(mode, || {
            rank.barrier();
            (0..2).for_each(|_| drop(node.run(recv(&buffer).tag(1))));
            await_unmapping(&node);
            rank.barrier();
        });
        assert_eq!(captured, Ok(()));
        buffer.check(1);
    }
}

fn eight_ranks_reopen(rank: Rank) {
    let gpu = rank.memory().gpu().unwrap();
    let cycle = |seed: u64| {
        let node = rank.open(FI_TAGGED);
        node.exchange_addresses();
        // Only the ends are checked, which leaves the time to opening and closing.
        let (out, back) = (node.buffer(4 * MIB + 1), node.buffer(4 * MIB + 1));
        let ends = |buffer: &Buffer| [buffer.slice(0, KIB), buffer.slice(buffer.len() - KIB, KIB)];
        ends(&out).iter().for_each(|end| end.fill(seed));
        node.wait_all(&[node.post(send(&out).tag(1)), node.post(recv(&back).tag(1))]);
        ends(&back).iter().for_each(|end| end.check(seed));
        assert_eq!(statistic(&node, "bytes_ipc") > 0, has_ipc(rank));
        [8, 20 * KIB].into_iter().for_each(|size| node.trade(size, seed));
        rank.barrier();
    };
    let measure = || {
        rank.barrier();
        let free = gpu.free_bytes().unwrap();
        rank.barrier();
        (free, usage::descriptors())
    };
    cycle(0);
    let (free, descriptors) = measure();
    each(1..100).for_each(cycle);
    let lost = free.saturating_sub(measure().0);
    assert!(lost < 32 * MIB, "{lost} bytes of GPU memory are gone");
    rank.until("descriptors to close", || (usage::descriptors() <= descriptors).then_some(()));
}
