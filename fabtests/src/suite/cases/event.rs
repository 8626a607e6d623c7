//! Event queues (`fi_eq(3)`).

use std::thread;
use std::time::{Duration, Instant};

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(first_in_first_out).ranks(1),
    case!(sleeps_until_written).ranks(1),
    case!(bound_to_an_endpoint),
];

fn first_in_first_out(rank: Rank) {
    let eq = rank.supported(rank.open(FI_MSG).fabric.eq(FI_WAIT_NONE));
    assert_eq!(code(eq.read(0, None)), FI_EAGAIN);
    (0..20).for_each(|data| eq.write(FI_NOTIFY, data).unwrap());
    for data in 0..20 {
        assert_eq!(eq.read(FI_PEEK, None), Ok((FI_NOTIFY, data)));
        assert_eq!(eq.read(0, None), Ok((FI_NOTIFY, data)));
    }
    assert_eq!(code(eq.read(0, None)), FI_EAGAIN);
}

fn sleeps_until_written(rank: Rank) {
    let eq = rank.supported(rank.open(FI_MSG).fabric.eq(FI_WAIT_FD));
    let start = Instant::now();
    assert_eq!(code(eq.read(0, Some(20))), FI_EAGAIN);
    assert!(start.elapsed() >= Duration::from_millis(15), "the wait ended early");

    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(Duration::from_millis(10));
            eq.write(FI_NOTIFY, 7).unwrap();
        });
        assert_eq!(eq.read(0, Some(-1)), Ok((FI_NOTIFY, 7)));
    });
}

/// An RDM endpoint can be bound to one, and writes no event to it.
fn bound_to_an_endpoint(rank: Rank) {
    let first = rank.open(FI_TAGGED);
    let eq = rank.supported(first.fabric.eq(FI_WAIT_UNSPEC));
    let node = rank.adopt(first.sibling(|ep| ep.bind_eq(&eq).unwrap()));
    node.exchange_addresses();
    node.trade(8, 1);
    assert_eq!(code(eq.read(0, None)), FI_EAGAIN);
}
