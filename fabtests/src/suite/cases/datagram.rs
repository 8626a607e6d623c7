//! `FI_EP_DGRAM`.

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(keeps_boundaries).any_memory(),
    case!(waits_for_no_receive).weft_only(),
    case!(too_long_is_refused).weft_only().ranks(1),
    case!(nobody_there_is_no_error).weft_only().ranks(1),
];

fn setup(caps: u64) -> Setup {
    Setup::new(caps).hint(|hints| {
        (hints.ep.type_, hints.tx.msg_order, hints.rx.msg_order) = (FI_EP_DGRAM, 0, 0)
    })
}

fn keeps_boundaries(rank: Rank) {
    let node = rank.join(setup(FI_MSG));
    let longest = node.info.ep().max_msg_size.min(64 * KIB);
    for size in each([1, 1001, longest]) {
        let buffer = node.buffer(longest);
        let receive = node.post(recv(&buffer));
        rank.barrier();
        node.run(send(&node.filled(size, 1)));
        assert_eq!(node.wait(&receive).len, size);
        buffer.slice(0, size).check(1);
    }
}

fn waits_for_no_receive(rank: Rank) {
    let node = rank.join(setup(FI_TAGGED));
    let longest = node.info.ep().max_msg_size;
    node.wait(&node.give(longest, 1));
    rank.barrier();
    node.take(longest, 1);
}

fn too_long_is_refused(rank: Rank) {
    let node = rank.join(setup(FI_TAGGED));
    let longest = node.info.ep().max_msg_size;
    assert_eq!(node.ep.size_option(FI_OPT_MAX_TAGGED_SIZE), Ok(longest));
    assert_eq!(code(node.try_post(send(&node.buffer(longest + 1)).tag(1))), FI_EMSGSIZE);
}

/// Only a send that asks for its delivery hears that there was none.
fn nobody_there_is_no_error(rank: Rank) {
    let node = rank.open(setup(FI_MSG));
    let gone = node.av.insert(&rank.open(setup(FI_MSG)).ep.name()).unwrap();
    let message = send(&node.filled(8, 1)).peer(gone);
    for _ in each(0..2) {
        node.run(message.clone());
        node.post(message.clone().form(Form::Inject));
    }
    if rank.on_weft() {
        assert_ne!(node.outcome(&node.post(message.flags(FI_DELIVERY_COMPLETE))).err, 0);
    }
}
