//! One buffer for many messages: `FI_MULTI_RECV` (`fi_msg(3)`).

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(fills_and_releases).any_memory(),
    case!(takes_unexpected).any_memory(),
    case!(moves_to_the_next_buffer).any_memory(),
    case!(cancel),
];

/// Sets the least room that keeps a buffer posted. Weft takes that after `fi_enable`, from MPICH.
fn join(rank: Rank, least_room: usize) -> std::sync::Arc<Node> {
    let set = |ep: &Endpoint| {
        rank.supported(ep.set_option(FI_OPT_MIN_MULTI_RECV, &least_room.to_ne_bytes()))
    };
    let first = rank.open(FI_MSG | FI_MULTI_RECV);
    let node = rank.adopt(if rank.on_weft() { first } else { first.sibling(set) });
    set(&node.ep);
    node.exchange_addresses();
    node
}

/// Sends a message of each size, with its position as its data and seed.
fn send_all(node: &Node, sizes: &[usize]) -> Vec<Op> {
    (0..)
        .zip(sizes)
        .map(|(seed, &size)| node.post(send(&node.filled(size, seed)).data(seed)))
        .collect()
}

/// Checks each message until the buffer is released, and returns their numbers in order of place.
#[track_caller]
fn drain(node: &Node, (op, buffer): &(Op, Buffer), sizes: &[usize]) -> Vec<u64> {
    let mut places = Vec::new();
    loop {
        let got = node.wait(op);
        // The release may come with the last message, or in an entry of its own.
        if got.flags & FI_RECV != 0 {
            assert_eq!(got.len, sizes[got.data as usize]);
            places.push((got.buf - buffer.address(), got.data));
        }
        if got.flags & FI_MULTI_RECV != 0 {
            break;
        }
    }
    places.sort();
    for &(offset, number) in &places {
        buffer.slice(offset, sizes[number as usize]).check(number);
    }
    places.into_iter().map(|(_, number)| number).collect()
}

fn fills_and_releases(rank: Rank) {
    const SIZES: [usize; 7] = [8, 0, 4096, 104, 300_000, 40, 20_000];
    let node = join(rank, 16 * KIB);
    let posted =
        node.expect(SIZES.iter().sum::<usize>() + 8 * KIB, |recv| recv.flags(FI_MULTI_RECV));
    rank.barrier();
    let sends = send_all(&node, &SIZES);
    assert_eq!(drain(&node, &posted, &SIZES), [0, 1, 2, 3, 4, 5, 6]);
    node.wait_all(&sends);
}

fn takes_unexpected(rank: Rank) {
    const SIZES: [usize; 5] = [1000, 70_000, 1000, 1000, 1000];
    let node = join(rank, 1000);
    let sends = send_all(&node, &SIZES);
    rank.barrier();
    node.poll_briefly();
    let posted = node.expect(73_500, |recv| recv.flags(FI_MULTI_RECV));
    assert_eq!(drain(&node, &posted, &SIZES), [0, 1, 2, 3]);
    node.arrives(&node.expect(1000, |recv| recv), 4);
    node.wait_all(&sends);
}

fn moves_to_the_next_buffer(rank: Rank) {
    const SIZES: [usize; 12] = [KIB; 12];
    let node = join(rank, KIB);
    let posted = [(); 3].map(|()| node.expect(4 * KIB + 512, |recv| recv.flags(FI_MULTI_RECV)));
    rank.barrier();
    let sends = send_all(&node, &SIZES);
    assert_eq!(
        posted.each_ref().map(|receive| drain(&node, receive, &SIZES)),
        [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
    );
    node.wait_all(&sends);
}

fn cancel(rank: Rank) {
    let node = join(rank, KIB);
    let (op, buffer) = node.expect(64 * KIB, |recv| recv.flags(FI_MULTI_RECV));
    node.run(send(&node.filled(100, 1)));
    assert_flags(&node.wait(&op), FI_RECV, FI_MULTI_RECV);
    node.ep.cancel(&op).unwrap();
    node.wait_error(&op, FI_ECANCELED);
    rank.barrier();

    let sent = node.post(send(&node.filled(100, 2)));
    node.arrives(&node.expect(100, |recv| recv), 2);
    buffer.check_bytes(&pattern(1, 100));
    node.wait(&sent);
}
