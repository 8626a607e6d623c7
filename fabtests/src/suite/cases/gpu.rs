//! The paths that GPU memory takes, as Weft's own counters tell, and its set-up.

use std::fs::File;
use std::os::fd::AsRawFd;

use weft_hmem::testing::Gpu;
use weft_hmem::{Iface, Registration};

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(gdrcopy_has_a_limit_each_way).gpu_only(),
    case!(exchange_is_staged).gpu_only().one_host(),
    case!(long_transfers_take_ipc).gpu_only().one_host(),
    case!(long_transfers_in_pieces).gpu_only().one_host(),
    case!(peer_to_peer_disabled_by_option).gpu_only().one_host(),
    case!(peer_to_peer_disabled_by_variable).gpu_only().one_host().environment(|rank| match rank {
        0 => vec![("FI_HMEM_DISABLE_P2P", "1")],
        _ => Vec::new(),
    }),
    case!(stream_takes_ipc).gpu_only().one_host(),
    case!(one_process_uses_the_pointer).gpu_only().ranks(1),
    case!(host_and_device_share_staging).gpu_only().one_host(),
    case!(descriptors_are_sent_again)
        .gpu_only()
        .one_host()
        .environment(|_| vec![("FI_WEFT_GPU_IPC_CACHE", "0")]),
    case!(labelled_as_system).gpu_only(),
    case!(registered_as_dma_buf).gpu_only(),
    case!(without_hmem_is_refused).gpu_only(),
    case!(expandable_segments_are_not_registered)
        .gpu_only()
        .environment(|_| vec![("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")]),
    case!(set_up_is_late).gpu_only(),
    case!(set_up_at_the_start).gpu_only().environment(|_| vec![("FI_WEFT_GPU_EARLY_SETUP", "1")]),
    case!(cuda_calls_forbidden).gpu_only(),
    case!(failed_import_is_staged).gpu_only().one_host().environment(|_| {
        let calls = "cuIpcOpenMemHandle_v2,hipIpcOpenMemHandle,cuMemImportFromShareableHandle,\
                     cuMemPoolImportPointer";
        vec![(FAIL, calls)]
    }),
    case!(failed_pinning_is_survived)
        .gpu_only()
        .environment(|_| vec![(FAIL, "cuMemHostRegister_v2,hipHostRegister")]),
    case!(failed_copy_is_an_error).gpu_only().environment(|rank| match rank {
        0 => Vec::new(),
        _ => vec![(FAIL, "cuEventQuery,hipEventQuery")],
    }),
];

/// Makes calls into the stand-in GPU libraries fail.
const FAIL: &str = "WEFT_STAND_IN_FAIL";

/// Long enough for IPC even between peers that take turns on one GPU.
pub const LONG: usize = 6 * MIB + 3;

fn is_one_of(rank: Rank, kinds: &[&str]) -> bool {
    kinds.contains(&&*rank.memory().to_string())
}

fn is_shareable(rank: Rank) -> bool {
    is_one_of(rank, &["cuda", "rocm", "cuda-vmm", "cuda-vmm-spanning", "cuda-pool"])
}

/// Whether the memory stays on the GPU.
pub fn is_resident(rank: Rank) -> bool {
    is_shareable(rank) || is_one_of(rank, &["cuda-vmm-private"])
}

fn needs_the_gpu(rank: Rank) -> bool {
    !is_one_of(rank, &["cuda-pinned", "rocm-pinned", "cuda-vmm-host"])
}

/// Whether long transfers between two ranks go by IPC.
pub fn has_ipc(rank: Rank) -> bool {
    shares_memory(rank) && is_shareable(rank)
}

pub fn is_cuda(rank: Rank) -> bool {
    rank.memory().to_string().starts_with("cuda")
}

fn has_gdrcopy(rank: Rank) -> bool {
    is_cuda(rank) && rank.job().placement.descriptors && weft_hmem::gdrcopy_available()
}

fn require_stand_in(rank: Rank) {
    if std::env::var_os("WEFT_STAND_IN").is_none() {
        rank.skip("only a stand-in's calls can be made to fail");
    }
}

/// Sends from the first rank to the second.
#[track_caller]
pub fn pass(node: &Node, len: usize, tag: u64) {
    match node.rank.is(0) {
        true => node.wait(&node.give(len, tag)),
        false => node.take(len, tag),
    };
}

fn gdrcopy_has_a_limit_each_way(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    require_copies(rank, &node);
    let is_mapped = has_gdrcopy(rank) && is_resident(rank);
    for (len, [reads, writes]) in [(3 * KIB, [true, true]), (3 * KIB + 1, [false, true])] {
        let bytes = |path: &str| statistic(&node, &format!("bytes_{path}"));
        let copied = || [bytes("gdrcopy"), bytes("cuda") + bytes("rocm")];
        let before = copied();
        rank.barrier();
        pass(&node, len, 1);
        let expected = match is_mapped && if rank.is(0) { reads } else { writes } {
            true => [len, 0],
            false => [0, if needs_the_gpu(rank) { len } else { 0 }],
        };
        assert_eq!([0, 1].map(|path| copied()[path] - before[path]), expected, "{len} bytes");
    }
}

fn exchange_is_staged(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    for tag in 0..6 {
        node.trade(MIB, tag);
    }
    let shares = shares_memory(rank) && needs_the_gpu(rank);
    assert_eq!(statistic(&node, "bytes_shared_staging"), if shares { 12 * MIB } else { 0 });
    assert_eq!(statistic(&node, "bytes_ipc"), 0);
}

fn long_transfers_take_ipc(rank: Rank) {
    let node = rank.join(FI_TAGGED | FI_RMA);
    let target = node.expose(node.buffer(LONG));
    node.trade(LONG, 1);
    node.run(write(&node.filled(LONG, 2), target.remote));
    let copy = node.buffer(LONG);
    node.run(read(&copy, target.remote));
    copy.check(2);
    rank.barrier();
    assert_eq!(statistic(&node, "bytes_ipc"), if has_ipc(rank) { 3 * LONG } else { 0 });
    let falls_back = shares_memory(rank) && is_resident(rank) && !is_shareable(rank);
    assert_eq!(statistic(&node, "ipc_fallbacks"), if falls_back { 3 } else { 0 });
}

/// One side is enough to have both directions staged.
fn peer_to_peer_disabled_by_option(rank: Rank) {
    let mode = if rank.is(0) { FI_HMEM_P2P_DISABLED } else { FI_HMEM_P2P_ENABLED };
    let choose = |ep: &Endpoint| ep.set_option(FI_OPT_FI_HMEM_P2P, &mode.to_ne_bytes()).unwrap();
    let node = rank.adopt(rank.open(FI_TAGGED).sibling(choose));
    node.exchange_addresses();
    node.trade(LONG, 1);
    assert_eq!(statistic(&node, "bytes_ipc"), 0);
}

fn peer_to_peer_disabled_by_variable(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    node.trade(LONG, 1);
    assert_eq!(statistic(&node, "bytes_ipc"), 0);
}

/// The pieces of the two sides do not line up, one is host memory, and the receive is short.
fn long_transfers_in_pieces(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    let parts = [node.scattered(LONG, 2), node.host_buffer(100_003), node.buffer(MIB)];
    let (message, room): (Buffer, _) = (parts.into_iter().collect(), LONG + MIB);
    message.fill(1);
    let (sent, buffer) = (node.post(send(&message).tag(1)), node.scattered(room, 3));
    node.wait_error(&node.post(recv(&buffer).tag(1)), FI_ETRUNC);
    buffer.check_bytes(&pattern(1, room));
    node.wait(&sent);
    assert_eq!(statistic(&node, "bytes_ipc"), if has_ipc(rank) { LONG } else { 0 });
}

fn stream_takes_ipc(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    let buffer = if rank.is(0) { node.filled(8 * MIB, 1) } else { node.buffer(8 * MIB) };
    let form = if rank.is(0) { send } else { recv };
    let post = |part: usize| node.post(form(&buffer.slice(part * 128 * KIB, 128 * KIB)).tag(1));
    node.wait_all(&(0..64).map(post).collect::<Vec<_>>());
    buffer.check(1);
    let is_importer = has_ipc(rank) && rank.is(1);
    // Staging ends with the first 4 MiB, or with the 32nd message that is under way.
    let expected = if is_importer { 4 * MIB..4 * MIB + 129 * KIB } else { 0..1 };
    assert!(expected.contains(&statistic(&node, "bytes_ipc")));
    assert!(statistic(&node, "ipc_opens") <= 4, "an allocation is mapped once");
}

fn one_process_uses_the_pointer(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    node.trade(LONG, 1);
    let is_direct = shares_memory(rank) && is_resident(rank);
    assert_eq!(statistic(&node, "bytes_ipc"), if is_direct { LONG } else { 0 });
    assert_eq!(statistic(&node, "ipc_opens"), 0);
}

fn host_and_device_share_staging(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    require_copies(rank, &node);
    let buffer = if rank.is(0) { node.host_buffer(LONG) } else { node.buffer(LONG) };
    for sender in 0..2 {
        if rank.is(sender) {
            buffer.fill(sender as u64);
        }
        node.run(if rank.is(sender) { send(&buffer) } else { recv(&buffer) }.tag(1));
        buffer.check(sender as u64);
    }
    let shares = shares_memory(rank) && needs_the_gpu(rank);
    assert_eq!(statistic(&node, "bytes_shared_staging"), if shares { 2 * LONG } else { 0 });
    assert_eq!(statistic(&node, "gpu_streams") > 0, rank.is(1) && needs_the_gpu(rank));
}

/// The sender takes the receiver to have a mapping that has left its cache.
fn descriptors_are_sent_again(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    let buffer = node.filled(LONG, 1);
    for _ in 0..2 {
        match rank.is(0) {
            true => node.run(send(&buffer).tag(1)),
            false => node.take(LONG, 1),
        };
        node.until("the mapping to go", || (statistic(&node, "ipc_mappings") == 0).then_some(()));
        rank.barrier();
    }
    assert_eq!(
        statistic(&node, "bytes_ipc"),
        if has_ipc(rank) && rank.is(1) { 2 * LONG } else { 0 }
    );
}

fn labelled_as_system(rank: Rank) {
    let node = rank.join(FI_TAGGED | FI_RMA);
    let target = node.expose(node.buffer(1001).labelled_as_system());
    node.run(write(&node.filled(1001, 1), target.remote));
    rank.barrier();
    target.buffer.check(1);
}

/// As NCCL's plugin registers: the dma-buf begins at a page, and the buffer somewhere in it.
fn registered_as_dma_buf(rank: Rank) {
    let node = rank.join(FI_TAGGED | FI_RMA);
    let buffer = node.buffer(100_003);
    let (address, len) = (buffer.address(), buffer.len());
    let exported =
        Registration::detect(address, len).unwrap().map(|memory| memory.dma_buf(address, len));
    // Weft reaches the memory by its address, so any descriptor will do where there is no dma-buf.
    let other = || (File::open("/dev/null").unwrap().into(), address as u64 % 4096);
    let (descriptor, offset) = exported.and_then(|exported| exported.ok()).unwrap_or_else(other);
    let base_addr = std::ptr::without_provenance_mut(address - offset as usize);
    let register = |dma_buf: fi_mr_dmabuf| {
        let access = FI_REMOTE_READ | FI_REMOTE_WRITE;
        let point = |attr: &mut fi_mr_attr| attr.mr_iov = (&raw const dma_buf).cast();
        node.domain.register_changed(&buffer, (access, 7, FI_MR_DMABUF), point)
    };

    let dma_buf = fi_mr_dmabuf { fd: descriptor.as_raw_fd(), offset, len, base_addr };
    assert_eq!(
        code(register(fi_mr_dmabuf { base_addr: std::ptr::null_mut(), ..dma_buf })),
        FI_ENOSYS
    );
    assert_eq!(code(register(fi_mr_dmabuf { fd: -1, ..dma_buf })), FI_EINVAL);
    let region = register(dma_buf).unwrap();
    drop(descriptor);
    let remote = rank.exchange(region.window)[rank.next()];
    node.run(write(&node.filled(len, 1), remote));
    rank.barrier();
    buffer.check(1);
}

fn without_hmem_is_refused(rank: Rank) {
    let buffer = rank.open(FI_TAGGED).buffer(MIB).labelled_as_system();
    let node = rank.join(Setup { asks_for_hmem: false, ..Setup::new(FI_TAGGED | FI_RMA) });
    let is_closed = needs_the_gpu(rank) && !is_one_of(rank, &["cuda-managed", "rocm-managed"]);
    let registered = node.domain.register(&buffer, FI_REMOTE_WRITE);
    assert_eq!(code(registered), if is_closed { FI_ENOSYS } else { FI_SUCCESS });
    if is_closed {
        let pieces: Buffer = (0..32).map(|index| buffer.slice(index * 32 * KIB, 4 * KIB)).collect();
        for transfer in [send(&pieces), send(&buffer), recv(&buffer)] {
            assert_eq!(code(node.try_post(transfer.tag(1))), FI_EINVAL);
        }
    }
    rank.barrier();
}

fn expandable_segments_are_not_registered(rank: Rank) {
    for (offered, is_asked) in [(FI_MR_HMEM, false), (FI_MR_HMEM | FI_MR_LOCAL, true)] {
        let info = Setup { mr_mode: Some(offered), ..Setup::new(FI_TAGGED) }.info(rank).unwrap();
        assert_eq!(info.domain().mr_mode & FI_MR_HMEM != 0, is_asked);
    }
}

fn set_up_is_late(rank: Rank) {
    let iface = if is_cuda(rank) { Iface::Cuda } else { Iface::Rocr };
    let (current, node) = (Gpu::current(iface), rank.join(FI_TAGGED));
    let (host, _registered) = (node.host_buffer(MIB), node.buffer(MIB));
    node.run(if rank.is(0) { send(&host) } else { recv(&host) }.tag(1));
    assert_eq!(statistic(&node, "gpu_streams"), 0);
    rank.barrier();
    node.trade(MIB, 2);
    assert_eq!(statistic(&node, "gpu_streams"), usize::from(needs_the_gpu(rank)));
    assert_eq!(Gpu::current(iface), current, "the caller's choice of GPU");
}

fn set_up_at_the_start(rank: Rank) {
    let node = rank.memory().gpu().unwrap().as_current(|| rank.join(FI_TAGGED)).unwrap();
    assert_eq!(statistic(&node, "gpu_streams"), 1);
    node.trade(MIB, 1);
}

fn cuda_calls_forbidden(rank: Rank) {
    let mut answer = FI_SUCCESS;
    let forbid = |ep: &Endpoint| answer = code(ep.set_option(FI_OPT_CUDA_API_PERMITTED, &[0]));
    let node = rank.adopt(rank.open(FI_TAGGED).sibling(forbid));
    assert_eq!(answer, if has_gdrcopy(rank) { FI_SUCCESS } else { FI_EOPNOTSUPP });
    node.exchange_addresses();
    if answer == FI_SUCCESS && is_one_of(rank, &["cuda"]) {
        for size in each(FEW_SIZES.into_iter().chain([LONG])) {
            node.trade(size, 1);
        }
        assert_eq!(statistic(&node, "gpu_streams"), 0);
    } else if answer == FI_SUCCESS && is_one_of(rank, &["cuda-managed"]) {
        assert_ne!(node.outcome(&node.give(8, 1)).err, FI_SUCCESS, "gdrcopy cannot map it");
    }
}

fn failed_import_is_staged(rank: Rank) {
    require_stand_in(rank);
    let node = rank.join(FI_TAGGED);
    (1..3).for_each(|tag| node.trade(LONG, tag));
    assert_eq!(statistic(&node, "bytes_ipc"), 0);
    if has_ipc(rank) {
        assert_eq!(statistic(&node, "ipc_fallbacks"), 1, "one failure is enough for a while");
        rank.barrier();
        assert_eq!(statistic(&node, "bytes_shared_staging"), 4 * LONG);
    }
}

fn failed_pinning_is_survived(rank: Rank) {
    require_stand_in(rank);
    let node = rank.join(FI_TAGGED);
    trade_few_sizes(&node);
    assert_eq!(statistic(&node, "fallback_pageable_staging") > 0, needs_the_gpu(rank));
}

fn failed_copy_is_an_error(rank: Rank) {
    require_stand_in(rank);
    let node = rank.join(Setup::new(FI_TAGGED).delivered());
    require_copies(rank, &node);
    for size in each([MIB, LONG]) {
        let op = match rank.is(0) {
            true => node.give(size, 1),
            false => node.expect(size, |recv| recv.tag(1)).0,
        };
        assert_eq!(node.outcome(&op).err != FI_SUCCESS, needs_the_gpu(rank));
    }
}

fn require_copies(rank: Rank, node: &Node) {
    if is_on_card(node) && rank.job().placement.descriptors {
        rank.skip("an EFA card reaches registered memory itself");
    }
}
