//! Reading and writing a peer's memory (`fi_rma(3)`).

use std::sync::Arc;

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(writes).any_memory(),
    case!(reads).any_memory(),
    case!(every_form).any_memory(),
    case!(iovecs).any_memory(),
    case!(inject).any_memory(),
    case!(write_with_data).any_memory(),
    case!(many_in_flight).any_memory(),
    case!(past_unmatched_messages).weft_only(),
    case!(to_self).any_memory().ranks(1),
];

/// With delivery completion, a barrier after a write means that its target can look.
fn join(rank: Rank) -> Arc<Node> {
    rank.join(Setup::new(FI_RMA | MESSAGES).delivered())
}

fn writes(rank: Rank) {
    let node = join(rank);
    for size in each(sizes()) {
        let target = node.expose(node.buffer(size + 20));
        if rank.is(0) {
            let done = node.run(write(&node.filled(size, 1), target.remote.slice(13, size)));
            assert_flags(&done, FI_RMA | FI_WRITE, FI_READ);
            rank.barrier();
        } else {
            rank.barrier();
            target.buffer.check_bytes(&[vec![POISON; 13], pattern(1, size)].concat());
        }
    }
}

fn reads(rank: Rank) {
    let node = join(rank);
    for size in each(sizes()) {
        let source = node.expose(node.filled(size + 20, 1));
        if rank.is(0) {
            let buffer = node.buffer(size);
            let done = node.run(read(&buffer, source.remote.slice(13, size)));
            assert_flags(&done, FI_RMA | FI_READ, FI_WRITE);
            buffer.check_bytes(&pattern(1, 13 + size)[13..]);
        }
        rank.barrier();
    }
}

fn every_form(rank: Rank) {
    let node = join(rank);
    for (seed, form) in each((0..).zip([Form::Plain, Form::Vector, Form::Msg])) {
        for size in each([41, 70_001]) {
            let (target, back) = (node.expose(node.buffer(size)), node.buffer(size));
            node.run(write(&node.filled(size, seed), target.remote).form(form));
            node.run(read(&back, target.remote).form(form));
            rank.barrier();
            back.check(seed);
            target.buffer.check(seed);
        }
    }
}

/// The two sides split the bytes differently, and the remote pieces lie in different regions.
fn iovecs(rank: Rank) {
    let node = join(rank);
    rank.require(
        node.info.tx().iov_limit >= 4 && node.info.tx().rma_iov_limit >= 4,
        "iovecs of four pieces",
    );
    for (local, remote) in each([(4, 1), (1, 4), (3, 4), (4, 2)]) {
        for part in each([10, 1025, 100_003]) {
            let size = part * remote;
            let targets: Vec<_> = (0..remote).map(|_| node.expose(node.buffer(part))).collect();
            let across = |first: Transfer| {
                targets[1..].iter().fold(first, |transfer, target| transfer.and(target.remote))
            };
            let (out, back) = (node.scattered(size, local), node.scattered(size, 5 - local));
            out.fill(1);
            node.run(across(write(&out, targets[0].remote)));
            node.run(across(read(&back, targets[0].remote)));
            rank.barrier();
            back.check(1);
            targets.iter().map(|target| target.buffer.clone()).collect::<Buffer>().check(1);
        }
    }
}

fn inject(rank: Rank) {
    let node = join(rank);
    for size in each(inject_sizes(&node).into_iter().filter(|&size| size > 0)) {
        let (target, buffer) = (node.expose(node.buffer(size)), node.host_buffer(size));
        buffer.fill(1);
        node.post(write(&buffer, target.remote).form(Form::Inject));
        buffer.poison();
        node.until("the write", || (target.buffer.load() == pattern(1, size)).then_some(()));
        rank.barrier();

        buffer.fill(2);
        node.post(write(&buffer, target.remote).data(7).form(Form::Inject));
        buffer.poison();
        assert_eq!(node.wait_unsolicited().data, 7);
        target.buffer.check(2);
    }
}

/// The target hears of it once the bytes are there, and no receive is used up.
fn write_with_data(rank: Rank) {
    let node = join(rank);
    let bystander = node.expect(8, |recv| recv);
    for form in each([Form::Plain, Form::Msg]) {
        for size in each(FEW_SIZES) {
            let target = node.expose(node.buffer(size + 1));
            let written = node.post(
                write(&node.filled(size, 1), target.remote.slice(0, size)).data(DATA).form(form),
            );
            let completion = node.wait_unsolicited();
            target.buffer.check_bytes(&pattern(1, size));
            assert_eq!(completion.data, DATA);
            assert_flags(
                &completion,
                FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA,
                FI_SEND | FI_RECV | FI_READ | FI_WRITE,
            );
            node.wait(&written);
        }
    }
    node.run(send(&node.filled(8, 2)));
    node.arrives(&bystander, 2);
}

/// Batches under `FI_MORE`, in both directions at once.
fn many_in_flight(rank: Rank) {
    let node = join(rank);
    for (count, size) in each([(500, 24), (100, 5001), (16, 200_003)]) {
        let (target, out, back) = (
            node.expose(node.buffer(count * size)),
            node.filled(count * size, 1),
            node.buffer(count * size),
        );
        for (buffer, verb) in [(&out, write as fn(&Buffer, Window) -> Transfer), (&back, read)] {
            let post = |index: usize| {
                let more = if index % 16 == 15 || index == count - 1 { 0 } else { FI_MORE };
                node.post(
                    verb(
                        &buffer.slice(index * size, size),
                        target.remote.slice(index * size, size),
                    )
                    .flags(more | FI_DELIVERY_COMPLETE),
                )
            };
            node.wait_all(&(0..count).map(post).collect::<Vec<_>>());
        }
        rank.barrier();
        back.check(1);
        target.buffer.check(1);
    }
}

fn past_unmatched_messages(rank: Rank) {
    let node = join(rank);
    let (source, buffer) = (node.expose(node.filled(100_003, 9)), node.buffer(100_003));
    let sends = FEW_SIZES.map(|size| node.give(size, 1));
    node.run(read(&buffer, source.remote));
    buffer.check(9);
    rank.barrier();
    for size in FEW_SIZES {
        node.take(size, 1);
    }
    node.wait_all(&sends);
}

/// NCCL's plugin flushes GPU memory by reading from its own address.
fn to_self(rank: Rank) {
    let node = join(rank);
    for size in each(FEW_SIZES.map(|size| size + 1)) {
        let (target, back) = (node.expose(node.buffer(size)), node.buffer(size));
        node.run(write(&node.filled(size, 1), target.remote));
        target.buffer.check(1);
        node.run(read(&back, target.remote));
        back.check(1);
    }
}
