//! The cases for plain endpoints, again on connections, on a scalable endpoint's contexts and on
//! shared contexts.

use super::{Case, cases};
use crate::job::{Rank, each};
use crate::node::Shape;

pub const CASES: &[Case] = &[
    case!(connected).weft_only().any_memory(),
    case!(scalable).weft_only(),
    case!(shared).weft_only(),
];

/// Between them these use every call and every protocol, and none names a source.
const TWO_SIDED: [&str; 17] = [
    "message/every_form",
    "message/iovecs",
    "message/inject",
    "message/remote_data",
    "message/truncated_unexpected",
    "matching/ignore_masks",
    "matching/oldest_message_wins",
    "matching/cancel",
    "peek/miss",
    "peek/claims_in_any_order",
    "peek/discard_after_claim",
    "multi_recv/fills_and_releases",
    "multi_recv/takes_unexpected",
    "multi_recv/cancel",
    "completion/selective",
    "counter/messages",
    "order/sends_of_mixed_sizes",
];
const ONE_SIDED: [&str; 6] = [
    "rma/every_form",
    "rma/write_with_data",
    "atomic/every_form",
    "counter/remote_access",
    "order/write_after_write",
    "order/fence",
];

fn run(rank: Rank, shape: Shape, names: &[&str]) {
    for name in each(names) {
        let case = cases::all().find(|case| case.name() == *name).expect("a case of that name");
        if case.suits(rank.job().placement) {
            rank.reshaped(shape, case.script);
        }
    }
}

fn connected(rank: Rank) {
    run(rank, Shape::Connected, &[&TWO_SIDED[..], &ONE_SIDED].concat());
}

fn scalable(rank: Rank) {
    run(rank, Shape::Contexts, &[&TWO_SIDED[..], &ONE_SIDED].concat());
}

fn shared(rank: Rank) {
    run(rank, Shape::Shared, &TWO_SIDED);
}
