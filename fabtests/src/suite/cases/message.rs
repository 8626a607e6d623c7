//! Every way to send and receive, tagged and not (`fi_msg(3)`, `fi_tagged(3)`).

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(expected).any_memory(),
    case!(unexpected).any_memory(),
    case!(every_form).any_memory(),
    case!(iovecs).any_memory(),
    case!(unaligned).any_memory(),
    case!(no_buffer),
    case!(inject).any_memory(),
    case!(inject_flag).any_memory(),
    case!(inject_too_long).weft_only(),
    case!(remote_data).any_memory(),
    case!(roomy_buffer).any_memory(),
    case!(truncated).any_memory(),
    case!(truncated_unexpected).any_memory(),
    case!(reused_buffer).any_memory(),
    case!(to_self).any_memory().ranks(1),
    case!(first_sends_cross).ranks(4),
    case!(batch_left_open),
    case!(huge).any_memory().slow(120),
];

fn kind(tag: Option<u64>) -> u64 {
    if tag.is_some() { FI_TAGGED } else { FI_MSG }
}

fn expected(rank: Rank) {
    let node = rank.join(MESSAGES);
    for tag in each(TAGS) {
        for size in each(sizes()) {
            if rank.is(0) {
                rank.barrier();
                let sent = node.run(send(&node.filled(size, size as u64)).tag(tag));
                assert_flags(&sent, FI_SEND | kind(tag), FI_RECV);
            } else {
                let posted = node.expect(size, |recv| recv.tag(tag));
                rank.barrier();
                let got = node.arrives(&posted, size as u64);
                assert_flags(&got, FI_RECV | kind(tag), FI_SEND | FI_REMOTE_CQ_DATA);
                assert!(tag.is_none_or(|tag| tag == got.tag));
            }
        }
    }
}

fn unexpected(rank: Rank) {
    let node = rank.join(MESSAGES);
    for tag in each(TAGS) {
        for size in each(sizes()) {
            if rank.is(0) {
                let sent = node.post(send(&node.filled(size, size as u64)).tag(tag));
                await_arrival(&node, tag);
                node.wait(&sent);
            } else {
                await_arrival(&node, tag);
                node.arrives(&node.expect(size, |recv| recv.tag(tag)), size as u64);
            }
        }
    }
}

/// Lets earlier sends arrive. Only Weft promises that an untagged one never holds up later ones.
#[track_caller]
fn await_arrival(node: &Node, tag: Option<u64>) {
    if tag.is_some() || node.rank.on_weft() {
        flush(node);
    } else {
        node.rank.barrier();
        node.poll_briefly();
    }
}

fn every_form(rank: Rank) {
    const FORMS: [Form; 3] = [Form::Plain, Form::Vector, Form::Msg];
    let node = rank.join(MESSAGES);
    for tag in each(TAGS) {
        for (seed, forms) in
            each((0..).zip(FORMS.iter().flat_map(|&send| FORMS.map(|recv| (send, recv)))))
        {
            for size in each([0, 41, 70_001]) {
                let posted = node.expect(size, |recv| recv.tag(tag).form(forms.1));
                node.run(send(&node.filled(size, seed)).tag(tag).form(forms.0));
                node.arrives(&posted, seed);
            }
        }
    }
}

fn iovecs(rank: Rank) {
    let node = rank.join(MESSAGES);
    let most = node.info.tx().iov_limit.min(node.info.rx().iov_limit).min(4);
    rank.require(most == 4, "iovecs of four pieces");
    for tag in each(TAGS) {
        for (from, into) in each([(4, 1), (1, 4), (3, 4), (4, 2)]) {
            // At 3 bytes some of the pieces are empty.
            for size in each([3, 40, 4097, 70_001, MIB + 5]) {
                if rank.is(0) {
                    let buffer = node.scattered(size, from);
                    buffer.fill(1);
                    node.run(send(&buffer).tag(tag));
                } else {
                    let buffer = node.scattered(size, into);
                    node.arrives(&(node.post(recv(&buffer).tag(tag)), buffer), 1);
                }
            }
        }
    }
}

fn unaligned(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    for size in each(FEW_SIZES) {
        let (source, whole) = (node.buffer(size + 3).slice(3, size), node.buffer(size + 13));
        source.fill(1);
        let posted = node.post(recv(&whole.slice(13, size)).tag(1));
        node.run(send(&source).tag(1));
        node.wait(&posted);
        whole.check_bytes(&[vec![POISON; 13], pattern(1, size)].concat());
    }
}

/// Open MPI acknowledges a synchronous send like this.
fn no_buffer(rank: Rank) {
    let node = rank.join(MESSAGES);
    for tag in each(TAGS) {
        for form in each([Form::Plain, Form::Msg]) {
            let posted = node.post(recv(&Buffer::default()).tag(tag).form(form));
            node.run(send(&Buffer::default()).tag(tag).form(form));
            assert_eq!(node.wait(&posted).len, 0);
        }
    }
}

/// The buffer is free at once, and no completion follows.
fn inject(rank: Rank) {
    let node = rank.join(MESSAGES);
    for tag in each(TAGS) {
        for data in each([None, Some(0x1234_5678)]) {
            for size in each(inject_sizes(&node)) {
                let buffer = node.host_buffer(size);
                buffer.fill(2);
                node.post(send(&buffer).tag(tag).data(data).form(Form::Inject));
                buffer.poison();
                let got = node.arrives(&node.expect(size, |recv| recv.tag(tag)), 2);
                assert_eq!((got.flags & FI_REMOTE_CQ_DATA != 0).then_some(got.data), data);
            }
        }
    }
}

/// The buffer is free at once, and a completion does follow.
fn inject_flag(rank: Rank) {
    let node = rank.join(MESSAGES);
    for tag in each(TAGS) {
        for size in each(inject_sizes(&node)) {
            let buffer = node.filled(size, 3);
            let sent = node.post(send(&buffer).tag(tag).flags(FI_INJECT));
            buffer.poison();
            node.arrives(&node.expect(size, |recv| recv.tag(tag)), 3);
            node.wait(&sent);
        }
    }
}

fn inject_too_long(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    let buffer = node.buffer(node.info.tx().inject_size + 1);
    let refusal = code(node.try_post(send(&buffer).tag(1).form(Form::Inject)));
    assert!(matches!(refusal, FI_EMSGSIZE | FI_EINVAL), "got {refusal}");
    node.trade(8, 1);
}

fn remote_data(rank: Rank) {
    let node = rank.join(MESSAGES);
    rank.require(node.info.domain().cq_data_size >= 8, "8 bytes of completion data");
    for tag in each(TAGS) {
        for (form, data) in each([(Form::Plain, DATA), (Form::Msg, !DATA), (Form::Plain, 0)]) {
            for size in each(FEW_SIZES) {
                let sent = node.post(send(&node.filled(size, data)).tag(tag).data(data).form(form));
                let got = node.arrives(&node.expect(size, |recv| recv.tag(tag)), data);
                assert_flags(&got, FI_REMOTE_CQ_DATA, 0);
                assert_eq!(got.data, data);
                node.wait(&sent);
            }
        }
    }
}

fn roomy_buffer(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    for size in each(FEW_SIZES) {
        let sent = node.give(size, 4);
        let buffer = node.buffer(2 * size + 100_000);
        assert_eq!(node.run(recv(&buffer).tag(4)).len, size);
        buffer.check_bytes(&pattern(4, size));
        node.wait(&sent);
    }
}

fn truncated(rank: Rank) {
    truncate(rank, false);
}

fn truncated_unexpected(rank: Rank) {
    truncate(rank, true);
}

/// What fits is copied, the error entry describes the message, and the next one is intact.
fn truncate(rank: Rank, unexpected: bool) {
    let node = rank.join(MESSAGES);
    for tag in each(TAGS) {
        for size in each([8, 41, 4097, 20_001, 100_003, MIB + 5]) {
            for room in each([0, size / 3, size - 1]) {
                let buffer = if rank.is(0) { node.filled(size, 5) } else { node.buffer(room) };
                let transfer = if rank.is(0) { send(&buffer).data(77) } else { recv(&buffer) };
                let goes_first = rank.is(0) == unexpected;
                let post = || node.post(transfer.clone().tag(tag));
                let early = goes_first.then(post);
                if unexpected {
                    await_arrival(&node, tag)
                } else {
                    rank.barrier()
                }
                let op = early.unwrap_or_else(post);
                if rank.is(0) {
                    node.wait(&op);
                } else {
                    let got = node.wait_error(&op, FI_ETRUNC);
                    assert_eq!((got.len, got.olen), (room, size - room), "len and olen");
                    assert_eq!((got.data, tag.map(|_| got.tag)), (77, tag), "data and tag");
                    buffer.check(5);
                }
                node.trade(100, 6);
            }
        }
    }
}

/// Once a send completes its buffer may change, and no cache may serve the old bytes.
fn reused_buffer(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    for size in each(FEW_SIZES) {
        let buffer = node.buffer(size);
        for seed in each(0..6) {
            if rank.is(0) {
                buffer.fill(seed);
                node.run(send(&buffer).tag(1));
                buffer.poison();
            } else {
                node.run(recv(&buffer).tag(1));
                buffer.check(seed);
            }
        }
    }
}

fn to_self(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    for size in each(sizes()) {
        let posted = node.expect(size, |recv| recv.tag(1));
        node.wait(&node.give(size, 1));
        node.arrives(&posted, 1);

        let sent = node.give(size, 2);
        flush(&node);
        node.take(size, 2);
        node.wait(&sent);
    }
}

/// Fresh endpoints all send to each other at once, so every pair connects from both ends.
fn first_sends_cross(rank: Rank) {
    const BURST: [usize; 3] = [8, 70_001, 41];
    for _ in each(0..5) {
        let node = rank.join(FI_TAGGED);
        let seed = |from: usize, size: usize| (from + size) as u64;
        let mut sends = Vec::new();
        for size in BURST {
            let buffer = node.filled(size, seed(rank.index(), size));
            sends.extend(
                rank.others().map(|to| {
                    node.post(send(&buffer).tag(rank.index() as u64).peer(node.peer(to)))
                }),
            );
        }
        let mut posted = Vec::new();
        for from in rank.others() {
            posted.extend(
                BURST.map(|size| {
                    (node.expect(size, |recv| recv.tag(from as u64)), seed(from, size))
                }),
            );
        }
        for (receive, seed) in &posted {
            node.arrives(receive, *seed);
        }
        node.wait_all(&sends);
    }
}

/// `FI_MORE` is a hint: a batch whose last send still has it goes out with the next poll.
fn batch_left_open(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    let sends: Vec<_> =
        (0..20).map(|tag| node.post(send(&node.filled(50, tag)).tag(tag).flags(FI_MORE))).collect();
    for tag in 0..20 {
        node.take(50, tag);
    }
    node.wait_all(&sends);
}

fn huge(rank: Rank) {
    let (node, size) = (rank.join(FI_TAGGED), 256 * MIB + 1);
    if rank.is(0) {
        node.wait(&node.give(size, 1));
    } else {
        node.take(size, 1);
    }
}
