//! Opening endpoints, sharing what they are bound to, and their options (`fi_endpoint(3)`).

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(many_on_one_queue).any_memory(),
    case!(two_domains_in_one_process).any_memory().ranks(1),
    case!(in_use_cannot_close).ranks(1),
    case!(unusable_until_enabled).weft_only().ranks(1),
    case!(min_multi_recv).ranks(1),
    case!(unknown_option).ranks(1),
    case!(permissions).weft_only().ranks(1),
    case!(size_options).weft_only().ranks(1),
    case!(every_slot_is_filled).weft_only().ranks(1),
    case!(extras_are_refused).weft_only().ranks(1),
];

/// They share an address vector too, and each gets only its own messages.
fn many_on_one_queue(rank: Rank) {
    let first = rank.join(FI_TAGGED);
    let nodes = [(); 3].map(|()| rank.adopt(first.sibling(|_| {})));
    nodes.iter().for_each(|node| node.exchange_addresses());
    for size in each([8, 100_003]) {
        let posted = nodes.each_ref().map(|node| node.expect(size, |recv| recv.tag(1)));
        for (seed, to) in nodes.iter().enumerate().rev() {
            first.run(send(&first.filled(size, seed as u64)).tag(1).peer(to.peer(rank.next())));
        }
        for (seed, receive) in (0..).zip(&posted) {
            first.arrives(receive, seed);
        }
    }
}

fn two_domains_in_one_process(rank: Rank) {
    let (sender, receiver) = (rank.open(FI_TAGGED), rank.open(FI_TAGGED));
    let peer = sender.av.insert(&receiver.ep.name()).unwrap();
    for size in each(FEW_SIZES) {
        let posted = receiver.expect(size, |recv| recv.tag(1));
        let transfer = send(&sender.filled(size, 1)).tag(1).peer(peer);
        let sent = sender.until("room to send", || {
            receiver.poll();
            sender.ep.post(&transfer).ok()
        });
        sender.until("both ends", || {
            receiver.poll();
            (sent.is_done() && posted.0.is_done()).then_some(())
        });
        sender.wait(&sent);
        receiver.arrives(&posted, 1);
    }
}

fn in_use_cannot_close(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    node.cq.assert_busy();
    node.av.assert_busy();
    node.domain.assert_busy();
    node.fabric.assert_busy();
    node.trade(8, 1);
}

fn unusable_until_enabled(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    let transfer = send(&node.buffer(8)).tag(1).peer(node.peer(0));
    node.sibling(|ep| assert_eq!(code(ep.post(&transfer)), FI_EOPBADSTATE));
}

fn min_multi_recv(rank: Rank) {
    let set = |ep: &Endpoint| {
        rank.supported(ep.set_option(FI_OPT_MIN_MULTI_RECV, &12_345usize.to_ne_bytes()))
    };
    let node = rank.open(FI_MSG | FI_MULTI_RECV).sibling(set);
    assert_eq!(rank.supported(node.ep.size_option(FI_OPT_MIN_MULTI_RECV)), 12_345);
}

fn unknown_option(rank: Rank) {
    let node = rank.open(FI_MSG);
    assert_eq!(code(node.ep.size_option(9999)), FI_ENOPROTOOPT);
    assert_eq!(code(node.ep.set_option(9999, &[0; 8])), FI_ENOPROTOOPT);
}

/// NCCL's plugin takes any other error as fatal.
fn permissions(rank: Rank) {
    let node = rank.open(FI_MSG);
    for option in each([FI_OPT_CUDA_API_PERMITTED, FI_OPT_SHARED_MEMORY_PERMITTED]) {
        node.sibling(|ep| {
            let answer = code(ep.set_option(option, &[0]));
            assert!(matches!(answer, FI_SUCCESS | FI_EOPNOTSUPP | FI_ENOPROTOOPT), "got {answer}");
        });
    }
}

fn size_options(rank: Rank) {
    let node = rank.open(MESSAGES | FI_RMA);
    for option in each([FI_OPT_MAX_MSG_SIZE, FI_OPT_MAX_TAGGED_SIZE, FI_OPT_MAX_RMA_SIZE]) {
        assert_eq!(node.ep.size_option(option), Ok(node.info.ep().max_msg_size));
    }
    for option in each([FI_OPT_INJECT_MSG_SIZE, FI_OPT_INJECT_TAGGED_SIZE, FI_OPT_INJECT_RMA_SIZE])
    {
        assert_eq!(node.ep.size_option(option), Ok(node.info.tx().inject_size));
    }
    assert!(
        node.ep.set_option(FI_OPT_MIN_MULTI_RECV, &[1]).is_err(),
        "a value of the wrong length"
    );
}

/// libfabric's inline functions call a slot without looking at it.
fn every_slot_is_filled(rank: Rank) {
    assert_eq!(rank.open(FI_MSG).ep.incomplete_tables(), [""; 0]);
}

fn extras_are_refused(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    assert_eq!(code(node.domain.query_barrier()), FI_ENOSYS);
    assert_eq!(code(node.ep.connect(&node.ep.name(), &[])), FI_ENOSYS);
    assert_eq!(code(node.domain.cq(FI_CQ_FORMAT_MSG, FI_WAIT_MUTEX_COND, 0)), FI_ENOSYS);
    let triggered = code(node.try_post(send(&node.buffer(8)).tag(1).flags(FI_TRIGGER)));
    assert!(matches!(triggered, FI_EBADFLAGS | FI_ENOSYS | FI_EINVAL), "got {triggered}");
    node.trade(8, 1);
}
