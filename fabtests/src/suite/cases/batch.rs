//! Many small transfers that are queued together, and operations of many pieces.

use super::gpu::{LONG, has_ipc, is_cuda};
use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(as_many_pieces_as_offered).any_memory(),
    case!(queued_blocks_of_any_alignment).any_memory(),
    case!(each_queued_write_is_reported).any_memory(),
    case!(a_refused_block_fails_alone).any_memory().weft_only(),
    case!(a_block_that_waits_is_cancelled).gpu_only().one_host(),
    case!(queued_blocks_share_launches).gpu_only().one_host(),
    case!(kernel_turned_off)
        .gpu_only()
        .one_host()
        .environment(|_| vec![("FI_WEFT_GPU_KERNEL", "no")]),
    case!(known_address_of_a_new_allocation).gpu_only().one_host(),
];

const BLOCKS: usize = 200;

/// Offsets and odd lengths, in no order, of blocks that make up a buffer. Returns its length too.
fn blocks(count: usize, longest: usize) -> (Vec<(usize, usize)>, usize) {
    let (mut random, mut end) = (fastrand::Rng::with_seed(1), 0);
    let mut blocks: Vec<_> = (0..count)
        .map(|_| {
            let len = 1 + (random.usize(..longest) >> random.u32(..6));
            end += len;
            (end - len, len)
        })
        .collect();
    random.shuffle(&mut blocks);
    (blocks, end)
}

fn as_many_pieces_as_offered(rank: Rank) {
    let node = rank.join(FI_TAGGED | FI_RMA);
    let (tx, rx) = (node.info.tx(), node.info.rx());
    for longest in each([100, 20 * KIB]) {
        let (blocks, len) = blocks(tx.iov_limit.min(rx.iov_limit).min(100), longest);
        let pieces = |buffer: &Buffer| -> Buffer {
            blocks.iter().map(|&(offset, len)| buffer.slice(offset, len)).collect()
        };
        let (source, sink) = (node.filled(len, 1), node.buffer(len));
        let [received, sent] =
            [recv(&pieces(&sink)), send(&pieces(&source))].map(|op| node.post(op.tag(1)));
        node.wait_all(&[received, sent]);
        sink.check(1);

        let (target, copy) = (node.expose(node.buffer(len)), node.buffer(len));
        let mut remote: Vec<_> =
            blocks.iter().map(|&(offset, len)| target.remote.slice(offset, len)).collect();
        let is_scattered = remote.len() <= tx.rma_iov_limit;
        if !is_scattered {
            remote = vec![target.remote];
        }
        let everywhere = |first| remote[1..].iter().copied().fold(first, Transfer::and);
        node.run(everywhere(write(&pieces(&source), remote[0])).flags(FI_DELIVERY_COMPLETE));
        node.run(everywhere(read(&pieces(&copy), remote[0])));
        copy.check(1);
        rank.barrier();
        if is_scattered {
            target.buffer.check(1);
        }
    }
}

/// Both ranks write their blocks, and read them back. The first round maps the memory.
fn write_and_read_blocks(node: &Node) {
    let (blocks, len) = blocks(BLOCKS, 40 * KIB);
    let (source, copy, target) =
        (node.buffer(len), node.buffer(len), node.expose(node.buffer(len)));
    for seed in each(0..2) {
        source.fill(seed);
        for is_write in [true, false] {
            let (form, local): (fn(&Buffer, Window) -> Transfer, _) =
                if is_write { (write, &source) } else { (read, &copy) };
            let post = |(index, &(offset, len))| {
                let more = if index + 1 < BLOCKS { FI_MORE } else { 0 };
                node.post(
                    form(&local.slice(offset, len), target.remote.slice(offset, len)).flags(more),
                )
            };
            let ops: Vec<_> = blocks.iter().enumerate().map(post).collect();
            node.wait_all(&ops);
        }
        node.rank.barrier();
        target.buffer.check(seed);
        copy.check(seed);
        node.rank.barrier();
    }
}

fn queued_blocks_of_any_alignment(rank: Rank) {
    write_and_read_blocks(&rank.join(Setup::new(FI_TAGGED | FI_RMA).delivered()));
}

fn each_queued_write_is_reported(rank: Rank) {
    let node = rank.join(FI_TAGGED | FI_RMA);
    let (blocks, len) = blocks(100, 2 * KIB);
    let (source, target) = (node.filled(len, 1), node.expose(node.buffer(len)));
    // Runs of writes with data and without.
    let data = |index: usize| (index % 40 < 30).then_some(index as u64);
    let post = |(index, &(offset, len))| {
        node.post(
            write(&source.slice(offset, len), target.remote.slice(offset, len)).data(data(index)),
        )
    };
    let ops: Vec<_> = blocks.iter().enumerate().map(post).collect();

    let mut expected: Vec<_> = (0..blocks.len()).filter_map(data).collect();
    while !expected.is_empty() {
        let completion = node.wait_unsolicited();
        expected.remove(expected.binary_search(&completion.data).expect("data that is still due"));
        let (offset, len) = blocks[completion.data as usize];
        assert!(!rank.on_weft() || completion.len == len);
        assert!(target.buffer.slice(offset, len).load() == source.slice(offset, len).load());
    }
    node.wait_all(&ops);
    rank.barrier();
}

/// Two are outside their region, or are for a region that may be used once.
fn a_refused_block_fails_alone(rank: Rank) {
    const LEN: usize = 100;
    let node = rank.join(FI_TAGGED | FI_RMA);
    let (source, target, once) =
        (node.filled(40 * LEN, 1), node.expose(node.buffer(40 * LEN)), node.buffer(LEN));
    let single_use = node
        .domain
        .register_changed(&once, (FI_REMOTE_WRITE, 7, FI_MR_SINGLE_USE), |_| ())
        .unwrap();
    let single_use_window = rank.exchange(single_use.window)[rank.next()];
    let outside = target.remote.slice(40 * LEN, LEN);
    for (extra, failures) in each([(outside, 2), (single_use_window, 1)]) {
        let block =
            |index| write(&source.slice(index * LEN, LEN), target.remote.slice(index * LEN, LEN));
        let mut transfers: Vec<_> = (0..40).map(block).collect();
        transfers.splice(20..20, [(); 2].map(|()| write(&source.slice(0, LEN), extra)));
        let ops: Vec<_> = transfers.into_iter().map(|transfer| node.post(transfer)).collect();
        let failed: Vec<_> =
            (0..ops.len()).filter(|&index| node.outcome(&ops[index]).err != FI_SUCCESS).collect();
        assert!(
            failed.len() == failures && failed.iter().all(|index| (20..22).contains(index)),
            "{failed:?}"
        );
        rank.barrier();
        target.buffer.check(1);
        target.buffer.poison();
        rank.barrier();
    }
}

fn a_block_that_waits_is_cancelled(rank: Rank) {
    let node = rank.adopt(rank.open(FI_TAGGED | FI_RMA));
    node.exchange_addresses();
    node.trade(8, 1);
    let (source, target) = (node.filled(100, 1), node.expose(node.buffer(100)));
    let block =
        |index| write(&source.slice(index, 1), target.remote.slice(index, 1)).flags(FI_MORE);
    let ops: Vec<_> = (0..20).map(|index| node.post(block(index))).collect();
    // Where the blocks are not merged they have started, and it is too late.
    let is_cancelled = node.ep.cancel(&ops[19]).is_ok();
    assert!(is_cancelled || !has_ipc(rank));
    node.wait_all(&ops[..19]);
    assert_eq!(node.outcome(&ops[19]).err, if is_cancelled { FI_ECANCELED } else { FI_SUCCESS });
    rank.barrier();
    target.buffer.check_bytes(&pattern(1, 100)[..20 - usize::from(is_cancelled)]);
}

fn queued_blocks_share_launches(rank: Rank) {
    let node = rank.join(FI_TAGGED | FI_RMA);
    write_and_read_blocks(&node);
    if has_ipc(rank) {
        let [ipc, kernel, launches] =
            ["copies_ipc", "copies_kernel", "kernel_launches"].map(|name| statistic(&node, name));
        assert!(ipc > BLOCKS, "only {ipc} blocks went by IPC");
        let operations = statistic(&node, "shm_operations");
        assert!(operations < 2 * BLOCKS, "{operations} transfers for {} blocks", 4 * BLOCKS);
        let is_batched = kernel > BLOCKS && launches < kernel;
        assert_eq!(is_batched, is_cuda(rank), "{kernel} copies in {launches} launches");
    }
}

fn kernel_turned_off(rank: Rank) {
    let node = rank.join(FI_TAGGED | FI_RMA);
    write_and_read_blocks(&node);
    assert_eq!(statistic(&node, "kernel_launches"), 0);
}

/// A second message names the allocation that the first has had mapped. Each round frees its
/// buffers, and the next is given their addresses.
fn known_address_of_a_new_allocation(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    for seed in each(0..3) {
        let buffer = node.filled(LONG, seed);
        for _ in 0..2 {
            match rank.is(0) {
                true => node.run(send(&buffer).tag(seed)),
                false => node.take(LONG, seed),
            };
        }
    }
}
