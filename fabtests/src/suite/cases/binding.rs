//! The rules for binding objects, and for closing what is bound (`fi_endpoint(3)`, `fi_eq(3)`).

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(one_counter_for_each_event).weft_only(),
    case!(one_counter_for_a_region).weft_only().ranks(1),
    case!(event_queue_of_a_domain).weft_only().ranks(1),
    case!(an_operation_needs_a_queue_or_a_counter).weft_only().ranks(1),
    case!(a_target_needs_no_queue).weft_only().ranks(1),
];

fn one_counter_for_each_event(rank: Rank) {
    let node = rank.join(Setup { counters: vec![FI_SEND], ..Setup::new(FI_TAGGED) });
    let second = node.domain.counter().unwrap();
    assert_eq!(code(node.ep.bind_counter(&second, FI_SEND | FI_RECV)), FI_EINVAL);
    node.ep.bind_counter(&node.counters[0], FI_SEND).unwrap();
    node.trade(8, 1);
    assert_eq!((node.counters[0].read(), second.read()), ((1, 0), (0, 0)));
}

fn one_counter_for_a_region(rank: Rank) {
    let node = rank.open(FI_RMA | FI_RMA_EVENT);
    let region = node.domain.register(&node.buffer(8), FI_REMOTE_WRITE).unwrap();
    let [first, second] = [(); 2].map(|()| node.domain.counter().unwrap());
    region.bind(&first, FI_REMOTE_WRITE).unwrap();
    assert_eq!(code(region.bind(&second, FI_REMOTE_WRITE)), FI_EINVAL);
}

fn event_queue_of_a_domain(rank: Rank) {
    let node = rank.open(FI_MSG);
    let [first, second] = [(); 2].map(|()| node.fabric.eq(FI_WAIT_UNSPEC).unwrap());
    node.domain.bind_eq(&first).unwrap();
    first.assert_busy();
    assert_eq!(code(node.domain.bind_eq(&second)), FI_EINVAL);
}

fn an_operation_needs_a_queue_or_a_counter(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    let (message, receive) =
        (send(&node.filled(8, 1)).tag(1).peer(node.peer(0)), recv(&node.buffer(8)).tag(1));
    for (bound, event, transfer) in [(FI_RECV, FI_SEND, message), (FI_TRANSMIT, FI_RECV, receive)] {
        let ep = node.domain.queueless_endpoint(&node.av, &node.cq, &node.cq, |_, _| {}).unwrap();
        ep.bind_queue(bound).unwrap();
        ep.enable().unwrap();
        for form in each([Form::Plain, Form::Msg]) {
            assert_eq!(code(ep.post(&transfer.clone().form(form))), FI_ENOCQ);
        }
        ep.bind_counter(&node.domain.counter().unwrap(), event).unwrap();
        ep.post(&transfer).unwrap();
    }
}

fn a_target_needs_no_queue(rank: Rank) {
    let passive = |progress| {
        let setup = Setup::new(FI_RMA | FI_REMOTE_WRITE).thread_safe();
        let node = rank.open(setup.hint(|hints| hints.domain.data_progress = progress));
        (node.domain.queueless_endpoint(&node.av, &node.cq, &node.cq, |_, _| {}).unwrap(), node)
    };
    assert_eq!(code(passive(FI_PROGRESS_MANUAL).0.enable()), FI_ENOCQ);

    let ((target, owner), initiator) = (passive(FI_PROGRESS_AUTO), rank.open(FI_RMA));
    target.enable().unwrap();
    let buffer = owner.buffer(5001);
    let region = owner.domain.register(&buffer, FI_REMOTE_WRITE).unwrap();
    let peer = initiator.av.insert(&target.name()).unwrap();
    initiator.run(write(&initiator.filled(5001, 1), region.window).peer(peer));
    buffer.check(1);
}
